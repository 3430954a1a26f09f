"""Showing any classifier as what netmark trains and tests: float32, with one logit for each of two or more classes.

The adapter stands in for the `forward` of one object, so the class, attributes and state dict stay the model's own.
Each layer remembers the types of its own tensors, so that record outlasts copying, wrapping and renaming.
"""

import copy
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

M = TypeVar("M", bound=nn.Module)

_SQUASHING = {torch.softmax, F.softmax, Tensor.softmax, torch.special.softmax, F.logsigmoid}
_SQUASHING |= {torch.sigmoid, Tensor.sigmoid, torch.special.expit}
_SQUASHING_IN_PLACE = {torch.sigmoid_, Tensor.sigmoid_}
_CASTS = {Tensor.half, Tensor.bfloat16, Tensor.double, Tensor.to, Tensor.type}
_TINY = torch.finfo(torch.float32).tiny


def adapted(model: M) -> M:
    """A view that shares the model's weights, or a copy if they are not float32. The model itself is unchanged."""
    if _adapter(model):
        return model
    if _is_wrapper(model):
        inner = adapted(model.get_submodule("model"))
        return model if inner is model.model else view_of(model, _modules=model._modules | {"model": inner})
    dtypes = others_in(model)
    view = cast(M, in_float32(model)) if dtypes else view_of(model)
    _Adapter(view, dtypes).put_on()
    return view


def restored(model: M) -> M:
    """Take the adapter off, in place. A wrapper of netmark's keeps one inside only where it needs it."""
    for module in model.modules():
        if (adapter := _adapter(module)) and (module is model or is_plain(module)):
            adapter.take_off(module)
            if adapter.dtypes:
                cast_back(module)
    return model


def is_adapted(model: nn.Module) -> bool:
    return any(map(_adapter, model.modules()))


def is_plain(model: nn.Module) -> bool:
    """Whether adapters have had nothing to do so far."""
    return not any(adapter.dtypes or adapter.needed for adapter in map(_adapter, model.modules()) if adapter)


def answering(model: M) -> M:
    """A view in float32 that gives one tensor, which holds the model's own scores: a softmax stays on."""
    view = adapted(model)
    if adapter := _adapter(view):
        adapter.converts = False
    return view


def view_of(model: M, **changes: Any) -> M:
    """Another object with the same weights and layers, but for these attributes."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), _compiled_call_impl=None, **changes)
    return view


def _is_wrapper(model: nn.Module) -> bool:
    """Netmark's filters and services hold a `model`, which is the one to adapt."""
    return getattr(model, "wraps_model", False)


def _adapter(module: nn.Module) -> "_Adapter | None":
    forward = vars(module).get("forward")
    return forward if isinstance(forward, _Adapter) else None


class _Adapter:
    def __init__(self, module: nn.Module, dtypes: set[torch.dtype]) -> None:
        # A cycle would keep every discarded copy in memory until the next full collection.
        self.module, self.dtypes = weakref.ref(module), dtypes
        is_method = inspect.isfunction(inspect.getattr_static(module, "forward")) and "forward" not in vars(module)
        self.replaced = {} if is_method else {"forward": module.forward}  # as after scripting or compiling
        self.plain_modes: set[bool] = set()
        self.converts, self.needed = True, False
        self.width: int | None = None

    def put_on(self) -> None:
        vars(self.module()).update(forward=self, __deepcopy__=self.copied)

    def take_off(self, module: nn.Module) -> None:
        del vars(module)["forward"], vars(module)["__deepcopy__"]
        vars(module).update(self.replaced)

    def copied(self, memo: dict[int, Any]) -> nn.Module:
        """Compiled, traced and scripted modules have their own ways to be copied, which would lose the adapter."""
        self.take_off(bare := view_of(cast(nn.Module, self.module())))
        twin = copy.deepcopy(bare, memo)
        adapter = _Adapter(twin, self.dtypes)
        adapter.plain_modes, adapter.needed, adapter.width = set(self.plain_modes), self.needed, self.width
        adapter.put_on()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"module": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, module=weakref.ref(state["module"]))

    def __call__(self, inputs: Tensor) -> Any:
        module = cast(nn.Module, self.module())
        forward = self.replaced.get("forward") or type(module).forward.__get__(module)
        count = inputs.shape[0]  # `len` would fix the batch size in an exported graph
        if module.training in self.plain_modes:
            return _rows(forward(inputs), count) if self.converts else forward(inputs)
        with _Watch(self.dtypes) as watch:
            output = forward(inputs)
        chosen = watch.chosen(output, count, self.width)
        if not self.converts:
            if chosen is output and not self.dtypes:
                self.plain_modes.add(module.training)
            return chosen
        found = _rows(chosen, count)
        if not (isinstance(found, Tensor) and found.is_floating_point() and found.ndim == 2):
            return output  # labels, or something for the caller to refuse
        if not module.training:
            self.width = found.shape[1]
        logits = watch.logits(found)
        if logits is output and found.shape[1] > 1 and not self.dtypes:
            self.plain_modes.add(module.training)
        else:
            self.needed = True
        return logits


class _Watch(TorchFunctionMode):
    """Follows one forward pass, to learn what its output was made from."""

    def __init__(self, dtypes: set[torch.dtype]) -> None:
        self.dtypes = dtypes
        self.squashed: tuple[Tensor, Tensor] | None = None
        self.features: list[weakref.ref[Tensor]] = []
        self.exponentials: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: Any = args[0] if args else (kwargs or {}).get("input")
        if func in _SQUASHING_IN_PLACE:
            given = given.clone()
        result = func(*args, **(kwargs or {}))
        if func in _SQUASHING or func in _SQUASHING_IN_PLACE:
            self.squashed = given, result
            self.exponentials.add(result.numel())
        elif func in (torch.exp, Tensor.exp):
            self.exponentials.add(result.numel())
        elif func is F.linear:
            self.features.append(weakref.ref(given))
        elif func in _CASTS and isinstance(result, Tensor) and result.dtype in self.dtypes:
            return given.to(result.device, torch.float32)  # the model casts for weights that are float32 now
        return result

    def chosen(self, output: Any, count: int, width: int | None) -> Any:
        """Of several results: `logits`; else the first that is as wide as in eval mode and feeds no further layer."""
        if isinstance(output, Mapping):
            output = output.get("logits", list(output.values()))
        output = getattr(output, "logits", output)
        if not isinstance(output, tuple | list):
            return output
        parts = [self.chosen(part, count, width) for part in output]
        parts = [part for part in parts if isinstance(part, Tensor) and _rows(part, count).ndim == 2]
        parts = [part for part in parts if part.is_floating_point() and _rows(part, count).shape[0] == count]
        fed = {id(feature()) for feature in self.features}
        return min(parts, key=lambda part: (_rows(part, count).shape[1] != width, id(part) in fed), default=output)

    def logits(self, rows: Tensor) -> Tensor:
        """What went into a final softmax or sigmoid, since the logarithm of a saturated one has no gradient."""
        values, single = rows.detach().float(), rows.shape[1] == 1
        if self.squashed and self.squashed[1].numel() == rows.numel():
            before, after = (tensor.reshape(rows.shape) for tensor in self.squashed)
            forms = (values,) if single else (values, values.exp())
            if any(torch.allclose(form, after.float(), atol=1e-5) for form in forms):
                return _two(before) if single else before
        shares = bool(((values >= 0) & (values <= 1)).all())
        if single and shares and rows.numel() in self.exponentials:  # such as a mean of sigmoids
            return torch.cat([1 - rows.float(), rows.float()], 1).add(_TINY).log()
        if single:
            are_labels = not rows.requires_grad and torch.equal(values, values.round())
            return rows if are_labels else _two(rows)
        if shares and bool(((values.sum(1) - 1).abs() < 0.01).all()):  # such as a mean of softmaxes
            return (rows.float() + _TINY).log()
        return rows.float() if rows.dtype == torch.float64 else rows


def _two(logit: Tensor) -> Tensor:
    return torch.cat([-logit, logit], 1).float() / 2


def _rows(output: Any, count: int) -> Any:
    """One row for each sample, where only dimensions of size 1 stand in the way."""
    if not isinstance(output, Tensor) or output.ndim == 2 or not output.is_floating_point():
        return output
    if output.ndim < 2:
        return output.reshape(count, -1) if count in (1, output.numel()) else output
    return output.flatten(1) if output.shape[1:].numel() == max(output.shape[1:]) else output


OTHERS = torch.float16, torch.bfloat16, torch.float64
_RECORD = "netmark_dtypes"

_Kept = torch.dtype | Tensor
"""A type; or, for float64, the values themselves, which float32 cannot hold."""


def others_in(model: nn.Module) -> set[torch.dtype]:
    return {tensor.dtype for tensor in (*model.parameters(), *model.buffers())}.intersection(OTHERS)


def in_float32(model: nn.Module) -> nn.Module:
    """A copy, which `cast_back` returns to the model's own types."""
    twin = copy.deepcopy(model)
    _record(twin, lambda tensor: tensor.detach() if tensor.dtype == torch.float64 else tensor.dtype)
    for _, tensor in _recorded(twin):
        tensor.data, tensor.grad = tensor.data.float(), None
    return twin


def stored_as(model: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
    """Note the types that a file has for these entries of the model's state dict."""
    state = model.state_dict(keep_vars=True)
    other = {id(state[name]): dtype for name, dtype in dtypes.items() if name in state}
    _record(model, lambda tensor: other.get(id(tensor), torch.float32) if tensor.dtype == torch.float32 else None)


@torch.no_grad()
def round_off(model: nn.Module) -> bool:
    """Round each weight as it will be shipped, so that later measurements are true of that. Says if it had to."""
    for kept, tensor in _recorded(model):
        tensor.copy_(_cast(tensor, kept))
    return any(_recorded(model))


def cast_back(model: nn.Module) -> None:
    for kept, tensor in _recorded(model):
        tensor.data, tensor.grad = _cast(tensor.data, kept), None
    _record(model, lambda tensor: None)


def as_stored(model: nn.Module) -> nn.Module:
    """The model as a file should hold it: a copy, if that differs."""
    if any(_recorded(model)):
        cast_back(model := copy.deepcopy(model))
    return model


def _cast(tensor: Tensor, kept: _Kept) -> Tensor:
    if not isinstance(kept, Tensor):
        return tensor.to(kept)
    if kept.shape != tensor.shape:
        return tensor.double()
    exact = kept.to(tensor.device)
    return exact.where(exact.float() == tensor, tensor.double())


def _record(model: nn.Module, kept_as: Callable[[Tensor], _Kept | None]) -> None:
    for layer in model.modules():
        own = *layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)
        found = {name: kept_as(tensor) for name, tensor in own}
        vars(layer).pop(_RECORD, None)
        if record := {name: kept for name, kept in found.items() if isinstance(kept, Tensor) or kept in OTHERS}:
            vars(layer)[_RECORD] = record


def _recorded(model: nn.Module) -> Iterator[tuple[_Kept, Tensor]]:
    for layer in model.modules():
        for name, kept in vars(layer).get(_RECORD, {}).items():
            yield kept, getattr(layer, name)
