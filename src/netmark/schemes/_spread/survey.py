"""Finding where a model is unsure, which is where a faint tilt shows."""

from typing import NamedTuple, Self

from torch import Tensor, nn

from netmark.data import Images
from netmark.model import run
from netmark.schemes._spread import probes
from netmark.schemes._spread.probes import Made, least_sure
from netmark.schemes._spread.teacher import calibration
from netmark.streams import Stream


class Reference(NamedTuple):
    """A model without the mark, with the factor that calibrates its logits."""

    model: nn.Module
    scale: float

    @classmethod
    def calibrated(cls, model: nn.Module, held_out: Images) -> Self:
        return cls(model, calibration(run(model, held_out.pixels), held_out.labels))

    def logits(self, pixels: Tensor) -> Tensor:
        return self.scale * run(self.model, pixels)

    def unsure(self, images: Images, count: int) -> tuple[Images, Tensor]:
        """The images that it is least sure of, in that order, and its logits on them."""
        logits = self.logits(images.pixels)
        order = least_sure(logits, count)
        return images[order], logits[order]

    def unsure_seeds(self, kind: Made, sources: Tensor, stream: Stream, count: int) -> tuple[Tensor, Tensor]:
        """Seeds of made images that it is unsure of, and its logits on them."""
        seeds = probes.seeds(stream / kind, 2 * count)
        logits = self.logits(probes.made(kind, sources, seeds))
        order = least_sure(logits, count)
        return seeds[order], logits[order]
