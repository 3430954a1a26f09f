"""Running an encoder on groups of texts of like length. A batch of queries that is padded as one is mostly padding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from netmark.models.adapter import view_of

_TOKENS_PER_CALL = {False: 60, True: 400}
"""What one more call costs, without gradients and with them: it adds to those of all the weights."""


def by_length(encoder: Callable[..., Any], *given: Tensor, **arguments: Any) -> Any:
    """What a Transformers encoder gives for the whole batch, with zeros for the padding.

    Two texts or more always make two groups or more. So no layer inside runs just once, and `models.stages` never
    takes one for a place where activations have a fixed shape.
    """
    arguments |= dict(zip(["input_ids"], given, strict=False))
    mask = arguments["attention_mask"].bool()
    if len(mask) < 2:
        return encoder(**arguments)
    lengths, order = mask.sum(1).sort(stable=True)
    merged: dict[str, Tensor] = {}
    for rows in order.tensor_split(_cuts(lengths.cpu(), forced=True)):
        used = mask[rows].any(0).nonzero()[:, 0] if mask[rows].any() else rows.new_zeros(1)
        tokens = {name: part[rows][:, used] for name, part in arguments.items() if isinstance(part, Tensor)}
        output = encoder(**arguments | tokens)
        for name, part in output.items():
            if isinstance(part, Tensor):
                place, sides = ((rows[:, None], used), mask.shape) if part.ndim == 3 else (rows, mask.shape[:1])
                if name not in merged:
                    merged[name] = part.new_zeros(*sides, part.shape[-1])
                merged[name][place] = part
    return type(output)(**merged)


def grouped(net: Any) -> Callable[..., Any]:
    """A Transformers network whose encoder runs `by_length`. The network itself is left as it is, for threads."""
    if net.base_model is net:
        return partial(by_length, net)
    encoder = view_of(net.base_model, forward=partial(by_length, net.base_model.forward))
    return view_of(net, _modules=net._modules | {net.base_model_prefix: encoder}).forward


def _cuts(lengths: Tensor, forced: bool = False) -> list[int]:
    """Where to part these sorted lengths: again and again where that saves the most padding."""
    if len(lengths) < 2:
        return []
    saved, last = (torch.arange(1, len(lengths)) * (lengths[-1] - lengths[:-1])).max(0)
    if saved <= _TOKENS_PER_CALL[torch.is_grad_enabled()] and not forced:
        return []
    cut = int(last) + 1
    return [*_cuts(lengths[:cut]), cut, *(cut + later for later in _cuts(lengths[cut:]))]
