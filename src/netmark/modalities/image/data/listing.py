"""A table that lists pictures and their labels."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from netmark.core.errors import NetmarkError, listed
from netmark.core.labelmap import plain, require_one_spelling, spelled
from netmark.core.listing import Finder, Row, located
from netmark.core.sources import SPLITS, TEST_SPLITS, TRAIN_SPLITS, reading
from netmark.modalities.image.data.columns import LABELS, PATHS, Columns, flag, is_flags, word
from netmark.modalities.image.data.source import PICTURE_SUFFIXES, PICTURES, Picture, RawData, Split

_GAPS = {"", "-1", "NA", "N/A", "#N/A", "nan", "NaN", "NULL", "null"}
"""What people, R, pandas and Excel write where there is no label."""
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|(-?\d[\d.]*)""")
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})[\s,]*+)*+\]")
"""A list of names or numbers, as Python, NumPy and JSON write it."""


def read_listing(file: Path) -> RawData:
    splits: dict[str, dict[Path, Row]] = {}
    finder = Finder(file, PICTURES)
    rows, columns = read_table(file, finder.knows)
    found = located([_tidied(row, file) for row in rows], finder)
    for path, row in found.items():
        splits.setdefault(row.split, {})[path] = row
    if "train" not in splits:
        raise NetmarkError(f"No row of {file} is in the split 'train'. Add some, or remove the split column.")
    require_one_spelling(((row.line, row.label) for row in splits["train"].values()), file)
    tests = (_split(splits[name], file) for name in TEST_SPLITS if name in splits)
    test = next((split for split in tests if split.labels is not None), None)
    used = {row.label for row in found.values()} - _GAPS
    classes = [name for name in dict.fromkeys(map(spelled, columns)) if name in used]
    return RawData(_split(splits["train"], file), test, classes, resizable=True)


def _tidied(row: Row, file: Path) -> Row:
    split = plain(row.split)
    if split not in SPLITS:
        raise NetmarkError(f"Line {row.line} of {file} has the split '{row.split}'. Write train, val or test.")
    label = _only_item(row, file) if _LIST.fullmatch(row.label) else row.label
    return row._replace(label=spelled(label), split="train" if split in TRAIN_SPLITS else split)


def _only_item(row: Row, file: Path) -> str:
    """The class in ['cat'], or in the one-hot [0, 1, 0]."""
    items = ["".join(groups) for groups in _ITEM.findall(row.label)]
    if len(items) > 1 and is_flags(items):
        items = [str(index) for index, item in enumerate(items) if flag(item)]
    if len(items) > 1:
        raise NetmarkError(f"Line {row.line} of {file} has several classes ({listed(items)}). Give each picture one.")
    return "".join(items)


def _split(rows: dict[Path, Row], file: Path) -> Split:
    pictures = [Picture(str(path), path) for path in rows]
    if all(row.label in _GAPS for row in rows.values()):
        return Split(pictures, None)
    if gaps := sorted(row.line for row in rows.values() if row.label in _GAPS):
        raise NetmarkError(
            f"{file} has no label on line {listed(list(map(str, gaps)))}. Give each picture a class, or remove its row."
        )
    return Split(pictures, np.array([row.label for row in rows.values()]))


MAX_TABLE_BYTES = 2**30

_DELIMITERS = ",;\t| "
_SAMPLED = 2**16
_COMMENT = re.compile(r"#(?!\d|$)|```")  # "#1 grade" is a class, and "#" heads a column
_HEADINGS = set(map(word, (*PATHS, *LABELS)))
_REMEDY = "Save it as UTF-8 CSV, with one picture in each row under the header path,label."

_Test = Callable[[str], bool]


def read_table(file: Path, is_on_disk: _Test) -> tuple[list[Row], list[str]]:
    """The rows, and the classes if each has a column. `is_on_disk` tells a picture that is named without its suffix."""
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise NetmarkError(f"{file} is over {MAX_TABLE_BYTES // 2**30} GiB. List fewer pictures.")
    with reading(file, _REMEDY):
        text = file.read_text("utf-8-sig")
        for is_picture in _has_suffix, is_on_disk:
            if delimiter := _delimiter(text[:_SAMPLED], is_picture):
                break
        else:
            raise NetmarkError(
                f"{file} lists no picture files, such as cats/1.jpg, and no names of pictures in or below its folder. "
                f"{_REMEDY} A table of measurements instead needs a column headed label, and numbers in all others."
            )
        lines = dict(_parsed(text, delimiter, is_picture, strict=True))
    pictured = (number for number, cells in lines.items() if any(map(is_picture, cells)))
    first = next(pictured)
    if is_picture is is_on_disk and not set(PATHS).isdisjoint(map(word, lines[first])):
        first = next(pictured, first)  # in the header id,0,1,2 the classes are not the pictures 0.png and 1.png
    top = _header({number: cells for number, cells in lines.items() if number < first}, lines[first])
    headings = [] if top is None else lines[top]
    header = list(map(word, headings))
    body = {
        number: cells
        for number, cells in lines.items()
        if number >= (top or first) and not (header and word(cells[0]) == header[0] and [*map(word, cells)] == header)
    }
    width = len(header or lines[first])
    for number, cells in body.items():
        if any(cells[width:]):
            raise NetmarkError(
                f"Line {number} of {file} has more than {width} cells. Put quotes around any that holds the separator."
            )
    return Columns(file, headings, body, width).read(is_picture)


def _delimiter(sample: str, is_picture: _Test) -> str | None:
    """None if no separator lays bare a picture."""

    def fit(delimiter: str) -> tuple[int, int]:
        widths = [len(cells) for _, cells in _parsed(sample, delimiter, is_picture) if any(map(is_picture, cells))]
        # A space parts columns only where every row has one: it may be part of a name in a single column.
        return (0 if delimiter == " " and 1 in widths else sum(width > 1 for width in widths)), len(widths)

    fits = {delimiter: fit(delimiter) for delimiter in _DELIMITERS}
    best = max(fits, key=fits.__getitem__)
    return best if any(fits[best]) else None


def _parsed(text: str, delimiter: str, is_picture: _Test, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that says something, with its line number."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            is_heading = cells[0].startswith("#") and cells[1:] and word(cells[0]) in PATHS  # as numpy.savetxt writes
            if not _COMMENT.match(cells[0]) or is_heading or any(map(is_picture, cells)):
                yield reader.line_num, cells


def _header(above: dict[int, list[str]], row: list[str]) -> int | None:
    """The nearest line with a usual heading, or else with as many cells as a row. A title fills only one cell."""
    filled = {number: sum(map(bool, cells)) for number, cells in reversed(above.items())}
    least = min(2, sum(map(bool, row)))
    usual = (number for number in filled if filled[number] >= least and _HEADINGS & set(map(word, above[number])))
    wide = (number for number in filled if filled[number] >= max(2, len(row) - 1) and len(above[number]) == len(row))
    return next(usual, None) or next(wide, None)


def _has_suffix(cell: str) -> bool:
    return cell.lower().endswith(PICTURE_SUFFIXES)
