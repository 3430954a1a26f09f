"""Whole data sets in a few files: IDX, CIFAR's batches and NumPy's .npz."""

import gzip
import re
import struct
from math import prod
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from netmark.core.errors import NetmarkError, listed
from netmark.core.files import visible
from netmark.core.labelmap import MAX_CLASSES
from netmark.core.sources import TEST_SPLITS, TRAIN_SPLITS, as_text, reading
from netmark.modalities.image.data.source import IMAGE_FIELDS, LABEL_FIELDS, RawData, Split, check_size

IDX_NAME = re.compile(r"(.*?)(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(?:\.gz)?", re.IGNORECASE)

_COPY_AGAIN = "Download or copy it again."


def read_idx(path: Path) -> RawData | None:
    """The set in a folder, or the set that a file belongs to. None if there is none."""
    if not path.exists():
        return None
    folder = path if path.is_dir() else path.parent
    sets: dict[str, dict[str, Path]] = {}
    for file in reversed(visible(folder)):  # so that an unpacked file replaces its .gz
        if (match := IDX_NAME.fullmatch(file.name.lower())) and file.is_file():
            prefix, split, kind = match.groups()
            sets.setdefault(prefix, {})[f"{split.replace('t10k', 'test')} {kind}"] = file
    if not sets:
        return None
    if chosen := IDX_NAME.fullmatch(path.name.lower()):
        prefix = chosen[1]
    elif len(sets) == 1 or "emnist-digits-" in sets:
        prefix = next(iter(sets)) if len(sets) == 1 else "emnist-digits-"
    else:
        names = listed([prefix + "train-images" for prefix in sorted(sets)])
        raise NetmarkError(f"{folder} holds several IDX data sets ({names}). Give the path of one's images file.")
    files = sets[prefix]

    def read(split: str) -> Split:
        for kind in ("images", "labels"):
            if f"{split} {kind}" not in files:
                raise NetmarkError(f"{folder} has no IDX file of {split} {kind}. Put it beside the others.")
        images = _array(files[f"{split} images"], 3)
        return Split(images.swapaxes(1, 2) if "emnist" in prefix else images, _array(files[f"{split} labels"], 1))

    return RawData(read("train"), read("test") if files.keys() & {"test images", "test labels"} else None)


def _array(path: Path, axes: int) -> NDArray[np.uint8]:
    with reading(path, _COPY_AGAIN), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        if file.read(4) != bytes([0, 0, 8, axes]):
            raise NetmarkError(f"{path} is not an IDX file of unsigned bytes in {axes} dimensions. {_COPY_AGAIN}")
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        check_size(prod(shape), path)
        content = file.read(prod(shape) + 1)
        if len(content) != prod(shape):
            raise NetmarkError(
                f"{path} does not hold the {prod(shape):,} values that its header promises. {_COPY_AGAIN}"
            )
        return np.frombuffer(content, np.uint8).reshape(shape)


_LAYOUTS = {  # the file of class names: label bytes in each record, training files, test files
    "batches.meta.txt": (1, [f"data_batch_{number}.bin" for number in range(1, 6)], ["test_batch.bin"]),
    "fine_label_names.txt": (2, ["train.bin"], ["test.bin"]),
}


def read_cifar(folder: Path) -> RawData | None:
    """The binary version. None if the folder is not CIFAR."""
    for index, (label_bytes, train, test) in _LAYOUTS.items():
        if (folder / index).is_file() and (folder / train[0]).is_file():
            with reading(folder, "Download and unpack it again."):
                classes = (folder / index).read_text("utf-8-sig").split()
                return RawData(_split(folder, train, label_bytes), _split(folder, test, label_bytes), classes)
    if any(all((folder / name).is_file() for name in names) for names in (["data_batch_1"], ["meta", "train"])):
        raise NetmarkError(
            f"{folder} is the Python version of CIFAR: pickles, which can run code when loaded. "
            "Give the binary version, or the name cifar10 or cifar100."
        )
    return None


def _split(folder: Path, names: list[str], label_bytes: int) -> Split:
    check_size(sum((folder / name).stat().st_size for name in names), folder)
    rows = np.concatenate([np.fromfile(folder / name, np.uint8).reshape(-1, label_bytes + 3072) for name in names])
    return Split(rows[:, label_bytes:].reshape(-1, 3, 32, 32), rows[:, label_bytes - 1])


_CLASS_FIELDS = ("classes", "class_names", "label_names")
_REMEDY = "Save it again with numpy.savez, as arrays of numbers or strings; pickled objects are never loaded."


def read_npz(path: Path) -> RawData:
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
        return RawData(train, first(TEST_SPLITS), () if classes is None else as_text(classes).ravel().tolist())


def _plain(key: str) -> str:
    return re.sub(r"[-_ ]", "", key.lower())
