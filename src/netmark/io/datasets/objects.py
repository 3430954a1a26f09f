"""Data that is already in Python: arrays, pairs and torch Datasets."""

from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from netmark import memory
from netmark.errors import NetmarkError
from netmark.io.datasets.arrays import as_array
from netmark.io.datasets.source import Picture, Source, Split, check_size, reading


def read_object(source: object) -> Source:
    with reading(f"the {type(source).__name__}", "Each item needs one image (PIL, array or tensor) and one label."):
        if pictures := _image_folder(source):
            return Source(pictures, classes=_classes(source), resizable=True)
        if isinstance(source, Dataset):
            return Source(_dataset(source), classes=_classes(source))
        if isinstance(source, tuple) and len(source) == 2:
            return Source(_split(*source))
        if isinstance(source, Tensor | np.ndarray):
            return Source(_split(source))
    raise NetmarkError(
        f"Cannot use a {type(source).__name__} as data. Give a path, a data set's name, an (images, labels) tuple "
        "or a torch Dataset (for a DataLoader, its .dataset)."
    )


def _image_folder(dataset: Any) -> Split | None:
    """The files of torchvision's ImageFolder. Going through its items would hold every photo at full size."""
    if type(dataset).__name__ != "ImageFolder" or dataset.transform or dataset.target_transform:
        return None
    paths, labels = zip(*dataset.samples, strict=True)
    return Split([Picture(str(path), Path(path)) for path in paths], as_array(labels))


def _dataset(dataset: Any) -> Split:
    if type(dataset) is TensorDataset:
        return _split(*dataset.tensors[:2])
    items: Iterable[Any] = (
        dataset if isinstance(dataset, IterableDataset) else (dataset[index] for index in range(len(dataset)))
    )
    images, labels, size, room = [], [], 0, memory.room()
    for item in items:
        if isinstance(item, dict):
            raise TypeError("its items are dictionaries, not (image, label) tuples")
        image, *rest = item if isinstance(item, tuple | list) else [item]
        size += prod(image.size) * len(image.getbands()) if _is_pil(image) else as_array(image).nbytes
        check_size(size, "The Dataset", room)
        images.append(image)
        labels += rest[:1]
    return _split(images, labels or None)


def _classes(dataset: Any) -> list[str]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    return [str(name) for name in classes] if isinstance(classes, Iterable) else []


def _split(images: Any, labels: Any = None) -> Split:
    return Split(_images(images), None if labels is None else as_array(labels))


def _images(images: Any) -> NDArray[Any] | list[Picture]:
    if isinstance(images, list | tuple) and all(map(_is_pil, images)):
        return [Picture(f"image {index}", image) for index, image in enumerate(images)]
    return as_array(images)


def _is_pil(image: object) -> bool:
    return hasattr(image, "getbands")  # an isinstance check would import Pillow
