"""Models under test."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from torch import nn

from netmark.core.errors import NetmarkError
from netmark.core.key import Key
from netmark.core.samples import Data
from netmark.core.suspect import Suspect
from netmark.models import description, wrapping
from netmark.models.adapter import adapted
from netmark.models.base import spec_of
from netmark.models.formats import ArchLike, ModelLike, as_model, is_function
from netmark.models.wrapping import wrappers_of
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
    describes = suffix == ".toml" or (suffix == ".json" and not _is_model(Path(name).expanduser()))
    if isinstance(suspect, Endpoint) or "://" in name or describes:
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


def _is_model(file: Path) -> bool:
    """XGBoost saves models as JSON."""
    return os.path.isfile(file) and wrapping.first(lambda each: each.opened(file, description.read(None))) is not None  # noqa: PTH113


def _local(suspect: LocalLike, key: Key | None, arch: ArchLike | None = None) -> Oracle:
    if isinstance(suspect, Suspect):
        oracle = CallableOracle(suspect.labels, None)
        oracle.module, form = suspect.module, forms_of(key.modality).form if key else Form
        oracle.candidates = [[form(presumed=True)]]
        return oracle
    if is_function(suspect):
        return CallableOracle(cast(Callable[[Any], Any], suspect), key)
    file = Path(suspect).expanduser() if isinstance(suspect, str | os.PathLike) else None
    module = as_model(cast(ModelLike, suspect), arch)
    return ModuleOracle(_fed(module, key) if key and spec_of(module) is None else module, key, file)


def _fed(module: nn.Module, key: Key) -> nn.Module:
    """A module that says nothing of itself is given inputs as the owner's would be."""
    with suppress(Exception):  # it is someone else's code, and fails again when it is asked, which is recorded
        known = Data.without_labels(key.claim["ordinary"], key.details)
        if (fed := wrappers_of(key.modality).fed(module, known)) is not None:
            return adapted(fed)
    return module
