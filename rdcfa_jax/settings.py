"""Every setting of RD-CFA, with its published value, and the checks on them."""

from collections.abc import Iterator
from pathlib import Path

from ml_collections import ConfigDict

from anomaly_jax.backbones import BACKBONES, weights_file
from anomaly_jax.config import Schema, check_settings, require
from anomaly_jax.data.layout.listing import expand_folders
from anomaly_jax.models.calibration import check_rate
from anomaly_jax.models.terms import term_defaults
from anomaly_jax.ops.precision import PRECISIONS


def published() -> ConfigDict:
    """Every setting, with the paper's value. `SCHEMA` drops those that a recipe does not read."""
    return ConfigDict(
        {
            "method": "rdcfa",
            "dataset": "",  # used without --data: mvtec, btad, visa or drawn
            "seed": 0,
            "precision": "auto",  # of matrix products: float32, bfloat16, or bfloat16 where it is native
            "weights": "",  # a folder of pretrained weights, in place of the Hugging Face hub
            "false_alarm_rate": 0.02,
            "ignore_mask": "",  # an image that is white where nothing counts, or a folder of <class>.png
            "min_defect_area": 0.0,  # in the image's own pixels
            "smallest_defect": 0.0,  # closed form: its width in those pixels sets the tiles, if it is not 0
            "view": {
                "size": 224,  # the backbone sees about size² pixels at a time
                "keep_aspect": False,  # in the shape of the training images, rather than a square
                "max_tile": 0,  # larger images are cut into tiles of about this side; 0 never cuts
                "jitter": 0.0,  # closed form: also learn from copies shifted by up to this share of a view
                "light": 0.0,  # and lit by up to this share more or less
                "turned_views": 0,  # closed form: if the part turns, add turned copies up to this many views
                "glance": 0,  # closed form: the size of a first pass that finds the class; 0 is a full pass
                "max_zoom": 1.0,  # closed form, with a glance: how much a small part may be enlarged
            },
            "features": {
                "main": {
                    "backbone": "wide_resnet50",
                    "layers": ((0,), (1,), (2,)),  # each group of stages or blocks is averaged into one grid
                    "pool": 3,  # the side of the mean that follows
                    "shrink": (1, 1, 1),  # of each grid; those that end up the same size are joined
                },
            },
            "descriptor": {
                "fit": "gradient",  # with the paper's losses, or "closed_form" for each class
                "shrinkage": 0.5,  # closed form: the share of the mean variance that whitening adds to each
                "damping": 0.0,  # closed form: the power of φ's length by which unusual patches count less
                "learning_rate": 5e-5,  # at CFA's 1e-3, φ collapses the directions that defects lie in
                "gamma_d": 1,  # φ has the features' width divided by this
            },
            "background": {  # closed form
                "counts": True,  # if not, the part is found, and specks beside it raise no alarm
                "grid": 0,  # the grid of features that finds the part, counted from the finest
                "margin": 2,  # the patches of that grid around the part that still count
            },
            "discriminator": {"enabled": True, "latent": 50},
            "bank": {
                "per_class": True,  # a block of rows for each class, rather than one for all
                "grouping": "appearance",  # of the patches that a row averages; CFA's code has "position"
                "extra_features": True,  # [φ, μ, Σ] rather than φ
                "update": True,  # rebuilt after every epoch
                "gamma_c": 1,  # a block has one row for this many patches of an image
                "softmin": True,  # CFA's weighted distance, rather than the paper's plain one
                "rows": 8192,  # closed form: for each class and grid, in place of the settings above
            },
            "loss": {
                "k": 3,
                "j": 3,
                "radius": 1e-5,
                "learn_radius": False,
                "alpha": 0.1,
                "nu": 1e-3,  # eq. 3 is divided by this
                "rho": 10.0,
                "alpha_kl": 0.5,
                "alpha_dr": 0.1,
                "kld_reduction": "mean",  # of eq. 8 over patches and images; the paper has "sum"
                "dissimilarity": True,  # eq. 9 rather than eq. 5
            },
            "num_epochs": 30,
            "batch_size": 4,
            "learning_rate": 1e-3,  # of the discriminator, the class means and the radius
            "weight_decay": 5e-4,
            "terms": {},  # the extra terms of the score, by the name of their file in rdcfa_jax/terms
            "map": {
                "zoom": 4,  # map pixels to a patch
                "sigma": 4.0,  # of the blur, in map pixels
                "top_pixels": 1,  # the image's score is the mean of this many of the highest
                "sharpen": 0,  # narrows each peak within a window of this side; the score is unaffected
                "sharpen_power": 2,  # how much it narrows them
                "edge_radius": 0,  # before that, the map follows the image's edges over this many map pixels
            },
        }
    )


_TERMS = "rdcfa_jax.terms"
_GRADIENT = "descriptor.learning_rate", "descriptor.gamma_d", "discriminator", "loss"
_GRADIENT_BANK = "per_class", "grouping", "extra_features", "update", "gamma_c", "softmin"
_TRAINING = "num_epochs", "batch_size", "learning_rate", "weight_decay"
_READ_ONLY_BY = {
    **dict.fromkeys([*_GRADIENT, *(f"bank.{name}" for name in _GRADIENT_BANK), *_TRAINING], ("gradient",)),
    **dict.fromkeys(
        [
            "view.jitter",
            "view.light",
            "view.turned_views",
            "view.glance",
            "view.max_zoom",
            "smallest_defect",
            "descriptor.shrinkage",
            "descriptor.damping",
            "background",
            "bank.rows",
        ],
        ("closed_form",),
    ),
}
_CHOICES = {
    "precision": PRECISIONS,
    "backbone": tuple(BACKBONES),
    "fit": ("gradient", "closed_form"),
    "grouping": ("appearance", "position"),
    "kld_reduction": ("mean", "sum"),
}
_POSITIVE = {"size", "pool", "gamma_d", "latent", "gamma_c", "k", "j", "nu", "rho", "batch_size"}
_POSITIVE |= {"zoom", "top_pixels", "rows", "shrinkage", "sharpen_power"}


def _defaults(config: ConfigDict) -> ConfigDict:
    """Every setting, for the branches and the terms that the config names."""
    known = published()
    known.features = dict.fromkeys(config.get("features", ["main"]), known.features.main.to_dict())
    known.terms = term_defaults(_TERMS, config)
    return known


def _check(config: ConfigDict) -> None:
    """Names the first setting that cannot work."""
    check_settings(config, _defaults(config), _CHOICES, _POSITIVE)
    check_rate(config.false_alarm_rate)
    require(config.view.size >= 64, "view.size must be at least 64")
    require(config.view.glance == 0 or config.view.glance >= 64, "view.glance must be 0, or at least 64")
    require(config.view.max_zoom >= 1, "view.max_zoom must be at least 1")
    require(
        config.smallest_defect == 0 or config.smallest_defect >= 3,
        "smallest_defect must be at least 3 pixels; for smaller defects, take photos with more pixels",
    )
    require(len(config.get("features", ())) > 0, "features needs at least one branch")
    for name, branch in config.features.items():
        depth = BACKBONES[branch.backbone].network.depth
        groups = [
            isinstance(g, tuple | list) and g and all(i in range(depth) for i in g) for g in branch.layers
        ]
        require(
            bool(groups) and all(groups),
            f"features.{name}.layers must be groups of 0 to {depth - 1}, like ((1,), (2,))",
        )
        factors = [factor for factor in branch.shrink if isinstance(factor, int) and factor > 0]
        require(len(factors) == len(groups), f"features.{name}.shrink needs a whole factor for each group")
        require(branch.pool % 2 == 1, f"features.{name}.pool must be odd")
    require(
        config.discriminator.enabled or not config.bank.extra_features,
        "bank.extra_features needs the discriminator; turn both off",
    )
    require(
        config.descriptor.fit != "gradient" or not config.view.max_tile,
        "view.max_tile must be 0 for a descriptor that is fitted by gradient",
    )


def _input_files(config: ConfigDict) -> Iterator[Path]:
    """The user's own weights and masks."""
    if config.weights:
        yield from (weights_file(branch.backbone, config.weights) for _, branch in config.features.items())
    if config.ignore_mask:
        yield from (Path(str(path)) for path in expand_folders([config.ignore_mask]))


SCHEMA = Schema(
    method="rdcfa",
    defaults=_defaults,
    recipe_key="descriptor.fit",
    read_only_by=_READ_ONLY_BY,
    check=_check,
    input_files=_input_files,
    terms_package=_TERMS,
)
