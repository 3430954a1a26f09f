"""The directions in which `spread` tilts a model's logits."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from netmark.data import floats

MOST_CLASSES = 4000


class Carriers(NamedTuple):
    """Linear maps from an image to a change of its logits. Each gets one of the key's signs."""

    mean: Tensor
    basis: Tensor
    """Coarse pixels by components."""
    mixer: Tensor
    """(Classes x components) by carriers."""

    @classmethod
    def fit(cls, pixels: Tensor, logits: Tensor, count: int, mirrors: bool) -> Self:
        """The carriers that change these images' answers most, and that a copy therefore learns soonest.

        `pixels` should be images on which the unmarked model is unsure, with its `logits`.
        """
        classes = logits.shape[1]
        coarse = torch.cat([_coarse(part) for part in pixels.split(256)])
        if mirrors:  # a thief who trains on mirrored images learns only what both sides share
            coarse = (coarse + torch.cat([_coarse(part.flip(3)) for part in pixels.split(256)])) / 2
        mean = coarse.mean(0)
        centred = coarse - mean
        # The directions between class means carry the task itself.
        sums = torch.zeros(classes, len(mean)).index_add_(0, logits.argmax(1), centred)
        task = torch.linalg.svd(sums, full_matrices=False).Vh[: min(classes - 1, 9)]
        # Later components are too faint for a model to learn, and whitening would spend the tilt on them.
        wanted = max(min(112, 1000 // classes), min(32, MOST_CLASSES // classes))
        basis = _leading(centred - centred @ task.T @ task, wanted)[0]
        parts = centred @ basis
        vectors, values = _leading(score_rows((0.6 * logits).softmax(1), parts), count)
        mixer = vectors / values.sqrt()
        rows = mixer.view(classes, -1, mixer.shape[1])
        variance = (rows * (parts.T @ parts / len(parts) @ rows)).sum() / classes
        return cls(mean, basis, mixer / variance.sqrt())

    @classmethod
    def of(cls, claim: Mapping[str, Tensor]) -> Self:
        return cls(*(claim[name] for name in cls._fields))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device) for tensor in self))

    def components(self, pixels: Tensor) -> Tensor:
        return torch.cat([(_coarse(part) - self.mean) @ self.basis for part in pixels.split(256)])

    def tilt(self, pixels: Tensor, signs: Tensor) -> Tensor:
        """What to add to each image's logits: about one unit of deviation, on unsure images."""
        return self.components(pixels) @ (self.mixer @ signs).view(-1, self.basis.shape[1]).T


def score_rows(probabilities: Tensor, components: Tensor) -> Tensor:
    """Rows whose Gram matrix is near the Fisher information that top labels hold on (class, component) weights."""
    top, labels = probabilities.topk(min(3, probabilities.shape[1]))
    contrasts = torch.zeros(top.shape[1] - 1, *probabilities.shape)
    for rank, contrast in enumerate(contrasts, 1):
        weight = (top[:, :1] * top[:, rank, None]).sqrt()
        contrast.scatter_(1, labels[:, :1], weight).scatter_(1, labels[:, rank, None], -weight)
    return (contrasts[..., None] * components[:, None]).flatten(2).flatten(0, 1)


def _coarse(pixels: Tensor) -> Tensor:
    """Averaged down to 16x16 or less, so that carriers outlive resizing, JPEG and small shifts."""
    rows, columns = (-(-side // 16) for side in pixels.shape[2:])
    return F.avg_pool2d(floats(pixels), (rows, columns), ceil_mode=True).flatten(1)


def _leading(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` principal directions of the rows, and their variances, without those that have none."""
    values, vectors = torch.linalg.eigh((rows.T @ rows).double())
    kept = min(count, int((values > 1e-5 * values[-1]).sum()))
    return vectors.flip(1)[:, :kept].float(), values.flip(0)[:kept].float()
