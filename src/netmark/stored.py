"""Pixels that stay on disk until they are asked for."""

import mmap
import os
import weakref
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from netmark.errors import NetmarkError

_ROWS_PER_MAP = 16  # mapped pages count as resident, and the system maps far more around a row than the row itself


class PixelFile:
    """A file that starts with uint8 NCHW pixels. It is held open, so deleting it does not disturb a run."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.path, self.shape = path, shape
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[type["PixelFile"], tuple[Path, tuple[int, ...]]]:
        return PixelFile, (self.path, self.shape)  # a copy must not share the descriptor

    def __getitem__(self, rows: Tensor) -> Tensor:
        pixels = np.empty((len(rows), *self.shape[1:]), np.uint8)
        wanted = rows.numpy()
        for start in range(0, len(rows), _ROWS_PER_MAP):
            part = slice(start, start + _ROWS_PER_MAP)
            with self._mapped() as mapped:
                pixels[part] = np.frombuffer(mapped, np.uint8).reshape(self.shape)[wanted[part]]
        return torch.from_numpy(pixels)

    def _mapped(self) -> mmap.mmap:
        try:
            return mmap.mmap(self._descriptor, prod(self.shape), access=mmap.ACCESS_READ)
        except ValueError:
            raise NetmarkError(f"{self.path} was cut short while in use. Run the command again.") from None


@dataclass(frozen=True)
class Stored:
    """A selection of images from files and tensors. Selecting and joining read nothing."""

    parts: tuple[PixelFile | Tensor, ...]
    rows: Tensor
    """Positions in the parts, laid end to end."""

    @classmethod
    def of(cls, pixels: "Stored | PixelFile | Tensor") -> "Stored":
        return pixels if isinstance(pixels, Stored) else cls((pixels,), torch.arange(pixels.shape[0]))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.parts[0].shape[1:]

    def __getitem__(self, index: slice | Tensor) -> "Stored":
        return Stored(self.parts, self.rows[index if isinstance(index, slice) else index.cpu()])

    def __add__(self, other: "Stored") -> "Stored":
        offset = sum(part.shape[0] for part in self.parts)
        return Stored(self.parts + other.parts, torch.cat([self.rows, other.rows + offset]))

    def read(self) -> Tensor:
        """The pixels, on the CPU."""
        if len(self.parts) == 1:
            return self.parts[0][self.rows].cpu()
        pixels, start = torch.empty(self.shape, dtype=torch.uint8), 0
        for part in self.parts:
            inside = (start <= self.rows) & (self.rows < start + part.shape[0])
            pixels[inside] = part[self.rows[inside] - start].cpu()
            start += part.shape[0]
        return pixels
