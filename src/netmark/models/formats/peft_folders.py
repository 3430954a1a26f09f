"""PEFT's folders: an adapter's configuration and weights, on a base model that lies elsewhere."""

import copy
import json
import os
import warnings
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor, nn

from netmark.core import files, progress
from netmark.core.errors import NetmarkError, first_line
from netmark.models import adapter
from netmark.models.base import spec_of
from netmark.models.description import Description
from netmark.models.formats import folders, transformers_config, weights
from netmark.models.formats.assembly import Origin, assembled, bounded, net_of, origin_of, own_net, require_fit
from netmark.models.freezing import is_peft
from netmark.models.libraries import explained, imported
from netmark.models.wrapping import Wrapped, first

CONFIG, _WEIGHTS, _DESCRIPTION = "adapter_config.json", "adapter_model.safetensors", "netmark.json"
FILES = (CONFIG, _WEIGHTS, _DESCRIPTION, transformers_config.PROCESSOR, "README.md")
"""All that `save` writes, and so all that it may replace."""
ARCH = "PeftModel:adapter"
"""No library can build it from a netmark file's header."""
SEQUENCES = "SEQ_CLS"
"""The task of an adapter that brings a head for a text encoder."""

_PREFIX = "base_model.model."
_METHODS = "LORA", "ADALORA", "LOHA", "LOKR", "IA3", "OFT"
"""Some others download models, open files or compile code."""
_STARTS = "True", "False", "gaussian", "orthogonal", "eva", "olora", "pissa"
"""The ways to initialise LoRA that need nothing but the base's weights."""
_DESCRIBED = {"size", "resize", "interpolation", "rounding", "mean", "std", "classes"}


class Adapter(NamedTuple):
    """What a folder holds."""

    folder: weights.Folder
    base: weights.Folder
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    trained: dict[str, Tensor]
    """The same, by their names in the base."""

    def on(self, net: nn.Module) -> nn.Module:
        return _filled(net, self.settings, self.tensors, self.folder.name)


def load(folder: weights.Folder, given: Description, instance: nn.Module | None) -> nn.Module:
    """The base is the user's own network if they gave one, and otherwise the one that the folder names."""
    settings, tensors = checked(folder.json(CONFIG), folder.name), _tensors(folder)
    stated = Description.parse({name: value for name, value in folder.json(_DESCRIPTION).items() if name in _DESCRIBED})
    described = given.but(arch="", arguments={}).over(stated)
    trained = {name.removeprefix(_PREFIX): tensor for name, tensor in tensors.items()}
    with explained(f"load {folder.name}"), warnings.catch_warnings(action="ignore"):
        if not (isinstance(instance, Wrapped) and holds(instance)) and (net := own_net(given, instance)) is not None:
            spec = None if instance is None else spec_of(instance)
            description, origin = (described.over(Description.of(spec)) if spec else described), None
        else:
            found = Adapter(folder, _base(folder, settings), settings, tensors, trained)
            named = described.but(arch=given.arch)
            if (processed := first(lambda each: getattr(each, "under", lambda *_: None)(found, named))) is not None:
                return processed
            net, description, origin = folders.parts(found.base, described, trained, folder)
        return wrapped(_filled(net, settings, tensors, folder.name), description, origin)


def attached(net: nn.Module, settings: dict[str, Any]) -> nn.Module:
    """With an untrained adapter."""
    peft = imported("peft")
    kind = peft.PeftModelForSequenceClassification if settings["task_type"] else peft.PeftModel
    with warnings.catch_warnings(action="ignore"):
        return kind(net, peft.PeftConfig.from_peft_type(**copy.deepcopy(settings)))


def settings_of(net: Any) -> dict[str, Any]:
    """As its file would hold them."""
    return json.loads(json.dumps(net.peft_config[net.active_adapters[0]].to_dict(), default=sorted))


def base_checksum(net: Any) -> int:
    """Of the weights that no adapter's folder holds."""
    state_of, checksum = imported("peft").get_peft_model_state_dict, 0
    states = (state_of(net, adapter_name=name, save_embedding_layers=False) for name in net.peft_config)
    own = {tensor.data_ptr() for state in states for tensor in state.values()}
    for tensor in (each for each in net.parameters() if each.data_ptr() not in own):
        checksum = zlib.crc32(tensor.detach().float().cpu().contiguous().numpy().data, checksum)
    return checksum


def _filled(net: nn.Module, settings: dict[str, Any], tensors: dict[str, Tensor], source: str) -> nn.Module:
    if not is_peft(net):
        with bounded(net.state_dict() | tensors):
            net = attached(net, settings)
    _fill(net, tensors, source)
    return net


def wrapped(net: nn.Module, description: Description, base: Origin | None) -> nn.Module:
    if not description.size:
        return assembled(net, description, None)
    processor = base.processor if base and not base.overruled else {}
    return assembled(net, description.but(arch=ARCH, arguments={}), Origin(format="peft", processor=processor))


def holds(model: nn.Module) -> bool:
    """Whether one PEFT folder can hold the model."""
    net: Any = net_of(model)
    return is_peft(net) and len(net.active_adapters) == 1


def save(model: nn.Module, path: files.PathLike) -> None:
    with files.writing_folder(path, FILES) as draft:
        write(model, draft)


def write(model: nn.Module, draft: Path) -> None:
    net: Any = net_of(model)
    with warnings.catch_warnings(action="ignore"):
        try:
            net.save_pretrained(os.fspath(draft), selected_adapters=net.active_adapters, save_embedding_layers=False)
        except safetensors.SafetensorError as error:  # its word for a full disk
            raise OSError(first_line(error)) from None
        if (inner := draft / net.active_adapters[0]).is_dir():  # where PEFT puts any adapter not called "default"
            for file in inner.iterdir():
                file.rename(draft / file.name)
            inner.rmdir()
        if spec := spec_of(model):
            stated = spec if isinstance(model, Wrapped) else Description.of(spec)
            fields = {"classes"} if isinstance(model, Wrapped) else _DESCRIBED
            (draft / _DESCRIPTION).write_text(stated.model_dump_json(include=fields))
        if (origin := origin_of(model)) and origin.processor:
            (draft / transformers_config.PROCESSOR).write_text(json.dumps(origin.processor, indent=2))


def checked(settings: dict[str, Any], source: str) -> dict[str, Any]:
    """Those of an adapter_config.json that may be followed."""
    task = SEQUENCES if settings.get("task_type") == SEQUENCES else None
    settings = settings | {"eva_config": None, "auto_mapping": None, "task_type": task}
    odd = [name for name, value in settings.items() if value and name.endswith(("_config", "_replication"))]
    if str(settings.get("init_lora_weights", True)).partition("_niter_")[0] not in _STARTS:
        odd.append("init_lora_weights")
    if settings.get("peft_type") not in _METHODS:
        odd.append("peft_type")
    if odd:
        raise NetmarkError(
            f"{CONFIG} in {source} sets {odd[-1]} to {settings.get(odd[-1])!r:.80}, which netmark does not follow "
            "from a file, as such settings can run code or open other files. Load the PeftModel in Python and pass it."
        )
    return settings


def _base(folder: weights.Folder, settings: dict[str, Any]) -> weights.Folder:
    """A hub repository or, for an adapter on this machine, a folder on it. Never a single file or a network share."""
    name, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    local = not isinstance(folder, weights.Repository) and not set(name[:2]) <= {"/", "\\"}
    if local and Path(name, "config.json").is_file():
        progress.note(f"Taking the adapter's base from {name}")
        return weights.Folder(name)
    if base := weights.on_hub(f"{name}@{revision}" if revision else name):
        return base
    raise NetmarkError(
        f"The adapter in {folder.name} gives its base as '{name[:200]}', which is neither a hub name nor a timm or "
        f"Transformers folder here. Correct base_model_name_or_path in {CONFIG}, or give the trained base: "
        "--arch package.module:function, or in Python arch=base."
    )


def _tensors(folder: weights.Folder) -> dict[str, Tensor]:
    if file := folder.file(_WEIGHTS) or folder.file("adapter_model.bin"):
        return weights.read(file).tensors
    raise NetmarkError(f"{folder.name} has neither {_WEIGHTS} nor adapter_model.bin. Restore the folder.")


def _fill(net: Any, tensors: dict[str, Tensor], source: str) -> None:
    """PEFT itself passes over weights that are missing or unused."""
    peft, name = imported("peft"), net.active_adapters[0]
    unused = peft.set_peft_model_state_dict(net, tensors, adapter_name=name).unexpected_keys
    wanted = peft.get_peft_model_state_dict(net, adapter_name=name, save_embedding_layers=False)
    # Names can differ, since PEFT converts those of older versions of Transformers.
    missing = sorted(wanted.keys() - tensors.keys()) if len(tensors) < len(wanted) else []
    require_fit(source, missing, unused, [])
    dtypes = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    shipped = {tensor.data_ptr() for tensor in wanted.values()}
    adapter.stored_as(net, {name: dtype for name, each in net.state_dict().items() if each.data_ptr() in shipped})
