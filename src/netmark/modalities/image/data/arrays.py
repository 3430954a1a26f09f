"""Data that is already in Python: arrays of any usual layout and type, pairs, and torch Datasets."""

from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from netmark.core import memory
from netmark.core.errors import NetmarkError, Unframed
from netmark.core.records import Details
from netmark.core.samples import Shape, describe
from netmark.core.sources import reading
from netmark.modalities.image.data import tones
from netmark.modalities.image.data.source import Picture, RawData, Split, check_size
from netmark.modalities.image.span import Span
from netmark.models.description import MAX_CHANNELS

_ROUNDING = 1e-3
"""How far arithmetic may have pushed a float pixel outside [0, 1]."""


def as_array(values: Any) -> NDArray[Any]:
    """An array, a tensor on any device, or a list of either."""
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor | np.ndarray):
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            first, second = map(describe, sorted(shapes)[:2])
            raise NetmarkError(f"The arrays differ in shape ({first} and {second}). Give them all one shape.")
        return np.stack([as_array(value) for value in values])
    array = np.asarray(values)
    return np.asarray(values, object) if array.dtype.kind == "U" else array  # or NaN among names would become "nan"


def to_pixels(splits: list[NDArray[Any]], shape: Shape | None, details: Details) -> list[Tensor]:
    splits = [_channels_first(images, shape) for images in splits]
    if span := Span.of(details):
        return [span.narrowed(images) for images in splits]
    if all(images.dtype == np.uint16 for images in splits) and max(map(np.max, splits)) > 255:
        band = tones.band(frame for images in splits for frame in images) or tones.FULL
        splits = [np.stack([tones.narrowed(frame, band) for frame in images]) for images in splits]
    try:
        return [torch.from_numpy(np.require(_eight_bit(images), requirements=["C", "W"])) for images in splits]
    except Unframed as error:
        raise Unframed(str(error), Span.around(splits[0]).details) from None


def _channels_first(images: NDArray[Any], shape: Shape | None) -> NDArray[Any]:
    one_colour_image = images.shape[2:] == (3,) and images.shape[1:] != (shape or ())[1:]
    layouts = [images[:, None]] if images.ndim == 3 and not one_colour_image else []
    if images.ndim == 4:
        both = images, images.transpose(0, 3, 1, 2)
        layouts = [layout for layout in both if layout.shape[1] in (1, 3) or layout.shape[1:] == shape]
        layouts = layouts or [each for each in both if _has_bands(each.shape[1:])]
    if not layouts:
        raise NetmarkError(
            f"The images are an array of shape {images.shape}. Reshape it to NHW, or to NCHW or NHWC with up to "
            f"{MAX_CHANNELS} channels, and fewer of those than rows or columns."
        )
    return next((layout for layout in layouts if layout.shape[1:] == shape), layouts[0])


def _has_bands(shape: Shape) -> bool:
    return shape[0] <= MAX_CHANNELS and shape[0] < min(shape[1:])


def _eight_bit(images: NDArray[Any]) -> NDArray[np.uint8]:
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "biuf":
        raise NetmarkError(f"The images hold values of type {images.dtype}. Give 8-bit pixels, or floats in [0, 1].")
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise NetmarkError("The images hold NaN or infinite values. Remove or repair those images.")
    fractions = images.dtype.kind in "bf" and low >= -_ROUNDING and high <= 1 + _ROUNDING
    pixels = np.empty(images.shape, np.uint8)
    step = max(1, 2**22 // images[0].size)  # keeps the temporary floats small
    for start in range(0, len(images), step):
        part = images[start : start + step]
        if fractions:
            part = np.rint(part.astype(np.float32) * 255)
        elif low < 0 or high > 255 or (part != np.rint(part)).any():
            raise Unframed(
                f"Pixel values run from {low:g} to {high:g}. Give floats in [0, 1] or whole numbers from 0 to 255, "
                "without normalisation: the model applies its own."
            )
        pixels[start : start + step] = part
    return pixels


def read_object(source: object) -> RawData:
    with reading(f"the {type(source).__name__}", "Each item needs one image (PIL, array or tensor) and one label."):
        if pictures := _image_folder(source):
            return RawData(pictures, classes=_classes(source), resizable=True)
        if isinstance(source, Dataset):
            return RawData(_dataset(source), classes=_classes(source))
        if isinstance(source, tuple) and len(source) == 2:
            return RawData(_split(*source))
        if isinstance(source, Tensor | np.ndarray):
            return RawData(_split(source))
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
