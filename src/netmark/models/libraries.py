"""Untrained networks from timm, torchvision and Transformers.

Names and arguments may come from a suspect's file, so nothing here lets them download, import or open anything.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import nn

from netmark.core.errors import NetmarkError, first_line, unknown
from netmark.core.records import Details
from netmark.core.samples import Shape

IMAGES = "IMAGE_CLASSIFICATION"

_TABLES = "transformers.models.auto.modeling_auto"
_PROBLEMS = "single_label_classification", "multi_label_classification"
_LOADING = ("pretrained", "checkpoint_path", "cache_dir", "weights", "model_name", "device", "features_only")
# These choose code or files, such as attention kernels on the hub, and do not change what the network computes.
_RUNTIME = ("_implementation", "fusion_config", "transformers_weights", "custom_pipelines", "return_dict", "dtype")


def imported(package: str, extra: str | None = None) -> Any:
    """An optional library."""
    try:
        return import_module(package)
    except ImportError:
        remedy = f'pip install "netmark[{extra or package}]"'
        raise NetmarkError(f"This needs the package {package}. Install it with `{remedy}`.") from None


@contextmanager
def explained(task: str) -> Iterator[None]:
    """Libraries and users' classes answer bad settings with errors of any type."""
    try:
        yield
    except NetmarkError:
        raise
    except Exception as error:
        raise NetmarkError(
            f"Cannot {task} ({type(error).__name__}: {first_line(error)}). Check the model's settings."
        ) from error


def timm_defaults(name: str) -> dict[str, Any]:
    """The preprocessing that timm gives an architecture, or one set of its weights such as resnet18.a1_in1k."""
    timm = imported("timm")
    if ":" in name or not timm.is_model(name):  # a prefix such as "hf-hub:" would start a download
        raise NetmarkError(f"timm has no architecture called '{name}'. `timm.list_models()` lists those it has.")
    with explained(f"find timm:{name}"):
        return (timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()


def from_timm(name: str, shape: Shape, count: int, arguments: Details, *, pretrained: bool = False) -> nn.Module:
    """Only a name that the user typed may be `pretrained`, which downloads its weights."""
    sizes: dict[str, Any] = {"img_size": shape[1:]} if timm_defaults(name)["fixed_input_size"] else {}
    settings = sizes | {"in_chans": shape[0]} | _building_only(arguments) | {"num_classes": count}
    return imported("timm").create_model(name, pretrained, **settings)


def from_torchvision(name: str, shape: Shape, count: int, arguments: Details) -> nn.Module:
    from torchvision import models

    if name not in (classifiers := models.list_models(models)):  # its detectors download their backbones
        raise unknown("torchvision classifier", name, classifiers)
    sizes: Details = {"image_size": shape[1]} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        if "transform_input" not in arguments:
            raise NetmarkError(
                f"The weights of {name} do not show whether it rescales its input. Add `arguments = {{transform_input "
                "= true}` to the description if it began from torchvision's weights, and the same with false if not."
            )
        sizes = {"init_weights": False}
    return models.get_model(name, **sizes | _building_only(arguments) | {"num_classes": count})


def from_transformers(name: str, shape: Shape, count: int, arguments: Details) -> nn.Module:
    kind, config = transformers_class(arguments)
    return kind(config).to(torch.float32)


def is_transformers(net: object) -> bool:
    return any(kind.__module__ == "transformers.modeling_utils" for kind in type(net).__mro__)


def is_encoder(net: Any) -> bool:
    """Whether it is a timm or Transformers network without a head."""
    if is_transformers(net):
        return net.base_model is net
    return hasattr(net, "pretrained_cfg") and getattr(net, "num_classes", None) == 0


def encoder_in(settings: Mapping[str, Any]) -> str | None:
    """The class that a config.json names, if that is one without a head."""
    imported("transformers")
    known = import_module(_TABLES).MODEL_MAPPING_NAMES.get(settings.get("model_type"), ())
    named = settings.get("architectures") or ()
    return next((name for name in ([known] if isinstance(known, str) else known) if name in named), None)


def transformers_class(settings: dict[str, Any], head: str = IMAGES) -> tuple[Any, Any]:
    """The classifier's or encoder's class and configuration, from the fields of a config.json."""
    transformers = imported("transformers")
    name, known = settings.get("model_type"), transformers_classifiers(head)
    if settings.get("auto_map"):
        raise NetmarkError("The model brings its own code, which netmark never runs. Load it in Python and pass it.")
    if name not in known:
        raise NetmarkError(f"Transformers has no such classifier of the type '{name}'. Give a classifier.")
    if settings.get("quantization_config"):
        raise NetmarkError("The model is quantised. Give the model as it was before quantising.")
    if (problem := settings.get("problem_type")) not in (None, *_PROBLEMS):
        raise NetmarkError(f"The model's problem_type is {problem}. netmark needs a classifier.")
    names = [known[name]] if isinstance(known[name], str) else known[name]
    chosen = next((kind for kind in names if kind in (settings.get("architectures") or ())), names[0])
    chosen = encoder_in(settings) or chosen
    return getattr(transformers, chosen), transformers.CONFIG_MAPPING[name].from_dict(_inert(settings))


def transformers_classifiers(head: str = IMAGES) -> dict[Any, Any]:
    """Model types and their classes' names, less those that build other models from their configuration."""
    imported("transformers")
    names = getattr(import_module(_TABLES), f"MODEL_FOR_{head}_MAPPING_NAMES")
    return {name: kinds for name, kinds in names.items() if name not in ("timm_wrapper", "shieldgemma2")}


def _inert(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _inert(value) if isinstance(value, dict) and name != "label2id" else value
        for name, value in settings.items()
        if not (name.startswith("_") or name.endswith(_RUNTIME))
    }


def _building_only(arguments: Details) -> Details:
    for name in arguments:
        # Swin V2's pretrained_window_sizes is part of its architecture.
        if name.startswith(_LOADING) and name != "pretrained_window_sizes":
            raise NetmarkError(f"The argument '{name}' controls loading, and is no part of an architecture. Remove it.")
    return arguments


LIBRARIES = {"timm": from_timm, "torchvision": from_torchvision, "transformers": from_transformers}
