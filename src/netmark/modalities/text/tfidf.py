"""A linear classifier on the TF-IDF of words and pairs of words. Those are hashed, so it needs no vocabulary."""

import re
from functools import lru_cache
from itertools import pairwise
from typing import Any
from zlib import crc32

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from netmark.core.errors import NetmarkError
from netmark.core.samples import Data, Shape
from netmark.modalities.text import sentences
from netmark.modalities.text.strings import SHAPE, Texts, decoded
from netmark.models.base import Classifier, Spec, batches
from netmark.models.description import Description
from netmark.models.wrapping import Wrapped, Wrappers

ARCH = "tfidf"

_BUCKETS = 2**15
_GAIN = 4.0  # rows have the length 1, so weights would otherwise have far to go


class Tfidf(nn.Module):
    idf: Tensor

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.register_buffer("idf", torch.ones(_BUCKETS))
        self.linear = nn.Linear(_BUCKETS, classes)

    def forward(self, inputs: Texts) -> Tensor:
        rows, buckets, counts, size = _terms(inputs, self.idf.device)
        values = (1 + counts.log()) * self.idf[buckets]
        values = _GAIN * values / values.new_zeros(size).index_add_(0, rows, values.square()).sqrt()[rows]
        return self.linear(values.new_zeros(size, _BUCKETS).index_put_((rows, buckets), values).to(self.idf))


class Bag(Wrapped):
    """It takes floats, or a list of strings."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def as_onnx(self) -> Any:
        raise NetmarkError(f"{ARCH} hashes its words in Python, so it has no ONNX form. Export another model.")


class Bags(Wrappers):
    def created(self, description: Description, data: Data) -> Classifier | None:
        if description.arch != ARCH or description.arguments:
            return None
        net = Tfidf(SHAPE, len(data.classes))
        found = (_terms(part, net.idf.device)[1] for part in batches(data.train))
        texts = sum((buckets.bincount(minlength=_BUCKETS) for buckets in found), torch.zeros(_BUCKETS))
        net.idf.copy_(1 + ((1 + len(data.train)) / (1 + texts)).log())
        return Bag(net, Spec(arch=ARCH, shape=SHAPE, classes=data.classes, mean=(0.0,), std=(1.0,)))

    def built(self, spec: Spec, outputs: int | None) -> Classifier | None:
        return Bag(Tfidf(SHAPE, outputs or len(spec.classes)), spec) if spec.arch == ARCH else None


def _terms(inputs: Texts, device: torch.device) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each term's text, bucket and count, and the number of texts."""
    found = [*map(_hashed, decoded(inputs))]
    rows = np.repeat(np.arange(len(found)), [each.shape[1] for each in found])
    buckets, counts = torch.from_numpy(np.concatenate([np.zeros((2, 0), np.int64), *found], 1)).to(device)
    return torch.from_numpy(rows).to(device), buckets, counts.float(), len(found)


@lru_cache(2**15)
def _hashed(text: str) -> NDArray[np.int64]:
    words = [word for part in sentences.words(text.lower()) for word in re.findall(r"\w+", part)]
    terms = [crc32(term.encode(errors="replace")) % _BUCKETS for term in (*words, *map(" ".join, pairwise(words)))]
    return np.stack(np.unique(np.array(terms, np.int64), return_counts=True))
