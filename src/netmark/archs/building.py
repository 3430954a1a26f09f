"""From an architecture's name to a classifier and its recipe."""

from importlib import import_module

import torch
from torch import nn

from netmark.archs.catalogue import ARCHS, OTHER
from netmark.data import Data, floats
from netmark.errors import NetmarkError, first_line, unknown
from netmark.model import Classifier, Spec, spec_of
from netmark.training import Recipe


def create(arch: str, data: Data) -> Classifier:
    """An untrained classifier that fits the data, and normalises by its mean and deviation."""
    std, mean = torch.std_mean(floats(data.train.sample(1000).pixels), (0, 2, 3))
    return build(
        Spec(
            arch=arch.strip().lower(),
            shape=data.shape,
            classes=data.classes,
            mean=tuple(mean.tolist()),
            std=tuple(std.clamp(min=0.01).tolist()),
        )
    )


def build(spec: Spec) -> Classifier:
    if spec.arch.startswith("timm:"):
        return Classifier(_from_timm(spec), spec)
    if spec.arch not in ARCHS:
        raise unknown("architecture", spec.arch, [*ARCHS, "timm:NAME"])
    module, _, function = ARCHS[spec.arch].builder.partition(":")
    builder = getattr(import_module(f"netmark.archs.{module}"), function)
    net = builder(spec.shape, len(spec.classes), *ARCHS[spec.arch].arguments)
    return Classifier(net.to(memory_format=torch.channels_last), spec)


def recipe_for(model: nn.Module, data: Data, preset: str = "fast") -> Recipe:
    """The recipe that trains this architecture from scratch on this data."""
    spec = spec_of(model)
    arch = ARCHS.get(spec.arch) if spec else None
    presets = {"fast": arch.fast, "thesis": arch.thesis} if arch else {"fast": OTHER}
    if preset.lower() not in presets:
        raise unknown("recipe for this architecture", preset, presets)
    recipe = Recipe.parse(presets[preset.lower()])
    return recipe.but(flip=recipe.flip and data.mirrors)


def _from_timm(spec: Spec) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise NetmarkError(f"{spec.arch} needs timm. Install it with `pip install timm`.") from None
    name = spec.arch.removeprefix("timm:")
    if ":" in name or not timm.is_model(name):  # a prefix such as "hf-hub:" would let a model file start a download
        raise NetmarkError(f"timm has no architecture called '{name}'. `timm.list_models()` lists those it has.")
    sizes = {"in_chans": spec.shape[0], "num_classes": len(spec.classes)}
    if timm.get_pretrained_cfg_value(name, "fixed_input_size"):
        sizes["img_size"] = spec.shape[1:]  # type: ignore[assignment]
    try:
        return timm.create_model(name, **sizes)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise NetmarkError(f"{spec.arch} cannot be built for these images: {first_line(error)}.") from None
