"""Moving images along the sign of a gradient."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.data import Images, floats, quantised
from netmark.model import batch_size, device_of, evaluating


def ascended(pixels: Tensor, gain: Callable[[Tensor], Tensor], step: float) -> Tensor:
    """Float pixels, one signed step up `gain`, clipped to [0, 1]."""
    moving = pixels.detach().requires_grad_()
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(gain(moving), moving)
    return (pixels + step * gradient.sign()).clamp(0, 1)


def pushed(model: nn.Module, images: Images, step: float, rounds: int = 1) -> Tensor:
    """8-bit images moved away from their labels, or towards them for a negative step. One round is FGSM."""
    device, size, moved = device_of(model), batch_size(images), []
    with evaluating(model):
        for part, labels in zip(images.batches(size), images.labels.to(device).split(size), strict=True):
            pixels = floats(part.to(device))
            for _ in range(rounds):
                pixels = ascended(pixels, lambda x: F.cross_entropy(model(x), labels, reduction="sum"), step)  # noqa: B023
            moved.append(quantised(pixels).cpu())
    return torch.cat(moved)
