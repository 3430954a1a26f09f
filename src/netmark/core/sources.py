"""What readers of data share where each input is a file: splits, labels as class indices, and error handling."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from netmark.core import memory
from netmark.core.errors import NetmarkError, first_line, listed
from netmark.core.labelmap import MAX_CLASSES, positions
from netmark.core.samples import numbered

TRAIN_SPLITS = ("train", "training")
TEST_SPLITS = ("test", "testing", "validation", "valid", "val")
"""In order of preference."""
SPLITS = (*TRAIN_SPLITS, *TEST_SPLITS)


class Kind(NamedTuple):
    """Of file."""

    noun: str
    """For one."""
    suffixes: tuple[str, ...]
    wrappers: tuple[str, ...]
    """Names of folders that only say what kind of file they hold, the usual one first."""


class Files(NamedTuple):
    paths: list[Path]
    labels: NDArray[np.str_] | None


class Found(NamedTuple):
    train: Files
    test: Files | None = None
    strays: Sequence[Path] = ()
    """Training files outside every class folder."""


def split_in(name: str) -> str:
    """The split that a file or folder name mentions as a word, or ''."""
    return next((word for word in re.split(r"[^a-z]+", name.lower()) if word in SPLITS), "")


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


def indexed(
    splits: Sequence[tuple[int, NDArray[Any]]], classes: Sequence[str], noun: str
) -> tuple[list[Tensor], tuple[str, ...]]:
    """From the size and labels of each split, the training split first: indices, and the class names for them all."""
    columns = [_column(count, labels, noun) for count, labels in splits]
    named = {column.dtype.kind == "U" for column in columns}
    if len(named) > 1:
        raise NetmarkError("One split has class names as labels and the other has numbers. Use one kind in both.")
    if named.pop():
        classes = classes or _in_order(np.unique(columns[0]).tolist())
        columns = [_positions(column, classes, noun) for column in columns]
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
        raise NetmarkError(f"All training {noun}s have the same label. Give {noun}s of at least 2 classes.")
    return [torch.from_numpy(column.astype(np.int64)) for column in columns], tuple(classes) or numbered(count)


def _column(count: int, labels: NDArray[Any], noun: str) -> NDArray[Any]:
    """One name or one whole number for each input."""
    if labels.shape[:1] != (count,):
        raise NetmarkError(
            f"There are {count:,} {noun}s but {len(np.atleast_1d(labels)):,} labels. Give one label for each {noun}."
        )
    memory.check(16 * count, f"{count:,} labels", f"Use fewer {noun}s.")  # as 64-bit indices, and their order
    if labels.dtype.kind in "OT":
        kinds = {isinstance(label, str) for label in labels.flat}  # among names, pandas marks a gap with NaN
        labels = np.array(labels.tolist()) if len(kinds) == 1 else labels
    if labels.dtype.kind not in "biufSU" or (labels.dtype.kind == "f" and not np.isfinite(labels).all()):
        raise NetmarkError(f"Some labels are missing, NaN or neither numbers nor names. Give every {noun} a class.")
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
        raise NetmarkError(f"The labels have shape {labels.shape} and are not one-hot. Give each {noun} one class.")
    if labels.dtype.kind in "SU":
        return as_text(labels)
    if len(wrong := labels[(labels < 0) | (labels != np.rint(labels))]):
        raise NetmarkError(
            f"A label is {wrong[0]:g}. Number the classes 0, 1, 2 and so on, and leave out unlabelled {noun}s."
        )
    return labels


def as_text(names: NDArray[Any]) -> NDArray[np.str_]:
    return np.strings.decode(names, errors="replace") if names.dtype.kind == "S" else names.astype(str)


def _in_order(names: list[str]) -> list[str]:
    return sorted(names, key=int if all(map(str.isdecimal, names)) else None)


def _positions(column: NDArray[np.str_], classes: Sequence[str], noun: str) -> NDArray[np.int64]:
    names = column.tolist()
    position = positions(list(set(names)), classes)
    if strangers := sorted(set(names) - position.keys()):
        raise NetmarkError(
            f"Some labels ({listed(strangers)}) are not among the training classes ({listed(classes)}). "
            f"Spell each class the same way everywhere, or remove those {noun}s."
        )
    return np.array([position[name] for name in names])
