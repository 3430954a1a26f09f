"""What a thief can put in front of a model. A guarded model is saved, loaded and verified like any other."""

import copy
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.core.errors import NetmarkError
from netmark.core.modality import modality_of
from netmark.models.base import Spec, spec_of, tapped, weighted_layers


class Guard(nn.Module):
    """`settings` are the constructor's other arguments. With the state dict they rebuild the guard."""

    kind: ClassVar[str]
    wraps_model = True
    is_layer: ClassVar[bool] = False
    """Whether it is a part of the classifier, and no filter in front of one."""
    outputs: Any = None
    """See `views.outputs_of`. With None they are those of the model."""

    def __init__(self, model: nn.Module, **settings: Any) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    @property
    def spec(self) -> Spec | None:
        return spec_of(self.model)


class Filter(Guard):
    """A guard that treats some queries as suspicious."""

    def flags(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError


def bare(model: nn.Module) -> nn.Module:
    """The classifier behind any guards."""
    return bare(model.model) if isinstance(model, Guard) and not model.is_layer else model


def coin(inputs: Tensor, count: int) -> Tensor:
    """Random-looking numbers in [0, 1) that depend on the sample alone, so that asking again reveals nothing."""
    values = modality_of(inputs.shape[1:]).stored(inputs).flatten(1).long()
    state = (values * (torch.arange(1, values.shape[1] + 1, device=values.device) ** 2 % 65521)).sum(1, keepdim=True)
    state = state + 7919 * torch.arange(1, count + 1, device=values.device)
    for _ in range(3):
        state = state % 2147483647
        state = (state ^ state >> 13) * 48271
    return state % 2147483647 % 65536 / 65536


def gaussian(inputs: Tensor, count: int) -> Tensor:
    """`coin`, as standard normal numbers."""
    return torch.special.ndtri(coin(inputs, count) + 2**-17)


def divergence(p: Tensor, q: Tensor) -> Tensor:
    """Jensen-Shannon, between rows of positive probabilities."""
    return (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum(1) / 2


MOST_VOTERS = 16


class Vote(Guard):
    """Answers with the majority of the model and some others of its architecture. The others break ties."""

    kind = "vote"

    def __init__(self, model: nn.Module, others: int) -> None:
        super().__init__(model, others=others)
        if not 1 <= others <= MOST_VOTERS:
            raise NetmarkError(f"An ensemble has 1 to {MOST_VOTERS} other models, not {others}. Check the file.")
        self.others = nn.ModuleList(copy.deepcopy(bare(model)) for _ in range(others))

    def forward(self, inputs: Tensor) -> Tensor:
        logits = torch.stack([voter(inputs) for voter in (self.model, *self.others)])
        votes = F.one_hot(logits.argmax(2), logits.shape[2]).sum(0)
        return (votes + logits[1:].softmax(2).mean(0) / 2 + 1e-9).log()


class Diversion(Filter):
    """Passes a query to an honest model if its features lie far along one direction, or far from the centre."""

    kind = "diversion"
    direction: Tensor
    centre: Tensor
    thresholds: Tensor

    def __init__(self, model: nn.Module, width: int) -> None:
        super().__init__(model, width=width)
        self.honest = copy.deepcopy(bare(model))
        for name, size in ("direction", width), ("centre", width), ("thresholds", 2):
            self.register_buffer(name, torch.zeros(size))

    def _seeing(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        with tapped(weighted_layers(bare(self.model)), inputs=True) as seen:
            logits = self.model(inputs)
        layer, features = [*seen.items()][-1]
        features = features.movedim(1, -1) if isinstance(layer, nn.Conv1d | nn.Conv2d) else features
        return logits, features.reshape(len(inputs), -1, len(self.centre)).float().mean(1)

    def features(self, inputs: Tensor) -> Tensor:
        return self._seeing(inputs)[1]

    def oddness(self, features: Tensor) -> Tensor:
        return torch.stack([features @ self.direction, (features - self.centre).norm(dim=1)], 1)

    def flags(self, inputs: Tensor) -> Tensor:
        return self._are_odd(self.features(inputs))

    def _are_odd(self, features: Tensor) -> Tensor:
        return (self.oddness(features) > self.thresholds).any(1)

    def forward(self, inputs: Tensor) -> Tensor:
        logits, features = self._seeing(inputs)
        flagged = self._are_odd(features)
        return logits.index_put((flagged,), self.honest(inputs[flagged]).to(logits)) if flagged.any() else logits


GUARDS: dict[str, type[nn.Module]] = {guard.kind: guard for guard in (Vote, Diversion)}
"""Those that suit any modality."""
