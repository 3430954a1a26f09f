"""Models under test."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from netmark.files import PathLike
from netmark.io.models import as_model
from netmark.suspects.base import Suspect
from netmark.suspects.local import CallableSuspect, ModuleSuspect

SuspectLike = Suspect | nn.Module | PathLike | Callable[[Tensor], Any]

__all__ = ["Suspect", "SuspectLike", "as_suspect"]


def as_suspect(suspect: SuspectLike, classes: tuple[str, ...]) -> Suspect:
    """`classes` are the key's. The suspect's answers come back as indices into them."""
    if isinstance(suspect, Suspect):
        return suspect
    if isinstance(suspect, nn.Module) or not callable(suspect):
        return ModuleSuspect(as_model(suspect), classes)
    return CallableSuspect(suspect, classes)
