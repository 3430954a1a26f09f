"""What timm's config.json and training checkpoints say about a model, read as timm reads it."""

import argparse
import inspect
import math
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from netmark.core import progress
from netmark.core.errors import NetmarkError
from netmark.core.labelmap import MAX_CLASSES
from netmark.core.samples import numbered
from netmark.models.base import Spec
from netmark.models.description import Description, pair
from netmark.models.libraries import explained, timm_defaults

_PREPROCESSING = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
_TRAINING = ("model", "model_kwargs", "gp", "bn_eps", "in_chans", "img_size", *_PREPROCESSING)
_FILTERS = "checkpoint_filter_fn_classifier", "checkpoint_filter_fn", "_filter_fn", "_filter_torchvision_pretrained"
_FALLBACK: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


def count(config: dict[str, Any]) -> int:
    """How many classes the model has: none if it is a backbone."""
    found = (config.get("model_args") or {}).get("num_classes", config.get("num_classes"))
    found = _settings(config).get("num_classes", 1000) if found is None else found
    if not isinstance(found, int) or not 0 <= found <= MAX_CLASSES:
        raise NetmarkError(f"The model has {found} classes. Give a trained model with up to {MAX_CLASSES:,} outputs.")
    return found


def described(config: dict[str, Any]) -> Description:
    """Without label_names the classes are numbered. They are never assumed to be ImageNet's."""
    settings, arguments = _settings(config), config.get("model_args") or {}
    names = config.get("label_names") or settings.get("label_names") or settings.get("labels") or ()
    if isinstance(names, dict):  # it may have gaps
        names = [names.get(number, number) for number in numbered(count(config))]
    if len(names) == 1:  # one logit stands for two classes
        names = ()
    if pool := settings.get("global_pool"):
        arguments = {"global_pool": pool} | arguments
    channels, *size = settings.get("input_size") or _FALLBACK["input_size"]
    if settings.get("fixed_input_size") and arguments.get("img_size"):
        size = list(pair(arguments["img_size"]))
    preprocessing = _preprocessing(settings | {"input_size": (arguments.get("in_chans") or channels, *size)})
    arch = f"timm:{config['architecture']}"
    return Description.parse({"arch": arch, "arguments": arguments, "classes": names} | preprocessing)


def written(config: dict[str, Any], spec: Spec, overruled: bool) -> dict[str, Any]:
    """The config.json of a copy: the original's, with what the user stated."""
    config, settings = dict(config), dict(_settings(config))
    if overruled:
        resize = pair(spec.framing.resize or spec.shape[1:])
        side = min(spec.shape[1:])
        share = side / min(resize)
        settings = {name: value for name, value in settings.items() if not name.startswith("test_")} | {
            "input_size": spec.shape,
            "interpolation": spec.framing.interpolation,
            "crop_pct": share if math.floor(side / share) == min(resize) else share - 1e-9,  # timm rounds down
            "crop_mode": "center" if isinstance(spec.framing.resize, int) else "squash",
            "mean": spec.mean,
            "std": spec.std,
        }
        config |= {"pretrained_cfg": settings} if "pretrained_cfg" in config else settings
    if spec.arguments and "pretrained_cfg" in config:
        config["model_args"] = spec.arguments
    if spec.classes != numbered(len(spec.classes)):
        config["label_names"] = spec.classes
    return config


def converted(tensors: dict[str, Tensor], net: nn.Module) -> dict[str, Tensor]:
    """Weights in an older layout, passed through the filter that timm's own loader applies.

    That loader is not called, since with `pretrained=True` some architectures download their backbones.
    """
    if tensors.keys() == net.state_dict().keys() or not type(net).__module__.startswith("timm."):
        return tensors
    home = vars(import_module(type(net).__module__))
    convert = next((home[name] for name in _FILTERS if name in home), None)
    if convert is None:
        return tensors
    takes = inspect.signature(convert).parameters
    deit = "adapt_layer_scale" in takes and vars(net)["pretrained_cfg"]["architecture"].startswith("deit")
    try:
        return dict(convert(*(dict(tensors), net)[: len(takes)], **({"adapt_layer_scale": True} if deit else {})))
    except Exception:  # weights of another architecture, which `fill` refuses by name
        return tensors


def training_arguments(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Those arguments of timm's train.py that describe the model. Other scripts' checkpoints give none."""
    args = checkpoint.get("args")
    if not isinstance(args, argparse.Namespace) or not {"model", "gp", "crop_pct"} <= vars(args).keys():
        return {}
    values = {name: getattr(args, name, None) for name in _TRAINING}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items() if value}


def of_training(name: str, arguments: dict[str, Any]) -> Description:
    """timm's defaults for the architecture, with what the training script was told."""
    with explained("read the checkpoint's training arguments"):
        settings = timm_defaults(name) | arguments
        if "input_size" not in arguments:
            channels, *size = settings["input_size"]
            settings["input_size"] = (arguments.get("in_chans", channels), *pair(arguments.get("img_size", size)))
        stated = {"global_pool": arguments.get("gp"), "bn_eps": arguments.get("bn_eps")}
        stated = {name: value for name, value in stated.items() if value} | arguments.get("model_kwargs", {})
        return Description.parse({"arch": f"timm:{name}", "arguments": stated} | _preprocessing(settings))


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("pretrained_cfg", config)  # early versions wrote everything at the top


def _preprocessing(settings: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {name: settings.get(name) or _FALLBACK[name] for name in _PREPROCESSING}
    channels, height, width = values["input_size"]
    resize: Any = (math.floor(height / values["crop_pct"]), math.floor(width / values["crop_pct"]))
    if values["crop_mode"] == "center" and height == width:
        resize = resize[0]
    elif values["crop_mode"] != "squash":
        progress.note(f"Photos will be stretched to the proportions {width}:{height}, where timm would crop or pad.")
    # For another number of channels, timm takes the average.
    mean, std = (
        values[name] if len(values[name]) == channels else [sum(values[name]) / len(values[name])] * min(channels, 65)
        for name in ("mean", "std")
    )
    return {
        "size": (height, width),
        "resize": resize,
        "interpolation": values["interpolation"],
        "mean": mean,
        "std": std,
    }
