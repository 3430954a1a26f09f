"""Tables of numbers: a pair of arrays, or a CSV file with a header."""

import csv
import os
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from netmark.core import memory
from netmark.core.errors import NetmarkError, Unlabelled, first_line
from netmark.core.labelmap import MAX_CLASSES, natural, require_one_spelling, spelled
from netmark.core.samples import Samples

_LABELS = {"label", "class", "target", "y"}
_NAMES = {"id", "image", "image_id", "img", "file", "filename", "path", "name"}
"""Headings of a column that names files, or that a model must not learn from."""
_UNHEADED = {"", "unnamed: 0"}
"""Such a column holds pandas' row numbers, or follows a trailing separator."""
_NUMERAL = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_REMEDY = "Give a header, numbers in every cell, and one column headed label, class, target or y."


def is_table(source: object) -> bool:
    if isinstance(source, tuple):
        return len(source) == 2 and getattr(source[0], "ndim", None) == 2
    if isinstance(source, np.ndarray | Tensor):
        return source.ndim == 2
    file = Path(source).expanduser() if isinstance(source, str | os.PathLike) else Path()
    if file.suffix.lower() not in (".csv", ".tsv") or not os.path.isfile(file):  # noqa: PTH113  # it never raises
        return False
    try:
        header, body = _rows(file, 2**16)
    except (ValueError, csv.Error):
        return False
    whole = [cells for _, cells in body[:20] if len(cells) == len(header)]
    numerals = [{cells[place] for cells in whole if _NUMERAL.fullmatch(cells[place])} for place in _features(header)]
    # A list of pictures may be all numbers too: a name, and then a label or a column of 0 and 1 for each class.
    measured = all(numerals) and any({*map(spelled, column)} - {"0", "1"} for column in numerals[1:])
    return measured and _NAMES.isdisjoint(header) and not _LABELS.isdisjoint(header)


def read(source: object) -> tuple[Tensor, list[str] | None]:
    """The rows as float32, and their labels as text if there are any."""
    name = source if isinstance(source, str | os.PathLike) else "the table"
    try:
        if isinstance(source, str | os.PathLike):
            file = Path(source).expanduser()
            memory.check(30 * file.stat().st_size, file, "Give fewer rows, or pass arrays in Python.")
            values, labels = _parsed(*_rows(file), file)
        else:
            values, given = source if isinstance(source, tuple) else (source, None)
            labels = None if given is None else [spelled(str(each)) for each in np.asarray(given).reshape(len(values))]
        rows = torch.tensor(np.asarray(values, np.float32))
        if rows.ndim != 2 or not rows.numel() or not rows.isfinite().all():
            raise ValueError("it must have rows of finite numbers, with none missing")
    except NetmarkError:
        raise
    except (ValueError, TypeError, OSError, csv.Error) as error:
        raise NetmarkError(f"Cannot read {name}: {first_line(error)}. {_REMEDY}") from None
    return rows, labels


def labelled(rows: Tensor, labels: list[str] | None) -> tuple[Samples, list[str]]:
    if labels is None:
        raise Unlabelled(f"The table has no labels. {_REMEDY}")
    classes = sorted(set(labels), key=natural)
    if not 2 <= len(classes) <= min(MAX_CLASSES, len(rows) // 2):
        raise NetmarkError(f"The table has {len(classes):,} classes in {len(rows):,} rows. {_REMEDY}")
    index = {name: number for number, name in enumerate(classes)}
    return Samples(rows, torch.tensor([index[label] for label in labels])), classes


def _rows(file: Path, most: int = -1) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header and the numbered lines below it. A title or an empty row has under two cells, and is left out."""
    with file.open(encoding="utf-8-sig", newline="") as stream:
        lines = stream.readlines(most)
    reader = csv.reader(lines, delimiter=max(";\t,", key="".join(lines[:8]).count), skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if sum(map(bool, row)) > 1]
    return [cell.lower().lstrip("# ") for _, cells in rows[:1] for cell in cells], rows[1:]


def _features(header: list[str]) -> list[int]:
    return [place for place, heading in enumerate(header) if heading not in _LABELS | _UNHEADED]


def _parsed(
    header: list[str], body: list[tuple[int, list[str]]], file: Path
) -> tuple[list[list[float]], list[str] | None]:
    places, features = [place for place, heading in enumerate(header) if heading in _LABELS], _features(header)
    if len(places) > 1:
        raise ValueError(f"both '{header[places[0]]}' and '{header[places[1]]}' could be the label")
    values = []
    for number, cells in body:
        try:
            if len(cells) != len(header) or not all(cells[place] for place in features + places):
                raise ValueError(f"it does not fill the header's {len(header)} columns")
            values.append([float(cells[place]) for place in features])
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    labels = {number: spelled(cells[place]) for number, cells in body for place in places}
    require_one_spelling(labels.items(), file)
    return values, list(labels.values()) or None
