"""The folders of Sentence Transformers: an encoder, its pooling, and any layers after that, such as a head."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.core import tensorfile
from netmark.core.errors import NetmarkError
from netmark.modalities.text.grouping import by_length
from netmark.modalities.text.models import SequenceWrappers
from netmark.modalities.text.tokenizer import SentenceTokenizer
from netmark.models.base import Classifier, Spec, device_of, plain
from netmark.models.description import Description, config_text
from netmark.models.formats import folders, transformers_config, weights
from netmark.models.formats.assembly import bounded, fill
from netmark.models.formats.processed import Processed, described, named_outputs, settings_of
from netmark.models.formats.weights import Folder
from netmark.models.libraries import encoder_in, explained, transformers_class
from netmark.models.wrapping import Wrappers

_HEAD, _LISTED = SequenceWrappers.head, "netmark_modules"
_MODULES, _NAMES = "modules.json", "netmark.json"
_ACTIVATIONS = "Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"
_OLD_POOLING = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean", "pooling_mode_max_tokens": "max"}
_REMEDY = "Load it in Python, and pass a module that takes a list of strings."


class _Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings)


class _Dense(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        if (name := _activation(settings)) not in _ACTIVATIONS or settings.get("use_residual"):
            raise NetmarkError(f"A Dense layer has a residual, or the activation {name:.40}. {_REMEDY}")
        self.linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
        self.activation = getattr(nn, name)()

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.activation(self.linear(embeddings))


class SentenceModel(Processed):
    """It takes floats, or a list of strings. Its `net` is the encoder, and its `layers` come after the pooling."""

    def __init__(self, net: nn.Module, spec: Spec, modules: list[dict[str, Any]]) -> None:
        super().__init__(net, spec, SentenceTokenizer(spec.processor))
        self.pooling, self.layers = _pooling(modules[1]["config"]), nn.Sequential(*map(_layer, modules[2:]))
        self.netmark_outputs = "classes" if spec.classes else "embeddings"

    def forward(self, inputs: Tensor) -> Tensor:
        arguments = {name: part.to(device_of(self.net)) for name, part in self.processor(inputs).items()}
        return self._pooled(by_length(self.net, **arguments), arguments["attention_mask"])

    def computed(self, **arguments: Tensor) -> Tensor:
        return self._pooled(self.net(**arguments), arguments["attention_mask"])

    def _pooled(self, output: Any, mask: Tensor) -> Tensor:
        if self.pooling == "max":
            return self.layers(output.last_hidden_state.masked_fill(mask[..., None] == 0, -1e9).amax(1))
        return self.layers(plain(output, mask if self.pooling == "mean" else None))

    def write(self, folder: Path) -> None:
        modules: Any = copy.deepcopy(self.spec.arguments[_LISTED])
        transformers_config.save(self.net, (), folder)
        for module, layer in zip(modules[1:], [None, *self.layers], strict=True):
            (inner := folder / module["path"]).mkdir()
            if isinstance(layer, _Dense):
                module["config"]["out_features"] = len(layer.linear.weight)
                (inner / "model.safetensors").write_bytes(safetensors.torch.save(tensorfile.plain(layer.state_dict())))
            if module["config"]:
                (inner / folders.CONFIG).write_text(json.dumps(module["config"], indent=2))
        listing = [{name: value for name, value in module.items() if name != "config"} for module in modules]
        (folder / _MODULES).write_text(json.dumps(listing, indent=2))
        if self.spec.classes:
            (folder / _NAMES).write_text(json.dumps({"classes": self.spec.classes}))


class SentenceWrappers(Wrappers):
    def opened(self, found: Path | Folder, given: Description) -> nn.Module | None:
        if not isinstance(found, Folder) or "model_type" not in (config := found.json(folders.CONFIG)):
            return None
        if not encoder_in(config) or not (listing := found.file(_MODULES)):
            return None
        with explained(f"load {found.name}"):
            modules: Any = _checked(json.loads(config_text(listing)))
            for module in modules[1:]:
                module["config"] = found.json(f"{module['path']}/{folders.CONFIG}")
            if found.json("config_sentence_transformers.json").get("default_prompt_name"):
                raise NetmarkError(f"{found.name} puts a prompt before each text. {_REMEDY}")
            net: Any = transformers_config.trained(config, folders.tensors_in(found), found.name, head=_HEAD)
            tokenizer = (SentenceTokenizer.beside(found) or SentenceTokenizer({})).suiting(net.config)
            classes = _classes(modules[-1], given.classes or tuple(found.json(_NAMES).get("classes", ())))
            spec = described(net, settings_of(net) | {_LISTED: modules}, tokenizer, classes)
            stored = [_tensors(found, module) for module in modules[2:]]
            named = {f"{place}.{name}": each for place, part in enumerate(stored) for name, each in part.items()}
            with bounded(named):
                model = SentenceModel(net, spec, modules)
            fill(model.layers, named, found.name)
            return model

    def built(self, spec: Spec, outputs: int | None) -> Classifier | None:
        if _LISTED not in spec.arguments:
            return None
        with explained(f"build {spec.arch}"):
            settings: Any = copy.deepcopy(spec.arguments)
            modules = _checked(settings.pop(_LISTED))
            if spec.classes:
                modules[-1]["config"]["out_features"] = outputs or len(spec.classes)
            kind, config = transformers_class(settings, _HEAD)
            return SentenceModel(kind(config).to(torch.float32), spec, modules)


def _classes(last: dict[str, Any], names: tuple[str, ...]) -> tuple[str, ...]:
    """Only a plain linear layer at the very end gives logits. Anything else gives embeddings, which have no classes."""
    if _kind(last) != "Dense" or _activation(last["config"]) != "Identity":
        return ()
    return named_outputs(last["config"]["out_features"], names)


def _checked(modules: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not all(re.fullmatch(r"\w[\w.-]*", module["path"]) for module in modules[1:]):
        raise NetmarkError(f"{_MODULES} names a path that is no folder inside the model's. Restore the folder.")
    return modules


def _kind(module: dict[str, Any]) -> str:
    return module["type"].rpartition(".")[2] if module["type"].startswith("sentence_transformers.") else module["type"]


def _activation(settings: dict[str, Any]) -> str:
    name = settings.get("activation_function", "torch.nn.Tanh")
    return name.rpartition(".")[2] if name.startswith("torch.nn.") else name


def _pooling(settings: dict[str, Any]) -> str:
    old = [_OLD_POOLING.get(name, name) for name, on in settings.items() if on and name.startswith("pooling_mode_")]
    if (mode := settings.get("pooling_mode", old[0] if len(old) == 1 else old)) not in [*_OLD_POOLING.values()]:
        raise NetmarkError(f"The encoder is not pooled by just one of cls, mean and max. {_REMEDY}")
    return mode


def _layer(module: dict[str, Any]) -> nn.Module:
    if (kind := _kind(module)) == "Dense":
        return _Dense(module["config"])
    if kind == "Dropout":
        return nn.Dropout(module["config"].get("dropout", 0.2))
    if kind != "Normalize":
        raise NetmarkError(f"The model has a module of the type {kind:.80}, which netmark does not build. {_REMEDY}")
    return _Normalize()


def _tensors(folder: Folder, module: dict[str, Any]) -> dict[str, Tensor]:
    names = ("model.safetensors", "pytorch_model.bin") if _kind(module) == "Dense" else ()
    file = next(filter(None, (folder.file(f"{module['path']}/{name}") for name in names)), None)
    return weights.read(file).tensors if file else {}
