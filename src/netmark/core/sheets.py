"""CSV, TSV, JSON Lines and Parquet as people save them: named columns, their labels, and where each row stood."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from netmark.core import memory
from netmark.core.errors import NetmarkError, Unlabelled, first_line, listed
from netmark.core.labelmap import MAX_CLASSES, natural, require_one_spelling, spelled
from netmark.core.records import Details
from netmark.core.samples import Data, Samples

SUFFIXES = ".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"
LABELS = "label", "class", "target", "y"
"""The usual headings of the label. Modalities may know more."""
GAPS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN", "NULL", "null", "?"})
"""What people, R, pandas, Excel and Weka write where there is no value."""
MAX_BYTES = 2**30

_HEAD_BYTES, _HEAD_ROWS = 2**16, 200
_CELL_BYTES = 64  # what Python needs for a cell, beside its content
_DELIMITERS = "\t;|,"  # the rarest inside a cell comes first, and wins a tie
_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_NUMERAL = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_SPLITS = {"train": False, "training": False, "test": True, "testing": True}
_SPARE_SPLITS = {"val", "valid", "validation", "dev"}
_REMEDY = "Save it as UTF-8 CSV with one header and one sample in each row, or as JSON Lines or Parquet."

_Rows = list[tuple[int, list[str]]]


def word(heading: str) -> str:
    """Without letter case, punctuation or a plural's ending."""
    return re.sub(r"[\W_]", "", heading.casefold()).removesuffix("s")


@dataclass(frozen=True)
class Sheet:
    """An index that pandas saved is left out."""

    name: str
    """For messages."""
    columns: Mapping[str, Sequence[Any]]
    """By heading. Cells are stripped text, unless `typed`."""
    lines: Sequence[int]
    """Where each row starts, from 1."""
    typed: bool = False
    """Whether cells are as JSON or Parquet held them, with None for a gap."""
    headed: bool = True
    """If not, the headings are 'column 1' and so on."""
    delimiter: str = ""
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For a column of class numbers, their names, as Hugging Face's Parquet files give them."""
    unit: str = "line"

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        """To start a sentence with."""
        return f"{self.unit.capitalize()} {self.lines[row]} of {self.name}"

    def texts(self, heading: str) -> list[str]:
        return ["" if cell is None else str(cell).strip() for cell in self.columns[heading]]

    def find(self, names: Iterable[str], role: str = "label") -> str | None:
        """The heading that is the first of these names, as `word` compares them."""
        for name in names:
            if len(found := [heading for heading in self.columns if word(heading) == word(name)]) > 1:
                raise NetmarkError(f"In {self.name}, {' and '.join(found)} could each be the {role}. Rename one.")
            if found:
                return found[0]
        return None

    def without(self, *headings: str | None) -> "Sheet":
        return replace(self, columns={name: cells for name, cells in self.columns.items() if name not in headings})

    def labels(self, heading: str | None) -> list[str] | None:
        """Each row's class, by name. None if no row has one, which -1 throughout also means."""
        texts = [] if heading is None else self.texts(heading)
        tidy = {text: spelled(text) for text in set(texts)}
        if heading is None or {*tidy.values()} <= GAPS or {*tidy.values()} == {"-1"}:
            return None
        names = {str(index): name for index, name in enumerate(self.classes.get(heading, ()))}
        labels = [tidy[text] for text in texts]
        gaps = [
            line
            for line, label in zip(self.lines, labels, strict=True)
            if label in GAPS or (names and label not in names)
        ]
        if gaps:
            raise NetmarkError(
                f"{self.name} has no label on {self.unit} {listed(list(map(str, gaps)))}. "
                "Give each row a class, or remove it."
            )
        firsts = dict(zip(reversed(labels), reversed(self.lines), strict=True))
        require_one_spelling(sorted((line, label) for label, line in firsts.items()), Path(self.name))
        return [names.get(label, label) for label in labels]

    def split(self) -> tuple[str | None, list[bool] | None]:
        """The column that says train or test, and which rows are to test on. Validation rows do if no others are."""
        heading = self.find(("split", "subset", "partition", "set"), "split")
        names = [] if heading is None else [text.lower() for text in self.texts(heading)]
        if not names or not {*names} <= {*_SPLITS, *_SPARE_SPLITS}:
            return None, None
        spare = not any(map(_SPLITS.get, names))
        tested = [_SPLITS.get(name, spare) for name in names]
        return heading, tested if 0 < sum(tested) < len(tested) else None


def file_of(source: object) -> Path | None:
    """The source as a path, if it is a file with one of `SUFFIXES`."""
    file = Path(source).expanduser() if isinstance(source, str | os.PathLike) else Path()
    return file if file.suffix.lower() in SUFFIXES and os.path.isfile(file) else None  # noqa: PTH113  # it never raises


def peek(source: object, headings: Iterable[str] = ()) -> Sheet | None:
    """The first rows, without any that are ill-formed. None if the source is no sheet. It never raises."""
    if file := file_of(source):
        with suppress(NetmarkError):
            return _opened(file, headings, head=True)
    return None


def read(file: Path, headings: Iterable[str] = ()) -> Sheet:
    """`headings` are any that the header is likely to have beside `LABELS`. They tell it from a title."""
    return _opened(file, headings, head=False)


def labelled(
    inputs: Tensor, labels: Sequence[str] | None, name: str = "The data", classes: Sequence[str] = ()
) -> tuple[Samples, list[str]]:
    """The classes are in natural order, unless they are given."""
    if labels is None:
        raise Unlabelled(f"{name} has no labels. Add a column headed label, class, target or y.")
    names = list(classes) or sorted(sorted(set(labels)), key=natural)
    if not 2 <= len(names) <= min(MAX_CLASSES, max(len(classes), len(inputs) // 2)):
        raise NetmarkError(
            f"{name} has {len(names):,} classes in {len(inputs):,} rows. Give two classes or more, with several rows "
            "of each, in a column headed label."
        )
    index = {label: number for number, label in enumerate(names)}
    return Samples(inputs, torch.tensor([index[label] for label in labels])), names


def as_data(
    inputs: Tensor,
    labels: Sequence[str] | None,
    name: str = "data",
    *,
    classes: Sequence[str] = (),
    tested: Sequence[bool] | None = None,
    details: Details | None = None,
) -> Data:
    """Split as `tested` says, or else by `Data.holding_out`."""
    samples, names = labelled(inputs, labels, name, classes)
    if tested is None:
        return replace(Data.holding_out(samples, names, Path(name).name), details=details or {})
    held = torch.tensor(tested)
    return Data(samples[~held], samples[held], tuple(names), Path(name).name, details=details or {})


def _opened(file: Path, headings: Iterable[str], head: bool) -> Sheet:
    try:
        if file.suffix.lower() == ".parquet":
            sheet = _parquet(file, head)
        elif file.suffix.lower() in (".jsonl", ".ndjson"):
            sheet = _json_lines(_text(file, head), str(file), head)
        else:
            sheet = _delimited(_text(file, head), str(file), {*map(word, (*LABELS[:-1], *headings))}, head)
    except NetmarkError:
        raise
    except (ValueError, OSError, csv.Error, RecursionError, NotImplementedError) as error:
        raise NetmarkError(f"Cannot read {file}: {first_line(error).rstrip('.')}. {_REMEDY}") from None
    sheet = sheet.without(*filter(_INDEX.fullmatch, sheet.columns))
    if not sheet.lines or not sheet.columns:
        raise NetmarkError(f"{file} has no rows. {_REMEDY}")
    return sheet


def _text(file: Path, head: bool) -> str:
    if not head:
        if (size := file.stat().st_size) > MAX_BYTES:
            raise NetmarkError(f"{file} is over {MAX_BYTES // 2**30} GiB. Give fewer rows.")
        memory.check(30 * size, file, "Give fewer rows.")
    with file.open("rb") as stream:
        encoding = json.detect_encoding(stream.read(4))
    with file.open(encoding=encoding, errors="replace" if head else "strict") as lines:
        return "".join(lines.readlines(_HEAD_BYTES)) if head else lines.read()


def _delimited(text: str, name: str, known: set[str], head: bool) -> Sheet:
    delimiter = max(_DELIMITERS, key=lambda mark: _fit(text[:_HEAD_BYTES], mark))
    try:
        rows = list(_rows(text, delimiter, strict=not head))
    except csv.Error:
        if delimiter != "\t":
            raise
        rows = list(_rows(text, delimiter, quoting=csv.QUOTE_NONE))  # in plain TSV a quotation mark is only text
    top = _header([cells for _, cells in rows[:_HEAD_ROWS]], known)
    first = rows[top][1] if rows else []
    headed = not _is_data(first, [cells for _, cells in rows[top + 1 : _HEAD_ROWS]], known)
    header = [first[0].removeprefix("# "), *first[1:]] if headed and first else [""] * len(first)
    width = max((place + 1 for place, cell in enumerate(header) if cell), default=len(header))
    body: _Rows = []
    for line, cells in rows[top + headed :]:
        if (headed and cells == first) or (width > 1 and not any(cells[1:]) and cells[0].startswith(("#", "```"))):
            continue
        if len(cells) >= width and not any(cells[width:]):
            body.append((line, cells))
        elif not head:
            raise NetmarkError(
                f"Line {line} of {name} has {len(cells)} cells, and line {rows[top][0]} has {width}. Give each row a "
                "cell for each column, and put quotes around any that holds the separator."
            )
    found = ((header[place] or f"column {place + 1}", place, [row[place] for _, row in body]) for place in range(width))
    # A first column with no heading is the index of pandas or R.
    kept = [(title, cells) for title, place, cells in found if header[place] or (any(cells) and (place or not headed))]
    return Sheet(name, _named(kept, name), [line for line, _ in body], headed=headed, delimiter=delimiter)


def _rows(text: str, delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Those that say something."""
    reader, start = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {start}: {error}") from None


def _fit(sample: str, delimiter: str) -> int:
    """How many rows it cuts into the usual number of cells."""
    widths = Counter(len(cells) for _, cells in _rows(sample, delimiter))
    most = max((count for width, count in widths.items() if width > 1), default=0)
    return most if most >= widths[1] / 2 else 0


def _header(rows: list[list[str]], known: set[str]) -> int:
    """The first row that is about as full as any. A title fills a cell or two, and has no usual heading."""
    filled = [sum(map(bool, cells)) for cells in rows]
    usual = max(Counter(filled).most_common(1), default=(0, 0))[0]
    full = [place for place, count in enumerate(filled[:30]) if count >= usual - (not rows[place][0])]
    # Only beside few columns can a title, cut at its commas, be as full as a row.
    named = (place for place in full[:4] if usual <= 3 and known & {*map(word, rows[place])})
    return next(named, full[0] if full else 0)


def _is_data(first: list[str], rest: list[list[str]], known: set[str]) -> bool:
    """A header has a usual heading, or is pandas' 0, 1, 2, or else has words that its columns do not repeat."""
    cells = list(filter(None, first))
    counting = len(cells) > 2 and cells[:-1] == list(map(str, range(len(cells) - 1)))
    if counting or known & {*map(word, first)}:
        return False
    repeated = (
        cell and cell == row[place] for row in rest if row != first for place, cell in enumerate(first[: len(row)])
    )
    return any(repeated) or 2 * sum(bool(_NUMERAL.fullmatch(cell)) for cell in first) >= max(1, len(first))


def _named(columns: Sequence[tuple[str, Sequence[Any]]], name: str) -> dict[str, Sequence[Any]]:
    if twice := [heading for heading, count in Counter(heading for heading, _ in columns).items() if count > 1]:
        raise NetmarkError(f"{name} has several columns headed '{twice[0]}'. Give each its own heading.")
    return dict(columns)


def _json_lines(text: str, name: str, head: bool) -> Sheet:
    records: dict[int, dict[str, Any]] = {}
    for line, content in enumerate(text.split("\n"), 1):
        if (content := content.strip().removesuffix(",")) and not content.startswith(("#", "//", "```")):
            try:
                records[line] = {key.strip(): value for key, value in json.loads(content).items()}
            except (json.JSONDecodeError, AttributeError):
                if not head:
                    raise NetmarkError(f"Line {line} of {name} is not a JSON object. Write one on each line.") from None
    headings = dict.fromkeys(key for record in records.values() for key in record)
    memory.check(8 * len(headings) * len(records), name, "Give every line the same fields.")
    columns = {key: [record.get(key) for record in records.values()] for key in headings}
    return Sheet(name, columns, list(records), typed=True)


def _parquet(file: Path, head: bool) -> Sheet:
    import pyarrow.parquet as pq

    with pq.ParquetFile(file) as opened:
        schema, room, taken = opened.schema_arrow, memory.room(), 0
        notes = {key: json.loads((schema.metadata or {}).get(key, "{}")) for key in (b"pandas", b"huggingface")}
        cells: dict[str, list[Any]] = {name: [] for name in schema.names}
        _named([(name.strip(), ()) for name in schema.names], str(file))
        for batch in opened.iter_batches(_HEAD_ROWS // 4 if head else 1024, use_threads=False):
            taken += batch.nbytes + _CELL_BYTES * len(batch) * len(cells)  # it can unpack to far more than it states
            memory.check(taken, file, "Give fewer rows.", room)
            for name, column in cells.items():
                column += batch[name].to_pylist()
            if head:
                break
    try:
        index = notes[b"pandas"].get("index_columns", ())
        features = notes[b"huggingface"].get("info", {}).get("features", {})
        classes = {name: [*map(str, kind["names"])] for name, kind in features.items() if "names" in kind}
        columns = {name.strip(): column for name, column in cells.items() if name not in index}
    except (AttributeError, TypeError):
        raise ValueError("its metadata is damaged") from None
    count = max(map(len, cells.values()), default=0)
    return Sheet(str(file), columns, range(1, count + 1), typed=True, classes=classes, unit="row")
