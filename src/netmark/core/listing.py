"""Finding the files that a list names."""

import os
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from netmark.core.errors import NetmarkError, listed
from netmark.core.files import is_hidden
from netmark.core.labelmap import plain
from netmark.core.sources import Kind, split_in

_DEPTH = 3

_Match = tuple[str, str]
"""The folders that the list leaves out, and the rest of the file's path."""


class Row(NamedTuple):
    """One file in a list."""

    line: int
    path: str
    label: str
    split: str


class Finder:
    def __init__(self, file: Path, kind: Kind) -> None:
        self.file, self.folder, self.kind = file, file.parent, kind

    def knows(self, name: str) -> bool:
        return _key(name) in self._index or self._direct(name) is not None

    def paths(self, rows: Sequence[Row]) -> list[Path | None]:
        """Each row's file, or None. The folders beside the list are searched only if some path fails as written."""
        found = [self._direct(row.path) for row in rows]
        as_written = 2 * found.count(None) <= len(rows)  # then a namesake in another folder is another file
        best = {index: self._best(row, as_written) for index, row in enumerate(rows) if not found[index]}
        taken = {(rows[index].split, "".join(match)) for index, match in best.items() if match}
        # If train/ wins over test/ for one row, test/ cannot stand in for a file that train/ lacks.
        beaten = {
            (split, start)
            for split, name in {(rows[index].split, _key(rows[index].path)) for index in best}
            for start, rest in self._index.get(name, ())
            if (split, start + rest) not in taken
        }
        for index, match in best.items():
            if match and (rows[index].split, match[0]) not in beaten:
                found[index] = self.folder.joinpath(*match)
        return found

    def _direct(self, name: str) -> Path | None:
        # macOS stores accents apart, so a name that was typed may differ from the file's.
        spellings = name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
        return next(filter(os.path.isfile, (self.folder / name.replace("\\", "/") for name in spellings)), None)

    def _best(self, row: Row, as_written: bool) -> _Match | None:
        matches = self._index.get(_key(f"{row.label}/{row.path}")) or self._index.get(_key(row.path), [])
        matches = [match for match in matches if not (as_written and match[0])]
        if len(matches) < 2:
            return matches[0] if matches else None
        own = row.split if row.split != "train" else split_in(self.file.stem) or "train"

        def rank(match: _Match) -> tuple[bool, ...]:
            start = plain(match[0])
            split = split_in(match[0])[:3]  # val, valid and validation are one
            return split != str(own)[:3], split not in ("", "tra"), "mask" in start, "thumb" in start, bool(start)

        best, second, *_ = sorted(matches, key=rank)
        if rank(best) == rank(second):
            raise NetmarkError(
                f"{row.path} on line {row.line} of {self.file} could be {''.join(best)} or {''.join(second)}. "
                "Write the whole path."
            )
        return best

    @cached_property
    def _index(self) -> dict[str, list[_Match]]:
        """The files near the list, under each ending of their path, with and without the suffix."""
        index: dict[str, list[_Match]] = {}
        for folder, inner, names in os.walk(self.folder, followlinks=True):
            parts = [f"{part}/" for part in Path(folder).relative_to(self.folder).parts]
            inner[:] = sorted(name for name in inner if len(parts) < _DEPTH and not is_hidden(name))
            cuts = [("".join(parts[:cut]), "".join(parts[cut:])) for cut in range(len(parts) + 1)]
            for name in sorted(names):
                if name.lower().endswith(self.kind.suffixes) and not is_hidden(name):
                    for start, rest in cuts:
                        for ending in name, name.rpartition(".")[0]:
                            index.setdefault(_key(rest + ending), []).append((start, rest + name))
        return index


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def located(rows: Sequence[Row], finder: Finder) -> dict[Path, Row]:
    """Each file once, in an order that sorting the rows does not change."""
    file, noun = finder.file, finder.kind.noun
    found: dict[Path, Row] = {}
    missing = []
    for row, path in zip(rows, finder.paths(rows), strict=True):
        if path is None:
            missing.append(f"{row.path or 'an empty path'} (line {row.line})")
        elif ((first := found.setdefault(path, row)).label, first.split) != (row.label, row.split):
            raise NetmarkError(
                f"Lines {first.line} and {row.line} of {file} give {row.path} different labels or splits. Keep one."
            )
    if missing:
        raise NetmarkError(
            f"Cannot find {len(missing):,} of the {len(rows):,} {noun}s in {file}: {listed(missing, 20)}. "
            f"Correct or remove those rows. Paths start from {file.absolute().parent}."
        )
    return {path: found[path] for path in sorted(found, key=lambda path: path.parts)}
