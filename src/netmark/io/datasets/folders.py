"""Folders of picture files."""

import csv
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from netmark.errors import NetmarkError
from netmark.io.datasets.source import (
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

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".ppm", ".pgm", ".gif", ".tif", ".tiff", ".webp", ".avif"}
_SUFFIXES |= {".heic", ".heif"}  # Pillow cannot read these, but photos must not be skipped as strays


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
        elif entry.suffix.lower() in _SUFFIXES:
            folder.loose.append(Picture(str(entry), entry))
    return folder


def _splits(root: _Folder) -> dict[str, _Folder]:
    """The subfolders that are splits. Names alone do not tell: 'train' and 'test tube' may be classes."""
    named = [(name, child.unwrapped()) for child in root.children if (name := split_in(child.path.name))]
    splits = {name: child for name, child in sorted(named, key=lambda item: -len(str(item[1].path)))}
    nested = any(len(child.children) > 1 for child in splits.values())
    return splits if nested or all(child.path.name.lower() in SPLITS for child in root.children) else {}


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
        lines = table.read_text("utf-8-sig").splitlines()
    if table.suffix == ".csv":
        rows = csv.DictReader(lines, delimiter=";", restval="")
        labels = {row.get("Filename"): row["ClassId"].strip().zfill(5) for row in rows if row.get("ClassId")}
    else:
        labels = {cells[0]: cells[1] for cells in map(str.split, lines) if len(cells) > 1}
    names = [Path(picture.name).name for picture in pictures]
    if missing := [name for name in names if name not in labels]:
        raise NetmarkError(f"{table} gives no class for {listed(missing, 3)}. {remedy}")
    return Split(pictures, np.array([labels[name] for name in names]))
