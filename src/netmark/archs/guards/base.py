"""What guards share."""

from typing import Any, ClassVar

import torch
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


def bare(model: nn.Module) -> nn.Module:
    """The classifier behind any guards."""
    return bare(model.model) if isinstance(model, Guard) else model


def coin(pixels: Tensor, count: int) -> Tensor:
    """Random-looking numbers in [0, 1) that depend on the image alone, so that asking again reveals nothing."""
    values = quantised(pixels).flatten(1).long()
    state = (values * (torch.arange(1, values.shape[1] + 1, device=values.device) ** 2 % 65521)).sum(1, keepdim=True)
    state = state + 7919 * torch.arange(1, count + 1, device=values.device)
    for _ in range(3):
        state = state % 2147483647
        state = (state ^ state >> 13) * 48271
    return state % 2147483647 % 65536 / 65536


def gaussian(pixels: Tensor, count: int) -> Tensor:
    """`coin`, as standard normal numbers."""
    return torch.special.ndtri(coin(pixels, count) + 2**-17)


def divergence(p: Tensor, q: Tensor) -> Tensor:
    """Jensen-Shannon, between rows of positive probabilities."""
    return (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum(1) / 2
