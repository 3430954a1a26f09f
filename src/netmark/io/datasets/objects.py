"""Data that is already in Python: arrays, pairs and torch Datasets."""

from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from netmark.errors import NetmarkError
from netmark.io.datasets.arrays import as_array
from netmark.io.datasets.source import Picture, Source, Split, check_size, reading


def read_object(source: object) -> Source:
    with reading(f"the {type(source).__name__}", "Each item needs one image (PIL, array or tensor) and one label."):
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


def _dataset(dataset: Any) -> Split:
    if type(dataset) is TensorDataset:
        return _split(*dataset.tensors[:2])
    if type(dataset).__name__ == "ImageFolder" and not (dataset.transform or dataset.target_transform):
        # Going through its items would hold every photo in memory at full size.
        return Split([Picture(name, Path(name)) for name, _ in dataset.samples], as_array(dataset.targets))
    items: Iterable[Any] = (
        dataset if isinstance(dataset, IterableDataset) else (dataset[index] for index in range(len(dataset)))
    )
    images, labels, size = [], [], 0
    for item in items:
        image, *rest = item if isinstance(item, tuple | list) else [item]
        size += prod(image.size) * len(image.getbands()) if _is_pil(image) else as_array(image).nbytes
        check_size(size, "The Dataset")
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
