"""The images that a thief trains on."""

import torch
import torch.nn.functional as F
from torch import Tensor

from netmark import pictures
from netmark.attacks._base import Thief
from netmark.data import Images, floats, quantised
from netmark.model import predict
from netmark.streams import Stream
from netmark.training import seeded
from netmark.training.augment import augmented

STAND_IN = "a stand-in for auxiliary data: equal parts of abstract pictures, turned copies and blends of her own images"

_MOST_VALUES = 200_000_000


def stand_in(own: Images) -> Tensor:
    """Auxiliary images for a thief who was given none: 12 for each of her own, as Lee et al. have on MNIST."""
    count = max(1, min(4 * len(own), 20_000, _MOST_VALUES // 3 // own.pixels[0].numel()))
    parts = []
    with seeded(0):
        for number, index in enumerate(torch.randint(len(own), (count,)).split(500)):
            first, second = floats(own.pixels[index]), floats(own.pixels[torch.randint_like(index, len(own))])
            turned = augmented(first.flip(2), min(own.shape[1:]) // 8, flip=True)
            blends = torch.lerp(first, second, torch.rand(len(index), 1, 1, 1))
            drawn = pictures.abstract(Stream(b"stand-in") / number, len(index), own.shape)
            parts += [drawn, quantised(turned), quantised(blends)]
    return torch.cat(parts)


def asked(thief: Thief, queries: int | None) -> Tensor:
    """The auxiliary images that fit a query budget."""
    if queries is None:
        return thief.aux
    return thief.aux[(thief.stream / "queries").permutation(len(thief.aux))[:queries]]


def answered(thief: Thief, queries: int | None = None) -> Images:
    """Auxiliary images with the marked model's top labels."""
    pixels = asked(thief, queries)
    return Images(pixels, thief.once(("answers", queries), lambda: predict(thief.model, pixels)))


def joined(*parts: Images) -> Images:
    """One set. If any part has probabilities, the others' labels become probabilities too."""
    classes = max((part.labels.shape[1] for part in parts if part.labels.ndim == 2), default=0)
    labels = [F.one_hot(p.labels, classes).float() if classes and p.labels.ndim == 1 else p.labels for p in parts]
    return Images(torch.cat([part.pixels for part in parts]), torch.cat(labels))
