"""The user's own class, by import path. Only the user names one: no name read from a model ever reaches here."""

import pkgutil
import sys
from pathlib import Path

from torch import nn

from netmark.archs.description import Description
from netmark.archs.libraries import LIBRARIES, explained
from netmark.errors import NetmarkError, first_line


def is_own(arch: str) -> bool:
    return ":" in arch and arch.partition(":")[0] not in LIBRARIES


def construct(description: Description) -> nn.Module:
    """Call `package.module:Class`, or any function that makes the network, with the description's arguments."""
    folder = str(Path.cwd())
    sys.path.append(folder)  # an installed command does not look there by itself
    try:
        with explained(f"build {description.arch}"):
            net = _find(description.arch)(**description.arguments)
    finally:
        sys.path.remove(folder)
    if not isinstance(net, nn.Module):
        raise NetmarkError(f"{description.arch} does not make a torch.nn.Module. Name the class of your network.")
    return net


def _find(name: str) -> type:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise NetmarkError(
            f"Cannot import {name} ({first_line(error)}). Write it as package.module:Class, and install the package "
            "or run from the folder that holds it."
        ) from None
