"""Rows of numbers, stored and fed as float32. New rows take each value from a real row, so they stay in the schema."""

import os
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from netmark.core.errors import NetmarkError
from netmark.core.key import Key
from netmark.core.modality import DataLike, Modality
from netmark.core.records import Details
from netmark.core.samples import Data, Samples, Shape
from netmark.core.streams import Stream
from netmark.modalities.tabular import data
from netmark.models.base import Framing
from netmark.training import seeded


class Tabular(Modality):
    name = "tabular"
    noun = "rows"
    rank = 1
    stored_type = torch.float32
    default_scheme = "abstract"
    stand_in_words = "her own rows, with some values taken from other rows"
    contract = "a row's values as they stand in the table"

    def recognises(self, source: object) -> bool:
        return data.is_table(source)

    def load(self, source: DataLike, shape: Shape | None, framing: Framing | None) -> Data:
        if isinstance(source, Data):
            return source
        name = Path(source).name if isinstance(source, str | os.PathLike) else "data"
        return Data.holding_out(*data.labelled(*data.read(source)), name)

    def load_inputs(self, source: DataLike, shape: Shape, details: Details) -> Tensor:
        rows = source.train.inputs if isinstance(source, Data) else data.read(source)[0]
        if rows.shape[1:] != shape:
            raise NetmarkError(f"The model takes rows of {shape[0]} values. Give a table with those columns.")
        return rows

    def load_unlabelled(self, source: DataLike, shape: Shape | None, framing: Framing | None) -> Data:
        return Data.without_labels(data.read(source)[0])

    def stored(self, inputs: Tensor) -> Tensor:
        return inputs.detach().float()

    def normalisation(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        std, mean = torch.std_mean(inputs, 0)
        return mean, std.where(std > 0, 1)

    def varied(self, inputs: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        others = inputs.gather(0, torch.randint(len(inputs), inputs.shape, device=inputs.device))
        return inputs.lerp(others, (0.25 * strength * torch.rand_like(inputs)).clamp(max=1))

    def made_up(self, stream: Stream, count: int, key: Key) -> Tensor:
        rows = key.claim["ordinary"]
        return rows.gather(0, torch.from_numpy(stream.integers(len(rows), count, *key.shape)))

    def stand_in(self, own: Samples) -> Tensor:
        with seeded(0):
            rows = own.inputs[torch.randint(len(own), (min(12 * len(own), 60_000),))]
            others = own.inputs.gather(0, torch.randint(len(own), rows.shape))
            return rows.where(torch.rand_like(rows) > torch.rand(len(rows), 1) / 2, others)

    def pretext(self, inputs: Tensor, classes: int) -> Samples:
        """Telling whether a row's value in the most varied column is above the mean."""
        column = inputs[:, inputs.std(0).argmax()]
        return Samples(inputs, (column > column.mean()).long())


def mlp(shape: Shape, classes: int, *widths: int) -> nn.Module:
    hidden = (layer for sides in pairwise([*shape, *widths]) for layer in (nn.Linear(*sides), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(widths[-1], classes))


MODALITY = Tabular()
