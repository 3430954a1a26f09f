"""The tensors that a `spread` key must hold."""

from typing import get_args

import torch

from netmark.key import Key
from netmark.schemes._spread.carriers import Bands
from netmark.schemes._spread.probes import SEED_WIDTH, Made

_MOST_SEEDS = 10_000


def check(key: Key, carriers: int) -> None:
    """Counts are bounded too, since verification makes an image of each seed and takes the square of the carriers."""
    classes, natural = len(key.classes), key.require_images("natural")
    counts = {"natural": len(natural)}
    for kind in get_args(Made):
        counts[kind] = len(key.require(kind, torch.float16, range(1, _MOST_SEEDS + 1), SEED_WIDTH))
    for kind, count in counts.items():
        key.require(f"{kind}_logits", torch.float16, count, classes)
    for name, band in Bands.of(key.claim)._asdict().items():
        coarse = len(key.require(f"{name}_mean", torch.float32, None))
        components = key.require(f"{name}_basis", torch.float32, coarse, range(1, coarse + 1)).shape[1]
        key.require(f"{name}_mixer", torch.float32, classes * components, range(1, 2 * carriers + 1))
        band.components(natural[:1])  # fails unless the mean and the basis suit images of this size
    key.require("extras/signs", torch.float32, Bands.of(key.claim).count)
