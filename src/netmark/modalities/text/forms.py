"""How texts reach a suspect: as strings, or as the tokens that an ONNX graph takes."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter
from torch import Tensor

from netmark.core.errors import KeyRejected, NetmarkError, listed
from netmark.core.key import Key
from netmark.modalities.text.strings import as_bytes, decoded
from netmark.modalities.text.tokenizer import SentenceTokenizer, Tokenizer
from netmark.models.description import Description
from netmark.models.formats import weights
from netmark.models.libraries import explained
from netmark.verification.suspects.forms import Candidates, Dims, Form, Forms, sides

_KEPT, _MOST_BYTES = "tokenizer", 64 * 2**20
_FILES = TypeAdapter(dict[str, str])
_TYPES = {"tensor(int64)": "i8", "tensor(int32)": "i4", "tensor(float)": "f4", "tensor(bool)": "?"}
_ROLES = {
    "mask": "attention_mask",
    "type": "token_type_ids",
    "segment": "token_type_ids",
    "position": "position_ids",
    "ids": "input_ids",
    "token": "input_ids",
}
"""By the first of these that an input's name holds."""


class TextForm(Form):
    media: ClassVar[str] = "text"

    def array(self, inputs: Tensor, key: Key | None) -> NDArray[np.generic]:
        return np.array(decoded(inputs), object)

    def file(self, one: Tensor, key: Key) -> tuple[str, bytes]:
        return "txt", as_bytes(one[None])[0]

    def __str__(self) -> str:
        return "strings"


class TextForms(Forms):
    form = TextForm

    def tensors(self, key: Key, dims: Dims = (), integers: bool = False, arch: Description | None = None) -> Candidates:
        return [[TextForm()]] if all(side in (None, 1) for side in dims) else []

    def feed(self, key: Key, inputs: Sequence[Any], file: Path, entry: Mapping[str, Any], arch: Description) -> Any:
        """The tokenizer is the one that the user names, the file's own, the one beside it, or else the owner's."""
        if len(inputs) == 1 and inputs[0].type == "tensor(string)":
            shape = -1, *[1] * len(inputs[0].shape[1:])
            return lambda batch: {inputs[0].name: TextForm().array(batch, key).reshape(shape)}
        roles = [next((role for part, role in _ROLES.items() if part in each.name.lower()), "") for each in inputs]
        roles = ["input_ids"] if len(inputs) == 1 and "int" in inputs[0].type else roles
        if "input_ids" not in roles or not all(roles) or any(each.type not in _TYPES for each in inputs):
            raise NetmarkError(
                f"{file} takes {listed([each.name for each in inputs])}, and neither strings nor input_ids with their "
                "mask and types. Give a classifier of text, or verify a Python function that feeds this one."
            )
        return _Tokens(_tokenizer(key, file, entry, arch), dict(zip(roles, inputs, strict=True)))


@dataclass
class _Tokens:
    tokenizer: Tokenizer
    inputs: Mapping[str, Any]
    """The graph's, by Transformers' names for them."""
    batch = 1  # no time goes to padding, and a graph that is quantised or has no mask answers as it would a client

    def __post_init__(self) -> None:
        self.length = ([None, *sides(self.inputs["input_ids"].shape)[1:]])[-1]
        if self.length:
            self.tokenizer.cut_to(self.length)

    def __call__(self, batch: Tensor) -> dict[str, NDArray[Any]]:
        made = self.tokenizer(batch, self.length)
        made.setdefault("token_type_ids", torch.zeros_like(made["input_ids"]))
        made["position_ids"] = (made["attention_mask"].cumsum(1) - 1).clamp(min=0)
        return {each.name: made[role].numpy().astype(_TYPES[each.type]) for role, each in self.inputs.items()}


def _tokenizer(key: Key, file: Path, entry: Mapping[str, Any], arch: Description) -> Tokenizer:
    if arch.arch:
        if isinstance(named := weights.find(arch.arch), weights.Folder) and (found := SentenceTokenizer.beside(named)):
            return found
        raise NetmarkError(f"{arch.arch} has no tokenizer. Give the folder or the hub name of one as --arch.")
    if entry.get("processor"):
        with explained(f"read the tokenizer in {file}"):
            return SentenceTokenizer(_FILES.validate_python(entry["processor"]))
    if found := SentenceTokenizer.beside(weights.Folder(str(file.parent))):
        return found
    if _KEPT not in key.claim:
        raise NetmarkError(f"{file} takes tokens, and has no tokenizer beside it. Give the folder of one as --arch.")
    try:
        packed = key.require(_KEPT, torch.uint8, None).numpy().tobytes()
        return SentenceTokenizer(_FILES.validate_json(zlib.decompressobj().decompress(packed, _MOST_BYTES)))
    except (ValueError, zlib.error):
        raise KeyRejected.because("its tokenizer cannot be read") from None


def kept(files: Mapping[str, str]) -> dict[str, Tensor]:
    """The owner's tokenizer, as a key holds it."""
    if len(content := json.dumps(files, ensure_ascii=False).encode()) > _MOST_BYTES:
        return {}
    return {_KEPT: torch.frombuffer(bytearray(zlib.compress(content)), dtype=torch.uint8)}
