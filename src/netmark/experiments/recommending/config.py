"""What the owner asks for, checked before any work, and the `embed` command that carries out the answer."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from netmark.core import roster
from netmark.core.errors import NetmarkError, unknown

FEARS = {"leak": ("model", "input"), "extraction": ("extraction",), "both": ("model", "extraction", "input")}
"""The kinds of attack behind each fear. An attack that claims the model removes no more than the theft before it."""
RANKS = "bad-case", "points"
_CATEGORIES = {"fidelity": None, "pruning": "model", "fine-tuning": "model", "extraction": "extraction"}


@dataclass(frozen=True)
class RaceConfig:
    fear: str
    spend: float
    recipients: tuple[str, ...]
    rank: str
    weights: dict[str, float]
    """Empty unless ranking by points."""

    @classmethod
    def checked(
        cls, fear: str, spend: float, recipients: Sequence[str], rank: str, weights: Mapping[str, float | str]
    ) -> "RaceConfig":
        fear, rank = _word(fear), _word(rank)
        if fear not in FEARS:
            raise unknown("fear", fear, FEARS)
        if rank not in RANKS:
            raise unknown("ranking", rank, RANKS)
        if not 0 < spend <= 100:
            raise NetmarkError(f"--spend is in points of accuracy, above 0 and up to 100, not {spend:g}.")
        if weights and rank != "points":
            raise NetmarkError("Weights belong to the thesis's points. Add --rank points, or leave them out.")
        return cls(fear, spend, roster.checked(recipients), rank, _weights(weights, fear) if rank == "points" else {})


def _weights(given: Mapping[str, float | str], fear: str) -> dict[str, float]:
    weights = {name: 1.0 for name, kind in _CATEGORIES.items() if kind is None or kind in FEARS[fear]}
    if len({*map(_word, given)}) < len(given):
        raise NetmarkError("A category has two weights, in two spellings. Keep one.")
    for typed, value in given.items():
        if (name := _word(typed)) not in _CATEGORIES:
            raise unknown("category", typed, _CATEGORIES)
        if name not in weights:
            raise NetmarkError(f"With --fear {fear} no {name} is tried. Leave out its weight, or fear both.")
        try:
            weights[name] = float(value)
        except ValueError:
            weights[name] = math.nan
        if not 0 <= weights[name] <= 1e6:
            raise NetmarkError(f"The weight of {name} is a number from 0 to a million, such as 1.5, not '{value}'.")
    if not any(weight for name, weight in weights.items() if name != "fidelity"):
        raise NetmarkError("With these weights no attack would count. Give some category of attack a weight above 0.")
    return {name: weight for name, weight in weights.items() if weight}


def _word(typed: str) -> str:
    return re.sub("[_ ]", "-", typed.strip().lower())


def command(model: object, data: object, arch: object, suffix: str, scheme: str, config: RaceConfig) -> str:
    """For a POSIX shell in the current folder. Inputs that exist only in Python get a Python call."""
    names, spend = config.recipients, repr(config.spend).removesuffix(".0")
    typed = (str, os.PathLike)
    if not (isinstance(model, typed) and isinstance(data, typed) and (arch is None or isinstance(arch, typed))):
        more = ("" if arch is None else ", arch=arch") + (f", recipients={list(names)!r}" if names else "")
        return f"marked, key = netmark.embed(model, data, {scheme!r}, budget={spend}{more})"
    source = os.fspath(model)
    parts = ["netmark", "embed", f"./{source}" if source.startswith("-") else source]
    parts += ["--arch", os.fspath(arch)] if arch else []
    parts += ["--data", os.fspath(data), "--scheme", scheme, "--budget", spend]
    parts += [word for name in names for word in ("--recipient", name)]
    parts += ["--out", _unused("copies", "") if names else _unused("marked", suffix), "--key", _unused("owner", ".key")]
    return shlex.join(parts)


def _unused(stem: str, suffix: str) -> str:
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
    return next(name for name in names if not Path(name).exists())
