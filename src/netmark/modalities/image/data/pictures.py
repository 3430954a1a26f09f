"""Decoding pictures of any size and mode into one array."""

import io
import struct
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache as once
from math import prod
from pathlib import Path
from statistics import median_low
from threading import Lock
from typing import Any

import numpy as np
import PIL
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from netmark.core import memory, progress
from netmark.core.errors import NetmarkError, listed
from netmark.core.samples import InputFile, Shape, Stored, describe
from netmark.modalities.image.data import cache, tones
from netmark.modalities.image.data.source import MAX_PICTURE_PIXELS, Picture, check_size
from netmark.models.base import Framing

DEFAULT_SIDE = 224

_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF")
"""Pillow's other formats include EPS, which it opens by running Ghostscript."""
_SURVEYED = 1000
_BATCH = 16
_SHAPE = struct.Struct("<3I")
_LARGE = 2**24
"""From this many pixels, a picture is measured against the free memory before it is decoded."""
_REVISION = 2
"""Raise it when decoding changes, so that nothing decoded the old way is taken from the cache."""


def decode(pictures: list[Picture], shape: Shape | None, framing: Framing, resizable: bool) -> Tensor | Stored:
    """Pictures that all have one shape keep it unless `resizable`. Others are framed to `shape`, or to a default."""
    paths = [picture.content for picture in pictures if isinstance(picture.content, Path)]
    if resizable and len(paths) == len(pictures):
        return _cached(pictures, cache.fingerprint(paths), shape, framing)
    shapes = _survey(pictures)
    if not resizable and len(set(shapes)) == 1:
        pixels, altered = _in_memory(pictures, shapes[0], Framing())
        if not altered:
            return pixels
        del pixels
    return _in_memory(pictures, shape or _typical(shapes), framing)[0]


def decode_one(content: bytes, shape: Shape, framing: Framing) -> Tensor:
    """A batch of one, without the threads that many pictures get."""
    pixels = np.empty((1, *shape), np.uint8)
    try:
        with _opened(Picture("the picture", content)) as image:
            _draw(image, pixels[0], framing, lambda: tones.FULL)
    except Exception:  # Pillow raises many types on damaged files
        raise NetmarkError(f"Send a JPEG or PNG picture of up to {MAX_PICTURE_PIXELS:,} pixels.") from None
    return torch.from_numpy(pixels)


def _cached(pictures: list[Picture], files: str, shape: Shape | None, framing: Framing) -> Stored:
    if shape is None:  # kept too, since Pillow decodes a PNG to find its rotation
        note = cache.entry(f"shape {files}", _SHAPE.size, lambda: [_SHAPE.pack(*_typical(_survey(pictures)))])
        shape = _SHAPE.unpack_from(note.read_bytes())
    key = f"pixels {_REVISION} {PIL.__version__} {files} {tuple(shape)} {framing.model_dump_json()}"
    size = len(pictures) * prod(shape)
    path = cache.entry(key, size, lambda: (part.tobytes() for part in _decoded(pictures, shape, framing, set())))
    return Stored.of(InputFile(path, (len(pictures), *shape)))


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


def _in_memory(pictures: list[Picture], shape: Shape, framing: Framing) -> tuple[Tensor, bool]:
    """The pixels, and whether any picture had another shape."""
    check_size(len(pictures) * prod(shape), f"{len(pictures):,} pictures of {describe(shape)}")
    pixels = np.empty((len(pictures), *shape), np.uint8)
    found: set[Shape] = set()
    for index, part in enumerate(_decoded(pictures, shape, framing, found)):
        pixels[index * _BATCH :][: len(part)] = part
    return torch.from_numpy(pixels), found != {shape}


def _decoded(pictures: list[Picture], shape: Shape, framing: Framing, found: set[Shape]) -> Iterator[NDArray[np.uint8]]:
    """The pixels, batch by batch. `found` collects the pictures' own shapes."""
    unreadable: list[str] = []
    measured, lock = once(lambda: _band(pictures)), Lock()

    def band() -> tones.Band:
        with lock:  # only a 16-bit picture asks, and only the first does the work
            return measured()

    def batch(start: int) -> NDArray[np.uint8]:
        chosen = pictures[start : start + _BATCH]
        pixels = np.empty((len(chosen), *shape), np.uint8)
        for picture, target in zip(chosen, pixels, strict=True):
            try:
                with memory.explained(f"decode {picture.name}"), _opened(picture) as image:
                    found.add(_draw(image, target, framing, band))
            except Image.DecompressionBombError:
                unreadable.append(f"{picture.name} (over {MAX_PICTURE_PIXELS:,} pixels)")
            except NetmarkError:
                raise
            except Exception:  # Pillow raises many types on damaged files
                unreadable.append(picture.name)
        return pixels

    # Tiny pictures are mostly Python's work, and threads only contend for that.
    tiny = all(height * width <= 64**2 for _, height, width in _survey(pictures[:: 1 + len(pictures) // 16]))
    starts, threads = range(0, len(pictures), _BATCH), 1 if tiny else torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[NDArray[np.uint8]]] = deque()  # short, or a slow disk would let batches pile up
        for start in progress.track(starts, "Decoding pictures", len(starts)):
            ahead.append(pool.submit(batch, start))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
    if unreadable:
        raise NetmarkError(
            f"Cannot read {len(unreadable):,} of {len(pictures):,} pictures: {listed(sorted(unreadable), 20)}. "
            "Remove them, or save them again as JPEG or PNG."
        )


def _band(pictures: list[Picture]) -> tones.Band:
    """A few frames can show that a set uses the full range. Only a narrow band needs them all."""
    few = tones.band(_deep(pictures[:: 1 + len(pictures) // 8]))
    return tones.FULL if few == tones.FULL else tones.band(_deep(pictures)) or tones.FULL


def _deep(pictures: list[Picture]) -> Iterator[NDArray[Any]]:
    for picture in pictures:
        with suppress(Exception), _opened(picture) as image:  # decoding names the unreadable ones
            if image.mode.startswith("I"):
                yield np.asarray(image)


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    content = picture.content
    if isinstance(content, Image.Image):
        yield content.copy()
        return
    with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=_FORMATS) as image:
        if image.width * image.height > MAX_PICTURE_PIXELS:
            raise Image.DecompressionBombError(picture.name)
        if image.width * image.height >= _LARGE:  # Pillow keeps a colour pixel in 4 bytes
            memory.check(4 * image.width * image.height, picture.name, "Save it at a smaller size.")
        yield image


def _shape(image: Image.Image) -> Shape:
    return 1 if Image.getmodebase(image.mode) == "L" else 3, image.height, image.width


def _draw(image: Image.Image, target: NDArray[np.uint8], framing: Framing, band: Callable[[], tones.Band]) -> Shape:
    """Fill `target` with the picture, and return its own upright shape."""
    channels, height, width = target.shape
    # No `draft`: a JPEG decoded at a fraction of its size is quicker, but is not what the model's own library sees.
    ImageOps.exif_transpose(image, in_place=True)
    original = _shape(image)
    if image.mode == "F":
        raise ValueError("floating-point pictures have no agreed range")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to 0..255
        image = Image.fromarray(tones.narrowed(np.asarray(image), band()))
    if image.has_transparency_data:
        image = flattened(image)
    if image.mode != (mode := "L" if channels == 1 else "RGB"):
        image = image.convert(mode)
    tall, wide = framing.resized((image.height, image.width), (height, width))
    if tall * wide > MAX_PICTURE_PIXELS:
        raise Image.DecompressionBombError("a thin strip grows without bound when its shorter side is enlarged")
    top, left = framing.margin(tall, height), framing.margin(wide, width)
    if image.size != (wide, tall):
        image = image.resize((wide, tall), Image.Resampling[framing.interpolation.upper()])
    if image.size != (width, height):
        image = image.crop((left, top, left + width, top + height))
    target[:] = np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, channels).transpose(2, 0, 1)
    return original


_GROUNDS = 255, 0, 128
"""In order of preference."""
_CONTRAST = 48
_INKS = 8


def flattened(image: Image.Image) -> Image.Image:
    """A drawing is laid on a ground that shows its ink.

    A photo keeps the colours stored under its transparent parts, as torchvision shows it to a model, unless most of it
    would vanish among them.
    """
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    if len(set(alpha.getextrema())) == 1:
        return image
    grey = image.convert("L")
    shown, shades = np.array(grey.histogram(alpha)), np.arange(256)
    hidden = np.array(grey.histogram()) - shown

    def lost(ground: float) -> float:
        return float(shown[abs(shades - ground) < _CONTRAST].sum() / shown.sum())

    is_drawing = np.sort(shown)[-_INKS:].sum() >= 0.9 * shown.sum()
    if not is_drawing and (not hidden.any() or lost(hidden @ shades / hidden.sum()) < 0.75):
        return image
    ground = min(_GROUNDS, key=lambda ground: max(lost(ground), 0.02))
    return Image.alpha_composite(Image.new("RGBA", image.size, (ground, ground, ground, 255)), image)
