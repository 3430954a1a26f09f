"""From an architecture's name to a classifier."""

import pkgutil
import sys
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from netmark.core.catalogue import PRETRAINED, architectures, modality_of_arch
from netmark.core.errors import NetmarkError, first_line, listed, unknown
from netmark.core.modality import modality_of
from netmark.core.records import Details
from netmark.core.samples import Data, Shape, describe, floats
from netmark.models.base import Classifier, Spec, count_classes
from netmark.models.description import Description, DescriptionLike, check_limits, read
from netmark.models.libraries import LIBRARIES, explained, from_timm, timm_defaults
from netmark.models.wrapping import wrappers_of

NAMED = "timm:NAME", "pretrained:NAME", "torchvision:NAME"


def create(arch: DescriptionLike, data: Data) -> Classifier:
    """A classifier with an untrained head. Unless `arch` says otherwise, it normalises as the data suggest."""
    description = read(arch).but(classes=data.classes)
    own, modality = is_own(description.arch), modality_of(data.shape)
    if (created := wrappers_of(modality).created(description, data)) is not None:
        return created
    if description.arch.startswith(PRETRAINED):
        return _pretrained(description, data)
    if description.size is None:
        mean, std = modality.normalisation(floats(data.train.sample(1000).inputs))
        fields = description.model_dump(include={"arch", "arguments", "classes"})
        fields["framing"] = description.framing.model_copy(update={"details": data.details})
        check_limits(spec := Spec(shape=data.shape, mean=mean.tolist(), std=std.tolist(), **fields))
    else:
        spec = description.spec(len(data.classes))
    if spec.shape != data.shape:
        raise NetmarkError(f"{arch} takes inputs of shape {describe(spec.shape)}, not {describe(data.shape)}.")
    model = classifier(construct(description), spec) if own else build(spec)
    if spec.arch not in architectures() and (count := count_classes(model, data.train[:2].inputs)) != len(data.classes):
        raise NetmarkError(
            f"{spec.arch} has {count} outputs, but {data.name} has {len(data.classes)} classes. "
            "Give its constructor the right number, under `arguments` in a description."
        )
    return model


def _pretrained(description: Description, data: Data) -> Classifier:
    """Its file records a plain timm network, so that loading one never downloads."""
    name = description.arch.removeprefix(PRETRAINED)
    if len(data.shape) != 3:
        raise NetmarkError(f"{description.arch} does not take {modality_of(data.shape).noun}. Choose another.")
    if description.size is None:
        usual, channels = timm_defaults(name), data.shape[0]
        mean, std = (usual[part] if channels == 3 else [fmean(usual[part])] * channels for part in ("mean", "std"))
        description = description.but(size=data.shape[1:], mean=mean, std=std)
    if (spec := description.but(arch=f"timm:{name}").spec(len(data.classes))).shape != data.shape:
        raise NetmarkError(f"{name} takes inputs of shape {describe(spec.shape)}, not {describe(data.shape)}.")
    with explained(f"get the pretrained weights of {name}"):
        net = from_timm(name, spec.shape, len(spec.classes), spec.arguments, pretrained=True)
    return classifier(net.to(memory_format=torch.channels_last), spec)


def built_if_known(spec: Spec, outputs: int | None) -> Classifier | None:
    """None for a class of the user's own."""
    if spec.arch in architectures() or spec.arch.partition(":")[0] in LIBRARIES:
        return build(spec, outputs)
    return wrappers_of(modality_of(spec.shape)).built(spec, outputs)


def build(spec: Spec, outputs: int | None = None) -> Classifier:
    if (built := wrappers_of(modality_of(spec.shape)).built(spec, outputs)) is not None:
        return built
    return classifier(
        network(spec.arch, spec.shape, len(spec.classes) if outputs is None else outputs, spec.arguments), spec
    )


def classifier(net: nn.Module, spec: Spec) -> Classifier:
    return Classifier(net, spec, channels_last=_takes_channels_last(spec.arch, spec.shape))


def network(arch: str, shape: Shape, count: int, arguments: Details) -> nn.Module:
    """An untrained network with `count` outputs. It never imports a class, so `arch` may come from a file."""
    library, colon, name = arch.replace(PRETRAINED, "timm:").partition(":")
    if colon and library in LIBRARIES:
        with explained(f"build {arch} for inputs of shape {describe(shape)}"):
            net = LIBRARIES[library](name, shape, count, arguments)
    elif known := architectures().get(arch):
        if arguments:
            raise NetmarkError(f"{arch} takes no arguments. Remove them, or name a library, as in torchvision:NAME.")
        if modality_of_arch(arch) != (kind := modality_of(shape).name):
            fitting = listed([name for name in architectures() if modality_of_arch(name) == kind])
            raise NetmarkError(f"{arch} does not take {modality_of(shape).noun}. Choose from: {fitting}.")
        net = pkgutil.resolve_name(known.builder)(shape, count, *known.arguments)
    else:
        raise unknown("architecture", arch, [*architectures(), *NAMED, "package.module:Class"])
    return net.to(memory_format=torch.channels_last) if _takes_channels_last(arch, shape) else net


def _takes_channels_last(arch: str, shape: Shape) -> bool:
    """That layout is faster, but breaks a network that calls `view` on its activations."""
    return len(shape) == 3 and (arch in architectures() or arch.startswith(("timm:", "torchvision:")))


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
