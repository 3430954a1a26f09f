"""A guard that changes every query in one fixed way."""

import io
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.archs.guards.base import Guard, gaussian
from netmark.data import quantised
from netmark.errors import NetmarkError


class Distortion(Guard):
    """Passes every query through one of `TRANSFORMS` first."""

    kind = "distortion"

    def __init__(self, model: nn.Module, transform: str, amount: float) -> None:
        super().__init__(model, transform=transform, amount=amount)
        _, unit, (least, most), _ = TRANSFORMS[transform]
        if not least <= amount <= most:
            raise NetmarkError(f"For {transform}, give a {unit} from {least:g} to {most:g}, not {amount:g}.")

    def distorted(self, pixels: Tensor) -> Tensor:
        return TRANSFORMS[self.settings["transform"]].apply(pixels, self.settings["amount"])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(self.distorted(pixels))


def _jpeg(pixels: Tensor, quality: float) -> Tensor:
    from PIL import Image

    decoded = []
    for image in quantised(pixels).movedim(1, 3).squeeze(3).cpu().numpy():
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "JPEG", quality=round(quality))
        decoded.append(np.atleast_3d(np.asarray(Image.open(buffer))))
    return torch.from_numpy(np.stack(decoded)).movedim(3, 1).contiguous().to(pixels) / 255


def _resized(pixels: Tensor, scale: float) -> Tensor:
    size = [max(1, round(scale * side)) for side in pixels.shape[2:]]
    return F.interpolate(
        F.interpolate(pixels, size, mode="bilinear", antialias=True), pixels.shape[2:], mode="bilinear"
    )


def _shifted(pixels: Tensor, distance: float) -> Tensor:
    step = round(distance)
    return F.pad(pixels, (step, 0, step, 0), mode="replicate")[..., : pixels.shape[2], : pixels.shape[3]]


def _cropped(pixels: Tensor, scale: float) -> Tensor:
    height, width = pixels.shape[2:]
    top, left = (min(round((1 - scale) * side / 2), (side - 1) // 2) for side in (height, width))
    return F.interpolate(pixels[..., top : height - top, left : width - left], (height, width), mode="bilinear")


def _noised(pixels: Tensor, deviation: float) -> Tensor:
    return (pixels + deviation * gaussian(pixels, pixels[0].numel()).view(pixels.shape)).clamp(0, 1)


def _padded(pixels: Tensor, size: int) -> Tensor:
    return F.pad(pixels, ((size - 1) // 2, size // 2) * 2, mode="replicate")


def _blurred(pixels: Tensor, deviation: float) -> Tensor:
    reach = math.ceil(3 * deviation)
    weights = (-((torch.arange(-reach, reach + 1).to(pixels) / deviation) ** 2) / 2).softmax(0)
    kernel = weights.outer(weights).expand(pixels.shape[1], 1, -1, -1)
    return F.conv2d(_padded(pixels, len(weights)), kernel, groups=pixels.shape[1])


def _averaged(pixels: Tensor, window: float) -> Tensor:
    return F.avg_pool2d(_padded(pixels, round(window)), round(window), 1)


def _median(pixels: Tensor, window: float) -> Tensor:
    size = round(window)
    ranked = _padded(pixels, size).unfold(2, size, 1).unfold(3, size, 1).flatten(4).sort(4).values
    return (ranked[..., (size**2 - 1) // 2] + ranked[..., size**2 // 2]) / 2


def _rounded(pixels: Tensor, bits: float) -> Tensor:
    top = 2 ** round(bits) - 1
    return (pixels.clamp(0, 1) * top).round() / top


class Transform(NamedTuple):
    apply: Callable[[Tensor, float], Tensor]
    unit: str
    """What its amount measures."""
    limits: tuple[float, float]
    ladder: tuple[float, ...]
    """Amounts from mild to hard."""


TRANSFORMS = {
    "jpeg": Transform(_jpeg, "JPEG quality", (1, 100), (75, 40, 15, 5)),
    "resize": Transform(_resized, "scale", (0, 1), (0.75, 0.6, 0.45)),
    "shift": Transform(_shifted, "distance in pixels", (1, 256), (1, 2, 3)),
    "crop": Transform(_cropped, "scale", (0, 1), (0.93, 0.86, 0.79)),
    "flip": Transform(lambda pixels, _: pixels.flip(3), "number of flips", (1, 1), (1,)),
    "noise": Transform(_noised, "deviation", (0, 1), (0.02, 0.05, 0.1, 0.2)),
    "blur": Transform(_blurred, "deviation in pixels", (0.1, 16), (0.5, 0.8, 1.2, 1.6)),
    "mean": Transform(_averaged, "window in pixels", (2, 9), (2, 3, 5)),
    "median": Transform(_median, "window in pixels", (2, 9), (3, 5)),
    "quantise": Transform(_rounded, "bit depth", (1, 8), (4, 3, 2, 1)),
    "squeeze": Transform(lambda pixels, bits: _median(_rounded(pixels, bits), 2), "bit depth", (1, 8), (5, 3, 1)),
}
