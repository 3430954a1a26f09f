"""Texts and their labels: from a sheet, a folder of sheets, a folder for each class, or lists."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from netmark.core import memory, progress, sheets
from netmark.core.errors import NetmarkError, first_line, listed
from netmark.core.files import visible
from netmark.core.labelmap import spelled
from netmark.core.samples import Data
from netmark.core.sheets import Sheet
from netmark.modalities.text import sentences, strings

_TEXTS = "text", "sentence", "utterance", "query", "question", "review", "message", "tweet", "comment", "content"
_LABELS = *sheets.LABELS, "category", "intent", "sentiment", "topic", "label_text", "label_name"
_FILES = {*map(sheets.word, ("image", "img", "audio", "file", "filename", "path", "filepath"))}
"""Beside such a column, a text is a caption or a transcript."""
_NUMBERING = re.compile(r"(.*[\W_])?(id|idx|index|no|number)", re.IGNORECASE)
_FILE_NAME = re.compile(r".*\.(jpe?g|png|bmp|gif|tiff?|webp|p[gp]m|wav|flac|mp3|ogg|npy)", re.IGNORECASE | re.DOTALL)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")
_PLAIN, _UNLABELLED = ".txt", "unsup"  # IMDB keeps its texts without labels in a folder of that name
_SAMPLED = 200
_REMEDY = (
    "Give a CSV, TSV, JSON Lines or Parquet file with the columns text and label, a folder that has train and test "
    "files of that kind, or a folder of .txt files for each class."
)


class _Part(NamedTuple):
    texts: list[str]
    labels: list[str] | None
    classes: Sequence[str] = ()
    """In their order, where the source states one."""
    tested: list[bool] | None = None


def is_text(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):
            return _holds_text(Path(source).expanduser())
        return False
    if (sheet := _of_columns(source, _SAMPLED)) is not None:
        return _is_about_text(sheet)
    given: Any = source[0] if _is_pair(source) else source  # type: ignore[index]
    return (isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 1) and _is_prose([*given[:_SAMPLED]])


def load(source: object) -> Data:
    part, name = _read(source)
    return sheets.as_data(_stored(part.texts), part.labels, name, classes=part.classes, tested=part.tested)


def load_texts(source: object) -> Tensor:
    """All but those to test on, labelled or not."""
    texts, _, _, tested = _read(source)[0]
    return _stored([text for text, held in zip(texts, tested, strict=True) if not held] if tested else texts)


def _stored(texts: list[str]) -> Tensor:
    memory.check(2 * len(texts) * strings.BYTES, f"{len(texts):,} texts", "Give fewer.")
    if long := sum(len(text.encode(errors="replace")) > strings.BYTES for text in texts):
        progress.note(f"{long:,} of the {len(texts):,} texts are cut to their first {strings.BYTES:,} bytes")
    return strings.encoded(texts)


def _read(source: object) -> tuple[_Part, str]:
    if isinstance(source, str | os.PathLike):
        path, name = Path(source).expanduser(), os.fspath(source)
        try:
            part = _of_folder(path) if path.is_dir() else _of_file(path)
        except OSError as error:
            raise NetmarkError(f"Cannot read {error.filename or name}: {error.strerror}. {_REMEDY}") from None
    else:
        sheet, name = _of_columns(source), "data"
        part = _of_lists(source) if sheet is None else _of_sheet(sheet)
    if not any(part.texts):
        raise NetmarkError(f"Found no texts in {name}. {_REMEDY}")
    return part, name


def _holds_text(path: Path) -> bool:
    if path.is_dir():
        found = [*islice(_walked(path), _SAMPLED)]
        if any(_FILE_NAME.fullmatch(file.name) for file in found):
            return False
        plain = [file for file in found if file.suffix.lower() == _PLAIN]
        tables = [file for file in found if sheets.file_of(file)]
        return any(map(_holds_text, (plain if len(plain) > len(tables) else tables)[:5]))
    if path.suffix.lower() == _PLAIN:
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            heads = [*filter(str.strip, lines.readlines(2**16))]
        return _is_prose(heads) and not any(_FILE_NAME.match(line) for line in heads[:3])
    return (sheet := sheets.peek(path, (*_TEXTS, *_LABELS))) is not None and _is_about_text(sheet)


def _walked(folder: Path, depth: int = 4) -> Iterator[Path]:
    entries = visible(folder)
    yield from filter(Path.is_file, entries)
    for inner in filter(Path.is_dir, entries if depth else ()):
        yield from _walked(inner, depth - 1)


def _is_prose(cells: Sequence[Any]) -> bool:
    """Whether most are different strings of several words, and no names of files."""
    texts = {cell for cell in cells if isinstance(cell, str) and not _FILE_NAME.fullmatch(cell.strip())}
    wordy = [text for text in texts if sum(any(map(str.isalpha, word)) for word in sentences.words(text[:200])) > 2]
    return 3 * len(wordy) > len(cells)


def _is_about_text(sheet: Sheet) -> bool:
    """A table may have a column of remarks too, among many others."""
    prose = [heading for heading, cells in sheet.columns.items() if _is_prose(cells)]
    firsts = [cells[0] for cells in sheet.columns.values() if len(cells)]
    if _FILES & {*map(sheets.word, sheet.columns)} or any(_FILE_NAME.fullmatch(str(cell)) for cell in firsts):
        return False
    return bool({"text", "sentence"} & {*map(sheets.word, sheet.columns)} or (prose and len(sheet.columns) <= 4))


def _of_file(path: Path) -> _Part:
    if path.suffix.lower() == _PLAIN:
        return _Part([line.strip() for line in _content(path).split("\n") if line.strip()], None)
    if not sheets.file_of(path):
        raise NetmarkError(f"{path} {'is no file of texts' if path.exists() else 'does not exist'}. {_REMEDY}")
    return _of_sheet(sheets.read(path, (*_TEXTS, *_LABELS)))


def _content(file: Path) -> str:
    memory.check(8 * file.stat().st_size, file, "Give fewer texts.")
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise NetmarkError(f"Cannot read {file}: {first_line(error)}. Save it as UTF-8.") from None


def _of_sheet(sheet: Sheet) -> _Part:
    split, tested = sheet.split()
    label = (sheet := sheet.without(split)).find(_LABELS)
    heading = _text_column(sheet.without(label))
    others = [other for other in sheet.columns if other != heading and not _NUMBERING.fullmatch(other)]
    if label is None and len(others) == 1 and 2 * len({*sheet.texts(others[0])}) <= len(sheet):
        label = others[0]
    texts = sheet.texts(heading)
    if odd := [row for row, cell in enumerate(sheet.columns[heading]) if isinstance(cell, list | dict | bytes | None)]:
        raise NetmarkError(f"{sheet.where(odd[0])} has no string under '{heading}'. Give one text in each row.")
    return _Part(texts, sheet.labels(label), sheet.classes.get(label or "", ()), tested)


def _text_column(sheet: Sheet) -> str:
    prose = [heading for heading, cells in sheet.columns.items() if _is_prose(cells[:_SAMPLED])]
    named = sheet.find(_TEXTS if len(prose) < 2 else _TEXTS[:1], "text")
    if named and (named in prose or not prose or sheets.word(named) == "text"):
        return named
    if len(prose) == 1 or len(sheet.columns) == 1:
        return (prose or [*sheet.columns])[0]
    if prose:
        raise NetmarkError(
            f"In {sheet.name}, each of {listed(prose)} could be the text. Head one of them text, or join them in one."
        )
    raise NetmarkError(f"{sheet.name} has no column of texts among {listed([*sheet.columns])}. Head that one text.")


def _of_folder(folder: Path) -> _Part:
    entries = visible(folder)
    inner = [entry for entry in entries if entry.is_dir() and any(map(_is_data, _walked(entry)))]
    tables = [entry for entry in entries if sheets.file_of(entry)]
    plain = [entry for entry in entries if entry.is_file() and entry.suffix.lower() == _PLAIN]
    named = [each for each in inner if _SPLIT.fullmatch(each.name.lower())]
    for parts in tables, named, plain if len(plain) <= 3 else []:
        splits = {part: found[1] for part in parts if (found := _SPLIT.search(part.stem.lower()))}
        if "train" in splits.values() and (parts is not named or len(named) > 1 or len(inner) == 1):
            return _of_splits(splits)
    if len(inner) > 1:
        classes = [each for each in inner if each.name != _UNLABELLED]
        files = [(each.name, file) for each in classes for file in _walked(each) if file.suffix.lower() == _PLAIN]
        return _Part([_content(file).strip() for _, file in files], [spelled(name) for name, _ in files])
    if len(tables) > 1 and len({re.sub(r"\d", "", table.name) for table in tables}) > 1:
        names = listed([table.name for table in tables])
        raise NetmarkError(f"None of the files in {folder} is named train ({names}). Rename one, or give its path.")
    if tables or (inner and len(plain) <= 3):
        return _joined([*map(_of_file, tables)]) if tables else _of_folder(inner[0])
    return _of_file(plain[0]) if len(plain) == 1 else _Part([_content(file).strip() for file in plain], None)


def _is_data(file: Path) -> bool:
    return file.suffix.lower() in (_PLAIN, *sheets.SUFFIXES)


def _of_splits(splits: Mapping[Path, str]) -> _Part:
    """The first of test, val and dev that has labels is the one to test on."""

    def read(name: str) -> _Part:
        return _joined([(_of_folder if each.is_dir() else _of_file)(each) for each in splits if splits[each] == name])

    train = read("train")
    others = (read(name) for name in ("test", "val", "dev") if name in splits.values() and train.labels)
    if (test := next((part for part in others if part.labels), None)) is None:
        return train
    if strangers := sorted({*(test.labels or ())} - {*(train.labels or ())}):
        raise NetmarkError(
            f"The test texts have classes that the training texts lack: {listed(strangers)}. Spell each class alike."
        )
    return _joined([train, test])._replace(tested=[False] * len(train.texts) + [True] * len(test.texts))


def _joined(parts: Sequence[_Part]) -> _Part:
    if len(parts) == 1:
        return parts[0]
    labels = [label for part in parts for label in part.labels or ()]
    texts = [text for part in parts for text in part.texts]
    if 0 < len(labels) < len(texts):
        raise NetmarkError("Some files of one split have labels, and some have none. Label them all.")
    return _Part(texts, labels or None, parts[0].classes if len({(*part.classes,) for part in parts}) == 1 else ())


def _of_columns(source: Any, most: int | None = None) -> Sheet | None:
    """From a data frame, a Hugging Face data set, or a dictionary of columns."""
    classes = {}
    if hasattr(source, "column_names") and hasattr(source, "features"):
        classes = {name: kind.names for name, kind in source.features.items() if hasattr(kind, "names")}
        source = source[:most]
    elif hasattr(source, "columns") and hasattr(source, "iloc"):
        rows = source.iloc[:most]
        source = rows.astype(object).where(rows.notna(), None).to_dict("list")
    if not isinstance(source, Mapping) or not all(isinstance(cells, list) for cells in source.values()):
        return None
    if len(lengths := {len(cells[:most]) for cells in source.values()}) != 1:
        return None
    columns = {str(heading): cells[:most] for heading, cells in source.items()}
    return Sheet("the data", columns, range(1, lengths.pop() + 1), typed=True, classes=classes, unit="row")


def _is_pair(source: object) -> bool:
    return isinstance(source, tuple) and len(source) == 2 and not isinstance(source[0], str)


def _of_lists(source: Any) -> _Part:
    parts = [each.tolist() if hasattr(each, "tolist") else each for each in (source if _is_pair(source) else [source])]
    texts, labels = parts[0], parts[1] if parts[1:] else None
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise NetmarkError("The model takes texts. Give a list of strings, a pair (strings, labels), or a path.")
    if labels is None:
        return _Part([*texts], None)
    if not isinstance(labels, Sequence) or len(labels) != len(texts):
        raise NetmarkError(f"Give one label for each of the {len(texts):,} texts.")
    sheet = Sheet("the data", {"label": labels}, range(1, len(texts) + 1), typed=True, unit="row")
    return _Part([*texts], sheet.labels("label"))
