"""Folders of pictures, and the tables of labels that some published ones have."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from netmark.core import folders
from netmark.core.errors import NetmarkError, listed
from netmark.core.sources import Files, reading
from netmark.modalities.image.data.source import PICTURES, RawData


def read_folder(path: Path) -> RawData | None:
    """None if there are no pictures. Unlabelled if there are fewer than two classes."""
    if not (found := folders.read(path, PICTURES, _labelled)):
        return None
    is_gtsrb = found.train.labels is not None and any(found.train.paths[0].parent.glob("GT-*.csv"))
    return replace(RawData.of(found), mirrors=not is_gtsrb)


def _labelled(test: folders.Folder) -> Files | None:
    """By the table that Tiny ImageNet or GTSRB has."""
    for folder in (test.path, *test.path.absolute().parents[:3]):
        for table in (folder / "val_annotations.txt", folder / "GT-final_test.csv"):
            if table.is_file():
                return _looked_up(test.loose, table)
    return None


def _looked_up(pictures: list[Path], table: Path) -> Files:
    remedy = "Use the file as it was published, or move the pictures into one subfolder for each class."
    with reading(table, remedy):
        rows = [re.findall(r'[^\s;,"]+', line) for line in table.read_text("utf-8-sig").splitlines()]
    if table.suffix == ".txt":
        labels = {row[0]: row[1] for row in rows if len(row) > 1}
    elif header := next((row for row in rows if row and row[-1].lower() == "classid"), None):
        labels = {row[0]: row[-1].zfill(5) for row in rows if len(row) == len(header) and row[-1].isdecimal()}
    else:
        raise NetmarkError(f"The last column of {table} is not ClassId. {remedy}")
    names = [picture.name for picture in pictures]
    if missing := [name for name in names if name not in labels]:
        raise NetmarkError(f"{table} gives no class for {listed(missing, 3)}. {remedy}")
    return Files(pictures, np.array([labels[name] for name in names]))
