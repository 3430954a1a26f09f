"""Labelled inputs, decoded once and kept as their modality stores them: in memory, or on disk until they are needed."""

import hashlib
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from netmark.core.errors import NetmarkError
from netmark.core.records import Details
from netmark.core.streams import Stream

_ROWS_PER_MAP = 16  # mapped pages count as resident, and the system maps far more around a row than the row itself


class InputFile:
    """A file that starts with eight-bit inputs. It is held open, so deleting it does not disturb a run."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.path, self.shape = path, shape
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[type["InputFile"], tuple[Path, tuple[int, ...]]]:
        return InputFile, (self.path, self.shape)  # a copy must not share the descriptor

    def __getitem__(self, rows: Tensor) -> Tensor:
        inputs = np.empty((len(rows), *self.shape[1:]), np.uint8)
        wanted = rows.numpy()
        for start in range(0, len(rows), _ROWS_PER_MAP):
            part = slice(start, start + _ROWS_PER_MAP)
            with self._mapped() as mapped:
                inputs[part] = np.frombuffer(mapped, np.uint8).reshape(self.shape)[wanted[part]]
        return torch.from_numpy(inputs)

    def _mapped(self) -> mmap.mmap:
        try:
            return mmap.mmap(self._descriptor, prod(self.shape), access=mmap.ACCESS_READ)
        except ValueError:
            raise NetmarkError(f"{self.path} was cut short while in use. Run the command again.") from None


@dataclass(frozen=True)
class Stored:
    """A selection of samples from files and tensors. Selecting and joining read nothing."""

    parts: tuple[InputFile | Tensor, ...]
    rows: Tensor
    """Positions in the parts, laid end to end."""

    @classmethod
    def of(cls, inputs: "Stored | InputFile | Tensor") -> "Stored":
        return inputs if isinstance(inputs, Stored) else cls((inputs,), torch.arange(inputs.shape[0]))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.parts[0].shape[1:]

    def __getitem__(self, index: slice | Tensor) -> "Stored":
        return Stored(self.parts, self.rows[index if isinstance(index, slice) else index.cpu()])

    def __add__(self, other: "Stored") -> "Stored":
        offset = sum(part.shape[0] for part in self.parts)
        return Stored(self.parts + other.parts, torch.cat([self.rows, other.rows + offset]))

    def read(self) -> Tensor:
        """The inputs, on the CPU."""
        if len(self.parts) == 1:
            return self.parts[0][self.rows].cpu()
        inputs, start = torch.empty(self.shape, dtype=torch.uint8), 0
        for part in self.parts:
            inside = (start <= self.rows) & (self.rows < start + part.shape[0])
            inputs[inside] = part[self.rows[inside] - start].cpu()
            start += part.shape[0]
        return inputs


Shape = tuple[int, ...]
"""Of one input."""

SMALL_BYTES = 32 * 2**20
"""Samples from disk that take no more than this are read at once, and kept in memory."""

NEW_CLASS = "watermark"
"""The class that `new-label` adds to a model. No data set has samples of it."""

_PUBLIC = Stream(b"netmark splits")


class Samples:
    """Inputs in memory or on disk, with their labels. Selecting and adding leave a large set on disk."""

    def __init__(self, inputs: Tensor | Stored, labels: Tensor) -> None:
        small = isinstance(inputs, Stored) and prod(inputs.shape) <= SMALL_BYTES
        self._inputs = _read(inputs) if small else inputs
        self.labels = labels
        """int64 class indices; or, for training on another model's scores, a row of probabilities for each sample."""

    @property
    def in_memory(self) -> bool:
        return isinstance(self._inputs, Tensor)

    @property
    def inputs(self) -> Tensor:
        """Unless `in_memory`, each use reads a fresh copy of them all: prefer `take` or `batches`."""
        return _read(self._inputs)

    def take(self, index: Tensor) -> Tensor:
        """The inputs at these positions: on their own device if `in_memory`, and otherwise on the CPU."""
        if isinstance(self._inputs, Tensor):
            return self._inputs.index_select(0, index.to(self._inputs.device))
        return self._inputs[index].read()

    def batches(self, size: int) -> Iterator[Tensor]:
        """What `inputs.split(size)` gives, with only one batch read at a time."""
        if isinstance(self._inputs, Tensor):
            return iter(self._inputs.split(size))
        return map(self.take, torch.arange(len(self)).split(size))

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the labels and inputs."""
        digest = hashlib.sha256(self.labels.cpu().contiguous().numpy().data)
        for inputs in self.batches(max(1, SMALL_BYTES // prod(self.shape))):
            digest.update(inputs.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def relabelled(self, labels: Tensor) -> "Samples":
        return type(self)(self._inputs, labels)

    def __len__(self) -> int:
        return self._inputs.shape[0]

    def __getitem__(self, index: slice | Tensor | NDArray[np.int64]) -> "Samples":
        rows = index if isinstance(index, slice) else torch.as_tensor(index)
        return type(self)(self._inputs[rows], self.labels[rows])

    def __add__(self, other: "Samples") -> "Samples":
        labels = torch.cat([self.labels, other.labels])
        if self.in_memory and other.in_memory:
            return type(self)(torch.cat([self.inputs, other.inputs]), labels)
        return type(self)(Stored.of(self._inputs) + Stored.of(other._inputs), labels)

    def to(self, device: torch.device) -> "Samples":
        """All of them in that device's memory."""
        return type(self)(self.inputs.to(device), self.labels.to(device))

    @property
    def shape(self) -> Shape:
        return tuple(self._inputs.shape[1:])

    def sample(self, count: int, stream: Stream = _PUBLIC) -> "Samples":
        """Up to `count` samples in random order. Without a stream, always the same ones."""
        return self[stream.permutation(len(self))[:count]]

    def balanced(self, count: int, stream: Stream = _PUBLIC) -> "Samples":
        """Up to `count` samples, taken from each class in turn."""
        shuffled = torch.from_numpy(stream.permutation(len(self)))
        by_class = shuffled[self.labels[shuffled].argsort(stable=True)]
        labels = self.labels[by_class]
        turn = torch.arange(len(self)) - torch.searchsorted(labels, labels)
        return self[by_class[turn.argsort(stable=True)[:count]]]


@dataclass(frozen=True)
class Data:
    """A data set. Nobody trains on `test`, except that a simulated thief gets part of it (see `thief_split`)."""

    train: Samples
    test: Samples
    classes: tuple[str, ...]
    """Class names by index: "0", "1", ... where the source gives none."""
    name: str = "data"
    mirrors: bool = False
    """Whether an input keeps its class when mirrored, so that training may flip it."""
    lacking: tuple[str, ...] = ()
    """The classes that a model has and the source does not."""
    has_test: bool = True
    """False where the source has no test set. A model that came trained has then probably seen `test` too."""
    labelled: bool = True
    """False where the source has no labels, so that these are a model's own answers."""
    details: Details = field(default_factory=dict)
    """See `Modality`."""

    @classmethod
    def without_labels(cls, inputs: Tensor | Samples, details: Details | None = None) -> "Data":
        """All are in `train`, with the label 0."""
        zeros = torch.zeros(len(inputs), dtype=torch.int64)
        samples = inputs.relabelled(zeros) if isinstance(inputs, Samples) else Samples(inputs, zeros)
        return cls(samples, samples[:0], (), has_test=False, labelled=False, details=details or {})

    @classmethod
    def holding_out(cls, samples: Samples, classes: Sequence[str], name: str = "data") -> "Data":
        """For a source with no test set: hold out a fifth of each class, the same samples every time.

        A class's only sample stays in training. Where every class has just one, `test` is a part of `train`.
        """
        order = torch.from_numpy(_PUBLIC.permutation(len(samples)))
        order = order[samples.labels[order].argsort(stable=True)]
        held = torch.zeros(len(samples), dtype=torch.bool)
        held[order[4::5]] = True
        shared = samples.labels.bincount()[samples.labels] > 1
        spare = held & shared
        if held.any() and not spare.any():
            spare[order[shared[order]][:1]] = True
        return cls(samples[~spare], samples[spare if spare.any() else held], tuple(classes), name, has_test=False)

    @property
    def shape(self) -> Shape:
        return self.train.shape

    def thief_split(self, share: float = 0.5) -> tuple[Samples, Samples]:
        """The thief's share of the test set, and the samples left to measure on: half, or the rest if that is less."""
        test = self.test.sample(len(self.test))
        cut = round(share * len(test))
        if not 0 < cut < len(test):
            raise NetmarkError(
                f"A share of {share:g} of {len(test)} test samples leaves none for the thief or none to measure on. "
                "Give more test samples or another share."
            )
        return test[:cut], test[max(cut, len(test) // 2) :]

    def renumbered(self, positions: Sequence[int], classes: Sequence[str]) -> "Data":
        """The same samples under other classes: class `i` becomes `classes[positions[i]]`."""
        table, kept = torch.tensor(positions), set(positions)
        train, test = (part.relabelled(table[part.labels]) for part in (self.train, self.test))
        lacking = tuple(name for index, name in enumerate(classes) if index not in kept)
        return replace(self, train=train, test=test, classes=tuple(classes), lacking=lacking or self.lacking)


def _read(inputs: Tensor | Stored) -> Tensor:
    return inputs.read() if isinstance(inputs, Stored) else inputs


def numbered(count: int) -> tuple[str, ...]:
    """The names of classes that have none."""
    return tuple(map(str, range(count)))


def describe(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def floats(inputs: Tensor) -> Tensor:
    """Stored inputs as models take them: eight bits stand for [0, 1], sixteen for [-1, 1), and floats are kept."""
    if inputs.dtype == torch.int16:
        return inputs / 32768
    return inputs / 255 if inputs.dtype == torch.uint8 else inputs
