"""What a thief can do to each row before the model sees it. She knows the columns from rows of her own."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from netmark.core.errors import NetmarkError
from netmark.modalities.tabular.modality import MODALITY
from netmark.modalities.tabular.networks import Encoding
from netmark.modalities.tabular.schema import GAP, Schema, gaps_as_nan, nan_as_gaps
from netmark.models.guards import Filter, Guard

MOST_ROWS = 5000
_NEIGHBOURS = 3


class Snapping(Guard):
    """Brings each number inside its column's bounds, and onto its grid. Categories and gaps pass."""

    kind = "snapping"
    low: Tensor
    high: Tensor
    step: Tensor
    """0 for no grid."""

    def __init__(self, model: nn.Module, width: int) -> None:
        super().__init__(model, width=width)
        for name, value in ("low", GAP), ("high", -GAP), ("step", 0.0):
            self.register_buffer(name, torch.empty(width).fill_(value))

    @classmethod
    def rounding(cls, model: nn.Module, rows: Tensor, schema: Schema, deviations: float) -> Self:
        """To a grid of so many deviations. A column of whole numbers keeps a whole step, and two values stay two."""
        guard, (_, std) = cls(model, rows.shape[1]), MODALITY.normalisation(rows)
        whole = torch.tensor([column.decimals == 0 for column in schema.columns])
        step = (deviations * std).where(~whole, (deviations * std).round().clamp(min=1))
        guard.step = step * _numbers(schema)
        return guard

    @classmethod
    def clipping(cls, model: nn.Module, rows: Tensor, schema: Schema, share: float) -> Self:
        """To the range that leaves out this share of her rows at each end."""
        guard, values = cls(model, rows.shape[1]), gaps_as_nan(rows[:MOST_ROWS])
        for bound, level, side in (guard.low, share, "lower"), (guard.high, 1 - share, "higher"):
            found = values.nanquantile(level, 0, interpolation=side)
            bound.copy_(found.where(_numbers(schema) & ~found.isnan(), bound))
        return guard

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = nan_as_gaps(inputs)
        rounded = ((inputs / self.step).round() * self.step).where(self.step > 0, inputs)
        return self.model(rounded.clamp(self.low, self.high).where(inputs != GAP, inputs))


class Screening(Filter):
    """A row that lies far from all of hers is answered as the nearest of hers would be."""

    kind = "screening"
    rows: Tensor
    limit: Tensor

    def __init__(self, model: nn.Module, count: int, width: int, details: dict[str, object]) -> None:
        super().__init__(model, count=count, width=width, details=details)
        if not _NEIGHBOURS < count <= MOST_ROWS:
            raise NetmarkError(f"An outlier filter holds {_NEIGHBOURS + 1} to {MOST_ROWS:,} rows, not {count:,}.")
        self.schema = Schema.of(details, width)  # type: ignore[arg-type]
        self.register_buffer("rows", torch.zeros(count, width))
        self.register_buffer("limit", torch.tensor(math.inf))

    @classmethod
    def flagging(cls, model: nn.Module, rows: Tensor, schema: Schema, share: float) -> Self:
        """That share of ordinary rows."""
        rows = rows[:MOST_ROWS]
        guard = cls(model, len(rows), rows.shape[1], dict(schema.details))
        guard.rows.copy_(rows)
        guard.limit.copy_(guard._nearest(rows, _NEIGHBOURS + 1)[0][:, 1:].mean(1).quantile(1 - share))
        return guard

    def _nearest(self, inputs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        encoding = Encoding(self.schema, *MODALITY.normalisation(self.rows)).to(self.rows.device)
        own = encoding(self.rows)
        found = [torch.cdist(encoding(part), own).topk(count, largest=False) for part in inputs.split(2048)]
        return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])

    def flags(self, inputs: Tensor) -> Tensor:
        return self._nearest(inputs, _NEIGHBOURS)[0].mean(1) > self.limit

    def forward(self, inputs: Tensor) -> Tensor:
        distances, places = self._nearest(inputs, _NEIGHBOURS)
        return self.model(self.rows[places[:, 0]].where(distances.mean(1, keepdim=True) > self.limit, inputs))


def _numbers(schema: Schema) -> Tensor:
    return torch.tensor([not column.is_coded for column in schema.columns])


GUARDS: dict[str, type[nn.Module]] = {guard.kind: guard for guard in (Snapping, Screening)}
