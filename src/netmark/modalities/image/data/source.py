"""What every reader returns, and the limits that readers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from numpy.typing import NDArray
from torch import Tensor

from netmark.core import memory
from netmark.core.errors import Unlabelled
from netmark.core.sources import Found, Kind, indexed

if TYPE_CHECKING:
    from PIL.Image import Image


MAX_PICTURE_PIXELS = 150_000_000

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".ppm", ".pgm", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".heic", ".heif"),  # Pillow cannot read these, but photos must not be skipped as strays
)

_WRAPPERS = "images", "image", "img", "imgs", "photos", "pictures", "frames", "data", "mask", "masks", "thumbnails"
PICTURES = Kind("picture", PICTURE_SUFFIXES, _WRAPPERS)

IMAGE_FIELDS = ("image", "images", "img", "x", "data")
LABEL_FIELDS = ("label", "labels", "fine_label", "y", "target", "targets", "class", "classid")


class Picture(NamedTuple):
    """An image that is not decoded yet."""

    name: str
    """For a file, its path."""
    content: "Path | bytes | Image"


@dataclass(frozen=True)
class Split:
    images: NDArray[Any] | list[Picture]
    labels: NDArray[Any] | None


@dataclass(frozen=True)
class RawData:
    """A data set as it is stored: nothing is checked or converted."""

    train: Split
    test: Split | None = None
    classes: Sequence[str] = ()
    resizable: bool = False
    """Whether the pictures take the model's shape even if they all have one size."""
    mirrors: bool = True
    """False where the layout shows that flipping an image can change its class."""
    strays: Sequence[Picture] = ()
    """Training pictures outside every class folder."""

    @classmethod
    def of(cls, found: Found) -> Self:
        train, test = found.train, found.test
        tested = Split(_pictures(test.paths), test.labels) if test else None
        return cls(Split(_pictures(train.paths), train.labels), tested, resizable=True, strays=_pictures(found.strays))


def _pictures(paths: Sequence[Path]) -> list[Picture]:
    return [Picture(str(path), path) for path in paths]


def check_size(size: int, what: object, most: int | None = None) -> None:
    memory.check(size, what, "Use fewer or smaller images, or a folder of pictures, which stays on disk.", most)


def to_indices(splits: Sequence[Split], classes: Sequence[str]) -> tuple[list[Tensor], tuple[str, ...]]:
    """The labels of each split, the training split first, and the class names that they all index."""
    labelled = [(len(split.images), split.labels) for split in splits if split.labels is not None]
    if len(labelled) < len(splits):
        raise Unlabelled(
            "The images have no labels. Sort picture files into subfolders for at least 2 classes, "
            "give a CSV file with the columns path and label, or give labels beside the images: "
            "y_train and y_test in an .npz, a label column, or (images, labels)."
        )
    return indexed(labelled, classes, "image")
