"""Strings as tensors: UTF-8 bytes in one column, padded with zeros."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

BYTES = 4096
"""About 900 words of English, where most classifiers read 512 tokens. A longer text is cut."""
SHAPE = BYTES, 1

Texts: TypeAlias = Tensor | Sequence[str] | str
"""A batch: stored, as floats, or as a user holds it."""


def encoded(texts: Iterable[str]) -> Tensor:
    whole = (text.replace("\0", " ").encode(errors="replace") for text in texts)
    return of_bytes([row if len(row) <= BYTES else row[:BYTES].decode(errors="ignore").encode() for row in whole])


def of_bytes(rows: Sequence[bytes]) -> Tensor:
    return torch.from_numpy(np.array(rows, f"S{BYTES}").view(np.uint8).reshape(len(rows), *SHAPE))


def as_bytes(inputs: Tensor) -> list[bytes]:
    return stored(inputs).cpu().contiguous().numpy().reshape(len(inputs), BYTES).view(f"S{BYTES}").ravel().tolist()


def decoded(inputs: Texts) -> list[str]:
    if isinstance(inputs, Tensor):
        return [row.decode(errors="ignore") for row in as_bytes(inputs)]
    return [inputs] if isinstance(inputs, str) else [*inputs]


def stored(inputs: Tensor) -> Tensor:
    return inputs if inputs.dtype == torch.uint8 else (255 * inputs.detach().float()).round_().clamp_(0, 255).byte()


def like(inputs: Tensor, texts: Iterable[str]) -> Tensor:
    """The texts, stored or as floats as these inputs are, and on their device."""
    made = encoded(texts).to(inputs.device)
    return made if inputs.dtype == torch.uint8 else made / 255
