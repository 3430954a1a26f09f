"""Putting a network, its weights and its description together, and remembering where they came from.

What a file's header may ask for is bounded. Widths and depths go by other names in every architecture, so what is
counted is the tensors that building makes.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from netmark.core import memory
from netmark.core.errors import NetmarkError
from netmark.core.records import Details, Record
from netmark.models import adapter
from netmark.models.adapter import restored
from netmark.models.base import Classifier, count_classes, device_of
from netmark.models.building import classifier, construct, is_own, network
from netmark.models.description import Description, check_classes
from netmark.models.libraries import explained
from netmark.models.wrapping import Wrapped

MOST_TENSORS = 20_000
SPARE_VALUES = 100_000_000
"""Beyond twice the file's weights: for tables that are not stored, and so that a wrong --arch is named as such."""

_SHAPED = torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn
_REMEDY = "Check its settings, and the architecture's name."


@contextmanager
def bounded(weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Stop building, before the tensor is made, where the network outgrows the memory or the `weights` meant for it."""
    held = sum(tensor.numel() for tensor in weights.values())
    with memory.explained("build the network"), _Counting(held):
        yield


class _Counting(TorchFunctionMode):
    def __init__(self, held: int) -> None:
        self.held, self.room, self.values, self.tensors = held, memory.room(), 0, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if values := _values(func, args, kwargs or {}):
            self.values, self.tensors = self.values + values, self.tensors + 1
            if self.tensors > MOST_TENSORS:
                raise NetmarkError(f"The network has more tensors than the limit of {MOST_TENSORS:,}. {_REMEDY}")
            if self.values > (most := 2 * self.held + SPARE_VALUES):
                raise NetmarkError(
                    f"The weights do not fit the architecture: it asks for {self.values:,} values or more, and the "
                    f"limit for a file that holds {self.held:,} is {most:,}. {_REMEDY}"
                )
            memory.check(4 * self.values, "The network", _REMEDY, self.room)
        return func(*args, **(kwargs or {}))


def _values(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> int:
    """How many numbers the call will make, if it is one that layers use for their weights and tables."""
    if func in _SHAPED:
        size = kwargs.get("size", args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args)
        return math.prod(map(int, size))
    if func is torch.linspace:
        return int(kwargs.get("steps") or args[2])
    if func is torch.arange and len(args) == 1:
        return int(args[0])
    return args[0].numel() if func is Tensor.clone else 0


class Origin(Record):
    """The form in which a model came, and so the form in which it is saved."""

    format: Literal["timm", "transformers", "checkpoint", "peft"]
    config: Details = {}  # noqa: RUF012  # pydantic copies it
    """A folder's config.json, or the arguments of timm's training script."""
    processor: Details = {}  # noqa: RUF012
    overruled: bool = False
    """The user stated the preprocessing, so what those two say of it is out of date."""
    suffix: str = ""
    prefix: str = ""
    """What the checkpoint puts before each weight's name."""


def origin_of(model: nn.Module) -> Origin | None:
    origin = getattr(model, "netmark_origin", None)
    return origin if isinstance(origin, Origin) else None


def net_of(model: nn.Module) -> nn.Module:
    return model.net if isinstance(model, Classifier) else model


def own_net(given: Description, instance: nn.Module | None) -> nn.Module | None:
    """A network of the user's own class, if they gave one."""
    if instance is not None:
        return net_of(restored(copy.deepcopy(instance))).cpu()
    return construct(given) if is_own(given.arch) else None


def named_net(description: Description, count: int, weights: Mapping[str, Tensor]) -> nn.Module:
    check_classes(count)
    with bounded(weights):
        return network(description.arch, description.shape, count, description.arguments)


def assembled(net: nn.Module, description: Description, origin: Origin | None) -> nn.Module:
    """The network behind its preprocessing, tried on one image. With nothing described, it takes plain pixels."""
    model = net
    if description.size or description.classes:
        trial = classifier(net, description.but(classes=()).spec(2)).to(device_of(net))
        with explained("run the model"):
            spec = description.spec(count_classes(trial, torch.zeros(1, *description.shape)))
        model = classifier(net, spec).to(device_of(net))
        model.training = net.training
    if origin:
        model.netmark_origin = origin  # type: ignore[assignment]  # as an attribute, it survives copying
    return model


def redescribed(model: nn.Module, given: Description) -> nn.Module:
    """A model that is complete already, with any class names and preprocessing that the user states."""
    if isinstance(model, Wrapped):
        return model
    if isinstance(model, Classifier) and given in (Description(), Description(arch=model.spec.arch)):
        return model
    recorded = Description.of(model.spec) if isinstance(model, Classifier) else Description(arch=given.arch)
    description, origin = given.over(recorded), origin_of(model)
    if description == recorded:
        return model
    if origin and given.size:
        origin = origin.model_copy(update={"overruled": True})
    return assembled(net_of(model), description, origin)


def fill(net: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Give the network these weights, all of them and nothing less. No layer is ever dropped or left untrained."""
    shapes = {name: tensor.shape for name, tensor in net.state_dict().items() if not nn.parameter.is_lazy(tensor)}
    resized = [name for name in shapes if name in tensors and tensors[name].shape != shapes[name]]
    with explained(f"load the weights in {source}"):
        missing, unused = ([], []) if resized else net.load_state_dict(dict(tensors), strict=False)
    require_fit(source, missing, unused, resized)
    adapter.stored_as(net, {name: tensor.dtype for name, tensor in tensors.items()})


def require_fit(source: object, missing: list[str], unused: list[str], resized: list[str]) -> None:
    faults = [
        f"{len(names)} {fault}, such as {min(names)}"
        for fault, names in (("missing", missing), ("unused", unused), ("of another shape", resized))
        if names
    ]
    if faults:
        raise NetmarkError(
            f"The weights in {source} do not fit the architecture ({'; '.join(faults)}). Give a trained classifier, "
            "with the architecture that it was trained with. If you changed its layers, name the class or function "
            "that builds it, as package.module:Class."
        )
