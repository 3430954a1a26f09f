"""Suspects in this process: any callable, and torch modules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from netmark.data import describe, floats
from netmark.errors import Inconclusive, first_line
from netmark.key import Key
from netmark.model import batch_size, run, spec_of
from netmark.suspects.forms import Form
from netmark.suspects.source import Label, Reply, Source


class CallableSource(Source):
    """A function from a batch of float pixels to logits, label indices or class names."""

    title = "a Python function"

    def __init__(self, call: Callable[[Tensor], Any], classes: int) -> None:
        self.call, self.classes = call, classes

    @torch.no_grad()
    def ask(self, pixels: Tensor, form: Form) -> list[Reply]:
        return [Reply(self._top_labels(part)) for part in pixels.split(batch_size(pixels))]

    def _top_labels(self, pixels: Tensor) -> list[Label]:
        try:
            reply = self.call(floats(pixels).clone())
            reply = np.asarray(reply.cpu().double() if isinstance(reply, Tensor) else reply)
        except Exception as error:  # it is someone else's code, and a failure is never a miss
            raise Inconclusive(
                f"The suspect failed on images of shape {describe(pixels.shape[1:])}: {first_line(error)}."
            ) from error
        return top_labels(reply, len(pixels), self.classes)


class ModuleSource(CallableSource):
    def __init__(self, module: nn.Module, classes: int, title: str = "a PyTorch module") -> None:
        super().__init__(partial(run, module), classes)
        spec = spec_of(module)
        self.module, self.names, self.title = module, spec.classes if spec else None, title


def fewest_outputs(key: Key) -> int:
    """A suspect needs a score for each of the task's classes. It may lack one that the mark added."""
    return int(key.claim["ordinary_labels"].max()) + 1 if "ordinary_labels" in key.claim else len(key.classes)


def top_labels(reply: NDArray[Any], count: int, classes: int) -> list[Label]:
    """From a row of scores, or one label, for each of `count` images."""
    if reply.dtype.kind in "iuf" and reply.ndim == 2 and len(reply) == count and reply.shape[1] >= max(2, classes):
        if np.isnan(reply).any():
            raise Inconclusive("The suspect's scores are not numbers (NaN).")
        return reply.argmax(1).tolist()
    if reply.shape not in ((count,), (count, 1)):
        raise Inconclusive(
            f"For {count} images the suspect answered with shape {describe(reply.shape) or '()'}, but the key "
            f"has {classes} classes, so its labels do not map."
        )
    labels = reply.ravel().tolist()
    for label in labels:
        if not (isinstance(label, int | str) or (isinstance(label, float) and label.is_integer())):
            raise Inconclusive(f"The suspect answered {label!r:.80}, which is neither an index nor a class name.")
    return [label if isinstance(label, str) else int(label) for label in labels]
