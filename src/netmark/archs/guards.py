"""What a thief can put in front of a model. A guarded model is saved, loaded and verified like any other."""

import io
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.data import quantised
from netmark.model import Spec, spec_of


class Guard(nn.Module):
    """`settings` are the constructor's other arguments. With the state dict they rebuild the guard."""

    kind: ClassVar[str]

    def __init__(self, model: nn.Module, **settings: Any) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    @property
    def spec(self) -> Spec | None:
        return spec_of(self.model)


def coin(pixels: Tensor, count: int) -> Tensor:
    """Random-looking numbers in [0, 1) that depend on the image alone, so that asking again reveals nothing."""
    values = quantised(pixels).flatten(1).long()
    state = (values * (torch.arange(1, values.shape[1] + 1, device=values.device) ** 2 % 65521)).sum(1, keepdim=True)
    state = state + 7919 * torch.arange(1, count + 1, device=values.device)
    for _ in range(3):
        state = state % 2147483647
        state = (state ^ state >> 13) * 48271
    return state % 2147483647 % 65536 / 65536


class QueryFilter(Guard):
    """Answers at random when the autoencoder of the predicted class cannot reproduce the query.

    Each class has a linear autoencoder with tied weights, on images of at most 32x32 pixels. The three
    scores are the L1 and L2 distances and the Jensen-Shannon divergence between the two images' intensities.
    """

    kind = "query-filter"
    centres: Tensor
    bases: Tensor
    thresholds: Tensor

    def __init__(self, model: nn.Module, classes: int, values: int, codes: int) -> None:
        super().__init__(model, classes=classes, values=values, codes=codes)
        self.register_buffer("centres", torch.zeros(classes, values))
        self.register_buffer("bases", torch.zeros(classes, values, codes))
        self.register_buffer("thresholds", torch.full((classes, 3), torch.inf))

    @staticmethod
    def flattened(pixels: Tensor) -> Tensor:
        return (F.adaptive_avg_pool2d(pixels, 32) if pixels[0, 0].numel() > 32 * 32 else pixels).flatten(1)

    def learn(self, seen: Tensor, labels: Tensor) -> None:
        """Fit the autoencoders to flattened images. Their best weights are the principal components."""
        for label, (centre, basis) in enumerate(zip(self.centres, self.bases, strict=True)):
            members = seen[labels == label]
            components = torch.pca_lowrank(members, min(basis.shape[1], *members.shape), niter=4)[2]
            centre.copy_(members.mean(0))
            basis.zero_()[:, : components.shape[1]] = components

    def scores(self, pixels: Tensor, predicted: Tensor) -> Tensor:
        seen = self.flattened(pixels)
        made = torch.empty_like(seen)
        for label in predicted.unique():
            basis, centre, chosen = self.bases[label], self.centres[label], predicted == label
            made[chosen] = ((seen[chosen] - centre) @ basis @ basis.T + centre).clamp(0, 1).to(made.dtype)
        p, q = (F.normalize(image.clamp(0, 1) + 1e-4, p=1) for image in (seen, made))
        divergence = (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum(1) / 2
        return torch.stack([(seen - made).abs().mean(1), (seen - made).square().mean(1).sqrt(), divergence], 1)

    def flags(self, pixels: Tensor, logits: Tensor | None = None) -> Tensor:
        predicted = (self.model(pixels) if logits is None else logits).argmax(1)
        return (self.scores(pixels, predicted) > self.thresholds[predicted]).any(1)

    def forward(self, pixels: Tensor) -> Tensor:
        logits = self.model(pixels)
        return torch.where(self.flags(pixels, logits)[:, None], coin(pixels, logits.shape[1]), logits)


class Dither(Guard):
    """Adds noise to the logits, which changes answers only near the decision boundary."""

    kind = "dither"

    def __init__(self, model: nn.Module, noise: float) -> None:
        super().__init__(model, noise=noise)

    def forward(self, pixels: Tensor) -> Tensor:
        logits = self.model(pixels)
        return logits + self.settings["noise"] * torch.special.ndtri(coin(pixels, logits.shape[1]) + 2**-17)


class Distortion(Guard):
    """Passes every query through JPEG, a smaller size or a shift first."""

    kind = "distortion"

    def __init__(self, model: nn.Module, transform: str, amount: float) -> None:
        super().__init__(model, transform=transform, amount=amount)

    def forward(self, pixels: Tensor) -> Tensor:
        transform = {"jpeg": _jpeg, "resize": _resized, "shift": _shifted}[self.settings["transform"]]
        return self.model(transform(pixels, self.settings["amount"]))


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


GUARDS: dict[str, type[Guard]] = {guard.kind: guard for guard in (QueryFilter, Dither, Distortion)}
