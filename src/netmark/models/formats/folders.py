"""The folders of timm and Transformers: a config.json beside the weights."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from netmark.core import files, tensorfile
from netmark.core.errors import NetmarkError
from netmark.models.base import Classifier
from netmark.models.description import Description, check_classes
from netmark.models.formats import timm_config, transformers_config, weights
from netmark.models.formats.assembly import Origin, assembled, fill, named_net, origin_of
from netmark.models.formats.checkpoints import unprefixed
from netmark.models.formats.weights import Folder
from netmark.models.libraries import encoder_in, explained

CONFIG, _WEIGHTS = "config.json", "model.safetensors"
FILES = (CONFIG, _WEIGHTS, transformers_config.PROCESSOR)
"""All that `save` writes, and so all that it may replace."""


def load(folder: Folder, given: Description) -> nn.Module:
    return assembled(*parts(folder, given, {}, folder))


def parts(
    folder: Folder, given: Description, adapter: dict[str, Tensor], beside: Folder
) -> tuple[nn.Module, Description, Origin]:
    """For the base of an adapter, also that one's weights and folder, which may bring a new head and a processor."""
    config = folder.json(CONFIG)
    with explained(f"load {folder.name}"):
        # A timm model that Transformers trained has both fields.
        if "architecture" in config:
            origin = Origin(format="timm", config=config, overruled=bool(given.size))
            recorded, count, tensors = timm_config.described(config), timm_config.count(config), tensors_in(folder)
            net: Any = named_net(given.over(recorded), count, tensors)
            fill(net, timm_config.converted(unprefixed(tensors, net.state_dict())[1], net), folder.name)
            if (outputs := _outputs(adapter, net.pretrained_cfg.get("classifier") or "head") or count) != count:
                net.reset_classifier(outputs)
                recorded = recorded.but(classes=())
            return net, given.over(recorded), origin
        if "model_type" in config:
            if adapter and encoder_in(config) and _outputs(adapter, "classifier"):  # it brings the head
                config = config | {"architectures": None}
            processor = {} if given.size else transformers_config.processor_in(beside, folder)
            origin = Origin(format="transformers", processor=processor, overruled=bool(given.size))
            if (outputs := _outputs(adapter, "classifier")) and outputs != len(config.get("id2label") or "01"):
                config = {name: config[name] for name in config.keys() - {"id2label", "label2id"}}
                config["num_labels"] = outputs
            description = given.over(transformers_config.described(config, processor))
            description.require_preprocessing()
            net = transformers_config.trained(description.arguments, tensors_in(folder), folder.name, adapter)
            return net, description, origin
    raise NetmarkError(
        f"{folder.name} has no {CONFIG} from timm or Transformers. Give the folder that does, or a model file."
    )


def _outputs(adapter: dict[str, Tensor], head: str | Sequence[str]) -> int:
    """The width of the head that an adapter brings, or 0. Some are `classifier.1`, and some `cls_classifier`."""
    pattern = rf"(\w+_)?{re.escape(head if isinstance(head, str) else head[0])}(\.\d+)?\.weight"
    count = next((len(tensor) for name, tensor in adapter.items() if re.fullmatch(pattern, name)), 0)
    check_classes(count)
    return count


def save(model: nn.Module, path: files.PathLike) -> None:
    origin = origin_of(model)
    assert origin and isinstance(model, Classifier), "only a model that came as a folder is saved as one"
    with files.writing_folder(path, FILES) as draft:
        if origin.format == "timm":
            _write(draft / CONFIG, timm_config.written(origin.config, model.spec, origin.overruled))
            (draft / _WEIGHTS).write_bytes(
                safetensors.torch.save(tensorfile.plain(model.net.state_dict()), {"format": "pt"})
            )
        else:
            transformers_config.save(model.net, model.spec.classes, draft)
            processor = transformers_config.written(model.spec) if origin.overruled else origin.processor
            _write(draft / transformers_config.PROCESSOR, processor)


def _write(file: Path, fields: dict[str, Any]) -> None:
    file.write_text(json.dumps(fields, indent=2) + "\n")


def tensors_in(folder: Folder) -> dict[str, Tensor]:
    for name in (_WEIGHTS, "pytorch_model.bin"):
        if file := folder.file(name):
            return weights.read(file).tensors
        if shards := folder.json(f"{name}.index.json").get("weight_map"):
            parts = [_shard(folder, shard) for shard in sorted(set(shards.values()))]
            return {name: tensor for part in parts for name, tensor in weights.read(part).tensors.items()}
    raise NetmarkError(f"{folder.name} has neither {_WEIGHTS} nor pytorch_model.bin. Give its weights that name.")


def _shard(folder: Folder, name: str) -> Path:
    if re.fullmatch(r"\w[\w.-]*", name) and (file := folder.file(name)):
        return file
    raise NetmarkError(f"The weights' index names '{name}', which is not a file in {folder.name}. Restore the folder.")
