"""Models under test."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from torch import nn

from netmark.core.errors import NetmarkError
from netmark.core.key import Key
from netmark.core.suspect import Suspect
from netmark.models import description
from netmark.models.formats import ArchLike, ModelLike, as_model, is_function
from netmark.verification.suspects.alignment import AlignedSuspect
from netmark.verification.suspects.forms import Form, forms_of
from netmark.verification.suspects.graphs import GRAPHS
from netmark.verification.suspects.local import CallableOracle, GraphOracle, ModuleOracle
from netmark.verification.suspects.oracle import Oracle
from netmark.verification.suspects.remote.endpoint import Endpoint

LocalLike = Suspect | ModelLike | Callable[[Any], Any]
SuspectLike = LocalLike | Endpoint


def as_suspect(suspect: LocalLike, classes: tuple[str, ...]) -> AlignedSuspect:
    """A model or function in this process. Its answers come back as indices into `classes`, which are the key's."""
    return suspect if isinstance(suspect, AlignedSuspect) else AlignedSuspect(_local(suspect, None), classes)


@contextmanager
def opened(
    suspect: SuspectLike, key: Key, arch: ArchLike | None = None, settings: Mapping[str, Any] | None = None
) -> Iterator[Oracle]:
    """Any suspect, for the length of one verification. `settings` describe an endpoint or a graph's file."""
    name = os.fspath(suspect) if isinstance(suspect, str | os.PathLike) else ""
    suffix, settings = Path(name).suffix.lower(), settings or {}
    if isinstance(suspect, Endpoint) or "://" in name or suffix in (".toml", ".json"):
        from netmark.verification.suspects.remote.server import HttpOracle  # local work needs no HTTP client

        if not isinstance(suspect, Endpoint):
            suspect = Endpoint.parse({"url": name, **settings}) if "://" in name else Endpoint.load(name, settings)
        elif settings:
            suspect = suspect.but(**settings)
        with HttpOracle(suspect, key) as server:
            yield server
    elif suffix in GRAPHS:
        described = description.read(None if isinstance(arch, nn.Module) else arch)
        yield GraphOracle(Path(name).expanduser(), key, settings, described)
    elif settings:
        raise NetmarkError(
            "--set describes an HTTP endpoint or an ONNX or TFLite file, and this suspect is neither. Leave it out."
        )
    else:
        yield _local(suspect, key, arch)


def _local(suspect: LocalLike, key: Key | None, arch: ArchLike | None = None) -> Oracle:
    if isinstance(suspect, Suspect):
        oracle = CallableOracle(suspect.labels, None)
        oracle.module, form = suspect.module, forms_of(key.modality).form if key else Form
        oracle.candidates = [[form(presumed=True)]]
        return oracle
    if is_function(suspect):
        return CallableOracle(cast(Callable[[Any], Any], suspect), key)
    file = Path(suspect).expanduser() if isinstance(suspect, str | os.PathLike) else None
    return ModuleOracle(as_model(cast(ModelLike, suspect), arch), key, file)
