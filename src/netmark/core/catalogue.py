"""The architectures and data sets that netmark knows by name: those in each modality's module `catalogue`.

Importing this does not import torch.
"""

import os
import re
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from netmark.core import registry
from netmark.core.files import visible

Settings = dict[str, Any]

OTHER: Settings = {
    "rate": 2e-3,
    "epochs": 12,
    "batch": 128,
    "min_steps": 300,
    "smoothing": 0.1,
    "shift": 2,
    "flip": True,
}
"""The recipe for architectures that netmark knows nothing about."""

PRETRAINED = "pretrained:"
"""Before the name of a timm model, for a network that starts from its published weights."""
FINE_TUNING: Settings = {"optimiser": "adam", "rate": 5e-4, "epochs": 3, "min_steps": 100, "shift": 4, "flip": True}


@dataclass(frozen=True)
class Arch:
    summary: str
    builder: str
    """`module:function`, called with an input's shape, the class count and `arguments`."""
    arguments: tuple[Any, ...]
    recipes: dict[str, Settings]
    """`fast` is the default."""


@dataclass(frozen=True)
class Entry:
    summary: str
    credit: str
    repo: str = ""
    """The Hugging Face data set that holds it. Empty for the one that is installed with netmark."""
    sizes: tuple[int, int, tuple[int, ...], int] | None = None
    """Training samples, test samples, shape and classes. A dry run goes by these, so that it downloads nothing."""
    files: tuple[str, ...] = ("*/train-*.parquet", "*/test-*.parquet")
    """Patterns for the files to fetch from `repo`."""


def architectures() -> dict[str, Arch]:
    return _merged("ARCHS")


def modality_of_arch(arch: str) -> str | None:
    return next((name for name in registry.modalities() if arch in _table(name, "ARCHS")), None)


def datasets() -> dict[str, Entry]:
    return _merged("DATASETS")


def presets(arch: str) -> dict[str, Settings]:
    """An architecture's recipes, by name."""
    if known := architectures().get(arch):
        return known.recipes
    return {"fast": FINE_TUNING if arch.startswith(PRETRAINED) else OTHER}


def known_as(spelling: str) -> str | None:
    """The data set that `spelling` stands for, ignoring case and separators."""
    return next((name for name in datasets() if _plain(name) == _plain(spelling)), None)


def local_copy(name: str) -> Path | None:
    """The folder or .npz of that name inside $NETMARK_DATA."""
    setting = os.environ.get("NETMARK_DATA")
    if not setting or not (root := Path(setting).expanduser()).is_dir():
        return None
    return next((path for path in visible(root) if known_as(path.name.removesuffix(".npz")) == name), None)


@cache
def _merged(table: str) -> dict[str, Any]:
    return {name: entry for modality in registry.modalities() for name, entry in _table(modality, table).items()}


def _table(modality: str, table: str) -> dict[str, Any]:
    return getattr(import_module(f"netmark.modalities.{modality}.catalogue"), table, {})


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower().removesuffix("-200"))  # one archive unpacks with its class count
