"""Transformers networks behind a tokenizer or a feature extractor, whose files travel with the weights."""

import copy
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from netmark.core import files
from netmark.core.errors import NetmarkError
from netmark.core.records import Details
from netmark.core.samples import Data, Shape, numbered
from netmark.models.base import Classifier, Framing, Spec, device_of
from netmark.models.description import Description, check_classes
from netmark.models.formats import folders, onnx, peft_folders, transformers_config, weights
from netmark.models.formats.weights import Folder
from netmark.models.freezing import is_peft
from netmark.models.libraries import (
    explained,
    is_encoder,
    is_transformers,
    transformers_class,
    transformers_classifiers,
)
from netmark.models.wrapping import Wrapped, Wrappers

_ADAPTER, _BASE, _ORIGIN = "netmark_adapter", "netmark_base", "_name_or_path"
_HEAD = re.compile(r"(classifier|score|\w+\.out_proj)\.weight")


class Processor(ABC):
    """Made from the text of its files, which may be a suspect's. So it runs no code of theirs, and opens nothing."""

    names: ClassVar[tuple[str, ...]]
    """The files that it may have."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = dict(texts)

    @classmethod
    def beside(cls, *places: Folder) -> Self | None:
        """That of the first folder that has one."""
        for folder in places:
            if found := {name: file for name in cls.names if (file := folder.file(name))}:
                with explained(f"read the preprocessing in {folder.name}"):
                    return cls({name: file.read_text("utf-8") for name, file in found.items()})
        return None

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """Of one input, as its modality stores it."""

    def suiting(self, config: Any) -> Self:
        """For a network with this configuration."""
        return self

    @property
    def details(self) -> Details:
        return {}

    @abstractmethod
    def __call__(self, inputs: Tensor) -> dict[str, Tensor]:
        """The network's arguments for a batch of floats."""

    @abstractmethod
    def examples(self) -> list[Tensor]:
        """Batches of floats that differ in number and length, on which an export is made and checked."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Processed(Wrapped):
    def __init__(self, net: nn.Module, spec: Spec, processor: Processor) -> None:
        super().__init__(net, spec)
        self.processor = processor

    def forward(self, inputs: Tensor) -> Tensor:
        device = device_of(self.net)
        return self.computed(**{name: part.to(device) for name, part in self.processor(inputs).items()})

    def computed(self, **arguments: Tensor) -> Tensor:
        return self.net(**arguments).logits

    @property
    def suffix(self) -> str | None:
        return ""

    @property
    def written(self) -> tuple[str, ...]:
        """All that `save` writes, and so all that it may replace."""
        return *folders.FILES, *(peft_folders.FILES if is_peft(self.net) else ()), *self.processor.names

    def check_target(self, path: files.PathLike) -> None:
        files.check_folder(path, self.written)

    def save(self, path: files.PathLike) -> None:
        with files.writing_folder(path, self.written) as draft:
            self.write(draft)
            for name in self.processor.texts.keys() & self.processor.names:
                (draft / name).write_text(self.processor.texts[name], "utf-8")

    def write(self, folder: Path) -> None:
        """An adapter is written alone, unless a thief has changed its base."""
        net: Any = self.net
        if is_peft(net) and peft_folders.base_checksum(net) == self.spec.arguments[_BASE]:
            peft_folders.write(self, folder)
        else:
            whole = copy.deepcopy(net).merge_and_unload() if is_peft(net) else net
            transformers_config.save(whole, self.spec.classes, folder)
            if origin := self.spec.arguments.get(_ORIGIN):  # the library drops it, and an audit's thief starts there
                config = Folder(str(folder)).json(folders.CONFIG) | {_ORIGIN: origin}
                (folder / folders.CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")

    def as_onnx(self) -> Any:
        """It takes the network's own arguments, as a Transformers export does, and holds the processor's files."""
        batches = [self.processor(inputs) for inputs in self.processor.examples()]
        return onnx.graph_of(_ByPosition(self, [*batches[0]]).eval(), batches, {"processor": self.processor.texts})


class _ByPosition(nn.Module):
    def __init__(self, model: Processed, names: list[str]) -> None:
        super().__init__()
        self.model, self.names, self.spec = model, names, model.spec

    def forward(self, *arguments: Tensor) -> Tensor:
        return self.model.computed(**dict(zip(self.names, arguments, strict=True)))


class ProcessedWrappers(Wrappers):
    head: ClassVar[str]
    """As in the name of Transformers' own table, MODEL_FOR_{head}_MAPPING_NAMES."""
    processor: ClassVar[type[Processor]]
    model: ClassVar[type[Processed]] = Processed
    task: ClassVar[str | None] = None
    """The task_type of its adapters, if PEFT has one."""

    def takes(self, config: Mapping[str, Any]) -> bool:
        """Whether a config.json is that of such a classifier."""
        if "model_type" not in config or "architecture" in config:
            return False
        known = transformers_classifiers(self.head).get(config["model_type"], ())
        return bool({*([known] if isinstance(known, str) else known)} & {*(config.get("architectures") or ())})

    def adopted(self, model: Any, given: Description) -> nn.Module | None:
        if not is_transformers(base := base_of(model)) or not self.takes(config := settings_of(base)):
            return None
        found = weights.find(base.name_or_path) if base.name_or_path and not given.arch else None
        return self.assembled(model, config, given, *([found] if isinstance(found, Folder) else []))

    def opened(self, found: Path | Folder, given: Description) -> nn.Module | None:
        if not isinstance(found, Folder) or not self.takes(config := found.json(folders.CONFIG)):
            return None
        with explained(f"load {found.name}"):
            check_classes(config.get("num_labels") or 0)
            net = transformers_config.trained(config, folders.tensors_in(found), found.name, head=self.head)
        return self.assembled(net, config, given, found)

    def under(self, adapter: peft_folders.Adapter, given: Description) -> nn.Module | None:
        """From a PEFT folder. Its base may be a bare encoder, since the adapter brings a head."""
        config = adapter.base.json(folders.CONFIG)
        if not (self.takes(config) or (self.task and adapter.settings["task_type"] == self.task)):
            return None
        if self.task and adapter.settings["task_type"] == self.task:
            config["architectures"] = None
        heads = (len(tensor) for name, tensor in adapter.trained.items() if _HEAD.fullmatch(name))
        check_classes(count := next(heads, 0) or config.get("num_labels") or 0)
        if count and count != len(config.get("id2label") or ()):
            config = {name: config[name] for name in config.keys() - {"id2label", "label2id"}} | {"num_labels": count}
        tensors = folders.tensors_in(adapter.base)
        net = transformers_config.trained(config, tensors, adapter.base.name, adapter.trained, head=self.head)
        net.name_or_path = adapter.settings["base_model_name_or_path"]
        config = settings_of(net)
        return self.assembled(adapter.on(net), config, given, adapter.folder, adapter.base)

    def created(self, description: Description, data: Data) -> Classifier | None:
        """`pretrained:OWNER/NAME`, or a folder: that encoder under a new head."""
        library, _, name = description.arch.partition(":")
        if library != "pretrained" or "/" not in name or not isinstance(found := weights.find(name), Folder):
            return None
        config = found.json(folders.CONFIG) | {"architectures": None, "problem_type": None, _ORIGIN: name}
        config |= {"id2label": {str(number): each for number, each in enumerate(data.classes)}, "label2id": None}
        with explained(f"get the pretrained weights of {name}"):
            net = transformers_config.trained(config, folders.tensors_in(found), name, head=self.head, new_head=True)
        return self.assembled(net, settings_of(net) | {_ORIGIN: name}, description.but(arch=""), found)

    def built(self, spec: Spec, outputs: int | None) -> Classifier | None:
        if not spec.arch.startswith("transformers:"):
            return None
        with explained(f"build {spec.arch}"):
            settings: dict[str, Any] = copy.deepcopy(spec.arguments)
            adapter, _ = settings.pop(_ADAPTER, None), settings.pop(_BASE, None)
            kind, config = transformers_class(settings, self.head)
            net = kind(config).to(torch.float32)
            net = peft_folders.attached(net, peft_folders.checked(adapter, "the model")) if adapter else net
            return self.model(net, spec, self.processor(spec.processor))

    def assembled(self, net: Any, config: Mapping[str, Any], given: Description, *places: Folder) -> Processed:
        """The processor is that of the folder that the user's `arch` names, or else of the first of these places."""
        named = [found] if given.arch and isinstance(found := weights.find(given.arch), Folder) else []
        if (processor := self.processor.beside(*named, *places)) is None:
            raise NetmarkError(
                f"The model has no {self.processor.names[0]} beside it. Save its processor into its folder with "
                "save_pretrained, or give the folder that has one as --arch (in Python, arch=)."
            )
        names, base = given.classes or transformers_config.class_names(net.config), base_of(net)
        classes = () if is_encoder(base) else named_outputs(net.config.num_labels, names)
        arguments = dict(config)
        if is_peft(net):
            arguments |= {_ADAPTER: peft_folders.settings_of(net), _BASE: peft_folders.base_checksum(net)}
        spec = described(net, arguments, processor := processor.suiting(net.config), classes)
        return self.model(net, spec, processor).train(net.training)


def described(net: Any, arguments: Details, processor: Processor, classes: tuple[str, ...]) -> Spec:
    return Spec(
        arch=f"transformers:{net.config.model_type}",
        shape=processor.shape,
        classes=classes,
        mean=(0.0,),
        std=(1.0,),
        framing=Framing(details=processor.details),
        arguments=arguments,
        processor=processor.texts,
    )


def named_outputs(outputs: int, names: tuple[str, ...]) -> tuple[str, ...]:
    """One output stands for two classes."""
    check_classes(count := max(2, outputs))
    if len(names) not in (0, count):
        raise NetmarkError(f"The model has {count} outputs, but {len(names)} class names. Give one for each.")
    return names or numbered(count)


def base_of(net: Any) -> Any:
    """The Transformers network, with any adapter's layers inside it."""
    return net.get_base_model() if is_peft(net) else net


def settings_of(net: Any) -> dict[str, Any]:
    return json.loads(net.config.to_json_string()) | {"architectures": [type(net).__name__]}
