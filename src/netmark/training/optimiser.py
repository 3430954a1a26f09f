"""Weight updates, through torch's functional optimisers.

The classes of `torch.optim` import the compiler when first used, which takes as long as importing torch itself and
a quarter of a small model's training.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from netmark.training.recipe import Recipe

_MOMENTUM = 0.9
_SMALL = 4096  # values in a matrix up to which a CPU takes longer to set up a bfloat16 product than to do it


class Optimiser:
    def __init__(self, parameters: Iterable[Tensor], recipe: Recipe, low_precision: torch.dtype) -> None:
        self.recipe, self.low_precision = recipe, low_precision
        self.parameters = [tensor for tensor in parameters if tensor.requires_grad]
        self.means = {tensor: torch.zeros_like(tensor) for tensor in self.parameters}
        self.matrices = {tensor for tensor in self.parameters if recipe.optimiser == "muon" and _is_matrix(tensor)}
        adaptive = [tensor for tensor in self.parameters if recipe.optimiser != "sgd" and tensor not in self.matrices]
        self.squares = {tensor: torch.zeros_like(tensor) for tensor in adaptive}
        self.counts = {tensor: torch.zeros((), device=tensor.device) for tensor in adaptive}

    def state(self) -> list[Tensor]:
        return [*self.means.values(), *self.squares.values(), *self.counts.values()]

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        """Apply the gradients and clear them. The rate is a tensor, so that a recorded step can follow a schedule."""
        grads = {tensor: tensor.grad for tensor in self.parameters if tensor.grad is not None}
        for tensor in [tensor for tensor in grads if tensor in self.matrices]:
            self._muon(tensor, grads.pop(tensor), rate)
        (self._sgd if self.recipe.optimiser == "sgd" else self._adam)(list(grads), list(grads.values()), rate)
        for tensor in self.parameters:
            tensor.grad = None

    def _sgd(self, tensors: list[Tensor], grads: list[Tensor], rate: Tensor) -> None:
        sgd(
            tensors,
            grads,
            [self.means[tensor] for tensor in tensors],
            fused=True,
            lr=rate,
            momentum=_MOMENTUM,
            weight_decay=self.recipe.weight_decay,
            dampening=0,
            nesterov=False,
            maximize=False,
        )

    def _adam(self, tensors: list[Tensor], grads: list[Tensor], rate: Tensor) -> None:
        means, squares, counts = ([state[t] for t in tensors] for state in (self.means, self.squares, self.counts))
        adam(
            tensors,
            grads,
            means,
            squares,
            [],
            counts,
            fused=True,
            capturable=rate.is_cuda,
            lr=rate,
            beta1=_MOMENTUM,
            beta2=0.999,
            eps=1e-8,
            weight_decay=self.recipe.weight_decay,
            decoupled_weight_decay=True,
            amsgrad=False,
            maximize=False,
        )

    def _muon(self, tensor: Tensor, grad: Tensor, rate: Tensor) -> None:
        """Step along the momentum with its singular values evened out. `torch.optim.Muon` refuses convolutions."""
        update = grad.lerp(self.means[tensor].lerp_(grad, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
        tall = update.shape[0] > update.shape[1]
        x = (update.T if tall else update) / (update.norm() + 1e-12)
        if x.is_cuda or x.numel() > _SMALL:
            x = x.to(self.low_precision)
        for _ in range(4):  # Newton-Schulz, with the coefficients of Jordan et al.
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        size = 0.2 * max(update.shape) ** 0.5  # as large as a typical Adam step, so that one rate serves both
        if self.recipe.weight_decay:
            tensor.mul_(1 - rate * self.recipe.weight_decay)
        tensor.addcmul_((x.T if tall else x).reshape_as(tensor), rate, value=-size)


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim in (2, 4) and min(len(tensor), tensor[0].numel()) > 1
