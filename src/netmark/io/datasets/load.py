"""From whatever the user gives to checked images in memory."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from netmark.data import Data, Images, Shape, conformed, describe
from netmark.errors import NetmarkError
from netmark.files import PathLike
from netmark.io.datasets.arrays import as_array, to_pixels
from netmark.io.datasets.idx import read_idx
from netmark.io.datasets.labels import to_indices
from netmark.io.datasets.named import read_digits
from netmark.io.datasets.npz import read_npz
from netmark.io.datasets.parquet import read_parquet
from netmark.io.datasets.source import Source, Split

DataLike: TypeAlias = Data | PathLike | Dataset[Any] | tuple[Any, Any] | NDArray[Any] | Tensor


def load_data(source: DataLike, shape: Shape | None = None) -> Data:
    if isinstance(source, Data):
        return source
    found, name = _read(source)
    splits = [found.train, found.test] if found.test else [found.train]
    labels, classes = to_indices(splits, found.classes)
    parts = list(map(Images, _pixels(splits, shape, found.resizable), labels))
    data = Data(parts[0], parts[1], classes, name) if found.test else Data.holding_out(parts[0], classes, name)
    if data.test.shape != data.shape:
        raise NetmarkError(f"Training images are {describe(data.shape)}, test images {describe(data.test.shape)}.")
    return replace(data, mirrors=data.shape[0] == 3)


def load_pixels(source: DataLike, shape: Shape) -> Tensor:
    if isinstance(source, Data):
        return conformed(source.train.pixels, shape)
    return conformed(_pixels([_read(source)[0].train], shape, True)[0], shape)


def _read(source: Any) -> tuple[Source, str]:
    if isinstance(source, tuple):
        return Source(Split(as_array(source[0]), as_array(source[1]))), "data"
    if source == "digits":
        return read_digits(), "digits"
    path = Path(source)
    found = read_npz(path) if path.suffix == ".npz" else read_idx(path) or read_parquet(path)
    assert found
    return found, path.name


def _pixels(splits: list[Split], shape: Shape | None, resizable: bool) -> list[Tensor]:
    if not isinstance(splits[0].images, list):
        return [to_pixels(as_array(split.images), shape) for split in splits]
    from netmark.io.datasets.pictures import decode

    pixels = decode([picture for split in splits for picture in split.images], shape, resizable)
    return list(pixels.split([len(split.images) for split in splits]))
