"""Folders of picture files."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from netmark.errors import NetmarkError
from netmark.io.datasets.source import (
    PICTURE_SUFFIXES,
    SPLITS,
    TEST_SPLITS,
    TRAIN_SPLITS,
    Picture,
    Source,
    Split,
    listed,
    reading,
    split_in,
    visible,
)


@dataclass(frozen=True)
class _Folder:
    path: Path
    loose: list[Picture]
    children: list["_Folder"]
    """The subfolders that hold pictures at some depth."""

    def pictures(self) -> list[Picture]:
        return self.loose + [picture for child in self.children for picture in child.pictures()]

    def only_child(self) -> "_Folder | None":
        return self.children[0] if len(self.children) == 1 and not self.loose else None

    def unwrapped(self) -> "_Folder":
        """For a split that keeps everything one level down: train/images, or train/train."""
        child = self.only_child()
        return child if child and child.path.name.lower() in ("images", self.path.name.lower()) else self

    def by_class(self) -> Split:
        classes = {child.path.name: child.pictures() for child in self.children}
        names = [unicodedata.normalize("NFC", name) for name in classes]  # macOS stores accents apart
        labels = np.repeat(names, [len(pictures) for pictures in classes.values()])
        return Split([picture for pictures in classes.values() for picture in pictures], labels)


def read_folder(path: Path) -> Source | None:
    """None if there are no pictures. Unlabelled if there are fewer than two classes."""
    root = _scan(path, frozenset())
    while child := root.only_child():
        root = child
    splits = _splits(root)
    train = next((splits[name] for name in TRAIN_SPLITS if name in splits), root)
    if len(train.children) < 2:
        return Source(Split(pictures, None), resizable=True) if (pictures := train.pictures()) else None
    if splits and train is root:
        raise NetmarkError(f"{root.path} has a test folder but no train folder. Add one, or give one split's path.")
    tests = (_labelled(splits[name]) for name in TEST_SPLITS if name in splits)
    is_gtsrb = any(train.children[0].path.glob("GT-*.csv"))
    test = next(filter(None, tests), None)
    return Source(train.by_class(), test, resizable=True, mirrors=not is_gtsrb, strays=train.loose)


def _scan(path: Path, ancestors: frozenset[Path]) -> _Folder:
    ancestors |= {path.resolve()}
    folder = _Folder(path, [], [])
    for entry in visible(path):
        if entry.is_dir():
            if entry.resolve() not in ancestors and ((child := _scan(entry, ancestors)).loose or child.children):
                folder.children.append(child)
        elif entry.suffix.lower() in PICTURE_SUFFIXES:
            folder.loose.append(Picture(str(entry), entry))
    return folder


def _splits(root: _Folder) -> dict[str, _Folder]:
    """The subfolders that are splits. Names alone do not tell: 'train' and 'test tube' may be classes."""
    named = [(name, child.unwrapped()) for child in root.children if (name := split_in(child.path.name))]
    nested = any(len(child.children) > 1 for _, child in named)
    if not nested and any(child.path.name.lower() not in SPLITS for child in root.children):
        return {}
    if len(splits := dict(named)) < len(named):
        paths = listed([str(child.path) for _, child in named])
        raise NetmarkError(f"Two of these folders name the same split: {paths}. Merge them, or move one away.")
    return splits


def _labelled(test: _Folder) -> Split | None:
    """A test split's classes come from its subfolders, or from the table that Tiny ImageNet or GTSRB has."""
    if test.children:
        return test.by_class()
    for folder in (test.path, *test.path.absolute().parents[:3]):
        for table in (folder / "val_annotations.txt", folder / "GT-final_test.csv"):
            if table.is_file():
                return _looked_up(test.loose, table)
    return None


def _looked_up(pictures: list[Picture], table: Path) -> Split:
    remedy = "Use the file as it was published, or move the pictures into one subfolder for each class."
    with reading(table, remedy):
        rows = [re.findall(r'[^\s;,"]+', line) for line in table.read_text("utf-8-sig").splitlines()]
    if table.suffix == ".txt":
        labels = {row[0]: row[1] for row in rows if len(row) > 1}
    elif header := next((row for row in rows if row and row[-1].lower() == "classid"), None):
        labels = {row[0]: row[-1].zfill(5) for row in rows if len(row) == len(header) and row[-1].isdecimal()}
    else:
        raise NetmarkError(f"The last column of {table} is not ClassId. {remedy}")
    names = [Path(picture.name).name for picture in pictures]
    if missing := [name for name in names if name not in labels]:
        raise NetmarkError(f"{table} gives no class for {listed(missing, 3)}. {remedy}")
    return Split(pictures, np.array([labels[name] for name in names]))
