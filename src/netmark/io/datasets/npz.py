"""NumPy archives."""

import re
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from netmark.errors import NetmarkError
from netmark.io.datasets.labels import as_text
from netmark.io.datasets.source import (
    IMAGE_FIELDS,
    LABEL_FIELDS,
    TEST_SPLITS,
    TRAIN_SPLITS,
    Source,
    Split,
    check_size,
    listed,
    reading,
)
from netmark.labelmap import MAX_CLASSES

_CLASS_FIELDS = ("classes", "class_names", "label_names")
_REMEDY = "Save it again with numpy.savez, as arrays of numbers or strings; pickled objects are never loaded."


def read_npz(path: Path) -> Source:
    with reading(path, _REMEDY), path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
        assert archive.zip
        if any(member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in archive.zip.infolist()):
            raise ValueError("NumPy did not compress it")  # zipfile unpacks other kinds past their stated size
        check_size(sum(member.file_size for member in archive.zip.infolist()), path)
        keys = {_plain(key): key for key in archive.files}

        def find(fields: tuple[str, ...], split: str = "") -> NDArray[Any] | None:
            spellings = (_plain(key) for field in fields for key in (field + split, split + field))
            return next((np.asarray(archive[keys[spelling]]) for spelling in spellings if spelling in keys), None)

        def first(splits: tuple[str, ...]) -> Split | None:
            unlabelled = None
            for split in splits:
                if (images := find(IMAGE_FIELDS, split)) is not None:
                    if (labels := find(LABEL_FIELDS, split)) is not None:
                        return Split(images, labels)
                    unlabelled = unlabelled or Split(images, None)
            return unlabelled

        train = first((*TRAIN_SPLITS, ""))
        if train is None and len(keys) == 1:
            train = Split(np.asarray(archive[archive.files[0]]), None)
        if train is None:
            raise NetmarkError(
                f"{path} holds {listed(archive.files)}, but no training images. "
                "Name the arrays x_train, y_train, x_test and y_test, or images and labels."
            )
        classes = find(_CLASS_FIELDS)
        if classes is not None and classes.size > MAX_CLASSES:
            raise NetmarkError(f"{path} names {classes.size:,} classes, and the limit is {MAX_CLASSES:,}. Use fewer.")
        return Source(train, first(TEST_SPLITS), () if classes is None else as_text(classes).ravel().tolist())


def _plain(key: str) -> str:
    return re.sub(r"[-_ ]", "", key.lower())
