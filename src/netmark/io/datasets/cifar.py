"""CIFAR-10 and CIFAR-100 as their authors publish them."""

from pathlib import Path

import numpy as np

from netmark.errors import NetmarkError
from netmark.io.datasets.source import Source, Split, check_size, reading

_LAYOUTS = {  # the file of class names: label bytes in each record, training files, test files
    "batches.meta.txt": (1, [f"data_batch_{number}.bin" for number in range(1, 6)], ["test_batch.bin"]),
    "fine_label_names.txt": (2, ["train.bin"], ["test.bin"]),
}


def read_cifar(folder: Path) -> Source | None:
    """The binary version. None if the folder is not CIFAR."""
    for index, (label_bytes, train, test) in _LAYOUTS.items():
        if (folder / index).is_file() and (folder / train[0]).is_file():
            with reading(folder, "Download and unpack it again."):
                classes = (folder / index).read_text("utf-8-sig").split()
                return Source(_split(folder, train, label_bytes), _split(folder, test, label_bytes), classes)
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
