"""The inputs that `spread` asks about, and what a key keeps of them.

A key holds some of the owner's inputs, the *sources*, and a row of whole numbers for each probe. The first probes are
the sources as they are, the hardest first. The rest are blends of two, of which any model is unsure.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from netmark.core.errors import KeyRejected
from netmark.core.key import Key
from netmark.core.modality import MOVES, Modality, modality_of
from netmark.core.streams import Stream
from netmark.models.base import batch_size
from netmark.schemes.spreading.detector import Expectation

MOST_PROBES, MOST_SOURCES = 45_000, 3000
MOST_CARRIERS = 128

_LIKELY = 10
_STEPS = 24  # of a carrier's stored value, in one deviation
_WHOLE = 256
_UNPACKED = WeakIdKeyDictionary()
"""For as long as a key lives: an audit tests one key hundreds of times."""


def unpacked(key: Key, name: str) -> Tensor:
    """Inputs that the claim holds in the form of `Modality.packed`."""
    if (packed := key.claim[name]) not in _UNPACKED:
        if packed.ndim > 1:
            return key.require_inputs(name)
        _UNPACKED[packed] = key.modality.unpacked(packed, key.shape, MOST_SOURCES)
    return _UNPACKED[packed]


def seeds(stream: Stream, sources: int, blends: int) -> Tensor:
    """Each row names two sources, a move for each, and the first one's share of 256."""
    plain = torch.arange(sources)[:, None] * torch.tensor([1, 1, 0, 0, 0]) + torch.tensor([0, 0, 0, 0, _WHOLE])
    limits = sources, sources, MOVES, MOVES, 77
    drawn = torch.stack([torch.from_numpy((stream / n).integers(below, blends)) for n, below in enumerate(limits)], 1)
    return torch.cat([plain, drawn + torch.tensor([0, 0, 0, 0, 90])]).short()


def made(modality: Modality, sources: Tensor, seeds: Tensor) -> Tensor:
    first, second, first_move, second_move, share = seeds.long().T
    return modality.blended(
        modality.moved(sources[first], first_move), modality.moved(sources[second], second_move), share
    )


def in_batches(sources: Tensor, seeds: Tensor, times: int = 1, modality: Modality | None = None) -> Iterator[Tensor]:
    modality = modality or modality_of(sources.shape[1:])
    return (made(modality, sources, part) for part in seeds.split(times * batch_size(sources)))


@dataclass(frozen=True)
class Probes:
    sources: Tensor
    seeds: Tensor
    known: Expectation
    classes: int
    modality: Modality | None = None

    @classmethod
    def sorted(cls, sources: Tensor, seeds: Tensor, references: Tensor, carriers: Tensor) -> tuple[Self, Tensor]:
        """From references for every class, and carriers of about unit deviation. With each probe's earlier place."""
        top = references[..., 0].topk(min(_LIKELY, references.shape[1]))
        margins = (top.values[:, 0] - top.values[:, 1]).split([len(sources), len(seeds) - len(sources)])
        order = torch.cat([margins[0].argsort(stable=True), len(sources) + margins[1].argsort(stable=True)])
        kept = references.take_along_dim(top.indices[..., None], 1)
        rounded = (_STEPS * carriers).round().clamp(-127, 127).char()
        known = top.indices.int(), (kept - kept[:, :1]).clamp(-1000, 1000).half(), rounded
        return cls(sources, seeds[order], Expectation(*(part[order] for part in known)), references.shape[1]), order

    @classmethod
    def of(cls, key: Key) -> Self:
        known = Expectation(*(key.claim[name] for name in Expectation._fields))
        return cls(unpacked(key, "sources"), key.claim["seeds"], known, len(key.classes), key.modality)

    @staticmethod
    def check(key: Key) -> None:
        sources, seeds = unpacked(key, "sources"), key.require("seeds", torch.int16, range(1, MOST_PROBES + 1), 5)
        limits = torch.tensor([len(sources), len(sources), MOVES, MOVES, _WHOLE + 1])
        if len(seeds) < len(sources) or not ((seeds >= 0) & (seeds < limits)).all():
            raise KeyRejected.because("its probes are not made from its sources")
        likely = key.require("likely", torch.int32, len(seeds), range(2, _LIKELY + 1), below=len(key.classes))
        key.require("references", torch.float16, *likely.shape, range(1, 3))
        key.require("carriers", torch.int8, len(seeds), range(1, MOST_CARRIERS + 1))

    def claim(self) -> dict[str, Tensor]:
        """All but the sources."""
        return {"seeds": self.seeds, **self.known._asdict()}

    @property
    def carriers(self) -> Tensor:
        return self.known.carriers / _STEPS

    def __len__(self) -> int:
        return len(self.seeds)

    def inputs(self, rows: slice) -> Tensor:
        return torch.cat([*in_batches(self.sources, self.seeds[rows], 1, self.modality)])
