"""The parts of any network, found by watching it run: its head, its cost, and where its last stage begins.

Nothing here knows an architecture. A stage is run from cached activations by sending one input through the layers
before it, and exchanging their output for the cache. Each such shortcut is checked against the whole network first.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.core.modality import modality_of
from netmark.core.samples import floats
from netmark.models.base import device_of, evaluating, run, tapped, weighted_layers
from netmark.models.freezing import trainable

_TRIAL_INPUTS = 3
_FLOPS_PER_VALUE = 300
_MOST_CUTS_TRIED = 16
_ROUGHEST, _WILD = 0.1, 5
_WIDEST = 4096  # features. Least squares takes the cube of their number


class Call(NamedTuple):
    """A module that runs once in a forward pass."""

    module: nn.Module
    start: int
    end: int
    """How many calls had ended when it started, and when it ended itself."""
    flops_after: float


@dataclass(frozen=True)
class Anatomy:
    model: nn.Module
    examples: Tensor
    """A few float inputs, on the model's device."""
    calls: list[Call]
    """In the order in which they end."""
    head: nn.Module | None
    """The last convolution or linear layer. None in a traced or scripted model, whose layers cannot be watched."""
    flops: float
    """Of its convolutions and linear layers, for one input."""
    work: float
    """The same, with the cost of moving its activations, which is most of the time in a light network."""

    @classmethod
    def of(cls, model: nn.Module, inputs: Tensor) -> Self:
        examples, weighted = floats(inputs[:_TRIAL_INPUTS].to(device_of(model))), set(weighted_layers(model))
        calls, started, flops, values = list[Call](), dict[nn.Module, int](), 0.0, 0.0

        def start(module: nn.Module, _: object) -> None:
            started[module] = len(calls)

        def end(module: Any, _: object, output: Any) -> None:
            nonlocal flops, values
            if module in weighted:
                flops += 2 * output.numel() * module.weight[0].numel() / len(examples)
                values += output.numel() / len(examples)
            calls.append(Call(module, started[module], len(calls) + 1, flops))

        with ExitStack() as hooks:
            for module in (each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)):
                hooks.enter_context(module.register_forward_pre_hook(start))
                hooks.enter_context(module.register_forward_hook(end))
            run(model, examples)
        times = Counter(call.module for call in calls)
        calls = [call for call in calls if times[call.module] == 1]
        head = next((call.module for call in reversed(calls) if call.module in weighted), None)
        flops = max(flops, 2.0 * sum(map(Tensor.numel, model.parameters())))
        return cls(model, examples, calls, head, flops, flops + _FLOPS_PER_VALUE * values)

    @cached_property
    @torch.no_grad()
    def bears_bfloat16(self) -> bool:
        """Most networks' features move by 1% in it. MobileNetV3's can move by half."""
        with evaluating(self.model):
            exact = self.seeing(self.examples)[1]
            with torch.autocast(self.examples.device.type, torch.bfloat16):
                rough = self.seeing(self.examples)[1]
        return bool((rough - exact).norm() <= _ROUGHEST * (exact - exact.mean(0)).norm())

    def whole(self) -> "Stage":
        return Stage(self, None, trainable(self.model), 1.0)

    def last_stage(self, share: float) -> "Stage":
        """The stage whose share of the work is nearest to this. It is the whole network if that cannot be cut."""
        heads = set(self.head.parameters()) if self.head else set()
        for call in self._boundaries(1 - share)[:_MOST_CUTS_TRIED]:
            earlier = {weight for each in self.calls if each.end <= call.end for weight in each.module.parameters()}
            later = {weight for each in self.calls if each.start >= call.end for weight in each.module.parameters()}
            weights = [weight for weight in trainable(self.model) if weight in later and weight not in earlier]
            stage = Stage(self, call.module, weights, 1 - call.flops_after / self.flops)
            if {weight for weight in weights if weight.ndim > 1} - heads and stage.is_sound():
                return stage
        return self.whole()

    def midway(self) -> nn.Module | None:
        return next((call.module for call in self._boundaries(0.5)), None)

    def _boundaries(self, done: float) -> list[Call]:
        """After each layer with weights, the outermost module that ends there. The nearest to this share come first."""
        found: dict[float, Call] = {}
        for call in (call for call in self.calls if 0 < call.flops_after < self.calls[-1].flops_after):
            if call.start <= (held := found.get(call.flops_after, call)).start or _is_layer(held):
                found[call.flops_after] = call
        return sorted(found.values(), key=lambda call: abs(call.flops_after / self.flops - done))

    def seeing(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and what the head made them from, averaged over places or tokens. Without a head, the logits."""
        with tapped([self.head] if self.head else [], inputs=True) as seen:
            logits = self.model(inputs).float()
        if self.head not in seen:
            return logits, logits
        features = seen[self.head].float()
        features = features.movedim(1, -1) if isinstance(self.head, nn.Conv1d | nn.Conv2d) else features
        features = features.reshape(len(logits), -1, features.shape[-1]).mean(1)
        return logits, F.adaptive_avg_pool1d(features, _WIDEST // 2) if features.shape[1] > _WIDEST else features

    def linear_head(self) -> "LinearHead | None":
        """The head, if the logits are just its output and its weights may change."""
        weight = getattr(self.head, "weight", None)
        if self.head is None or weight is None or not any(weight is each for each in trainable(self.model)):
            return None
        head = LinearHead(self.head)
        with torch.no_grad(), evaluating(self.model):
            logits, features = self.seeing(self.examples)
            fits = weight[0].numel() == features.shape[1] and len(weight) in (1, logits.shape[1])
            return head if fits and _close(centred(head.logits(features)), centred(logits)) else None


class LinearHead(NamedTuple):
    """A last layer that can be changed in closed form. One output stands for two classes, as in `models.adapter`."""

    layer: Any

    @property
    def has_bias(self) -> bool:
        return self.layer.bias is not None and self.layer.bias.requires_grad

    def logits(self, features: Tensor) -> Tensor:
        weight, bias = self.layer.weight.detach().flatten(1), self.layer.bias
        logits = features @ weight.to(features).T + (0 if bias is None else bias.detach().to(features))
        return torch.cat([-logits, logits], 1) / 2 if len(weight) == 1 else logits

    @torch.no_grad()
    def add(self, change: Tensor) -> None:
        """`change` has a column for each class, and a row for each feature and then one for the bias."""
        weight = self.layer.weight
        change = (change[:, 1:] - change[:, :1] if len(weight) == 1 else change).to(weight)
        weight += change[:-1].T.reshape(weight.shape)
        if self.has_bias:
            self.layer.bias += change[-1]


class Stage(NamedTuple):
    """All of a network that comes after the module `cut`. With none, it is the whole network."""

    anatomy: Anatomy
    cut: nn.Module | None
    weights: list[nn.Parameter]
    """Those that may change."""
    share: float
    """Of a forward pass's work."""

    def entering(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits and the features, and what the stage made them from."""
        if self.cut is None:
            return *self.anatomy.seeing(inputs), inputs
        kept = []
        with self.cut.register_forward_hook(lambda _, __, output: kept.append(_first(output).clone())):
            return *self.anatomy.seeing(inputs), kept[0]

    def resumed(self, activations: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the features, from what `entering` gave."""
        if self.cut is None:
            return self.anatomy.seeing(activations)

        def exchange(_: nn.Module, __: object, output: Any) -> Any:
            given = activations.to(_first(output).dtype, copy=True)  # the next layer may work in place
            return (given, *output[1:]) if isinstance(output, tuple) else given

        with self.cut.register_forward_hook(exchange):
            return self.anatomy.seeing(self.anatomy.examples[:1])

    def is_sound(self) -> bool:
        """Whether all that the output owes to the input passes through the cut."""
        try:
            with torch.no_grad(), evaluating(self.anatomy.model):
                logits, _, activations = self.entering(self.anatomy.examples)
                if activations.ndim > 2 and modality_of(self.anatomy.examples.shape[1:]).is_ragged:
                    return False
                return len(activations) == len(logits) and _close(self.resumed(activations[1:])[0], logits[1:])
        except Exception:  # the model's own code, which was never meant to run this way
            return False

    @contextmanager
    def learning(self, weights: list[nn.Parameter]) -> Iterator[None]:
        """Only these weights get gradients."""
        free = set(weights)
        with ExitStack() as undo:
            for weight in self.anatomy.model.parameters():
                undo.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(weight in free)
            yield


def tamed(rows: Tensor) -> Tensor:
    """Some networks' activations grow a thousandfold on a few inputs. Those rows would decide any fit alone."""
    lengths = rows.norm(dim=1, keepdim=True)
    limit = _WILD * lengths.median()
    return torch.where(lengths > limit, rows * limit / lengths, rows) if limit > 0 else rows


def centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)


def _is_layer(call: Call) -> bool:
    return next(call.module.children(), None) is None


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _close(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= 2e-3 * theirs.norm())
