"""Model files: safetensors, with the architecture, preprocessing and class names in the header."""

import copy
from pathlib import Path

import torch
from torch import nn

from netmark import files, tensorfile
from netmark.archs.building import build
from netmark.archs.guards import GUARDS, Guard
from netmark.errors import NetmarkError, first_line
from netmark.model import Spec, best_device, spec_of
from netmark.records import Details

FORMAT = 1
_TAG = "netmark-model"

ModelLike = nn.Module | files.PathLike
ArchLike = nn.Module | files.PathLike


class _Header(tensorfile.Header):
    spec: Spec | None
    """None for a class of the user's own, whose code the file neither holds nor names."""
    guards: list[tuple[str, Details]]
    """Innermost first."""


def save(model: nn.Module, path: files.PathLike) -> None:
    """Write the model as one safetensors file, atomically. A key at that path is never overwritten."""
    guards: list[tuple[str, Details]] = []
    inner = model
    while isinstance(inner, Guard):
        guards.insert(0, (inner.kind, inner.settings))
        inner = inner.model
    header = _Header(format=FORMAT, spec=spec_of(model), guards=guards)
    files.write(path, tensorfile.pack(_TAG, header.model_dump_json(), model.state_dict()))


def check_target(model: nn.Module, path: files.PathLike) -> None:
    """Refuse a path that `save` would fail on. Call it before long work."""
    files.check_target(path)


def suffix(model: nn.Module) -> str:
    """How the name of a saved copy ends: with nothing if it is a folder."""
    return ".safetensors"


def load(path: files.PathLike, arch: ArchLike | None = None) -> nn.Module:
    """A module in eval mode, on the CPU, that maps float NCHW pixels in [0, 1] to logits.

    For a model of your own class, give an instance as `arch`. A copy of it takes the weights.
    """
    file = Path(path).expanduser()
    metadata, tensors = tensorfile.unpack(file, "model")
    if files.KEY_TAG in metadata:
        raise NetmarkError(f"{file} is a key, not a model. Give the model file here.")
    if _TAG not in metadata:
        raise NetmarkError(f"{file} was not saved by netmark. Load it in Python and pass the module.")
    header = tensorfile.header(_Header, metadata[_TAG], FORMAT, file)
    try:
        with torch.random.fork_rng(devices=[]):
            model = _rebuilt(header, arch, file)
        model.load_state_dict(tensors)
    except (RuntimeError, KeyError, TypeError) as error:
        raise NetmarkError(
            f"The weights in {file} do not fit its architecture ({first_line(error)}). Check the file."
        ) from None
    return model.eval()


def as_model(model: ModelLike, arch: ArchLike | None = None) -> nn.Module:
    """A module as it is; a file loaded onto the best device."""
    return model if isinstance(model, nn.Module) else load(model, arch).to(best_device())


def _rebuilt(header: _Header, arch: ArchLike | None, file: Path) -> nn.Module:
    model: nn.Module
    if header.spec:
        model = build(header.spec)
    elif isinstance(arch, nn.Module):
        model = copy.deepcopy(arch).cpu()
    else:
        raise NetmarkError(
            f"{file} holds the weights of a class that is not built into netmark, and files never carry code. "
            "Give an instance: netmark.load(path, arch=YourModel())."
        )
    for kind, settings in header.guards:
        model = GUARDS[kind](model, **settings)
    return model
