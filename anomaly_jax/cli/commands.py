"""What each command of the command line does."""

import logging
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import platformdirs

from anomaly_jax.config import ConfigSource
from anomaly_jax.data.video.footage import read_footage
from anomaly_jax.errors import UserError
from anomaly_jax.evaluation import videos as video_evaluation
from anomaly_jax.evaluation.images import evaluate
from anomaly_jax.evaluation.predict_images import inspect_files
from anomaly_jax.evaluation.predict_videos import VideoOptions, inspect_videos
from anomaly_jax.evaluation.results import Evaluation
from anomaly_jax.evaluation.staging import staged
from anomaly_jax.export.exportable import ExportableDetector
from anomaly_jax.models.base_model import BaseModel
from anomaly_jax.models.detector import Detector
from anomaly_jax.models.saved_model import check_vacant
from anomaly_jax.models.video_detector import VideoDetector
from anomaly_jax.parallel import hosts
from anomaly_jax.report.page import About
from anomaly_jax.report.rows import PictureWriter
from anomaly_jax.system.ownership import METRICS, has_our_format
from anomaly_jax.training.tensorboard import recording

log = logging.getLogger(__name__)

_PATCH_OPTIONS = "ignore_mask", "min_defect_area"
_PAGES = {
    "extend": ("added", "the images that the model now treats as good"),
    "teach": ("taught", "what the model took for each defect"),
}


class Commands(NamedTuple):
    """The functions of a method that the command line calls."""

    default_config: Callable[[str | None], str]
    """Returns the name of the default config for the value of `--data`."""
    train: Callable[[ConfigSource, Mapping[str, object], str | None, Path, bool], Evaluation]
    """`(config, changes, data, workdir, overwrite)`"""
    load: Callable[[Path], BaseModel]


def keep_compilations() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX already has a cache folder."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        folder = platformdirs.user_cache_path("rdcfa-jax") / f"jax-{jax.__version__}"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _train(commands: Commands, args: Namespace) -> list[str]:
    config = args.config or commands.default_config(args.data)
    workdir = args.workdir or Path("runs", Path(config).stem)
    with recording(args.tensorboard):
        return commands.train(config, args.changes, args.data, workdir, args.overwrite).errors


def _evaluate(model: Detector | VideoDetector, args: Namespace) -> list[str]:
    with staged(args.out, "evaluate", tables=[METRICS]) as staging:
        if isinstance(model, Detector):
            result = evaluate(
                model,
                model.test_samples(args.data),
                PictureWriter(staging.folder, "evaluate", model.input_spec.white),
            )
        else:
            result = video_evaluation.evaluate(model, read_footage(args.data, for_testing=True).test)
        result.write(staging.folder, model.calibrations, About.of(model))
        if not any(len(outcomes.scores) for outcomes in result.outcomes.values()):
            staging.mark_empty()
    return result.errors + staging.errors


def _predict(model: Detector | VideoDetector, args: Namespace) -> list[str]:
    given = {name: value for name in VideoOptions._fields if (value := getattr(args, name, None)) is not None}
    if isinstance(model, VideoDetector):
        if hosts.are_several():
            raise UserError(
                "video prediction runs on one host; remove --coordinator, and give each host its own videos"
            )
        return inspect_videos(model, args.paths, args.out, VideoOptions(**given), overlays=bool(args.overlay))
    options = {name: getattr(args, name) for name in _PATCH_OPTIONS} if "min_defect_area" in args else {}
    if for_video := sorted(given.keys() - options.keys()):
        raise UserError(
            f"{args.model}: is a model of images, but --{for_video[0].replace('_', '-')} is for video"
        )
    return inspect_files(model, args.paths, args.out, overlays=args.overlay is not False, **options)


def _deploy(model: BaseModel, args: Namespace) -> None:
    if args.command == "serve" and isinstance(model, Detector | VideoDetector):
        from anomaly_jax.station.server import Options, serve  # needs an extra

        serve(model, Options(*(getattr(args, name) for name in Options._fields)))
    elif not isinstance(model, ExportableDetector):
        raise UserError(f"{args.model}: is a model of {model.unit}, which {args.command} does not take")
    elif args.out.exists() and not args.overwrite:
        raise UserError(f"{args.out}: exists already; choose a new name, or pass --overwrite")
    else:
        model.export(args.out, args.size, args.grey, terms=args.terms)


def _learn(model: BaseModel, args: Namespace) -> BaseModel:
    """Runs `extend` or `teach`."""
    if isinstance(model, VideoDetector):
        return model.extend(args.data, start=args.start, end=args.end, frame_rate=args.frame_rate)
    if not hasattr(model, args.command):
        raise UserError(f"{args.model}: cannot be extended; train it again with the new {model.unit}")
    suffix, shows = _PAGES[args.command]
    # The page contains photos. It is kept outside the model's folder, because users share that folder.
    page = args.out.resolve().with_name(f"{args.out.resolve().name}-{suffix}.html")
    if page.exists() and not has_our_format(page):
        raise UserError(f"{page}: was not written by this program; move it, or choose another --out")
    new = getattr(model, args.command)(args.data, report=page, allow_misses=args.allow_misses)
    log.info("Check %s: it shows %s", page, shows)
    return new


def _threshold(given: list[tuple[str | None, float]] | None) -> float | dict[str, float] | None:
    """From the values of `--threshold`, each with or without a class."""
    if not given:
        return None
    by_class = {name: value for name, value in given if name is not None}
    if len(given) > 1 and len(by_class) < len(given):
        raise UserError("give --threshold T once, or --threshold CLASS=T once for each class")
    return by_class or given[0][1]


def _save_changed_model(model: BaseModel, args: Namespace) -> None:
    check_vacant(args.out, args.overwrite)
    if args.command == "calibrate":
        options = "false_alarm_rate", "data", "class_name", "max_false_alarms", "min_recall", "allow_misses"
        model = model.calibrate(
            threshold=_threshold(args.threshold), **{x: getattr(args, x) for x in options}
        )
    else:
        model = _learn(model, args)
    model.save(args.out, args.overwrite)
    wrote = f"Wrote {args.out}: the model {model.id}, made from {model.history[-1].parent}"
    log.info("%s", "\n".join([*model.describe(), wrote]))


def execute(commands: Commands, args: Namespace) -> list[str]:
    """Runs a parsed command. Returns a message for each input that could not be read."""
    keep_compilations()
    if args.coordinator:
        hosts.join(args.coordinator, args.num_processes, args.process_id)
    if args.command is None:
        return _train(commands, args)
    model = commands.load(args.model)
    if args.command in ("export", "serve"):
        _deploy(model, args)
        return []
    if args.command in ("calibrate", "extend", "teach"):
        _save_changed_model(model, args)
        return []
    if not isinstance(model, Detector | VideoDetector):
        raise UserError(f"{args.model}: is a model of {model.unit}; it can be used only from Python")
    return _predict(model, args) if args.command == "predict" else _evaluate(model, args)
