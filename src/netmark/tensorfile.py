"""The container of keys and models: safetensors with one metadata entry, which holds JSON. Reading runs no code."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from netmark.errors import NetmarkError, first_line


def pack(tag: str, header: str, tensors: Mapping[str, Tensor]) -> bytes:
    # Safetensors refuses tensors that share memory or are channels-last, and several entries would be in random order.
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {tag: header})


def unpack(path: Path, kind: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata and tensors of a file that the user gave as a `kind`."""
    if not path.is_file():
        raise NetmarkError(f"There is no {kind} file at {path}. Check the path.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            # The copies outlive any later change to the mapped file.
            return file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise NetmarkError(
            f"{path} is not a netmark {kind}, or it is truncated or damaged ({first_line(error)}). "
            "Check the path, or restore the file from a copy."
        ) from None
