"""A table's columns, and the way between its cells and stored rows.

A row is stored as float32: a number as itself, a category as its place in the column's list, and a missing value as
`GAP`, since keys hold only finite numbers.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import AllowInfNan, Field, StrictBool, StrictFloat, StrictInt, StrictStr, ValidationError
from torch import Tensor

from netmark.core.errors import NetmarkError, listed
from netmark.core.labelmap import plain, spelled
from netmark.core.records import Details, Record
from netmark.models.libraries import imported

GAP = -(2.0**100)
OTHER, OTHER_NAME = -1, "other category"
"""Stands for any category that the column does not list."""
MOST_COLUMNS, MOST_CATEGORIES = 20_000, 20_000

Value = StrictBool | StrictInt | Annotated[StrictFloat, AllowInfNan(False)] | StrictStr


def gaps_as_nan(rows: Tensor) -> Tensor:
    return rows.masked_fill(rows == GAP, math.nan)


def nan_as_gaps(rows: Tensor) -> Tensor:
    return rows.masked_fill(rows.isnan(), GAP)


def spelling(value: object) -> str:
    """What two cells share if they mean the same category, as 3 and '3.0' do."""
    text = spelled(str(value))
    return text.lower() if text.lower() in ("true", "false") else text


class Column(Record):
    name: str = ""
    kind: Literal["unknown", "number", "whole", "flag", "text", "category"] = "unknown"
    """A model may know only the name. `category` is pandas' own type, and `text` any other list of values."""
    categories: tuple[Value, ...] = Field((), max_length=MOST_CATEGORIES)
    ordered: bool = False
    decimals: int | None = Field(None, ge=0, le=15)
    """To which a stored number is rounded, so that 0.1 is sent as it was read."""
    gaps: bool = False

    @property
    def is_coded(self) -> bool:
        return self.kind in ("text", "category")

    def codes(self, cells: Iterable[object]) -> list[float]:
        """None is a gap."""
        places = {spelling(value): place for place, value in reversed([*enumerate(self.categories)])}
        exact: dict[object, float] = {None: GAP, **{value: place for place, value in enumerate(self.categories)}}
        return [exact[cell] if cell in exact else places.get(spelling(cell), OTHER) for cell in cells]

    def cells(self, stored: NDArray[np.float32]) -> NDArray[Any]:
        """With NaN for a gap."""
        missing = (stored == GAP) | np.isnan(stored)
        if self.is_coded:
            values = np.array([*self.categories, math.nan, OTHER_NAME], object)
            known = (stored >= 0) & (stored < len(self.categories))
            if not all(isinstance(value, str) for value in self.categories):
                values[-1] = OTHER
            return values[np.where(missing, -2, np.where(known, stored, -1)).astype(int)]
        numbers = np.where(missing, math.nan, stored.astype(np.float64))
        if self.decimals is not None:  # a value with more places than the column had keeps them
            numbers = np.where((rounded := numbers.round(self.decimals)).astype(np.float32) == stored, rounded, numbers)
        if self.kind in ("whole", "flag") and not self.gaps and ((numbers % 1 == 0) & (abs(numbers) < 2**63)).all():
            return numbers.astype(bool if self.kind == "flag" else np.int64)
        return numbers


class Schema(Record):
    columns: tuple[Column, ...] = Field(max_length=MOST_COLUMNS)

    @classmethod
    def of(cls, details: Details, width: int) -> Self:
        """Without details, the columns have no names and are yet to be seen."""
        try:
            schema = cls.model_validate(details if "columns" in details else {"columns": [{}] * width})
        except ValidationError:
            schema = None
        if schema is None or len(schema.columns) != width or (schema.names and len({*schema.names} - {""}) != width):
            raise NetmarkError(f"The description of these {width:,} columns is damaged. Restore its file from a copy.")
        return schema

    @property
    def details(self) -> Details:
        return self.model_dump(mode="json", exclude_defaults=True)

    @property
    def names(self) -> list[str]:
        """Empty for an array."""
        return [column.name for column in self.columns] if any(column.name for column in self.columns) else []

    @property
    def has_codes(self) -> bool:
        return any(column.is_coded for column in self.columns)

    @property
    def has_gaps(self) -> bool:
        return any(column.gaps for column in self.columns)

    def places_in(self, headings: Sequence[str], source: object) -> list[int]:
        """Where each column stands among these. Letter case, spaces and underscores count only if they must."""
        exact, loose = ({key(name): place for place, name in enumerate(headings)} for key in (str, plain))
        loose = loose if len(loose) == len(headings) else {}
        places = {name: exact.get(name, loose.get(plain(name), -1)) for name in self.names}
        if lacking := [name for name, place in places.items() if place < 0]:
            raise NetmarkError(f"{source} lacks the model's columns {listed(lacking)}. Give the table it was made for.")
        return [*places.values()]

    def table(self, rows: Tensor) -> Any:
        """A data frame if the columns have names, and otherwise an array."""
        stored = rows.detach().cpu().numpy()
        cells = [column.cells(stored[:, place]) for place, column in enumerate(self.columns)]
        if not self.names:
            return np.stack(cells, 1, dtype=object if self.has_codes else np.float64)
        pandas, parts = imported("pandas", "tables"), {}
        for column, values in zip(self.columns, cells, strict=True):
            parts[column.name] = values.tolist() if column.is_coded else values
            if column.kind == "category":
                places = pandas.Index(column.categories).get_indexer(values)
                parts[column.name] = pandas.Categorical.from_codes(places, column.categories, column.ordered)
        return pandas.DataFrame(parts)

    def sources_in(self, other: "Schema") -> list[int]:
        """Which of the other's columns each of these is: by name if both have names, and otherwise by place."""
        if self.names and other.names:
            return self.places_in(other.names, "The table")
        if len(self.columns) != len(other.columns):
            raise NetmarkError(
                f"The model takes rows of {len(self.columns):,} values, and these have {len(other.columns):,}. "
                "Give the model and the table that belong together."
            )
        return [*range(len(self.columns))]

    def agrees_with(self, other: "Schema") -> bool:
        """Whether the other's stored rows mean the same here. It may list more categories."""
        if self.sources_in(other) != [*range(len(other.columns))]:
            return False
        pairs = zip(self.columns, other.columns, strict=True)
        return all(
            ours.kind == "unknown"
            or (ours.is_coded == theirs.is_coded and ours.categories == theirs.categories[: len(ours.categories)])
            for ours, theirs in pairs
        )

    def recoded(self, rows: Tensor, other: "Schema") -> Tensor:
        """The other's stored rows, as they are stored here."""
        places = self.sources_in(other)
        stored = rows.detach().cpu().numpy()[:, places]
        for place, (ours, theirs) in enumerate(zip(self.columns, (other.columns[n] for n in places), strict=True)):
            if ours.is_coded or (theirs.is_coded and ours.kind != "unknown"):
                cells = [None if cell != cell else cell for cell in theirs.cells(stored[:, place]).tolist()]
                try:
                    stored[:, place] = ours.codes(cells) if ours.is_coded else [GAP if c is None else c for c in cells]
                except ValueError:
                    raise NetmarkError(f"The model takes numbers under '{ours.name}', and these are not.") from None
        return torch.from_numpy(stored).to(rows.device)
