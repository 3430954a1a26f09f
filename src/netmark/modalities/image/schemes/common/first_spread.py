"""The reader and test of the `spread` keys that netmark 0.1 and 0.2 made, whose tilt lies along coarse pixels.

Stored keys and evidence depend on every number here. Nothing can be marked this way any more.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from netmark.core import stats
from netmark.core.errors import KeyRejected, NotApplicable
from netmark.core.key import Key
from netmark.core.samples import floats
from netmark.core.suspect import DECLINED, Suspect, too_few
from netmark.modalities.image.pictures import quantised
from netmark.models.base import batch_size, batches
from netmark.schemes.common.base import Challenge, Finding, Job, Scheme
from netmark.schemes.spreading import signs
from netmark.schemes.spreading.signs import unit

_KINDS = "natural", "collage", "far"
_LOOKS = ("natural",), ("natural", "collage"), ("far",), ("natural", "collage", "far")
_SEED_WIDTH, _MOST_SEEDS = 166, 10_000
_SHARPNESS = 0.03, 0.1, 0.2, 0.4, 0.7, 1.0, 1.5, 2.5, 4.0
_RANDOM_SHARES = 0.002, 0.02, 0.1, 0.3, 0.6, 0.9
_NEVER = -1e4  # the logit of a class that the suspect lacks


class FirstSpread(Scheme):
    name = "spread"
    modality = "image"
    family = "tilt"
    exact_probes = False

    carriers: int = Field(ge=64, le=1024)
    far: float = Field(ge=0, le=100)

    def embed(self, job: Job, key: Key) -> Key:
        raise NotApplicable("This key is from an earlier spread, and can only verify. Embed again with a new key.")

    def embed_again(self, job: Job, key: Key) -> None:
        self.embed(job, key)

    def authenticate(self, key: Key) -> None:
        """Counts are bounded too, since the test makes an image of each seed and takes the square of the carriers."""
        classes, natural = len(key.classes), key.require_inputs("natural")
        key.require("natural_logits", torch.float16, len(natural), classes)
        for kind in _KINDS[1:]:
            count = len(key.require(kind, torch.float16, range(1, _MOST_SEEDS + 1), _SEED_WIDTH))
            key.require(f"{kind}_logits", torch.float16, count, classes)
        for name, band in _bands(key).items():
            coarse = len(key.require(f"{name}_mean", torch.float32, None))
            components = key.require(f"{name}_basis", torch.float32, coarse, range(1, coarse + 1)).shape[1]
            key.require(f"{name}_mixer", torch.float32, classes * components, range(1, 2 * self.carriers + 1))
            band.components(natural[:1])  # fails unless the mean and the basis suit images of this size
        kept = key.require("extras/signs", torch.float32, sum(band.mixer.shape[1] for band in _bands(key).values()))
        if not torch.equal(kept, signs.of_owner(key, len(kept)).float()):
            raise KeyRejected.because("its signs are not the ones that its secret gives")

    def strictest(self, key: Key) -> float:
        return max(-len(key.extras["signs"]) * math.log10(2), stats.SMALLEST_LOG10_TAIL) + math.log10(2 * len(_LOOKS))

    def probes(self, key: Key) -> Tensor:
        return torch.cat([_probes(key, kind) for kind in _KINDS])

    def test(self, suspect: Suspect, key: Key, alpha: float) -> Finding:
        return self.examine(suspect, key, alpha)

    def examine(self, suspect: Suspect, key: Key, alpha: float, challenge: Challenge | None = None) -> Finding:
        if challenge and challenge.samples:
            raise NotApplicable(
                "A key from an earlier spread can be tested only on its own probes. Leave out --images."
            )
        directions, asked, answered = self.measured(suspect, key, bool(challenge and challenge.unaltered))
        finding = signs.tested(directions, key, alpha)
        if 2 * answered < asked and not stats.reaches(finding.log10_p, alpha):
            raise too_few(answered, asked)
        return finding

    def measured(self, suspect: Suspect, key: Key, unaltered: bool = False) -> tuple[dict[str, Tensor], int, int]:
        """A unit vector for each look, and how many probes were asked and answered."""
        bands, groups = _bands(key), suspect.grouped(torch.arange(len(key.classes)))
        found, asked, answered = {}, 0, 0
        for kind in _KINDS[:1] if unaltered else _KINDS:
            answers = suspect.grouped(suspect.labels(pixels := _probes(key, kind)))
            given = answers != DECLINED
            asked, answered = asked + len(given), answered + int(given.sum())
            logits = key.claim[f"{kind}_logits"][given].float().masked_fill(groups == DECLINED, _NEVER)
            band = bands["far" if kind == "far" else "near"]
            found[kind] = band.direction(pixels[given], logits, answers[given, None] == groups)
        return _looks(found, bands), asked, answered


class _Band(NamedTuple):
    """Linear maps from an image to a change of its logits."""

    mean: Tensor
    basis: Tensor
    mixer: Tensor

    def components(self, pixels: Tensor) -> Tensor:
        cell = [-(-side // 16) for side in pixels.shape[-2:]]
        coarse = torch.cat([F.avg_pool2d(floats(part), cell, ceil_mode=True).flatten(1) for part in batches(pixels)])
        return (coarse - self.mean) @ self.basis

    def direction(self, pixels: Tensor, logits: Tensor, meant: Tensor) -> Tensor:
        """One ridge Newton step of the answers on the carriers. `meant` marks the classes that each may stand for."""
        if not len(meant):
            return torch.zeros(self.mixer.shape[1], dtype=torch.float64)
        expected, chosen, responsibility = _expectation(logits, meant)
        components = self.components(pixels)
        components = components - components.mean(0)
        gradient = ((responsibility * (chosen - expected)).T @ components).flatten() @ self.mixer
        parts = zip(expected.split(256), components.split(256), strict=True)
        rows = torch.cat([_score_rows(*part) @ self.mixer for part in parts])
        information = rows.T @ rows
        ridge = (0.2 if expected.shape[1] == 2 else 2.0) * information.diag().mean() + 1e-9
        return unit(torch.linalg.solve(information + ridge * torch.eye(len(information)), gradient))


def _bands(key: Key) -> dict[str, _Band]:
    return {band: _Band(*(key.claim[f"{band}_{part}"] for part in _Band._fields)) for band in ("near", "far")}


def _looks(found: Mapping[str, Tensor], bands: Mapping[str, _Band]) -> dict[str, Tensor]:
    vectors, sizes = {}, [band.mixer.shape[1] for band in bands.values()]
    for look in (look for look in _LOOKS if found.keys() >= set(look)):
        near, far = (vector := torch.zeros(sum(sizes), dtype=torch.float64)).split(sizes)
        for kind in look:
            (far if kind == "far" else near).add_(found[kind])
        vectors["+".join(look)] = unit(vector)
    return vectors


def _score_rows(probabilities: Tensor, components: Tensor) -> Tensor:
    top, labels = probabilities.topk(min(3, probabilities.shape[1]))
    contrasts = torch.zeros(top.shape[1] - 1, *probabilities.shape)
    for rank, contrast in enumerate(contrasts, 1):
        weight = (top[:, :1] * top[:, rank, None]).sqrt()
        contrast.scatter_(1, labels[:, :1], weight).scatter_(1, labels[:, rank, None], -weight)
    return (contrasts[..., None] * components[:, None]).flatten(2).flatten(0, 1)


def _expectation(logits: Tensor, meant: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The reference's probabilities, fitted to the suspect; those given each answer; and each answer's weight."""
    classes, chance = logits.shape[1], meant.float().mean(1, keepdim=True)
    sharpness, shares = torch.tensor(_SHARPNESS), torch.tensor(_RANDOM_SHARES)
    bias = torch.zeros(classes)
    for _ in range(3):
        followed = torch.cat([((scale * logits + bias).softmax(1) * meant).sum(1, True) for scale in sharpness], 1)
        fits = torch.lerp(followed[..., None], chance[..., None], shares).log().sum(0)
        row, column = divmod(int(fits.argmax()), len(shares))
        for _ in range(3):
            fitted = sharpness[row] * logits + bias
            expected, chosen = fitted.softmax(1), fitted.masked_fill(~meant, -torch.inf).softmax(1)
            likely = (1 - shares[column]) * (expected * meant).sum(1, keepdim=True)
            responsibility = likely / (likely + shares[column] * chance)
            counts = (responsibility * chosen).sum(0)
            bias += ((counts + 1) / ((responsibility * expected).sum(0) + 1)).log()
    return expected, chosen, responsibility


def _probes(key: Key, kind: str) -> Tensor:
    sources = key.claim["natural"]
    if kind == "natural":
        return sources
    parts = key.claim[kind].split(min(128, batch_size(sources)))
    return torch.cat([quantised(_made(kind, sources, seeds.float())) for seeds in parts])


def _made(kind: str, sources: Tensor, seeds: Tensor) -> Tensor:
    """A collage joins patches of two images. A far image also bends, turns and stains them."""
    picks, mask, levels, affine, flow, stain = seeds.split([2, 16, 2, 6, 32, 108], 1)
    first, second = floats(sources[(torch.special.ndtr(picks.T) * len(sources)).long().clamp(max=len(sources) - 1)])
    if kind == "collage":
        return torch.where(_field(mask, 4, first) > 0, first, second)

    gain, amount = torch.special.ndtr(levels).T[..., None, None, None]
    colours = _field(stain, 6, first)[:, torch.arange(first.shape[1]) % 3]
    linear, offset = affine.view(-1, 2, 3).split(2, 2)
    bending = torch.cat([torch.eye(2) + 0.4 * linear, 0.28 * offset], 2)
    grid = F.affine_grid(bending, [*first.shape], align_corners=False) + 0.24 * _field(flow, 4, first).movedim(1, 3)
    bent = F.grid_sample(first, grid, padding_mode="border", align_corners=False)
    turned = second.transpose(2, 3)
    if turned.shape != first.shape:
        turned = F.interpolate(turned, first.shape[2:])
    joined = torch.where(_field(mask, 4, first) > 0, bent, turned)
    return (joined * (0.6 + gain) + amount * (0.4 + colours)).clamp(0, 1)


def _field(values: Tensor, cells: int, like: Tensor) -> Tensor:
    return F.interpolate(values.reshape(len(values), -1, cells, cells), like.shape[2:], mode="bilinear")
