"""What every reader of images returns."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from anomaly_jax.data.images import ImageSource, name_of, read_mask
from anomaly_jax.errors import UnreadableImage

UNNAMED = "part"
"""The class of images that come with no name."""


@dataclass(frozen=True, eq=False)
class Sample:
    """An image and what is known of it."""

    image: ImageSource
    class_name: str
    anomalous: bool = False
    masks: tuple[ImageSource, ...] = ()
    """Each mask marks some of the image's defects."""
    defect_type: str = ""
    """Of a defective image, if it is known."""

    def read_mask(self, image_size: tuple[int, ...] | None = None) -> np.ndarray:
        """Returns the union of the masks. There must be at least one.

        Args:
            image_size: the height and width of the image, whose proportions the masks must have.
        """
        first, *others = map(read_mask, self.masks)
        if any(other.shape != first.shape for other in others):
            raise UnreadableImage(f"{name_of(self.masks[0])}: the masks of this image differ in size")
        if (
            image_size
            and abs(np.log(first.shape[0] * image_size[1] / (first.shape[1] * image_size[0]))) > 0.05
        ):
            mask_name = name_of(self.masks[0]) or f"the mask of {name_of(self.image) or 'an image'}"
            raise UnreadableImage(f"{mask_name}: has the shape {first.shape}, but its image has {image_size}")
        return np.any([first, *others], axis=0)


@dataclass
class Dataset:
    """Good images to learn from, and labelled ones to test on."""

    train: list[Sample] = field(default_factory=list)
    test: list[Sample] = field(default_factory=list)
    named: bool = True
    """Whether the user named the classes, rather than giving one set of images."""
    note: str = ""
    """What a reader of the results should know about the data."""
    says_good: bool = True
    """Whether the user said that each class's images are good, rather than only naming its folder."""
    curated: bool = False
    """Whether a benchmark's protocol decides the training images, so that none may be left out."""

    def describe(self) -> list[str]:
        """A line per class, with its counts."""
        train = Counter(sample.class_name for sample in self.train)
        test = Counter((sample.class_name, sample.anomalous) for sample in self.test)
        return [
            f"{name}: {train[name]} good images to learn from; "
            f"{test[name, False]} good and {test[name, True]} defective to test on"
            for name in by_class(self.train + self.test)
        ]


def by_class(samples: list[Sample]) -> dict[str, list[Sample]]:
    """Groups samples, with the classes in alphabetical order."""
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.class_name, []).append(sample)
    return dict(sorted(groups.items()))
