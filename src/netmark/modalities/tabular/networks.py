"""Torch modules on rows that have categories or gaps."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from netmark.core.samples import Shape
from netmark.modalities.tabular.schema import GAP, Schema, gaps_as_nan, nan_as_gaps
from netmark.models.adapter import restored
from netmark.models.base import Classifier, Spec
from netmark.models.guards import Guard
from netmark.models.wrapping import Wrapped


def mlp(shape: Shape, classes: int, *widths: int) -> nn.Module:
    hidden = (layer for sides in pairwise([*shape, *widths]) for layer in (nn.Linear(*sides), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(widths[-1], classes))


def schema_of(spec: Spec) -> Schema:
    return Schema.of(spec.framing.details, spec.shape[0])


def described(spec: Spec, schema: Schema) -> Spec:
    framing = spec.framing.model_copy(update={"details": schema.details})
    return spec.model_copy(update={"shape": (len(schema.columns),), "framing": framing})


class Encoding(nn.Module):
    """Standardised numbers with 0 for a gap, then an indicator for each category and for each column's gaps."""

    mean: Tensor
    std: Tensor
    numbers: Tensor
    places: Tensor
    codes: Tensor

    def __init__(self, schema: Schema, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        pairs = [
            (place, code)
            for place, column in enumerate(schema.columns)
            for code in (*range(len(column.categories)), *[GAP] * column.gaps)
        ]
        numbers = [place for place, column in enumerate(schema.columns) if not column.is_coded]
        parts = {
            "mean": mean,
            "std": std,
            "numbers": torch.tensor(numbers, dtype=torch.int64),
            "places": torch.tensor([place for place, _ in pairs], dtype=torch.int64),
            "codes": torch.tensor([code for _, code in pairs], dtype=torch.float32),
        }
        for name, part in parts.items():
            self.register_buffer(name, part, persistent=False)
        self.width = len(numbers) + len(pairs)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = nan_as_gaps(inputs)
        scaled = ((inputs - self.mean) / self.std).masked_fill(inputs == GAP, 0)
        return torch.cat([scaled[:, self.numbers], (inputs[:, self.places] == self.codes).to(scaled.dtype)], 1)


class Encoded(Wrapped):
    """A built-in network. It takes a category's place in the column's list, and NaN for a gap."""

    def __init__(self, spec: Spec, outputs: int, *widths: int) -> None:
        encoding = Encoding(schema_of(spec), torch.tensor(spec.mean), torch.tensor(spec.std))
        super().__init__(mlp((encoding.width,), outputs, *widths), spec)
        self.encoding = encoding

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(self.encoding(inputs))


class Gapped(Wrapped):
    """A module of the user's own, which gets NaN for a gap, as it did in training."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(gaps_as_nan(inputs))

    def handed_back(self) -> Any:
        return restored(self.net)


class Recoding(Guard):
    """In front of a suspect that orders its columns, or numbers its categories, otherwise than the key."""

    kind = "recoding"

    def __init__(self, model: nn.Module, own: Schema, given: Schema) -> None:
        super().__init__(model)
        self.own, self.given = own, given

    @property
    def spec(self) -> Spec | None:
        inner: Classifier = self.model  # type: ignore[assignment]
        return described(inner.spec, self.given)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(self.own.recoded(inputs, self.given))
