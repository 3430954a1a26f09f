"""The path, label and split columns of a CSV or TSV file, as people and spreadsheets write it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from netmark.errors import NetmarkError
from netmark.io.datasets.source import IMAGE_FIELDS, LABEL_FIELDS, PICTURE_SUFFIXES, SPLITS, reading

MAX_TABLE_BYTES = 2**30

_DELIMITERS = ",;\t| "
_SAMPLED = 2**16
_PATHS = ("path", "filepath", "imagepath", "imgpath", "filename", "file", "fname", "imagename", *IMAGE_FIELDS)
_LABELS = (*LABEL_FIELDS, "classname", "labelname", "category")
_SPLITS = ("split", "set", "subset", "partition", "dataset", "phase", "usage")
_REMEDY = "Save it as UTF-8 CSV, with one picture in each row under the header path,label."


class Row(NamedTuple):
    line: int
    path: str
    label: str
    split: str | None
    """None if the table has no such column."""


def read_table(file: Path) -> list[Row]:
    lines = _lines(file)
    first = next((index for index, cells in enumerate(lines.values()) if any(map(_is_picture, cells))), None)
    if first is None:
        raise NetmarkError(f"{file} lists no picture files, such as cats/1.jpg. {_REMEDY}")
    numbers = list(lines)
    top = next((n for n in reversed(numbers[:first]) if _is_header(lines[n], lines[numbers[first]])), None)
    header = [] if top is None else list(map(_word, lines[top]))
    start = numbers[first] if top is None else top
    body = {n: cells for n, cells in lines.items() if n >= start and list(map(_word, cells)) != header}

    width = len(header or lines[numbers[first]])
    for number, cells in body.items():
        if any(cells[width:]):
            raise NetmarkError(
                f"Line {number} of {file} has more than {width} cells. Put quotes around any that holds the separator."
            )
    columns = [[cells[index] if index < len(cells) else "" for cells in body.values()] for index in range(width)]
    path, label, split = _roles(header, columns, file)
    return [
        Row(
            n,
            columns[path][i],
            "" if label is None else columns[label][i],
            None if split is None else columns[split][i],
        )
        for i, n in enumerate(body)
    ]


def _lines(file: Path) -> dict[int, list[str]]:
    """The cells of each row that says something, by line number."""
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise NetmarkError(f"{file} is over {MAX_TABLE_BYTES // 2**30} GiB. List fewer pictures.")
    with reading(file, _REMEDY):
        text = file.read_text("utf-8-sig")

        def fit(delimiter: str) -> tuple[int, int]:
            widths = [len(cells) for _, cells in _parsed(text[:_SAMPLED], delimiter) if any(map(_is_picture, cells))]
            # A space parts columns only where every row has one: it may be part of a name in a single column.
            return (0 if delimiter == " " and 1 in widths else sum(width > 1 for width in widths)), len(widths)

        return dict(_parsed(text, max(_DELIMITERS, key=fit), strict=True))


def _parsed(text: str, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    for row in reader:
        cells = [cell.strip() for cell in row]
        is_comment = (
            cells and cells[0].startswith(("#", "```")) and cells[0] != "#" and not any(map(_is_picture, cells))
        )
        if any(cells) and not is_comment:
            yield reader.line_num, cells


def _roles(header: list[str], columns: list[list[str]], file: Path) -> tuple[int, int | None, int | None]:
    """Which columns hold the paths, labels and splits: by their usual names, or else by what they hold."""
    free = [index for index, column in enumerate(columns) if any(column)]

    def choose(role: str, names: Sequence[str], among: Sequence[int], likely: Sequence[int]) -> int | None:
        named = ([index for index in among if header[index : index + 1] == [_word(name)]] for name in names)
        found = next(filter(None, named), likely)
        if len(found) > 1:
            places = " and ".join(str(index + 1) for index in found)
            raise NetmarkError(
                f"Columns {places} of {file} could each be the {role}. Head one, and only one, '{role}'."
            )
        if found:
            free.remove(found[0])
        return found[0] if found else None

    pictures = [index for index in free if any(map(_is_picture, columns[index]))]
    path = choose("path", _PATHS, pictures, pictures)
    assert path is not None
    label = choose("label", _LABELS, free, [])
    splits = [index for index in free if {cell.lower() for cell in columns[index]} & set(SPLITS)]
    if label is None and len(free) == 1:  # 'train' may be a class
        splits = []
    only = [index for index in splits if {cell.lower() for cell in columns[index]} <= {*SPLITS, ""}]
    split = choose("split", _SPLITS, [i for i in free if i in splits or header[i : i + 1] == ["split"]], only)
    if label is None:  # a column whose values all differ identifies the rows
        repeating = [index for index in free if len(set(columns[index])) < len(columns[index])]
        label = choose("label", (), (), repeating or [i for i in free if not columns[i][0].isdecimal()])
    return path, label, split


def _is_header(cells: list[str], row: list[str]) -> bool:
    """A title may use a column's name too, but it fills only one cell."""
    filled, below = (sum(map(bool, part)) for part in (cells, row))
    return filled >= min(2, below) and not set(map(_word, cells)).isdisjoint(map(_word, (*_PATHS, *_LABELS)))


def _is_picture(cell: str) -> bool:
    return cell.lower().endswith(PICTURE_SUFFIXES)


def _word(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower()).removesuffix("s")
