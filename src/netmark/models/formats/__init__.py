"""Models in and out. Each is saved in the format that it came in, and reading one never runs code from it."""

import os
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from torch import nn

from netmark.core import files
from netmark.core.errors import NetmarkError
from netmark.models import adapter, wrapping
from netmark.models.adapter import adapted, is_adapted
from netmark.models.base import Classifier, best_device, spec_of, weights_of
from netmark.models.description import Description, DescriptionLike, read
from netmark.models.formats import checkpoints, folders, modules, native, peft_folders, weights
from netmark.models.formats import weights as sources
from netmark.models.formats.assembly import origin_of
from netmark.models.views import shipped
from netmark.models.wrapping import Wrapped

__all__ = ["ArchLike", "ModelLike", "as_given", "as_model", "check_target", "load", "save", "suffix"]


class Estimator(Protocol):
    """Of scikit-learn, or of a library that follows it."""

    def predict(self, inputs: Any, /) -> Any: ...


ModelLike = nn.Module | Estimator | files.PathLike
ArchLike = nn.Module | DescriptionLike


def load(source: ModelLike, arch: ArchLike | None = None) -> Classifier:
    """Read a model, without running any code from its file.

    Args:
        source: A netmark file, a timm, Transformers or PEFT folder or hub name, or a checkpoint. A module is wrapped in
            its preprocessing, and keeps its weights, device and mode.
        arch: What the source does not say: an architecture's name, a TOML description or its fields, or a module whose
            copy takes the weights.

    Returns:
        A module in eval mode, on the CPU, from floats to logits. Images go in as NCHW pixels in [0, 1]. Its `spec`
            holds the input shape, normalisation and class names, and its `net` is the network itself. A module of your
            own that nothing describes has neither, and a model behind an attack's filter has no `net`.

    Raises:
        NetmarkError: If the source cannot be read, lacks a description that `arch` does not give, or needs an extra
            that is not installed.

    Examples:
        >>> netmark.save(model, "model.safetensors")
        >>> netmark.load("model.safetensors").spec.classes[:3]
        ('0', '1', '2')
    """
    instance, given = (arch, read(None)) if isinstance(arch, nn.Module) else (None, read(arch))
    with torch.random.fork_rng(devices=[]):  # building a network draws weights
        if isinstance(source, Wrapped):
            return source
        if not isinstance(source, str | os.PathLike):
            return cast(Classifier, _of_object(source, given))
        found = sources.find(source)
        if isinstance(found, sources.Folder) and found.file(peft_folders.CONFIG):
            model = peft_folders.load(found, given, instance)
        elif (opened := wrapping.first(lambda each: each.opened(found, given))) is not None:
            model = opened
        elif isinstance(found, sources.Folder):
            model = folders.load(found, given)
        else:
            stored = weights.read(found)
            model = (native if native.TAG in stored.metadata else checkpoints).load(stored, given, instance)
        return cast(Classifier, adapted(model) if instance is not None and is_adapted(instance) else model).eval()


def _of_object(source: object, given: Description) -> nn.Module:
    if (adopted := wrapping.first(lambda each: each.adopted(source, given))) is not None:
        return adopted
    if not isinstance(source, nn.Module):
        raise NetmarkError(f"A {type(source).__name__} is no model that netmark knows. Give a module, or a path.")
    return modules.wrap(source, given)


def is_function(model: object) -> bool:
    """Whether all that can be done with it is to call it."""
    if isinstance(model, nn.Module) or not callable(model):
        return False
    return wrapping.first(lambda each: each.adopted(model, Description())) is None


def as_model(model: ModelLike, arch: ArchLike | None = None) -> nn.Module:
    """The model as netmark works on it, in float32 and giving logits. `adapter.restored` undoes that."""
    return adapted(as_given(model, arch))


def as_given(model: ModelLike, arch: ArchLike | None = None) -> nn.Module:
    """A file loaded onto the best device. A module is taken as it is, unless it is known to need wrapping."""
    if not isinstance(model, nn.Module):
        model = load(model, arch).to(best_device())
    elif arch is not None or modules.needs_wrapping(model):
        model = load(model, arch)
    return load(model) if spec_of(model) is None and wrapping.expected(model)[0] else model


def save(model: nn.Module | Estimator, path: files.PathLike) -> None:
    """Write a model atomically, in the format that it came in.

    Args:
        model: Any module. One that netmark did not load is written as safetensors.
        path: The file, or the folder for a model that came as one. An older model there is replaced.

    Returns:
        Nothing.

    Raises:
        NetmarkError: If the path holds a key, ends in `.onnx` or cannot be written. What was there is then unchanged.

    Examples:
        >>> netmark.save(marked, "marked.safetensors")
        >>> netmark.verify("marked.safetensors", key).outcome
        'detected'
    """
    model = adapter.as_stored(as_given(model))
    model = shipped(weights_of(model))
    check_target(model, path)
    origin = origin_of(model)
    if isinstance(model, Wrapped) and _in_own_format(model, path):
        model.save(path)
    elif _as_folder(model, path):
        (peft_folders if peft_folders.holds(model) else folders).save(model, path)
    elif origin and origin.format == "checkpoint":
        checkpoints.save(model, origin, path)
    else:
        native.save(model, path)


def check_target(model: nn.Module, path: files.PathLike) -> None:
    """Refuse a path that `save` would fail on. Call it before long work."""
    model = shipped(weights_of(model))
    ending = Path(path).suffix.lower()
    if ending == ".onnx":
        raise NetmarkError(f"{path} would not be ONNX. Save the model under another name, then run `netmark export`.")
    if isinstance(model, Wrapped) and _in_own_format(model, path):
        model.check_target(path)
    elif not _as_folder(model, path):
        files.check_target(path)
    elif ending in weights.PICKLES:
        raise NetmarkError(f"This model came as a folder and is saved as one. Leave {ending} off {path}.")
    else:
        files.check_folder(path, peft_folders.FILES if peft_folders.holds(model) else folders.FILES)


def suffix(model: nn.Module) -> str:
    """How the name of a saved copy ends: with nothing if it is a folder."""
    origin = origin_of(model := shipped(model))
    if isinstance(model, Wrapped):
        return weights.SAFETENSORS if model.suffix is None else model.suffix
    return "" if peft_folders.holds(model) else origin.suffix if origin else weights.SAFETENSORS


def _in_own_format(model: Wrapped, path: files.PathLike) -> bool:
    return model.suffix is not None and Path(path).suffix.lower() != weights.SAFETENSORS


def _as_folder(model: nn.Module, path: files.PathLike) -> bool:
    origin = origin_of(model)
    came_as_one = peft_folders.holds(model) or (origin is not None and origin.format in ("timm", "transformers"))
    return came_as_one and Path(path).suffix.lower() != weights.SAFETENSORS
