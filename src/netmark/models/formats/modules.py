"""Networks that are already in Python. Those of timm and Transformers say how they are fed."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from netmark.core.errors import NetmarkError
from netmark.core.modality import modality_of
from netmark.core.records import Details
from netmark.models.adapter import adapted
from netmark.models.base import Classifier, run
from netmark.models.building import build
from netmark.models.description import Description
from netmark.models.formats import native, peft_folders, timm_config, transformers_config, weights
from netmark.models.formats.assembly import Origin, assembled, fill, redescribed
from netmark.models.freezing import is_peft
from netmark.models.libraries import explained, is_encoder, is_transformers

Scorer = Callable[[Any], Any]


class Function(nn.Module):
    """A model of which only the scores can be had."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = lambda inputs: scorer(inputs)  # a copy of this module shares it, whatever it holds
        self.details: Details = {}

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.as_tensor(modality_of(inputs.shape[1:]).called(self.scorer, inputs, self.details)).float()


def needs_wrapping(net: Any) -> bool:
    """Whether it is known not to take plain pixels."""
    return is_transformers(net.get_base_model() if is_peft(net) else net) or is_encoder(net)


def wrap(net: nn.Module, given: Description) -> nn.Module:
    with explained(f"read the configuration of {type(net).__name__}"):
        if is_peft(net):
            return _of_peft(net, given)
        if is_transformers(net):
            recorded, origin = _of_transformers(net, given)
        elif hasattr(net, "pretrained_cfg"):
            recorded, origin = _of_timm(net)
        elif isinstance(net, Classifier):
            return redescribed(net, given)
        else:
            if type(net).__module__.startswith("torchvision.models."):
                given.require_preprocessing()
            return redescribed(net, given.but(arch="", arguments={}))
    description = given.over(recorded)
    model = assembled(net, description, origin.model_copy(update={"overruled": bool(given.size)}))
    if _can_be_rebuilt(model, native.head_width(model)):
        return model
    # The user changed its layers, so its library could not load it from a folder.
    return assembled(net, description.but(arch=type(net).__name__ + ":changed", arguments={}), None)


def _of_peft(net: Any, given: Description) -> nn.Module:
    base, origin = net.get_base_model(), None
    if is_transformers(base):
        recorded, origin = _of_transformers(base, given)
    else:
        recorded = _of_timm(base)[0] if hasattr(base, "pretrained_cfg") else Description(arch=given.arch)
    return peft_folders.wrapped(net, given.over(recorded), origin)


def _of_timm(net: Any) -> tuple[Description, Origin]:
    from timm.models._hub import save_config_for_hf  # only timm knows the arguments that built the network

    with tempfile.TemporaryDirectory() as folder:
        save_config_for_hf(net, Path(folder, "config.json"))
        config = weights.Folder(folder).json("config.json")
    if count := getattr(net.get_classifier(), "out_features", None):  # a head put in by assignment
        config["num_classes"] = config["pretrained_cfg"]["num_classes"] = count
        config.get("model_args", {}).pop("num_classes", None)
    return timm_config.described(config), Origin(format="timm", config=config)


def _of_transformers(net: Any, given: Description) -> tuple[Description, Origin]:
    """The processor is the one beside the weights that the model was loaded from."""
    found = weights.find(net.name_or_path) if net.name_or_path and not given.size else None
    processor = transformers_config.processor_in(found) if isinstance(found, weights.Folder) else {}
    config = json.loads(net.config.to_json_string()) | {"architectures": [type(net).__name__]}
    recorded = transformers_config.described(config, processor)
    given.over(recorded).require_preprocessing()
    return recorded, Origin(format="transformers", processor=processor)


def _can_be_rebuilt(model: Any, outputs: int | None) -> bool:
    pixels = torch.rand(1, *model.spec.shape)
    try:
        twin = build(model.spec, outputs)
        fill(twin, model.state_dict(), "the model")
    except NetmarkError:
        return False
    ours, theirs = run(adapted(twin), pixels), run(adapted(model), pixels)
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= 0.02 * theirs.abs().max())
