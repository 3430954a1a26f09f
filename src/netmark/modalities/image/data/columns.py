"""Which columns of a list hold the paths, the labels and the splits."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from netmark.core.errors import NetmarkError, listed
from netmark.core.listing import Row
from netmark.core.sources import SPLITS, TRAIN_SPLITS
from netmark.modalities.image.data.source import IMAGE_FIELDS, LABEL_FIELDS

PATHS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "fname", "imagename", *IMAGE_FIELDS),
    *("imageid", "imgid", "idcode", "id"),
)
LABELS = (*LABEL_FIELDS, "classname", "labelname", "category")
_SPLITS = ("split", "set", "subset", "partition", "dataset", "phase", "usage")
_FOLDS = ("fold", "kfold")


def word(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower()).removesuffix("s")


class Columns:
    """They are told by their usual names, or else by what they hold."""

    def __init__(self, file: Path, headings: list[str], body: dict[int, list[str]], width: int) -> None:
        self.file, self.headings, self.lines = file, headings, list(body)
        self.words = list(map(word, headings)) or [""] * width
        self.cells = [[cells[index] if index < len(cells) else "" for cells in body.values()] for index in range(width)]
        self.free = [index for index, column in enumerate(self.cells) if any(column)]

    def read(self, is_picture: Callable[[str], bool]) -> tuple[list[Row], list[str]]:
        """The rows, and the classes in order if each has a column."""
        pictures = [index for index in self.free if any(map(is_picture, set(self.cells[index])))]
        if len(pictures) > 1:  # the label 3 is not the picture 3.png
            counts = {index: sum(map(is_picture, set(self.cells[index]))) for index in pictures}
            pictures = [index for index in pictures if 2 * counts[index] > max(counts.values())]
        path = self._choose("path", PATHS, pictures, pictures)
        assert path is not None
        marks = [index for index in self.free if self.words[index] in SPLIT_FLAGS]
        self.free = [index for index in self.free if index not in marks]
        self.free = [index for index in self.free if self.words[index] not in _FOLDS]
        label = self._choose("label", LABELS, self.free, [])
        splits = self._splits(label is not None, marks)
        labels, classes = self._one_hot(label) or (self._labels(label), [])
        return list(map(Row, self.lines, self.cells[path], labels, splits)), classes

    def _choose(self, role: str, names: Sequence[str], among: Sequence[int], likely: Sequence[int]) -> int | None:
        named = ([index for index in among if self.words[index] == word(name)] for name in names)
        found = next(filter(None, named), likely)
        if len(found) > 1:
            places = " and ".join(str(index + 1) for index in found)
            raise NetmarkError(
                f"Columns {places} of {self.file} could each be the {role}. Head one, and only one, '{role}'."
            )
        if found:
            self.free.remove(found[0])
        return found[0] if found else None

    def _splits(self, labelled: bool, marks: list[int]) -> list[str]:
        values = {index: {cell.lower() for cell in self.cells[index]} for index in self.free}
        # In the only other column, 'train' may be a class.
        some = [index for index in self.free if values[index] & set(SPLITS) and (labelled or len(self.free) > 1)]
        among = [index for index in self.free if index in some or self.words[index] == "split"]
        found = self._choose("split", _SPLITS, among, [index for index in some if values[index] <= {*SPLITS, ""}])
        splits = ["train"] * len(self.lines) if found is None else self.cells[found]
        for index in marks:
            leaves, other = SPLIT_FLAGS[self.words[index]]
            self._require_flags(index, "Write True or False.")
            for row, cell in enumerate(self.cells[index]):
                if flag(cell) == leaves and splits[row].lower() in TRAIN_SPLITS:
                    splits[row] = other
        return splits

    def _require_flags(self, index: int, remedy: str) -> None:
        for line, cell in zip(self.lines, self.cells[index], strict=True):
            if flag(cell) is None:
                heading = self.headings[index] if self.headings else f"column {index + 1}"
                raise NetmarkError(f"Line {line} of {self.file} has '{cell}' under {heading}. {remedy}")

    def _labels(self, label: int | None) -> list[str]:
        if label is None:  # a column whose values all differ identifies the rows
            repeating = [index for index in self.free if len(set(self.cells[index])) < len(self.lines)]
            words = [index for index in self.free if not self.cells[index][0].isdecimal()]
            label = self._choose("label", (), (), repeating or words)
        return [""] * len(self.lines) if label is None else self.cells[label]

    def _one_hot(self, label: int | None) -> tuple[list[str], list[str]] | None:
        """The labels and classes, if there is a column for each class. One of those may be called 'target'."""
        if len(self.free) < 2 or (label is not None and not is_flags(self.cells[label])):
            return None
        among = sorted(self.free if label is None else [label, *self.free])
        hot = [index for index in among if set(map(flag, set(self.cells[index]))) == {True, False}]
        rows = ticked({index: self.cells[index] for index in hot})
        whole = len(hot) > 1 and all(len(row) == 1 for row in rows)
        if label is None and not whole and len(nearly := [i for i in among if is_mostly_flags(self.cells[i])]) > 1:
            for index in nearly:
                self._require_flags(index, "Write 0 or 1 in the column of each class, or remove that row.")
        if len(hot) < 2 or (label is not None and not (whole and len(hot) > 2)):
            return None
        headings = [self.headings[index] if self.headings else str(index - hot[0]) for index in hot]
        names = dict(zip(hot, class_names(headings), strict=True))
        for line, row in zip(self.lines, rows, strict=True):
            if len(row) > 1:
                raise NetmarkError(
                    f"Line {line} of {self.file} marks several classes ({listed([names[index] for index in row])}). "
                    "Give each picture one, and remove any column of 0 and 1 that is no class."
                )
        return [names[row[0]] if row else "" for row in rows], list(names.values())


SPLIT_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), (True, "val")),
    **dict.fromkeys(("istest", "istesting"), (True, "test")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), (False, "test")),
}
"""For each heading, the value that takes a picture out of the training split, and where to."""

_YES = re.compile(r"1([.,]0*)?(e\+0+)?|true|yes", re.IGNORECASE)
_NO = re.compile(r"|0([.,]0*)?(e\+0+)?|false|no", re.IGNORECASE)
_PREFIX = re.compile(rf"({'|'.join(LABEL_FIELDS)}|category)_(?=.)", re.IGNORECASE)


def flag(cell: str) -> bool | None:
    cell = unicodedata.normalize("NFKC", cell)
    return True if _YES.fullmatch(cell) else False if _NO.fullmatch(cell) else None


def is_flags(column: Sequence[str]) -> bool:
    return all(flag(cell) is not None for cell in set(column))


def is_mostly_flags(column: Sequence[str]) -> bool:
    return sum(count for cell, count in Counter(column).items() if flag(cell) is not None) >= 0.8 * len(column)


def ticked(columns: Mapping[int, Sequence[str]]) -> list[list[int]]:
    """For each row, the columns that say yes."""
    yes = {cell for column in columns.values() for cell in set(column) if flag(cell)}
    rows = zip(*columns.values(), strict=True)
    return [[index for index, cell in zip(columns, row, strict=True) if cell in yes] for row in rows]


def class_names(headings: Sequence[str]) -> list[str]:
    """Without the label_ that pandas' get_dummies puts before each. A column for unlabelled pictures names no class."""
    prefixed = all(map(_PREFIX.match, headings))
    names = (_PREFIX.sub("", name, count=1) if prefixed else name for name in headings)
    return ["" if name.lower() in ("unlabeled", "unlabelled") else name for name in names]
