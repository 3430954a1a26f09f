"""Images whose values lie outside [0, 1], as a satellite's or normalised ones do. They are kept in 256 steps."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import FiniteFloat, ValidationError
from torch import Tensor, nn

from netmark.core.errors import NetmarkError
from netmark.core.records import Details, Record
from netmark.core.samples import Data
from netmark.models.base import Classifier, Framing, Spec
from netmark.models.wrapping import Wrapped, Wrappers

_OUTLIERS = 1e-4  # at each end, which would make every step coarse
_VALUES_AT_ONCE = 2**22


class Span(Record):
    """For each channel, the values that 0 and 255 stand for."""

    low: tuple[FiniteFloat, ...]
    high: tuple[FiniteFloat, ...]

    @classmethod
    def of(cls, details: Details) -> Self | None:
        try:
            span = cls.model_validate(details["span"]) if "span" in details else None
        except ValidationError:
            span = cls(low=(), high=())
        if span and not (0 < len(span.low) == len(span.high) and np.less(span.low, span.high).all()):
            raise NetmarkError("The range of the images' values is damaged. Restore the file from a copy.")
        return span

    @classmethod
    def around(cls, images: NDArray[Any]) -> Self:
        sample = images[:: images.size // _VALUES_AT_ONCE + 1]
        low, high = np.quantile(sample, [_OUTLIERS, 1 - _OUTLIERS], (0, 2, 3)).astype(np.float64)
        return cls(low=low.tolist(), high=np.where(high > low, high, low + 1).tolist())

    @property
    def details(self) -> Details:
        return {"span": self.model_dump(mode="json")}

    def narrowed(self, images: NDArray[Any]) -> Tensor:
        if images.shape[1] != len(self.low) or not np.isfinite(images).all():
            raise NetmarkError(f"The model takes images of {len(self.low)} channels, with finite values. Give such.")
        low, width = self._sides(torch.device("cpu"))
        parts = np.array_split(images, images.size // _VALUES_AT_ONCE + 1)
        shares = ((torch.from_numpy(part.astype(np.float32)) - low) / width for part in parts)
        return torch.cat([(255 * part).round().clamp(0, 255).byte() for part in shares]).contiguous()

    def widened(self, pixels: Tensor) -> Tensor:
        low, width = self._sides(pixels.device)
        return low + width * pixels

    def _sides(self, device: torch.device) -> tuple[Tensor, Tensor]:
        low, high = (torch.tensor(end, device=device).view(-1, 1, 1) for end in (self.low, self.high))
        return low, high - low


class Widened(Wrapped):
    """A module of the user's that takes such values. To a verifier they are one more normalisation."""

    def __init__(self, net: nn.Module, spec: Spec) -> None:
        Classifier.__init__(self, net, spec, channels_last=False)

    def handed_back(self) -> nn.Module:
        return self.net


class ImageWrappers(Wrappers):
    def around(self, net: nn.Module, spec: Spec) -> Classifier | None:
        return Widened(net, spec) if Span.of(spec.framing.details) else None

    def fed(self, model: nn.Module, data: Data) -> nn.Module | None:
        if not (span := Span.of(data.details)):
            return None
        widths = np.subtract(span.high, span.low)
        fields = {"mean": (-np.divide(span.low, widths)).tolist(), "std": (1 / widths).tolist()}
        spec = Spec(arch="", shape=data.shape, classes=(), framing=Framing(details=data.details), **fields)
        return Widened(model, spec).to(next((weight.device for weight in model.parameters()), None))
