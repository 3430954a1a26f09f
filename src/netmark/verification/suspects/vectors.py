"""One row of numbers for each input, from a suspect that answers with embeddings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]

POOLED = "sentence_embedding", "embedding", "embeddings", "text_embeds", "image_embeds", "pooler_output", "features"
TOKENS = "last_hidden_state", "token_embeddings"
_LARGEST = float(np.finfo(np.float32).max)


def pooled(output: NDArray[Any], mask: NDArray[Any] | None = None) -> NDArray[Any]:
    """Of a batch: the mean over its tokens or patches, or over the two sides of a feature map."""
    output = output.reshape(len(output), *[side for side in output.shape[1:] if side != 1])
    if output.ndim not in (3, 4) or output.dtype.kind not in "iuf":
        return output
    if output.ndim == 3 and mask is not None and mask.shape == output.shape[:2]:
        return np.where(mask[..., None] != 0, output, 0).sum(1, np.float64) / (mask != 0).sum(1, keepdims=True).clip(1)
    return output.mean(1 if output.ndim == 3 else (2, 3), np.float64)


def chosen(outputs: Mapping[str, NDArray[Any]], count: int, mask: NDArray[Any] | None = None) -> NDArray[Any] | None:
    """The rows of the output that says most: one that is pooled already, by its name or else its width.

    The values of a top-k are no such rows. Their indices, of the same shape, lie beside them.
    """
    batches = {name.lower(): each for name, each in outputs.items() if each.shape[:1] == (count,) and each.size > count}
    mask = batches.pop("attention_mask", mask)
    ranked = {each.shape for each in batches.values() if each.dtype == np.int64}
    kept = {name: each for name, each in batches.items() if each.dtype.kind in "iuf" and each.shape not in ranked}

    def merit(name: str) -> tuple[int, ...]:
        output, known = kept[name], [*POOLED, *TOKENS, name]
        return output.size == count * max(output.shape[1:]), -known.index(name), output.shape[-1]

    return pooled(kept[max(kept, key=merit)], mask) if kept else None


def as_vector(row: Any) -> Vector | None:
    """Of what one input got, if that is two numbers or more."""
    try:
        values = np.asarray(row)
    except ValueError:  # its parts differ in length
        return None
    if values.dtype.kind not in "iuf" or values.size < 2 or (values := pooled(values[None])[0]).ndim != 1:
        return None
    return values.astype(np.float64).clip(-_LARGEST, _LARGEST).astype(np.float32)
