"""Decoding pictures of any size and mode into one array."""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from math import prod
from statistics import median_low

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from netmark import progress
from netmark.data import Shape, describe
from netmark.errors import NetmarkError
from netmark.io.datasets.source import MAX_PICTURE_PIXELS, Picture, check_size, listed, reading

DEFAULT_SIDE = 224

_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF")
"""Pillow's other formats include EPS, which it opens by running Ghostscript."""
_SURVEYED = 1000
_BATCH = 64


def decode(pictures: list[Picture], shape: Shape | None, resizable: bool) -> Tensor:
    """Pictures that all have one shape keep it unless `resizable`. Others are squashed to `shape`, or to a default."""
    if not (shape and resizable):
        shapes = _survey(pictures)
        if not resizable and len(set(shapes)) == 1:
            pixels, altered = _decode_all(pictures, shapes[0])
            if not altered:
                return pixels
            del pixels
        shape = shape or _typical(shapes)
    return _decode_all(pictures, shape)[0]


def _survey(pictures: list[Picture]) -> list[Shape]:
    """The upright shapes of an evenly spaced sample."""
    shapes: list[Shape] = []
    for picture in pictures[:: 1 + len(pictures) // _SURVEYED]:
        with suppress(Exception), _opened(picture) as image:  # decoding names the unreadable ones
            channels, height, width = _shape(image)
            sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            shapes.append((channels, width, height) if sideways else (channels, height, width))
    return shapes or [(1, 1, 1)]


def _typical(shapes: list[Shape]) -> Shape:
    channels, heights, widths = zip(*shapes, strict=True)
    return max(channels), min(median_low(heights), DEFAULT_SIDE), min(median_low(widths), DEFAULT_SIDE)


def _decode_all(pictures: list[Picture], shape: Shape) -> tuple[Tensor, bool]:
    """The pixels, and whether any picture had another shape."""
    check_size(len(pictures) * prod(shape), f"{len(pictures):,} pictures of {describe(shape)}")
    with reading(f"{len(pictures):,} pictures", "Use fewer or smaller images."):
        pixels = np.empty((len(pictures), *shape), np.uint8)
    found: set[Shape] = set()
    unreadable: list[str] = []

    def fill(start: int) -> None:
        for index, picture in enumerate(pictures[start : start + _BATCH], start):
            try:
                with _opened(picture) as image:
                    found.add(_draw(image, pixels[index]))
            except (NetmarkError, Image.DecompressionBombError):
                unreadable.append(f"{picture.name} (over {MAX_PICTURE_PIXELS:,} pixels)")
            except Exception:  # Pillow raises many types on damaged files
                unreadable.append(picture.name)

    starts = range(0, len(pictures), _BATCH)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(progress.track(pool.map(fill, starts), "Decoding pictures", len(starts)))
    if unreadable:
        raise NetmarkError(
            f"Cannot read {len(unreadable):,} of {len(pictures):,} pictures: {listed(sorted(unreadable), 20)}. "
            "Remove them, or save them again as JPEG or PNG."
        )
    return torch.from_numpy(pixels), found != {shape}


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    content = picture.content
    if isinstance(content, Image.Image):
        yield content.copy()
        return
    with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=_FORMATS) as image:
        if image.width * image.height > MAX_PICTURE_PIXELS:
            raise NetmarkError(picture.name)
        yield image


def _shape(image: Image.Image) -> Shape:
    return 1 if Image.getmodebase(image.mode) == "L" else 3, image.height, image.width


def _draw(image: Image.Image, target: NDArray[np.uint8]) -> Shape:
    """Fill `target` with the picture, and return the shape that it was decoded at."""
    channels, height, width = target.shape
    image.draft(None, (2 * max(height, width),) * 2)  # a much larger JPEG is decoded at a fraction of its size
    ImageOps.exif_transpose(image, in_place=True)
    original = _shape(image)
    if image.mode == "F":
        raise ValueError("floating-point pictures have no agreed range")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to 0..255
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    if image.mode != (mode := "L" if channels == 1 else "RGB"):
        image = (image.convert("RGBA") if image.has_transparency_data else image).convert(mode)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    target[:] = np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
    return original
