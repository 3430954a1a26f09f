"""One pass of a model over many inputs, which keeps all that marking needs of it, and least squares on that."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from netmark.core import memory, progress
from netmark.core.samples import floats
from netmark.models.base import device_of, evaluating, tapped
from netmark.models.stages import Anatomy, Stage, centred, tamed
from netmark.training.loop import has_bfloat16

_CACHED_BYTES, _FEWEST_CACHED, _MOST_CACHED = 2**30, 200, 15_000
_WORTH_MIXING = 2e7  # operations in a pass, under which bfloat16 is no faster
_MIDWAY_WIDTH = 1024
_FEW_CLASSES = 20
_FAINTEST = 1e-4  # of the first carrier's variance


class Survey(NamedTuple):
    """On the CPU."""

    logits: Tensor
    features: Tensor
    midway: Tensor
    """Pooled activations from the middle of the network."""
    activations: Tensor
    """What enters the last stage, for the first inputs."""


def is_mixed(anatomy: Anatomy) -> bool:
    return anatomy.flops >= _WORTH_MIXING and has_bfloat16(device_of(anatomy.model)) and anatomy.bears_bfloat16


def precision(anatomy: Anatomy) -> AbstractContextManager[object]:
    return torch.autocast(device_of(anatomy.model).type, torch.bfloat16, enabled=is_mixed(anatomy))


@torch.no_grad()
def capacity(stage: Stage) -> int:
    """For how many inputs a cache may hold the activations."""
    with evaluating(stage.anatomy.model), precision(stage.anatomy):
        size = stage.entering(stage.anatomy.examples)[2][0].nbytes
    return max(_FEWEST_CACHED, min(_MOST_CACHED, min(_CACHED_BYTES, memory.room()) // size))


@torch.no_grad()
def surveyed(stage: Stage, parts: Iterable[Tensor], count: int, cached: int = 0) -> Survey:
    """`parts` are batches of `count` stored inputs in all. The activations of the first `cached` are kept."""
    anatomy, middle, kept, cache, done = stage.anatomy, stage.anatomy.midway(), [], torch.empty(0), 0
    bar = progress.track(range(count), "Reading the model", count)
    with evaluating(anatomy.model), memory.recycling(), precision(anatomy), tapped([middle] if middle else []) as seen:
        for part in parts:
            logits, features, activations = stage.entering(floats(part.to(anatomy.examples.device)))
            activations = activations if stage.cut else part
            if not done:
                cache = activations.new_empty(cached, *activations.shape[1:], device="cpu")
            cache[done : done + len(part)] = activations[: max(0, len(cache) - done)]
            midway = seen[middle] if middle in seen and len(seen[middle]) == len(part) else features
            kept.append((logits.cpu(), features.cpu(), _pooled(midway.float()).cpu()))
            for _ in zip(part, bar, strict=False):
                done += 1
    logits, features, midway = map(torch.cat, zip(*kept, strict=True))
    head, features = anatomy.linear_head(), tamed(features)
    return Survey(head.logits(features) if head else tamed(logits), features, tamed(midway), cache)


@torch.no_grad()
def resurveyed(stage: Stage, activations: Tensor, size: int) -> Tensor:
    """The features that cached activations give now."""
    anatomy = stage.anatomy
    with evaluating(anatomy.model), memory.recycling(), precision(anatomy):
        parts = (floats(part.to(anatomy.examples.device)) for part in activations.split(size))
        return tamed(torch.cat([stage.resumed(part)[1].cpu() for part in parts]))


def _pooled(activations: Tensor) -> Tensor:
    if activations.ndim == 4:
        activations = F.adaptive_avg_pool2d(activations, 2)
    elif activations.ndim == 3:
        activations = activations.mean(1)
    rows = activations.flatten(1)
    return F.adaptive_avg_pool1d(rows, min(rows.shape[1], _MIDWAY_WIDTH))


def with_ones(features: Tensor) -> Tensor:
    return F.pad(features, (0, 1), value=1.0)


class Ridge:
    """Least squares on one set of features. A solution has a row for each feature, and then one for the constant."""

    def __init__(self, features: Tensor, constant: bool = True) -> None:
        self.mean, self.constant = features.mean(0) * constant, constant
        self.rows = features - self.mean
        self.gram = (self.rows.T @ self.rows).double()

    def solved(self, targets: Tensor, caution: float) -> Tensor:
        penalty = (caution * self.gram.diag().mean() + 1e-12) * torch.eye(len(self.gram))
        weights = torch.linalg.solve(self.gram + penalty, (self.rows.T @ targets).double()).float()
        return torch.cat([weights, (targets.mean(0) * self.constant - self.mean @ weights)[None]])


def shadow(midway: Tensor, logits: Tensor) -> Tensor:
    """The logits as half of the network can tell them. A student, being weaker than its teacher, errs alike."""
    return with_ones(midway) @ Ridge(midway).solved(centred(logits), 0.03)


def carriers(features: Tensor, logits: Tensor, count: int, fitted: slice) -> Tensor:
    """Each input's place along the features' leading principal components, which a student learns soonest.

    With few classes the logits fill the first of those, and a student errs most along them, so they are left out.
    The components are those of the `fitted` inputs.
    """
    rows = features - features[fitted].mean(0)
    if logits.shape[1] <= min(_FEW_CLASSES, features.shape[1] // 3):
        rows = rows - with_ones(logits := centred(logits)) @ Ridge(logits[fitted]).solved(rows[fitted], 1e-6)
    variances, axes = (part.flip(-1) for part in torch.linalg.eigh(rows[fitted].T.cov().double().view(len(rows.T), -1)))
    variances = variances[: max(1, min(count, int((variances > _FAINTEST * variances[0]).sum())))]
    # The faintest are not raised to the level of the rest, since that would take large weights in the head.
    return rows @ (axes[:, : len(variances)] / (variances + 0.1 * variances.mean() + 1e-20).sqrt()).float()
