"""Suspects in this process: any callable, and torch modules."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netmark.data import describe, floats
from netmark.errors import Inconclusive, first_line
from netmark.model import batch_size, run, spec_of
from netmark.suspects.base import Suspect


class CallableSuspect(Suspect):
    """A function from a batch of float pixels to logits, label indices or class names."""

    def __init__(self, call: Callable[[Tensor], Any], classes: tuple[str, ...]) -> None:
        self.call, self.classes = call, classes

    @torch.no_grad()
    def answer(self, pixels: Tensor) -> Tensor:
        return torch.cat([self._top_labels(part) for part in pixels.split(batch_size(pixels))])

    def _top_labels(self, pixels: Tensor) -> Tensor:
        try:
            reply = self.call(floats(pixels).clone())
            reply = np.asarray(reply.cpu().double() if isinstance(reply, Tensor) else reply)
        except Exception as error:  # it is someone else's code, and a failure is never a miss
            raise Inconclusive(
                f"The suspect failed on images of shape {describe(pixels.shape[1:])}: {first_line(error)}."
            ) from error
        count, classes = len(pixels), len(self.classes)
        if reply.dtype.kind in "iuf" and reply.shape == (count, classes):
            if np.isnan(reply).any():
                raise Inconclusive("The suspect's scores are not numbers (NaN).")
            return torch.from_numpy(reply.argmax(1))
        if reply.shape not in ((count,), (count, 1)):
            raise Inconclusive(
                f"For {count} images the suspect answered with shape {describe(reply.shape) or '()'}, but the key "
                f"has {classes} classes, so its labels do not map."
            )
        known = self.classes if reply.dtype.kind in "UO" else range(classes)
        index = {label: position for position, label in enumerate(known)}
        try:
            return torch.tensor([index[label] for label in reply.ravel().tolist()])
        except (KeyError, TypeError) as error:
            raise Inconclusive(f"The suspect answered {error}, which is none of the key's {classes} classes.") from None


class ModuleSuspect(CallableSuspect):
    """A torch module. Where it names the key's classes in another order, they are matched by name."""

    def __init__(self, module: nn.Module, classes: tuple[str, ...]) -> None:
        spec = spec_of(module)
        renamed = spec and spec.classes != classes and sorted(spec.classes) == sorted(classes)
        order = [spec.classes.index(name) for name in classes] if spec and renamed else None
        super().__init__(lambda pixels: run(module, pixels)[:, order] if order else run(module, pixels), classes)
        self.module = module
