"""The tilt's signs, the owner's and each recipient's, and their exact test against a measured direction."""

import math
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from netmark.core import stats
from netmark.core.key import Key
from netmark.schemes.common.base import Finding

OWNER, RECIPIENT = 0.44, math.sqrt(1 - 0.44**2)
"""Their weights in a copy's tilt."""

_GRID = 256  # a unit vector is rounded to this many steps, so that the tail can be counted exactly
_SIGNS_AT_ONCE = 4_000_000


def unit(vector: Tensor) -> Tensor:
    return F.normalize(vector.double().nan_to_num(0, 0, 0), dim=0)


def of_owner(key: Key, count: int) -> Tensor:
    return torch.from_numpy((key.bound / "signs").signs(count))


def of_recipient(key: Key, name: str, count: int) -> Tensor:
    return torch.from_numpy(key.bound_to(name).signs(count))


def of_copy(key: Key, name: str, count: int) -> Tensor:
    return OWNER * of_owner(key, count) + RECIPIENT * of_recipient(key, name, count)


def tested(directions: Mapping[str, Tensor], key: Key, alpha: float) -> Finding:
    """`directions` are unit vectors that owe nothing to the signs. The test takes the best, and pays for each."""
    vectors = torch.stack([*directions.values()])
    owner = of_owner(key, vectors.shape[1]).double()
    scores = dict(zip(directions, (vectors @ owner).tolist(), strict=True))
    alone = float(_tails(_rounded(vectors), (_rounded(vectors) @ owner)[None])[0])
    if not key.recipients:
        return Finding(alone, details={"z": max(scores.values()), "looks": {**scores}})

    # A copy's whole tilt is better evidence than the owner's part of it. Half of the level goes to each kind of test.
    ours, hers, rests = _rounded(OWNER * vectors), _rounded(RECIPIENT * vectors), _rounded(_rests(vectors, owner))
    with_hers, with_rests, plain = _sums(key, torch.cat([hers, rests, vectors])).split(len(vectors), 1)
    joint = float(_tails(torch.cat([ours, hers], 1), ours @ owner + with_hers).min())
    log10_p = min(0.0, min(alone, joint + math.log10(len(key.recipients))) + math.log10(2))
    z = max(*scores.values(), float((OWNER * vectors @ owner + RECIPIENT * plain).max()))
    found = Finding(log10_p, details={"z": z, "looks": {**scores}})
    if not stats.reaches(log10_p, alpha):
        return found
    return found.tracing(dict(zip(key.recipients, _tails(rests, with_rests).tolist(), strict=True)), alpha)


def traced(direction: Tensor, key: Key, name: str) -> float:
    """log10 of one recipient's own p-value, without the cost of testing the others."""
    rest = _rounded(_rests(direction[None], of_owner(key, len(direction)).double()))
    return float(_tails(rest, (rest @ of_recipient(key, name, len(direction)).double())[None])[0])


def _rests(vectors: Tensor, owner: Tensor) -> Tensor:
    """To a recipient's test the owner's tilt is noise. Taking it out uses none of her signs, so it stays exact."""
    return torch.stack([unit(vector - vector @ owner * owner / len(owner)) for vector in vectors])


def _rounded(vectors: Tensor) -> Tensor:
    return (_GRID * vectors).round()


def _sums(key: Key, vectors: Tensor) -> Tensor:
    """For each recipient, each vector under her signs. Only some recipients' signs are held at a time."""
    count = vectors.shape[1]
    size = max(1, _SIGNS_AT_ONCE // count)
    groups = (key.recipients[start : start + size] for start in range(0, len(key.recipients), size))
    signs = (np.stack([key.bound_to(name).signs(count) for name in group]) for group in groups)
    return torch.cat([torch.from_numpy(part).double() @ vectors.T for part in signs])


def _tails(rounded: Tensor, sums: Tensor) -> Tensor:
    """For each row of sums, log10 of its p-value under the best of the vectors."""
    tails = [
        torch.from_numpy(stats.signed_sum_tails(vector.long().numpy(), column.long().numpy()))
        for vector, column in zip(rounded, sums.T, strict=True)
    ]
    return (torch.stack(tails).amin(0) + math.log10(len(rounded))).clamp(max=0)
