"""The errors that netmark raises on purpose."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any


class NetmarkError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits with 2."""


class KeyRejected(NetmarkError):
    """A key's triggers or labels are not the ones that its secret gives: it was altered or forged."""

    @classmethod
    def because(cls, reason: str) -> "KeyRejected":
        return cls(f"The key is rejected: {reason}, so it was altered or forged. Use the key as `embed` wrote it.")


class Unlabelled(NetmarkError):
    """The data has inputs, and no labels."""


class Unframed(NetmarkError):
    """The data can be read with these details, which only a model that says nothing of itself can take on."""

    def __init__(self, message: str, details: Any = None) -> None:
        super().__init__(message)
        self.details = details


class NotApplicable(NetmarkError):
    """A scheme or attack cannot work on this model or data."""


class Diverged(NetmarkError):
    """Training produced a loss or a weight that is not a finite number."""


class Inconclusive(Exception):
    """A suspect cannot be tested fairly. `verify` turns this into the outcome `inconclusive`."""


def unknown(kind: str, name: str, known: Iterable[str]) -> NetmarkError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = sorted(known)
    hint = "".join(f" Did you mean '{near}'?" for near in get_close_matches(name.lower(), names, n=1))
    return NetmarkError(f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(names) or 'nothing'}.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def listed(names: Sequence[str], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "nothing") + more
