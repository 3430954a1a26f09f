"""What every reader returns, its labels as class indices, and the limits and error handling that readers share."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from netmark.core import memory
from netmark.core.errors import NetmarkError, Unlabelled, first_line, listed
from netmark.core.labelmap import MAX_CLASSES, positions
from netmark.core.samples import numbered

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PICTURE_PIXELS = 150_000_000

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".ppm", ".pgm", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".heic", ".heif"),  # Pillow cannot read these, but photos must not be skipped as strays
)

TRAIN_SPLITS = ("train", "training")
TEST_SPLITS = ("test", "testing", "validation", "valid", "val")
"""In order of preference."""
SPLITS = (*TRAIN_SPLITS, *TEST_SPLITS)
IMAGE_FIELDS = ("image", "images", "img", "x", "data")
LABEL_FIELDS = ("label", "labels", "fine_label", "y", "target", "targets", "class", "classid")


class Picture(NamedTuple):
    """An image that is not decoded yet."""

    name: str
    """For a file, its path."""
    content: "Path | bytes | Image"


class Row(NamedTuple):
    """One picture in a list."""

    line: int
    path: str
    label: str
    split: str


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


def split_in(name: str) -> str:
    """The split that a file or folder name mentions as a word, or ''."""
    return next((word for word in re.split(r"[^a-z]+", name.lower()) if word in SPLITS), "")


def check_size(size: int, what: object, most: int | None = None) -> None:
    memory.check(size, what, "Use fewer or smaller images, or a folder of pictures, which stays on disk.", most)


@contextmanager
def reading(what: object, remedy: str) -> Iterator[None]:
    """Explain a failure inside another library's parser. They raise almost any type on damaged input."""
    try:
        with memory.explained(f"read {what}"):
            yield
    except NetmarkError:
        raise
    except Exception as error:
        cause = first_line(error).split(". ")[0].rstrip(".")  # the library's own advice would not apply
        raise NetmarkError(f"Cannot read {what}: {cause}. {remedy}") from error


def to_indices(splits: Sequence[Split], classes: Sequence[str]) -> tuple[list[Tensor], tuple[str, ...]]:
    """The labels of each split, the training split first, and the class names that they all index."""
    columns = [_column(split) for split in splits]
    named = {column.dtype.kind == "U" for column in columns}
    if len(named) > 1:
        raise NetmarkError("One split has class names as labels and the other has numbers. Use one kind in both.")
    if named.pop():
        classes = classes or _in_order(np.unique(columns[0]).tolist())
        columns = [_positions(column, classes) for column in columns]
    count = int(max(column.max() for column in columns)) + 1
    if max(count, len(classes)) > MAX_CLASSES:
        raise NetmarkError(
            f"The labels imply {max(count, len(classes)):,} classes, and the limit is {MAX_CLASSES:,}. "
            "Number the classes from 0, or give their names as labels."
        )
    if 0 < len(classes) < count:
        raise NetmarkError(
            f"The labels reach {count - 1}, but there are {len(classes)} class names. "
            "Number the classes from 0 and name each."
        )
    if columns[0].min() == columns[0].max():
        raise NetmarkError("All training images have the same label. Give images of at least 2 classes.")
    return [torch.from_numpy(column.astype(np.int64)) for column in columns], tuple(classes) or numbered(count)


def _column(split: Split) -> NDArray[Any]:
    """One name or one whole number for each image."""
    labels = split.labels
    if labels is None:
        raise Unlabelled(
            "The images have no labels. Sort picture files into subfolders for at least 2 classes, "
            "give a CSV file with the columns path and label, or give labels beside the images: "
            "y_train and y_test in an .npz, a label column, or (images, labels)."
        )
    if labels.shape[:1] != (len(split.images),):
        raise NetmarkError(
            f"There are {len(split.images):,} images but {len(np.atleast_1d(labels)):,} labels. "
            "Give one label for each image."
        )
    check_size(16 * len(labels), f"{len(labels):,} labels")  # as 64-bit indices, and their order
    if labels.dtype.kind in "OT":
        kinds = {isinstance(label, str) for label in labels.flat}  # among names, pandas marks a gap with NaN
        labels = np.array(labels.tolist()) if len(kinds) == 1 else labels
    if labels.dtype.kind not in "biufSU" or (labels.dtype.kind == "f" and not np.isfinite(labels).all()):
        raise NetmarkError("Some labels are missing, NaN or neither numbers nor names. Give every image a class.")
    if labels.size == len(labels):
        labels = labels.reshape(-1)
    elif (
        labels.ndim == 2
        and labels.dtype.kind not in "SU"
        and np.isin(labels, (0, 1)).all()
        and (labels.sum(1) == 1).all()
    ):
        labels = labels.argmax(1)
    else:
        raise NetmarkError(f"The labels have shape {labels.shape} and are not one-hot. Give each image one class.")
    if labels.dtype.kind in "SU":
        return as_text(labels)
    if len(wrong := labels[(labels < 0) | (labels != np.rint(labels))]):
        raise NetmarkError(
            f"A label is {wrong[0]:g}. Number the classes 0, 1, 2 and so on, and leave out unlabelled images."
        )
    return labels


def as_text(names: NDArray[Any]) -> NDArray[np.str_]:
    return np.strings.decode(names, errors="replace") if names.dtype.kind == "S" else names.astype(str)


def _in_order(names: list[str]) -> list[str]:
    return sorted(names, key=int if all(map(str.isdecimal, names)) else None)


def _positions(column: NDArray[np.str_], classes: Sequence[str]) -> NDArray[np.int64]:
    names = column.tolist()
    position = positions(list(set(names)), classes)
    if strangers := sorted(set(names) - position.keys()):
        raise NetmarkError(
            f"Some labels ({listed(strangers)}) are not among the training classes ({listed(classes)}). "
            "Spell each class the same way everywhere, or remove those images."
        )
    return np.array([position[name] for name in names])
