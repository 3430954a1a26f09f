"""From a sheet's cells to stored numbers, learning on the way what kind each column is."""

import math
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from netmark.core.errors import NetmarkError
from netmark.core.sheets import GAPS, Sheet
from netmark.modalities.tabular.schema import GAP, MOST_CATEGORIES, MOST_COLUMNS, OTHER, Column, Schema, spelling

_STYLES = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{group} \xa0\u202f]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)?",
        re.IGNORECASE,
    )
    for mark, group in (".,", ",.")
}
"""Numerals, by their decimal mark."""
_FLAGS = {"true": 1.0, "false": 0.0}
_MOSTLY = 0.8


def is_numeral(cell: str) -> bool:
    return any(style.fullmatch(cell) for style in _STYLES.values())


def stored(sheet: Sheet, known: Sequence[Column], growing: bool = True) -> tuple[Tensor, Schema]:
    """The sheet's columns are the `known` ones, in order. Unless `growing`, a new category is stored as `OTHER`."""
    if not 0 < len(known) <= MOST_COLUMNS:
        raise NetmarkError(f"{sheet.name} has {len(known):,} columns beside the label. Give 1 to {MOST_COLUMNS:,}.")
    reader = _Reader(sheet, growing)
    read = [reader.column(heading, column) for heading, column in zip(sheet.columns, known, strict=True)]
    return torch.from_numpy(np.stack([values for values, _ in read], 1)), Schema(columns=[each for _, each in read])


class _Reader:
    def __init__(self, sheet: Sheet, growing: bool) -> None:
        self.sheet, self.growing = sheet, growing
        self.is_written = sheet.unit == "line"
        """Whether it is a file of text, where a string may spell a number or a gap."""
        columns = sheet.columns.values() if self.is_written else ()
        distinct = ({cell for cell in cells if isinstance(cell, str)} - GAPS for cells in columns)
        numerals = {cell for cells in distinct if all(map(is_numeral, cells)) for cell in cells}
        only = {mark for mark, other in (".,", ",.") if not all(map(_STYLES[other].fullmatch, numerals))}
        # What 1,234 and 1.234 mean is shown by the file's other numbers, or by its having no comma in any.
        self.mark = min(only) if len(only) == 1 else None if any("," in cell for cell in numerals) else "."

    def column(self, heading: str, known: Column) -> tuple[NDArray[np.float32], Column]:
        cells: Any = self.sheet.columns[heading]
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf" and not known.is_coded:
            kind = {"b": "flag", "f": "number"}.get(cells.dtype.kind, "whole")
            return self._numbers(heading, cells.astype(np.float64), known, kind)
        cells = cells.tolist() if isinstance(cells, np.ndarray) else cells
        try:
            distinct = [cell for cell in dict.fromkeys(cells) if not self._is_gap(cell)]
        except TypeError:
            row = next(row for row, cell in enumerate(cells) if not isinstance(cell, str | Real | None))
            raise self._fault(heading, row, "Give one number or category in each cell.") from None
        if not known.is_coded:
            numbers = {cell: self._number(heading, cell) for cell in distinct if cell != "?"}
            strays = [cell for cell, number in numbers.items() if number is None]
            if not strays:
                values = np.array([numbers.get(cell, math.nan) for cell in cells], np.float64)
                return self._numbers(heading, values, known, _kind(numbers))
            if known.kind != "unknown" or not self.growing or len(strays) < (1 - _MOSTLY) * len(numbers):
                remedy = "The column holds numbers. Write one there, or leave the cell empty."
                raise self._fault(heading, cells.index(strays[0]), remedy)
        return self._codes(heading, cells, distinct, known)

    def _is_gap(self, cell: object) -> bool:
        """As pandas reads a file, since the model was probably fitted on that: '?' may be a category."""
        return cell is None or cell != cell or (self.is_written and cell != "?" and cell in (*GAPS, "None"))

    def _number(self, heading: str, cell: Any) -> float | None:
        if not (self.is_written and isinstance(cell, str)):
            return float(cell) if hasattr(cell, "__float__") else None
        if cell.lower().lstrip("+-") in ("inf", "infinity"):
            return math.inf
        readings = {
            mark: float(re.sub(r"[^-+\deE" + mark + "]", "", cell).replace(",", "."))
            for mark, style in _STYLES.items()
            if style.fullmatch(cell)
        }
        if len({*readings.values()}) > 1 and self.mark is None:
            remedy = "It could have a decimal mark or a separator of thousands. Write numbers as 1234.5 throughout."
            raise self._fault(heading, self.sheet.columns[heading].index(cell), remedy)
        return readings.get(self.mark or "", next(iter(readings.values()), _FLAGS.get(cell.lower())))

    def _numbers(
        self, heading: str, values: NDArray[np.float64], known: Column, kind: str
    ) -> tuple[NDArray[np.float32], Column]:
        if (huge := abs(values) >= -GAP).any():
            raise self._fault(heading, int(huge.argmax()), "Give numbers under 1e30, or leave the cell empty.")
        missing = np.isnan(values)
        if known.kind == "unknown":
            given = values[~missing]
            decimals = next((places for places in range(10) if (given.round(places) == given).all()), None)
            known = known.model_copy(update={"kind": kind, "decimals": decimals})
        found = known.model_copy(update={"gaps": known.gaps or bool(missing.any())})
        return np.where(missing, GAP, values).astype(np.float32), found

    def _codes(
        self, heading: str, cells: list[Any], distinct: list[Any], known: Column
    ) -> tuple[NDArray[np.float32], Column]:
        if odd := [
            cell for cell in distinct if not isinstance(cell, str | bool | int | float) or cell in (math.inf, -math.inf)
        ]:
            remedy = "Give numbers or text, and turn dates and other values into those before the model."
            raise self._fault(heading, cells.index(odd[0]), remedy)
        fresh = [cell for cell, code in zip(distinct, known.codes(distinct), strict=True) if code == OTHER]
        fresh = sorted(fresh if self.sheet.typed else {spelling(cell): cell for cell in fresh}.values(), key=str)
        if not self.sheet.typed and known.categories and not any(isinstance(each, str) for each in known.categories):
            fresh = [
                int(n) if n.is_integer() else n for cell in fresh if (n := self._number(heading, cell)) is not None
            ]
        if len(categories := (*known.categories, *(fresh if self.growing else ()))) > MOST_CATEGORIES:
            raise NetmarkError(
                f"{self.sheet.name} has {len(categories):,} different values under '{heading}', and a column may have "
                f"{MOST_CATEGORIES:,} categories. Leave out columns that only identify a row."
            )
        found = known.model_copy(update={"kind": known.kind if known.is_coded else "text", "categories": categories})
        codes = dict(zip(distinct, found.codes(distinct), strict=True))
        values = np.array([codes.get(cell, GAP) for cell in cells], np.float32)
        return values, found.model_copy(update={"gaps": known.gaps or bool((values == GAP).any())})

    def _fault(self, heading: str, row: int, remedy: str) -> NetmarkError:
        cell = str(self.sheet.columns[heading][row])
        return NetmarkError(f"{self.sheet.where(row)} has {cell!r:.60} under '{heading}'. {remedy}")


def _kind(numbers: dict[Any, float | None]) -> str:
    """As pandas would type the column."""
    if numbers and all(str(cell).lower() in _FLAGS for cell in numbers):
        return "flag"
    wholes = (number is not None and number % 1 == 0 and "." not in str(cell) for cell, number in numbers.items())
    return "whole" if all(wholes) else "number"
