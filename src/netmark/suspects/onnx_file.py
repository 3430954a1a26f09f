"""A suspect in an ONNX file. Only ONNX Runtime's own operators run, and only the file's own folder is read."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netmark.archs.libraries import imported
from netmark.errors import NetmarkError, first_line
from netmark.key import Key
from netmark.model import batch_size
from netmark.suspects.forms import Candidates, Form, filled, tensor_forms
from netmark.suspects.local import fewest_outputs, top_labels
from netmark.suspects.source import Label, Refused, Reply, Source

_TYPES = {"float": "f4", "float16": "f2", "double": "f8", "uint8": "u1", "int32": "i4", "int64": "i8"}
_MOST_BATCH = 4096


class OnnxSource(Source):
    def __init__(self, path: Path, key: Key, title: str) -> None:
        self.key, self.title, self.session = key, title, _session(path)
        inputs = self.session.get_inputs()
        kind = inputs[0].type.removeprefix("tensor(").removesuffix(")") if len(inputs) == 1 else None
        if kind not in _TYPES:
            raise NetmarkError(f"{path} does not take one batch of images. Give an image classifier.")
        self.input, self.dtype = inputs[0].name, np.dtype(_TYPES[kind])
        batch, *self.dims = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape] or [None]
        self.fixed_batch: int | None = batch
        if (batch or 1) > _MOST_BATCH:
            raise NetmarkError(f"{path} takes batches of {batch:,} images. Export it with {_MOST_BATCH} or fewer.")
        with suppress(KeyError, TypeError, ValueError, RecursionError):  # only `netmark export` writes this entry
            self.names = tuple(
                map(str, json.loads(self.session.get_modelmeta().custom_metadata_map["netmark"])["classes"])
            )

    def candidates(self) -> Candidates:
        groups = tensor_forms(self.key, self.dims, integers=self.dtype.kind != "f")
        if self.names and groups:
            groups[0][0] = groups[0][0].model_copy(update={"presumed": True})
        return groups

    def ask(self, pixels: Tensor, form: Form) -> list[Reply]:
        return [Reply(self._top_labels(part, form)) for part in pixels.split(self.fixed_batch or batch_size(pixels))]

    def _top_labels(self, pixels: Tensor, form: Form) -> list[Label]:
        batch = form.array(filled(pixels, self.fixed_batch), self.key).astype(self.dtype)
        try:
            outputs = [np.asarray(output) for output in self.session.run(None, {self.input: batch})]
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise Refused(f"The suspect failed on {form}: {first_line(error)}.") from None
        rows = [output.reshape(len(batch), -1) for output in outputs if output.shape[:1] == (len(batch),)] or outputs
        # Beside its scores a model may give a label, or features.
        classes = len(self.key.classes)
        fitting = [row for width in (classes, 1) for row in rows if row.shape[1:] == (width,)]
        return top_labels((fitting or rows)[0], len(batch), fewest_outputs(self.key))[: len(pixels)]


def _session(path: Path) -> Any:
    onnx, onnxruntime = imported("onnx"), imported("onnxruntime", "onnx")
    if not path.is_file():
        raise NetmarkError(f"There is no model file at {path}. Check the path.")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    folder = path.parent.resolve()
    try:
        for location in _external_files(onnx.load(path, format="protobuf", load_external_data=False)):
            if not (folder / location).resolve().is_relative_to(folder):
                raise NetmarkError(f"{path} names data outside its own folder, {location!r:.80}, which is never read.")
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except NetmarkError:
        raise
    except Exception as error:
        raise NetmarkError(
            f"{path} is damaged, is not ONNX, or needs operators of its own, which are never loaded "
            f"({first_line(error)}). Check the file, and keep any .data file beside it."
        ) from None


def _external_files(message: Any) -> Iterator[str]:
    """Tensors also lie in attributes, subgraphs and functions, so every part of the model is visited."""
    for field, value in message.ListFields():
        if field.name == "external_data":
            yield from (entry.value for entry in value if entry.key == "location")
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _external_files(part)
