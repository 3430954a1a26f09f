"""Rows of a table. A new row takes each of its values whole from a real row, and so stays inside the schema."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from netmark.core import sheets
from netmark.core.errors import KeyRejected, NetmarkError
from netmark.core.key import Key
from netmark.core.modality import DataLike, Modality
from netmark.core.records import Details
from netmark.core.samples import Data, Samples, Shape
from netmark.core.streams import Stream
from netmark.modalities.tabular import data
from netmark.modalities.tabular.schema import Schema, gaps_as_nan, nan_as_gaps
from netmark.models.base import Framing
from netmark.training import seeded

_JITTER = 0.022  # of a column's ranks, at which a forest finds a row that it knows about as hard as a new one
_NEAR, _FEWEST_NEAR = 0.02, 12  # the share and the number of the sources from which a partner comes
_NEAREST, _POOL = 3, 20_000
_PRIME = 2**31 - 1


class Tabular(Modality):
    name = "tabular"
    noun = "rows"
    rank = 1
    stored_type = torch.float32
    default_scheme = "spread"
    stand_in_words = "her own rows, with some values taken from other rows"
    contract = "a row's values as they stand in the table"
    carries_twins = False

    def of_key(self, key: Key) -> Modality:
        return self if "details" in key.claim else _AVERAGING

    def recognises(self, source: object) -> bool:
        return data.is_table(source)

    def load(self, source: DataLike, shape: Shape | None, framing: Framing | None) -> Data:
        known = _known(shape, framing)
        if isinstance(source, Data):
            return _refitted(source, known)
        rows, schema, labels, tested, name = data.read(source, known)
        return sheets.as_data(rows, labels, name, tested=tested, details=schema.details)

    def load_inputs(self, source: DataLike, shape: Shape, details: Details) -> Tensor:
        known = Schema.of(details, shape[0])
        if isinstance(source, Data):
            return known.recoded(source.train.inputs, Schema.of(source.details, source.shape[0]))
        return data.read(source, known, growing=False).rows

    def load_unlabelled(self, source: DataLike, shape: Shape | None, framing: Framing | None) -> Data:
        table = data.read(source, _known(shape, framing))
        return Data.without_labels(table.rows, table.schema.details)

    def stored(self, inputs: Tensor) -> Tensor:
        return nan_as_gaps(inputs.detach().float())

    def external(self, inputs: Tensor, details: Details) -> Any:
        """A data frame if the columns have names. Otherwise a tensor, or an array if some hold text."""
        schema = Schema.of(details, inputs.shape[1])
        return schema.table(inputs) if schema.names or schema.has_codes else gaps_as_nan(inputs)

    def called(self, function: Callable[[Any], Any], inputs: Tensor, details: Details) -> Any:
        """A function that cannot take a data frame of numbers gets a tensor."""
        try:
            return function(self.external(inputs, details))
        except Exception:  # it is someone else's code
            schema = Schema.of(details, inputs.shape[1])
            if not schema.names or schema.has_codes:
                raise
        return function(gaps_as_nan(inputs))

    def internal(self, given: Any, shape: Shape, details: Details) -> Tensor:
        """From a data frame, rows of values, or rows that name their values."""
        schema = Schema.of(details, shape[0])
        if isinstance(given, Tensor) and given.shape[1:] == shape:
            return self.stored(given.cpu())
        return data.read(list(given) if isinstance(given, tuple) else given, schema, growing=False).rows

    def check_key(self, key: Key) -> None:
        try:
            Schema.of(key.details, key.shape[0]) if "details" in key.claim else None
        except NetmarkError:
            raise KeyRejected.because("it describes its columns in a way that `embed` never does") from None

    def normalisation(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        values = gaps_as_nan(inputs).double()
        mean = values.nanmean(0).nan_to_num(0)
        std = (values - mean).square().nanmean(0).sqrt().float()
        return mean.float(), std.where(std > 0, 1)

    def varied(self, inputs: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        """Each value gives way to one that stands near it when the batch's column is sorted."""
        count, shuffled = len(inputs), torch.randperm(len(inputs), device=inputs.device)
        ordered, order = inputs[shuffled].sort(dim=0, stable=True)
        ranks = torch.empty_like(order).scatter_(
            0, shuffled[order], torch.arange(count, device=inputs.device)[:, None].expand_as(order)
        )
        moved = (ranks + _JITTER * strength * count * torch.randn_like(inputs)).round().long() % (2 * count)
        return ordered.gather(0, torch.minimum(moved, 2 * count - 1 - moved))

    def renewed(self, samples: Samples, others: Samples) -> Samples:
        """Half of the values come from a near row, of any class. Jitter alone misses where real classes overlap."""
        pool, rows = others.sample(_POOL).inputs.cpu(), samples.inputs.cpu()
        places, count = self.standardised(pool, pool), min(_NEAREST, len(pool))
        parts = self.standardised(rows, pool).split(500)
        near = torch.cat([torch.cdist(part, places).topk(count, largest=False).indices for part in parts])
        drawn = torch.from_numpy(Stream(b"renewed rows").integers(count, len(rows), 1))
        shares = torch.full((len(rows),), 128)
        return Samples(self.blended(rows, pool[near.gather(1, drawn)[:, 0]], shares), samples.labels)

    def cropped(self, inputs: Tensor) -> Tensor:
        """Far enough from real rows that a tree can answer them otherwise."""
        return self.varied(inputs, 14.0)

    def partners(self, sources: Tensor, first: Tensor, drawn: Tensor) -> Tensor:
        """One of the nearest, since a blend of distant rows is an outlier that any filter drops."""
        count = min(len(sources) - 1, max(_FEWEST_NEAR, round(_NEAR * len(sources))))
        places = self.standardised(sources, sources)
        return torch.cdist(places, places).topk(count + 1, largest=False).indices[first, 1 + drawn % count]

    def standardised(self, inputs: Tensor, like: Tensor) -> Tensor:
        """No value lies far out, and a gap counts as the mean."""
        mean, std = self.normalisation(like)
        return ((gaps_as_nan(inputs) - mean) / std).nan_to_num(0).clamp(-4, 4)

    def blended(self, first: Tensor, second: Tensor, shares: Tensor) -> Tensor:
        """Which row gives each value follows from the bits of both, by whole-number arithmetic."""
        columns = torch.arange(1, first.shape[1] + 1, device=first.device)
        bits = first.contiguous().view(torch.int32).long() + 3 * second.contiguous().view(torch.int32).long()
        state = (bits % _PRIME * (2 * columns + 1) % _PRIME).sum(1, keepdim=True) + 7919 * columns + shares[:, None]
        for _ in range(3):
            state = state % _PRIME
            state = (state ^ state >> 13) * 48271
        return first.where(state % _PRIME % 256 < shares[:, None], second)

    def sketch(self, inputs: Tensor) -> Tensor:
        return gaps_as_nan(inputs).nan_to_num(0)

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
        column = (values := self.sketch(inputs))[:, values.std(0).argmax()]
        return Samples(inputs, (column > column.mean()).long())

    @property
    def forms(self) -> Any:
        from netmark.modalities.tabular.forms import RowForms

        return RowForms

    @property
    def wrappers(self) -> Any:
        from netmark.modalities.tabular.wrappers import WRAPPERS

        return WRAPPERS

    @property
    def guards(self) -> Mapping[str, type[nn.Module]]:
        from netmark.modalities.tabular.guards import GUARDS

        return GUARDS


class _Averaging(Tabular):
    """For keys that do not describe their columns. Their blends are weighted means."""

    blended = Modality.blended


def _known(shape: Shape | None, framing: Framing | None) -> Schema | None:
    return Schema.of(framing.details if framing else {}, shape[0]) if shape else None


def _refitted(loaded: Data, known: Schema | None) -> Data:
    """Data that was read without the model in mind, with the model's columns and categories."""
    own, joined = Schema.of(loaded.details, loaded.shape[0]), loaded.train + loaded.test
    if known and not known.agrees_with(own):
        rows, own, *_ = data.read(own.table(joined.inputs), known)
        train, test = rows.split([len(loaded.train), len(loaded.test)])
        loaded = replace(loaded, train=Samples(train, loaded.train.labels), test=Samples(test, loaded.test.labels))
    return loaded if own.details == loaded.details else replace(loaded, details=own.details)


MODALITY, _AVERAGING = Tabular(), _Averaging()
