"""The forms in which images can be handed to a suspect."""

import io
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, PositiveInt
from torch import Tensor

from netmark.data import conformed, describe, floats, quantised
from netmark.key import Key
from netmark.records import Record

Encoding = Literal["tensor", "png", "jpeg"]
Layout = Literal["nchw", "nhwc"]
Scale = Literal["unit", "normalised", "byte"]
Dims = Sequence[int | None]
"""The shape that a model declares for one image. None is a side of any length."""

_SCALES = {"unit": "in [0, 1]", "byte": "in [0, 255]", "normalised": "normalised as the owner's model does"}


class Form(Record):
    """The default is what every local model takes."""

    encoding: Encoding = "tensor"
    layout: Layout = "nchw"
    scale: Scale = "unit"
    resized: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    """The channels, height and width that the suspect declares, where they are not the key's."""
    reshaped: tuple[PositiveInt, ...] | None = None
    """For a model that takes an image flattened, or without a channel axis."""
    padded: bool = False
    """Whether a picture gets the border that the owner's resize and crop would cut off again."""
    quality: int = Field(95, ge=1, le=100)
    batch: PositiveInt | None = None
    """Images in one request."""
    presumed: bool = False
    """Whether there is reason to expect this form, so that another must do clearly better to replace it."""

    @property
    def takes_floats(self) -> bool:
        return self.encoding == "tensor" and self.scale != "byte" and not self.resized

    def array(self, pixels: Tensor, key: Key) -> NDArray[np.generic]:
        if self.resized or self.scale == "byte":
            pixels = conformed(_eight_bit(pixels), self.resized or key.shape)
        if self.scale != "byte":
            pixels = floats(pixels)
        if self.scale == "normalised":
            pixels = (pixels - key.claim["pixel_mean"].view(-1, 1, 1)) / key.claim["pixel_std"].view(-1, 1, 1)
        array = (pixels.movedim(1, 3) if self.layout == "nhwc" else pixels).contiguous().numpy()
        return array.reshape(-1, *self.reshaped) if self.reshaped else array

    def picture(self, image: Tensor, key: Key) -> bytes:
        """One CHW image as a JPEG file if that is the encoding, or else as a PNG file."""
        array = _eight_bit(image).movedim(0, 2).numpy()
        if self.padded:
            array = np.pad(array, [*key.claim["border"].tolist(), (0, 0)], mode="edge")
        picture, file = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array), io.BytesIO()
        if self.encoding == "jpeg":
            picture.save(file, "JPEG", quality=self.quality, subsampling="4:4:4")
        else:
            picture.save(file, "PNG", compress_level=1)
        return file.getvalue()

    def __str__(self) -> str:
        if self.encoding != "tensor":
            return f"{self.encoding.upper()} pictures" + (", with a border for the server to crop" * self.padded)
        size = f", resized to {describe(self.resized)}" if self.resized else ""
        return f"{self.layout.upper()} tensors {_SCALES[self.scale]}{size}"


Candidates = list[list[Form]]
"""Forms to try, in groups. The best of the first group that works at all is used."""


def tensor_forms(key: Key, dims: Dims | None = None, *, integers: bool = False) -> Candidates:
    """One group for each layout that fits the declared `dims`."""
    scales: list[Scale] = ["unit", "normalised", "byte"]
    if "pixel_mean" not in key.claim or (not key.claim["pixel_mean"].any() and (key.claim["pixel_std"] == 1).all()):
        scales.remove("normalised")
    return [
        [form.model_copy(update={"scale": scale}) for scale in (["byte"] if integers else scales)]
        for form in _layouts(key, dims or [None] * 3)
    ]


def picture_forms(key: Key, encoding: Encoding, quality: int) -> list[Form]:
    plain = Form(encoding=encoding, quality=quality)
    if "border" not in key.claim:
        return [plain]
    return [plain.model_copy(update={"padded": True, "presumed": True}), plain]


def filled(pixels: Tensor, size: int | None) -> Tensor:
    """A batch for a model that takes no other size: the last image is repeated."""
    return pixels[torch.arange(size).clamp(max=len(pixels) - 1)] if size else pixels


def _layouts(key: Key, dims: Dims) -> list[Form]:
    layouts: dict[Layout, Dims] = {"nchw": dims, "nhwc": [dims[-1], *dims[:-1]]}
    if len(dims) != 3:
        sides = tuple(side or 1 for side in dims)
        return [Form(layout=layout, reshaped=sides) for layout in layouts if math.prod(sides) == math.prod(key.shape)]
    forms = []
    for layout, declared in layouts.items():
        channels, height, width = (side or own for side, own in zip(declared, key.shape, strict=True))
        shape = channels, height, width
        if channels in (1, 3, key.shape[0]) and max(height, width) <= max(4096, *key.shape):
            forms.append(Form(layout=layout, resized=None if shape == key.shape else shape))
    return sorted(forms, key=lambda form: form.resized is not None)


def _eight_bit(pixels: Tensor) -> Tensor:
    return pixels if pixels.dtype == torch.uint8 else quantised(pixels)
