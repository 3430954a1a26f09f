"""A folder of Sentence Transformers whose last module is a Dense layer that gives logits."""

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
from netmark.core.samples import numbered
from netmark.modalities.text.grouping import by_length
from netmark.modalities.text.models import SequenceWrappers
from netmark.modalities.text.strings import SHAPE
from netmark.modalities.text.tokenizer import SentenceTokenizer
from netmark.models.base import Classifier, Spec, device_of
from netmark.models.description import Description, check_classes
from netmark.models.formats import folders, transformers_config, weights
from netmark.models.formats.assembly import bounded, fill
from netmark.models.formats.processed import Processed, settings_of
from netmark.models.formats.weights import Folder
from netmark.models.libraries import explained, transformers_class
from netmark.models.wrapping import Wrappers

ARCH = "sentence-head"

_MODULES, _NAMES = "modules.json", "netmark.json"
_ACTIVATIONS = "Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"
_OLD_POOLING = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean", "pooling_mode_max_tokens": "max"}
_REMEDY = "Load it in Python, and pass a module that takes a list of strings and gives logits."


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


class _Network(nn.Module):
    def __init__(self, encoder: nn.Module, modules: list[dict[str, Any]]) -> None:
        super().__init__()
        self.encoder, self.pooling = encoder, _pooling(modules[1]["config"])
        self.layers = nn.Sequential(*map(_layer, modules[2:]))

    def logits(self, output: Any, mask: Tensor) -> Tensor:
        tokens, mask = output.last_hidden_state, mask[..., None]
        if self.pooling == "cls":
            return self.layers(tokens[:, 0])
        if self.pooling == "max":
            return self.layers(tokens.masked_fill(mask == 0, -1e9).amax(1))
        return self.layers((tokens * mask).sum(1) / mask.sum(1).clamp(min=1))


class SentenceHead(Processed):
    """It takes floats, or a list of strings."""

    net: Any

    def forward(self, inputs: Tensor) -> Tensor:
        arguments = {name: part.to(device_of(self.net)) for name, part in self.processor(inputs).items()}
        return self.net.logits(by_length(self.net.encoder, **arguments), arguments["attention_mask"])

    def computed(self, **arguments: Tensor) -> Tensor:
        return self.net.logits(self.net.encoder(**arguments), arguments["attention_mask"])

    def write(self, folder: Path) -> None:
        modules: Any = copy.deepcopy(self.spec.arguments["modules"])
        transformers_config.save(self.net.encoder, (), folder)
        for module, layer in zip(modules[1:], [None, *self.net.layers], strict=True):
            (inner := folder / module["path"]).mkdir()
            if isinstance(layer, _Dense):
                module["config"]["out_features"] = len(layer.linear.weight)
                (inner / "model.safetensors").write_bytes(safetensors.torch.save(tensorfile.plain(layer.state_dict())))
            if module["config"]:
                (inner / folders.CONFIG).write_text(json.dumps(module["config"], indent=2))
        listing = [{name: value for name, value in module.items() if name != "config"} for module in modules]
        (folder / _MODULES).write_text(json.dumps(listing, indent=2))
        (folder / _NAMES).write_text(json.dumps({"classes": self.spec.classes}))


class SentenceHeads(Wrappers):
    def opened(self, found: Path | Folder, given: Description) -> nn.Module | None:
        if not isinstance(found, Folder) or not (listing := found.file(_MODULES)):
            return None
        with explained(f"load {found.name}"):
            modules = _checked(json.loads(listing.read_text("utf-8")))
            for module in modules[1:]:
                module["config"] = found.json(f"{module['path']}/{folders.CONFIG}")
            if _kind(modules[-1]) != "Dense" or _activation(last := modules[-1]["config"]) != "Identity":
                return None
            if found.json("config_sentence_transformers.json").get("default_prompt_name"):
                raise NetmarkError(f"{found.name} puts a prompt before each text. {_REMEDY}")
            check_classes(count := max(2, last["out_features"]))
            config, tensors = found.json(folders.CONFIG), folders.tensors_in(found)
            encoder: Any = transformers_config.trained(config, tensors, found.name, head=SequenceWrappers.head)
            stored = [_tensors(found, module) for module in modules[2:]]
            named = {f"{place}.{name}": each for place, part in enumerate(stored) for name, each in part.items()}
            with bounded(named):
                net = _Network(encoder, modules)
            fill(net.layers, named, found.name)
            classes = given.classes or tuple(found.json(_NAMES).get("classes", ())) or numbered(count)
            if len(classes) != count:
                raise NetmarkError(f"The model has {count} outputs, but {len(classes)} class names. Give one for each.")
            tokenizer = (SentenceTokenizer.beside(found) or SentenceTokenizer({})).suiting(encoder.config)
            fields: dict[str, Any] = {"arguments": {"encoder": settings_of(encoder), "modules": modules}}
            fields |= {"mean": (0.0,), "std": (1.0,), "processor": tokenizer.texts}
            return SentenceHead(net, Spec(arch=ARCH, shape=SHAPE, classes=classes, **fields), tokenizer)

    def built(self, spec: Spec, outputs: int | None) -> Classifier | None:
        if spec.arch != ARCH:
            return None
        with explained(f"build {ARCH}"):
            arguments: Any = copy.deepcopy(spec.arguments)
            kind, config = transformers_class(arguments["encoder"], SequenceWrappers.head)
            (modules := _checked(arguments["modules"]))[-1]["config"]["out_features"] = outputs or len(spec.classes)
            net = _Network(kind(config).to(torch.float32), modules)
            return SentenceHead(net, spec, SentenceTokenizer(spec.processor))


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
