"""Tables: files, data frames and arrays, with their columns matched to a model's."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from netmark.core import sheets
from netmark.core.errors import NetmarkError, first_line, listed
from netmark.core.listing import Finder
from netmark.core.sheets import GAPS, LABELS, Sheet, word
from netmark.modalities.tabular.cells import is_numeral, stored
from netmark.modalities.tabular.schema import Column, Schema, spelling

_IDS = {"id", "name", "rowid", "index"}
_FILES = {"image", "imageid", "img", "file", "filename", "path", "audio"}
_TEXTS = {"text", "sentence", "review", "comment", "message", "tweet", "content", "question", "query", "utterance"}
_FILE_NAME = re.compile(r".+\.(jpe?g|png|bmp|gif|webp|tiff?|p[gp]m|avif|wav|flac|mp3|ogg|opus|m4a)", re.IGNORECASE)
_PEEKED = 200
_REMEDY = "Give a CSV, TSV, JSON Lines or Parquet file, a data frame, or a pair of a table and its labels."


class Table(NamedTuple):
    rows: Tensor
    schema: Schema
    labels: list[str] | None
    tested: list[bool] | None
    name: str


def is_table(source: object) -> bool:
    """A sheet is one unless it lists files or sentences, whatever else it says of those."""
    if isinstance(source, tuple):
        return len(source) == 2 and (getattr(source[0], "ndim", None) == 2 or _is_nested(source[0]))
    if isinstance(source, np.ndarray | Tensor):
        return source.ndim == 2
    sheet = _in_memory(cast(Any, source).head(_PEEKED))[0] if _is_frame(source) else sheets.peek(source)
    if sheet is None or any(isinstance(cells[0], dict | list | bytes) for cells in sheet.columns.values()):
        return False
    values = {word(name): {*map(str, cells[:_PEEKED])} - GAPS - {"None"} for name, cells in sheet.columns.items()}
    if values.keys() & _FILES or any(_FILE_NAME.fullmatch(cell) for column in values.values() for cell in column):
        return False
    if not all(is_numeral(cell) for name in values.keys() & _TEXTS for cell in values[name]):
        return False
    prose = {name for name, column in values.items() if _is_prose(column, min(len(sheet), _PEEKED))}
    labels, ids = values.keys() & {*map(word, LABELS)}, values.keys() & _IDS
    rest = [values[name] for name in values.keys() - prose - labels - ids - {"split"}]
    if labels and not prose and not ids:
        return len(rest) >= 2
    # A list of pictures may be all numbers too: a name, and then a label or a column of 0 and 1 for each class.
    measured = [column for column in rest if not {*map(spelling, column)} <= {"0", "1", "true", "false"}]
    return len(measured) >= 3 and not any(_names_pictures(source, values[name]) for name in ids)


def _is_prose(column: set[str], rows: int) -> bool:
    return 2 * len(column) > rows and sum(len(cell.split()) for cell in column) >= 2.5 * len(column)


def _names_pictures(source: object, names: set[str]) -> bool:
    from netmark.modalities.image.data.source import PICTURES

    file = sheets.file_of(source)
    return file is not None and 2 * sum(map(Finder(file, PICTURES).knows, names)) > len(names)


def _is_frame(source: object) -> bool:
    return hasattr(source, "iloc") and getattr(source, "ndim", None) == 2


def _is_nested(source: object) -> bool:
    """Whether it is rows of numbers, as lists."""
    first = source[0] if isinstance(source, list) and source else None
    return isinstance(first, list | tuple) and all(isinstance(cell, int | float | None) for cell in first)


def read(source: object, known: Schema | None = None, *, growing: bool = True) -> Table:
    """With the columns of a model, if it is `known`. Unless `growing`, it is only rows to ask that model about."""
    labels, kinds, tested = None, dict[str, Column](), None
    if isinstance(source, str | os.PathLike):
        if (file := sheets.file_of(source)) is None:
            raise NetmarkError(f"There is no table at {source}. {_REMEDY}")
        sheet = sheets.read(file, known.names if known else ())
    elif isinstance(source, tuple) and len(source) == 2:
        sheet, kinds = _in_memory(source[0])
        labels = _labels(source[1], len(sheet))
    else:
        sheet, kinds = _in_memory(source)
    by_name = known is not None and bool(known.names) and sheet.headed
    wanted = [[*sheet.columns][n] for n in known.places_in([*sheet.columns], sheet.name)] if known and by_name else []
    if (
        not sheet.headed
        and isinstance(source, str | os.PathLike)
        and len(sheet.columns) != len(known.columns if known else ())
    ):
        raise NetmarkError(f"{sheet.name} has no header. Add one, and head the column of classes 'label'.")
    spare = sheet.without(*wanted)
    if sheet.headed and not isinstance(source, tuple):
        split, tested = spare.split()
        spare = spare.without(split)
        label = spare.find(LABELS) or (_only_other(spare) if by_name else None)
        labels, spare = spare.labels(label) if growing else None, spare.without(label)
    if not by_name:
        wanted = [*spare.columns]
        if len(wanted) != len(known.columns if known else ()) and not isinstance(source, tuple):
            wanted = [name for name in wanted if word(name) != "id"]
        if known and len(wanted) != len(known.columns):
            raise NetmarkError(
                f"The model takes rows of {len(known.columns):,} values, and {sheet.name} has {len(wanted):,} columns "
                f"({listed(wanted)}). Give just the model's columns, in its order, and one headed label."
            )
    columns = []
    for heading, column in zip(wanted, known.columns if known else [Column()] * len(wanted), strict=True):
        name = column.name or (heading if sheet.headed else "")
        typed = kinds.get(heading, column) if column.kind == "unknown" else column
        columns.append(typed.model_copy(update={"name": name}))
    chosen = replace(sheet, columns={heading: sheet.columns[heading] for heading in wanted})
    name = Path(source).name if isinstance(source, str | os.PathLike) else "data"
    return Table(*stored(chosen, columns, growing), labels, tested, name)


def _only_other(spare: Sheet) -> str | None:
    """The one column that the model does not take is the label, unless its values hardly repeat."""
    repeating = [heading for heading in spare.columns if 2 * len({*spare.texts(heading)}) <= len(spare)]
    return repeating[0] if len(repeating) == 1 else None


def _in_memory(table: Any) -> tuple[Sheet, dict[str, Column]]:
    """With the columns that are of pandas' categorical type."""
    kinds, columns, headed = {}, dict[str, Any](), False
    try:
        if _is_frame(table):
            headed = all(isinstance(name, str) and name for name in table.columns)
            for heading, series in table.items():
                is_plain = isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf"
                columns[str(heading)] = (
                    series.to_numpy() if is_plain else series.astype(object).where(series.notna(), None).tolist()
                )
                if series.dtype.name == "category":
                    listing = series.cat.categories.tolist()
                    kinds[str(heading)] = Column(kind="category", categories=listing, ordered=series.cat.ordered)
            if len(columns) < table.shape[1]:
                raise ValueError("two of its columns have one name")
        elif isinstance(table, Sequence) and table and isinstance(table[0], Mapping):
            headings = dict.fromkeys(name for row in table for name in row)
            columns, headed = {name: [row.get(name) for row in table] for name in headings}, True
        else:
            given = table.detach().cpu() if isinstance(table, Tensor) else table
            if (values := np.asarray(given, object if isinstance(given, Sequence) else None)).ndim != 2:
                raise ValueError("it must have rows of one length")
            columns = {f"column {place + 1}": column for place, column in enumerate(values.T)}
        if not len(table):
            raise ValueError("it has no rows")
    except (ValueError, TypeError, AttributeError) as error:
        raise NetmarkError(f"Cannot read the table: {first_line(error)}. {_REMEDY}") from None
    return Sheet("the table", columns, range(1, len(table) + 1), typed=True, headed=headed, unit="row"), kinds


def _labels(given: Any, count: int) -> list[str] | None:
    values = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
    if values.shape not in ((count,), (count, 1)):
        raise NetmarkError(f"The table has {count:,} rows, and labels of shape {values.shape}. Give one for each row.")
    return Sheet("the table", {"": values.ravel().tolist()}, range(1, count + 1), typed=True, unit="row").labels("")
