"""White-box schemes: a string of bits, read from one layer of the suspect.

How they are read is fixed before the bits are drawn, so a model made without the key matches each with chance one half.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from netmark.core.errors import Inconclusive, KeyRejected, NetmarkError, NotApplicable
from netmark.core.key import Key
from netmark.core.suspect import Suspect
from netmark.models.base import Weighted, device_of, layers_in_order
from netmark.models.freezing import frozen
from netmark.schemes.common.base import Finding, Job, Scheme
from netmark.schemes.common.keys import ordinary
from netmark.schemes.common.recipients import Tracing, tracers
from netmark.schemes.common.triggers import counted
from netmark.training import Objective

Layer = Weighted
Reader = Callable[[], Tensor]


class Regularised(Objective):
    """Another objective, which has no parameters of its own, plus a penalty."""

    replayable = True

    def __init__(self, penalty: Reader, base: Objective | None = None, beside: Sequence[nn.Parameter] = ()) -> None:
        self.penalty, self.base, self.beside = penalty, base or Objective(), beside

    def parameters(self) -> list[nn.Parameter]:
        return list(self.beside)

    def attached(self, model: nn.Module) -> AbstractContextManager[None]:  # type: ignore[override]
        self.base.task, self.base.smoothing = self.task, self.smoothing
        return self.base.attached(model)

    def loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        self.base.scores = self.scores
        task = self.base.loss(model, inputs, labels)
        with torch.autocast(inputs.device.type, enabled=False):
            return task + self.penalty()


class BitScheme(Scheme):
    family = "weights"

    bits: int = Field(128, ge=20, le=4096, description="The length of the string. It takes 20 to reach 1e-6.")
    layer: int | None = Field(None, description="Which convolution or linear layer: 0 is the first, and -1 the last.")
    weight: float = Field(1.0, gt=0, description="The weight of the bits' loss.")

    @abstractmethod
    def reader(self, model: nn.Module, key: Key) -> Reader:
        """Gives a number for each bit, from the model as it then is. A positive one reads as 1."""

    def usual_layer(self, layers: list[Layer]) -> Layer:
        """The one with the most inputs to each neuron, which has room for the most bits."""
        return max(reversed(layers), key=lambda layer: layer.weight[0].numel())

    def claim(self, job: Job, key: Key) -> Key:
        """The layer goes by its shape and its rank among those of that shape, which outlast a change of names."""
        layers = layers_in_order(job.model, ordinary(key).inputs)
        if not layers:
            raise NotApplicable(f"{self.name} needs a convolution or a linear layer. Choose another scheme.")
        if self.layer is not None and not -len(layers) <= self.layer < len(layers):
            raise NetmarkError(f"There is no layer {self.layer}. Set layer to 0 to {len(layers) - 1}.")
        held = set(frozen(job.model))
        free = [layer for layer in layers if _weights(layer) and held.isdisjoint(_weights(layer))]
        if not free or (self.layer is not None and layers[self.layer] not in free):
            places = ", ".join(str(layers.index(layer)) for layer in free)
            raise NotApplicable(
                f"{self.name} writes to a layer that is frozen here, and would not be shipped. "
                + (f"Set layer to one that is not ({places})." if free else "Choose another scheme.")
            )
        layer = self.usual_layer(free) if self.layer is None else layers[self.layer]
        rank = [other for other in layers if other.weight.shape == layer.weight.shape].index(layer)
        return key.claiming(layer=torch.tensor([rank, *layer.weight.shape]))

    def found(self, model: nn.Module, key: Key) -> Layer:
        rank, *shape = key.claim["layer"].tolist()
        alike = [layer for layer in layers_in_order(model, ordinary(key).inputs) if [*layer.weight.shape] == shape]
        if not 0 <= rank < len(alike):
            raise Inconclusive(f"The suspect lacks the layer that carries the mark, whose weights have shape {shape}.")
        return alike[rank]

    def projection(self, key: Key, rows: int, layer: Layer, values: int) -> Tensor:
        """A secret Gaussian matrix, for `values` numbers from the layer."""
        if rows > values:
            raise NotApplicable(
                f"{self.name} needs {rows} values from its layer, which has {values}. Lower bits, or set another layer."
            )
        return torch.from_numpy((key.stream / "projection").noise(64, rows, values)).to(layer.weight.device) / 64

    def penalty(self, model: nn.Module, key: Key) -> Reader:
        read, bits = self.reader(model, key), key.extras["bits"].to(device_of(model))
        return lambda: self.weight * mismatch(read(), bits)

    def embed(self, job: Job, key: Key) -> Key:
        key = self.sealed(self.claim(job, key))
        self.embed_again(job, key)
        return key

    def embed_again(self, job: Job, key: Key) -> None:
        job.fit(Regularised(self.penalty(job.model, key)))

    def copy_for(self, job: Job, key: Key, name: str) -> None:
        job.fit(Regularised(self.penalty(job.model, key), Tracing(job.model, None, tracers(key, name))))

    def sealed(self, key: Key) -> Key:
        return key.keeping(bits=torch.from_numpy((key.bound / "bits").signs(self.bits)))

    def authenticate(self, key: Key) -> None:
        key.require("layer", torch.int64, range(3, 6))
        if not torch.equal(key.require("extras/bits", torch.int64, self.bits), self.sealed(key).extras["bits"]):
            raise KeyRejected.because("its bits are not the ones that its secret gives")

    def strictest(self, key: Key) -> float:
        return -self.bits * math.log10(2)

    def probes(self, key: Key) -> Tensor:
        return ordinary(key).inputs[:0]

    @torch.no_grad()
    def readings(self, suspect: Suspect, key: Key) -> Tensor:
        if suspect.module is None:
            raise Inconclusive(f"A {self.name} mark lies in the weights, and this suspect gives only answers.")
        return self.reader(suspect.module, key)().cpu()

    def test(self, suspect: Suspect, key: Key, alpha: float) -> Finding:
        finding = counted(self.readings(suspect, key)[: self.bits] * key.extras["bits"] > 0, 0.5)
        return Finding(finding.log10_p, details=finding.details)


def _weights(layer: Layer) -> list[nn.Parameter]:
    """What its `weight` is, or is computed from."""
    return [tensor for name, tensor in layer.named_parameters() if "weight" in name]


def mismatch(readings: Tensor, bits: Tensor) -> Tensor:
    """Binary cross-entropy, for bits of -1 and 1."""
    return F.softplus(-readings * bits).mean()
