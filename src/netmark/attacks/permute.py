"""Shuffle the order of neurons, which changes no answer but scrambles a mark that is read from the weights.

She needs no map of the network: she tries each likely shuffle, and keeps those that leave the logits as they were.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from netmark.attacks.common.base import Attack, AttackOutput, Thief
from netmark.core.errors import NotApplicable
from netmark.models.base import Weighted, run, tapped


class Axis(NamedTuple):
    """One dimension of a tensor that runs over some neurons, with one entry or a block of entries for each."""

    tensor: Tensor
    dim: int

    def reorder(self, order: Tensor) -> None:
        blocks = self.tensor.unflatten(self.dim, (len(order), -1))
        blocks.copy_(blocks.index_select(self.dim, order.to(self.tensor.device)))


class Permute(Attack):
    name = "permute"
    paper = "https://arxiv.org/abs/2108.04974"

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        model, inputs, kept = thief.copy(), thief.own.inputs[:16], 0
        with tapped([module for module in model.modules() if _tensors(module)]) as seen:
            logits = run(model, inputs)
        for width, axes in _candidates([*seen]):
            order = torch.randperm(width)
            for axis in axes:
                axis.reorder(order)
            # Sums in another order round differently, and a GPU's convolutions round coarsely.
            if (run(model, inputs) - logits).abs().max() <= 0.01 * logits.std():
                kept += 1
                continue
            for axis in axes:
                axis.reorder(order.argsort())
        if not kept:
            raise NotApplicable("The model has no hidden layer whose neurons can change places.")
        yield AttackOutput(model, details={"groups_of_neurons_shuffled": kept})


def _tensors(module: nn.Module) -> list[Tensor]:
    own = *module.parameters(recurse=False), *module.buffers(recurse=False)
    return [tensor.detach() for tensor in own if tensor.ndim]


def _candidates(modules: list[nn.Module]) -> Iterator[tuple[int, list[Axis]]]:
    """Axes that may run over the same neurons, given the modules in the order that they ran."""
    places = [place for place, module in enumerate(modules) if isinstance(module, Weighted)]
    if len(places) < 2:
        return
    writers = [[Axis(tensor, 0) for tensor in _tensors(module)] for module in modules]
    readers = {place: Axis(max(_tensors(modules[place]), key=Tensor.dim), 1) for place in places[1:]}

    # A layer, its normalisation and the next layer.
    for first, second in pairwise(places):
        width, reader = len(writers[first][0].tensor), readers[second]
        if reader.tensor.shape[1] % width == 0:
            yield width, [*(a for axes in writers[first:second] for a in axes if len(a.tensor) == width), reader]

    # Everything of one width at once, since shortcuts tie the layers of a residual stage together.
    hidden = [*(axis for axes in writers[places[0] : places[-1]] for axis in axes), *readers.values()]
    for width in sorted({axis.tensor.shape[axis.dim] for axis in hidden} - {1}):
        yield width, [axis for axis in hidden if axis.tensor.shape[axis.dim] == width]
