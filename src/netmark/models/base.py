"""Classifiers, how they are fed, and what netmark does to any `nn.Module` that maps float inputs to logits."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, TypeVar, cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from netmark.core.errors import NetmarkError, first_line
from netmark.core.memory import recycling
from netmark.core.modality import modality_of
from netmark.core.records import Details, Record
from netmark.core.samples import Samples, describe, floats
from netmark.core.task import CLASSIFICATION, Task
from netmark.models.adapter import adapted

Weighted = nn.Conv1d | nn.Conv2d | nn.Linear
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]


class Framing(Record):
    """A photo is resized, and the model's input is cut from its centre. By default it is squashed to fit."""

    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The new length of the shorter side, or the new height and width."""
    interpolation: Interpolation = "bilinear"
    rounding: Literal["even", "down"] = "even"
    """Where a crop starts that falls between two pixels: "even" in torchvision and timm, "down" in Transformers."""
    details: Details = {}  # noqa: RUF012  # pydantic copies it
    """For other kinds of input, what a file is made to fit. See `Modality`."""

    def resized(self, photo: tuple[int, int], target: tuple[int, int]) -> tuple[int, int]:
        """The height and width that a photo takes before `target` is cut from it."""
        if isinstance(self.resize, int):
            return self.resize * photo[0] // min(photo), self.resize * photo[1] // min(photo)
        return self.resize or target

    def margin(self, side: int, target: int) -> int:
        """How much is cut from the start of a side. It is negative where the side is too short, and gets padded."""
        half = (side - target) / 2
        return round(half) if self.rounding == "even" and half > 0 else int(half)

    def uncropped(self, height: int, width: int) -> tuple[int, int]:
        """The size of a picture that reaches the model with its border cut off, and no other change."""
        if isinstance(self.resize, int):
            border = self.resize - min(height, width)
            return height + border, width + border
        return self.resize or (height, width)


M = TypeVar("M", bound=nn.Module)

_VALUES_PER_BATCH = 400_000  # small enough that a CPU's cache holds the first layers


class Spec(Record):
    """All that is needed, beside the weights, to rebuild a classifier and to feed it."""

    arch: str
    shape: tuple[PositiveInt, ...]
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    framing: Framing = Framing()
    arguments: Details = {}  # noqa: RUF012  # pydantic copies it
    """What the architecture's constructor takes beside the shape and the number of classes."""
    processor: dict[str, str] = {}  # noqa: RUF012
    """The files of its tokenizer or feature extractor, by name."""


class Classifier(nn.Module):
    """A network with its normalisation, input size and class names."""

    replayable = True
    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, spec: Spec, *, channels_last: bool = True) -> None:
        super().__init__()
        self.net, self.spec = net, spec
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        for name in ("mean", "std"):
            values = torch.tensor(getattr(spec, name)).view(-1, *[1] * (len(spec.shape) - 1))
            self.register_buffer(name, values, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = next((tensor.dtype for tensor in self.net.parameters() if tensor.is_floating_point()), inputs.dtype)
        output = self.net(((inputs - self.mean) / self.std).to(dtype, memory_format=self.layout))
        return plain(output)


def plain(output: Any, mask: Tensor | None = None) -> Any:
    """Transformers, and Inception while training, return more than the logits.

    A Transformers encoder's embedding is the mean of the tokens under a `mask`. Without one it is the first token,
    or the mean of a feature map or of windows.
    """
    if (states := getattr(output, "last_hidden_state", None)) is None or hasattr(output, "logits"):
        return getattr(output, "logits", output)
    if mask is not None:
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
    if states.ndim == 4:
        return states.mean((2, 3))
    return states.mean(1) if hasattr(output, "reshaped_hidden_states") else states[:, 0]


def spec_of(model: nn.Module) -> Spec | None:
    """The description that a model carries, if it carries one."""
    spec = getattr(model, "spec", None)
    return spec if isinstance(spec, Spec) else None


def weights_of(model: nn.Module) -> nn.Module:
    """The model without a wrapper that marks its answers, if it has one."""
    return model.get_submodule("model") if getattr(model, "marks_answers", False) else model


def task_of(model: nn.Module) -> Task:
    return getattr(model, "netmark_task", CLASSIFICATION)


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in model.parameters()), torch.device("cpu"))


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def batch_size(inputs: Tensor | Samples) -> int:
    """How many of these samples to pass through a model at once."""
    return max(16, _VALUES_PER_BATCH // math.prod(inputs.shape if isinstance(inputs, Samples) else inputs.shape[1:]))


def batches(inputs: Tensor | Samples, times: int = 1) -> Iterable[Tensor]:
    size = times * batch_size(inputs)
    return inputs.batches(size) if isinstance(inputs, Samples) else inputs.split(size)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, with each submodule's own mode restored afterwards."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


@torch.no_grad()
def run(model: nn.Module, inputs: Tensor | Samples, through: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """The model's outputs in eval mode, on the CPU. `through`, if given, is called on each batch in its place."""
    device, call = device_of(model), through or model
    parts = batches(inputs, 8 if device.type == "cuda" else 1)
    with evaluating(model), recycling():
        return torch.cat([call(floats(part.to(device))).cpu() for part in parts])


def predict(model: nn.Module, inputs: Tensor | Samples) -> Tensor:
    return task_of(model).answers(run(model, inputs))


def correct(model: nn.Module, samples: Samples) -> Tensor:
    """Which of them it answers rightly."""
    return task_of(model).same(predict(model, samples), samples.labels)


def accuracy(model: nn.Module, samples: Samples) -> float:
    return int(correct(model, samples).sum()) / len(samples)


def count_classes(model: nn.Module, inputs: Tensor) -> int:
    """How many logits the model gives for such samples. Refuses a model that cannot take them."""
    model, given, spec = adapted(model), describe(inputs.shape[1:]), spec_of(model)
    noun = modality_of(inputs.shape[1:]).noun
    if spec and not modality_of(inputs.shape[1:]).takes(spec, tuple(inputs.shape[1:])):
        raise NetmarkError(
            f"The model takes {noun} of shape {describe(spec.shape)}, but these are {given}. "
            "Give the model and the data that belong together."
        )

    def checked(batch: Tensor) -> Tensor:
        logits = model(batch)
        if not (isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > 1):
            raise NetmarkError("The model must return a logit or probability for each class. Wrap it so that it does.")
        return logits

    try:
        return run(model, inputs[:2], checked).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise NetmarkError(
            f"The model cannot take float {noun} of shape {given}: {first_line(error)}. "
            "Give the model and the data that belong together."
        ) from None


def weighted_layers(model: nn.Module) -> list[Weighted]:
    """A convolution along time whose weight is computed, as in wav2vec2, has none to change."""
    layers = (module for module in model.modules() if isinstance(module, Weighted))
    return [layer for layer in layers if not (isinstance(layer, nn.Conv1d) and is_parametrized(layer))]


@contextmanager
def tapped(layers: Sequence[nn.Module], *, inputs: bool = False) -> Iterator[dict[nn.Module, Tensor]]:
    """Collect the layers' outputs (or inputs) during forward passes, in the order that they first ran."""
    seen: dict[nn.Module, Tensor] = {}

    def keep(layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        value = arguments[0] if inputs and arguments else output
        if isinstance(value, Tensor):
            seen[layer] = value.clone()  # the next layer may work in place

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        yield seen


def layers_in_order(model: nn.Module, inputs: Tensor) -> list[Weighted]:
    """The convolutions and linear layers that a forward pass calls, first to last."""
    with tapped(weighted_layers(model)) as seen:
        run(model, inputs[:2])
    return cast(list[Weighted], list(seen))


def inputs_of(model: nn.Module, layer: nn.Module, inputs: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """What a layer sees, passed through `reduce` batch by batch."""
    with tapped([layer], inputs=True) as seen:

        def through(batch: Tensor) -> Tensor:
            model(batch)
            return reduce(seen[layer])

        return run(model, inputs, through)


def features(model: nn.Module, inputs: Tensor) -> Tensor:
    """What the model's last layer sees."""
    return inputs_of(model, layers_in_order(model, inputs)[-1], inputs, nn.Flatten())


@torch.no_grad()
def reinitialised(model: M) -> M:
    """The same architecture with nothing left of its training."""
    fresh = copy.deepcopy(model)
    for module in fresh.modules():
        if reset := getattr(module, "reset_parameters", None):
            reset()
        else:  # such as position embeddings: keep only their mean and scale
            for tensor in module.parameters(recurse=False):
                tensor.normal_(float(tensor.mean()), float(tensor.std(correction=0)))
    return fresh.requires_grad_()
