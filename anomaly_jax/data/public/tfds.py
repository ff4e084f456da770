"""Reads a data set that tensorflow-datasets has prepared, with neither TensorFlow nor a network."""

import io
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from anomaly_jax.data.dataset import Dataset, Sample, by_class
from anomaly_jax.data.images import Encoded
from anomaly_jax.data.layout.folder_names import name_role
from anomaly_jax.data.public.one_class_benchmarks import Classes, OneClassBenchmark
from anomaly_jax.data.public.tfds_records import read_records
from anomaly_jax.errors import UserError
from anomaly_jax.system.extras import import_extra
from anomaly_jax.system.progress import progress

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder
    from tensorflow_datasets.core.features import FeaturesDict
    from tensorflow_datasets.proto.tf_feature_pb2 import Feature

PREFIX = "tfds:"


def _builder(tfds: ModuleType, name: str) -> "DatasetBuilder":
    """`tfds.builder` would look an unknown name up online."""
    folder = Path(name).expanduser()
    try:
        if (folder / "dataset_info.json").is_file():
            return tfds.builder_from_directory(folder)
        return tfds.core.read_only_builder.builder_from_files(name)
    except (ValueError, OSError) as error:
        raise UserError(
            f"{PREFIX}{name}: no such prepared data set in TFDS_DATA_DIR (by default ~/tensorflow_datasets); "
            "prepare it there, or name the folder that holds its dataset_info.json"
        ) from error


def _feature(features: "FeaturesDict", kind: type, key: str, source: str) -> str | None:
    """The feature of this name, or else the only one of its kind."""
    keys = [name for name, feature in features.items() if isinstance(feature, kind) and name != "mask"]
    if len(keys) > 1 and key not in keys and key == "image":
        raise UserError(f"{source}: has the images {', '.join(keys)}, and none is called 'image'")
    if key in keys:
        return key
    return keys[0] if len(keys) == 1 else None


def _fields(record: Callable[[], bytes]) -> Mapping[str, "Feature"]:
    proto = import_extra("tensorflow_datasets.proto", "tfds").tf_example_pb2
    return proto.Example.FromString(record()).features.feature


def _file(record: Callable[[], bytes], key: str) -> io.BytesIO:
    """Still encoded, so that it is decoded as any other image is."""
    return io.BytesIO(_fields(record)[key].bytes_list.value[0])


def _samples(
    tfds: ModuleType, builder: "DatasetBuilder", split: str, source: str
) -> Iterator[tuple[Sample, str | None]]:
    """Each image with its label. An image that has a `product` is normal only if that label is good."""
    features = builder.info.features
    image = _feature(features, tfds.features.Image, "image", source)
    label = _feature(features, tfds.features.ClassLabel, "label", source)
    if image is None:
        raise UserError(f"{source}: has no image feature")

    def text(fields: Mapping[str, "Feature"], key: str | None) -> str | None:
        if key is None or key not in features or not isinstance(features[key], tfds.features.ClassLabel):
            return None
        [number] = fields[key].int64_list.value
        # A class's name may become a folder's, and Fashion-MNIST has "T-shirt/top".
        return re.sub(r"[/\\]|^\.", "_", features[key].int2str(number)) if number >= 0 else None

    records = list(read_records(builder.info.splits[split].filepaths))
    for index, record in enumerate(progress(records, f"listing {split}")):
        fields, name = _fields(record), f"{source}/{split}/{index}"
        product, kind = text(fields, "product"), text(fields, label)
        bad = bool(kind and (name_role(kind) != "good" if product else name_role(kind) == "defect"))
        masks = (Encoded(f"{name}/mask", partial(_file, record, "mask")),) if bad and "mask" in fields else ()
        sample = Sample(Encoded(name, partial(_file, record, image)), product or builder.name, bad, masks)
        yield sample, None if product else kind


def _images_by_label(split: list[tuple[Sample, str | None]]) -> Classes:
    groups = by_class([Sample(sample.image, label) for sample, label in split if label])
    return {label: [sample.image for sample in samples] for label, samples in groups.items()}


def _read(source: str) -> Dataset | OneClassBenchmark:
    tfds = import_extra("tensorflow_datasets", "tfds")
    builder = _builder(tfds, source.removeprefix(PREFIX))
    splits = list(builder.info.splits)
    names = (
        "train" if "train" in splits or len(splits) > 1 else splits[0],
        "test" if "test" in splits else "validation",
    )
    train, test = (list(_samples(tfds, builder, name, source)) if name in splits else [] for name in names)
    test = [] if names[0] == names[1] else test
    kinds = {kind for _, kind in train + test if kind}
    good = {kind for kind in kinds if name_role(kind) == "good"}
    if len(kinds) > 1 and not good and not any(sample.anomalous for sample, _ in train + test):
        return OneClassBenchmark(_images_by_label(train), _images_by_label(test))

    def judged(split: list[tuple[Sample, str | None]]) -> list[Sample]:
        """Beside a good label, every other is a defect, as with folders. Unlabelled images are left out."""
        known = ((sample, kind) for sample, kind in split if kind or not kinds)
        return [replace(s, anomalous=kind not in good) if good else s for s, kind in known]

    normal = [sample for sample in judged(train) if not sample.anomalous]
    defective = [sample for sample in judged(train) if sample.anomalous]
    return Dataset(normal, judged(test) + defective, named=len(by_class(normal)) > 1)


def read_tfds(source: str) -> Dataset | OneClassBenchmark:
    """From `tfds:NAME` or `tfds:FOLDER`. A label named like good parts or defects is taken as such."""
    protobuf = import_extra("google.protobuf.message", "tfds")
    try:
        return _read(source)
    except protobuf.DecodeError as error:
        raise UserError(f"{source}: has a damaged record") from error
