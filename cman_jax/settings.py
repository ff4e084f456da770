"""Every setting of CMAN, with its published value for MNIST, and the checks on them."""

from collections.abc import Iterator
from pathlib import Path

from ml_collections import ConfigDict

from anomaly_jax.backbones import BACKBONES, weights_file
from anomaly_jax.config import Schema, check_settings, require
from anomaly_jax.models.calibration import check_rate
from anomaly_jax.models.terms import term_defaults
from anomaly_jax.ops.precision import PRECISIONS


def published() -> ConfigDict:
    """Every setting, with the paper's value for MNIST. `SCHEMA` drops those that a recipe does not read."""
    return ConfigDict(
        {
            "method": "cman",
            "input": "pixels",  # or "features" of images; "clips" or "motion" of video; or own "vectors"
            "dataset": "",  # used without --data
            "protocol": 2,  # of a labelled benchmark: 1 splits a class 80 to 20; 2 keeps the official split
            "normal_classes": "",  # of a benchmark, such as "3" or "cat,dog"; empty for all
            "per_class": False,  # a model for each class of product, rather than one for all
            "seed": 0,
            "precision": "auto",  # of matrix products: float32, bfloat16, or bfloat16 where it is native
            "weights": "",  # a folder of pretrained weights, in place of the Hugging Face hub
            "false_alarm_rate": 0.02,
            "holdout": (0.1, 0.1),  # the least and the most of the good data that is kept back to calibrate
            "view": {
                "size": 28,  # pixels: the input's side; features: the most it may be; motion: its mean side
                "channels": 1,  # pixels and clips: 1 for grey, 3 for colour
            },
            "features": {
                "backbone": "dinov2_base_registers",
                "layer": 10,  # the block whose mean patch is a part of the vector, with a weight of 1
                "class_token": 0.75,  # the weights of the other two parts
                "thumbnail": 3.0,
            },
            "clips": {
                "frame": (256, 384),  # the height and width that frames are scaled to
                "length": 16,  # of a clip, in frames
                "stride": 1,  # from one clip to the next
                "sample_length": 8,  # a clip is cut into samples of this many frames
                "patch": 32,  # and of this side; 0 for whole frames
                "patch_stride": 16,
                "foreground": False,  # black out the background
            },
            "motion": {
                "gap": 2,  # flow is measured over this many frames, backwards and forwards
                "smoothing": 3,  # scores are averaged over this many frames on each side
                "places": 128,  # the number of cells of a frame that are scored: those that move most
                "max_rate": 0.0,  # the most frames a second that are scored; 0 for all
            },
            "frame_rate": 0.0,  # video: frames a second, in place of the timestamps; 0 uses those
            "ignore_mask": "",  # video: an image in which white marks the zones to ignore
            "samples": 50_000,  # video: the most that are drawn to train on
            "worst": 0,  # video: a frame's score is the mean of this many of its samples; 0 for all
            "subspace": {  # for features, motion and vectors
                "rank": 1024,  # the autoencoder sees this many principal components
                "shrinkage": 0.1,  # the share of the features' mean variance that is added to each error's
            },
            "autoencoder": {  # a block is (channels, stride in time, stride in space)
                "down": ((32, 1, 2), (64, 1, 2)),
                "up": ((32, 1, 2), (16, 1, 2)),
                "stem": 0,  # the channels of a first convolution, and of a residual block at each end
                "hidden": 64,  # the width of a dense layer on each side of the code
                "code": 64,
            },
            "estimator": {"enabled": True, "channels": (32, 32, 32, 32), "bins": 100},
            "memory": {
                "enabled": True,
                "slots": 100,
                "threshold": 0.005,  # λ
                "addressing": "centred",  # cosine about the slots' mean; the paper's "cosine"; or "dot"
                "temperature": 10.0,  # multiplies the similarity; the paper and its code have 1
                "start": "kmeans",  # of the codes, when the memory joins in; the paper's code has "uniform"
            },
            "loss": {"lambda_ar": 0.1, "lambda_mem": 0.0025},
            "noise": 0.025,  # the deviation of the Gaussian noise that is added to inputs in training
            "schedule": "two_step",  # or "algorithm_1", "alternating" or "one_step"
            "num_epochs": 100,  # of both steps together
            "batch_size": 64,
            "learning_rate": 2e-3,  # the paper is silent; at its code's 2e-4, a short run learns little
            "beta1": 0.5,
            "checkpoint_seconds": 60.0,
            "score": {"reconstruction": 1.0, "density": 1.0},  # the weights of the scaled terms
            "terms": {},  # the extra terms of the score, by the name of their file in cman_jax/terms
            "map": {"zoom": 1, "sigma": 1.0},  # map pixels to a pixel or patch, and the blur in map pixels
        }
    )


_TERMS = "cman_jax.terms"
IMAGES, VIDEO = ("pixels", "features"), ("clips", "motion")
"""The values of `input`, besides "vectors"."""
_READ_ONLY_BY = {
    **dict.fromkeys(["dataset", "terms"], IMAGES + VIDEO),
    **dict.fromkeys(["protocol", "normal_classes", "per_class", "map"], IMAGES),
    **dict.fromkeys(["samples", "worst", "frame_rate", "ignore_mask"], VIDEO),
    **dict.fromkeys(["weights", "features"], ("features",)),
    **dict.fromkeys(
        ["view.channels", "autoencoder.down", "autoencoder.up", "autoencoder.stem"], ("pixels", "clips")
    ),
    "holdout": (*IMAGES, "clips", "vectors"),
    "view.size": (*IMAGES, "motion"),
    "clips": ("clips",),
    "motion": ("motion",),
    "subspace": ("features", "motion", "vectors"),
}
_CHOICES = {
    "input": ("pixels", "features", "clips", "motion", "vectors"),
    "protocol": (1, 2),
    "precision": PRECISIONS,
    "view.channels": (1, 3),
    "features.backbone": tuple(name for name, entry in BACKBONES.items() if entry.has_class_token),
    "memory.addressing": ("dot", "cosine", "centred"),
    "memory.start": ("uniform", "kmeans"),
    "schedule": ("two_step", "algorithm_1", "alternating", "one_step"),
}
_POSITIVE = {"size", "rank", "shrinkage", "code", "bins", "slots", "temperature", "zoom", "learning_rate"}
_POSITIVE |= {"num_epochs", "batch_size", "length", "stride", "sample_length", "patch_stride", "gap"}
_POSITIVE |= {"places", "samples"}


def _whole_numbers(values: object) -> bool:
    return isinstance(values, tuple | list) and all(isinstance(x, int) and x > 0 for x in values)


def _defaults(config: ConfigDict) -> ConfigDict:
    """Every setting, for the terms that the config names."""
    known = published()
    known.terms = term_defaults(_TERMS, config)
    return known


def _check(config: ConfigDict) -> None:
    """Raises a UserError for the first setting that cannot work."""
    check_settings(config, _defaults(config), _CHOICES, _POSITIVE)
    check_rate(config.false_alarm_rate)
    require(
        len(config.holdout) == 2 and 0 < config.holdout[0] <= config.holdout[1] <= 0.5,
        "holdout must be two shares, the smaller one first, each above 0 and at most 0.5",
    )
    for name in ("down", "up"):
        require(
            all(_whole_numbers(block) and len(block) == 3 for block in config.autoencoder[name]),
            f"autoencoder.{name} must be blocks like ((32, 1, 2), (64, 1, 2))",
        )
    require(_whole_numbers(config.estimator.channels), "estimator.channels must be like (32, 32)")
    require(config.features.layer < 12, "features.layer must be from 0 to 11")
    require(config.view.size >= 14 or config.input != "features", "view.size must be at least 14")
    require(config.view.size >= 64 or config.input != "motion", "view.size must be at least 64")
    require(config.motion.smoothing >= config.motion.gap, "motion.smoothing must be at least motion.gap")
    clips = config.clips
    require(
        _whole_numbers(clips.frame) and len(clips.frame) == 2 and min(clips.frame) >= clips.patch,
        "clips.frame must be a height and a width, each at least clips.patch",
    )
    require(
        clips.length % clips.sample_length == 0 and clips.stride <= clips.length,
        "clips.length must be a multiple of clips.sample_length, and at least clips.stride",
    )
    require(config.batch_size > 1, "batch_size must be at least 2, for batch normalisation")
    require(config.beta1 < 1, "beta1 must be below 1")
    require(
        config.num_epochs > 1 or config.schedule == "one_step" or not config.memory.enabled,
        "num_epochs must be at least 2, because training has two steps",
    )
    uses_density = config.estimator.enabled and config.score.density > 0
    require(
        config.score.reconstruction > 0 or uses_density, "score gives no weight to any term; set one above 0"
    )


def _input_files(config: ConfigDict) -> Iterator[Path]:
    """The user's own weights, and the ignore mask."""
    if mask := config.get("ignore_mask"):
        require(Path(mask).is_file(), f"ignore_mask must be an image file, and {mask} is none")
        yield Path(mask)
    if config.get("weights"):
        yield weights_file(config.features.backbone, config.weights)


SCHEMA = Schema(
    method="cman",
    defaults=_defaults,
    recipe_key="input",
    read_only_by=_READ_ONLY_BY,
    check=_check,
    input_files=_input_files,
    terms_package=_TERMS,
)
