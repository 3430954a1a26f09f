"""Exported models, in ONNX or TFLite. Only the runtime's own operators run, and only the file's own folder is read."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import torch
from numpy.typing import NDArray

from netmark.core.errors import NetmarkError, first_line
from netmark.models.formats.onnx import session_of
from netmark.models.libraries import imported

_MOST_LABEL_BYTES = 10_000_000


class Graph(NamedTuple):
    format: str
    inputs: Sequence[Any]
    """Each has a name, a type and a shape, as ONNX Runtime gives them."""
    outputs: list[str]
    run: Callable[[Mapping[str, NDArray[Any]]], list[Any]]
    entry: dict[str, Any]
    """What `netmark export` wrote into it."""
    classes: tuple[str, ...] = ()
    """The names that another exporter packed with it."""
    span: tuple[float, float] | None = None
    """The values that its quantised input can hold, with a tenth to spare."""


class Input(NamedTuple):
    name: str
    type: str
    shape: list[int | None]


def onnx_graph(path: Path) -> Graph:
    onnx, _ = imported("onnx"), imported("onnxruntime", "onnx")
    folder, entry = _existing(path).parent.resolve(), {}
    try:
        for location in _external_files(onnx.load(path, format="protobuf", load_external_data=False)):
            if not (folder / location).resolve().is_relative_to(folder):
                raise NetmarkError(f"{path} names data outside its own folder, {location!r:.80}, which is never read.")
        session = session_of(path)
    except NetmarkError:
        raise
    except Exception as error:
        raise _unusable(path, "ONNX", error, ", and keep any .data file beside it") from None
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        entry = dict(json.loads(session.get_modelmeta().custom_metadata_map["netmark"]))
    outputs = [output.name for output in session.get_outputs()]
    return Graph("ONNX", session.get_inputs(), outputs, lambda feed: session.run(None, feed), entry)


def _external_files(message: Any) -> Iterator[str]:
    """Tensors also lie in attributes, subgraphs and functions, so every part of the model is visited."""
    for field, value in message.ListFields():
        if field.name == "external_data":
            yield from (entry.value for entry in value if entry.key == "location")
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _external_files(part)


def tflite_graph(path: Path) -> Graph:
    """A quantised input or output stands for floats, and is given or returned as those."""
    litert, content = imported("ai_edge_litert.interpreter", "tflite"), _existing(path).read_bytes()
    try:
        interpreter = litert.Interpreter(model_content=content, num_threads=torch.get_num_threads())
        interpreter.allocate_tensors()
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    except Exception as error:
        raise _unusable(path, "TFLite", error) from None
    shapes = {each["name"]: tuple(each["shape"]) for each in inputs}

    def run(feed: Mapping[str, NDArray[Any]]) -> list[Any]:
        if shapes != (given := {name: array.shape for name, array in feed.items()}):
            shapes.clear()  # until they are allocated
            for each in inputs:
                interpreter.resize_tensor_input(each["index"], given[each["name"]], strict=True)
            interpreter.allocate_tensors()
            shapes.update(given)
        for each in inputs:
            interpreter.set_tensor(each["index"], _quantised(feed[each["name"]], each))
        interpreter.invoke()
        return [_dequantised(interpreter.get_tensor(each["index"]), each) for each in outputs]

    declared = [Input(each["name"], f"tensor({_type(each)})", each["shape_signature"].tolist()) for each in inputs]
    span = _span(inputs[0]) if len(inputs) == 1 and _scale(inputs[0]) else None
    return Graph("TFLite", declared, [each["name"] for each in outputs], run, {}, _packed_classes(path), span)


def _scale(tensor: Mapping[str, Any]) -> float:
    """0 unless it is quantised."""
    return tensor["quantization"][0] if np.dtype(tensor["dtype"]).kind in "iu" else 0


def _span(tensor: Mapping[str, Any]) -> tuple[float, float]:
    ends = np.iinfo(tensor["dtype"])
    low, high = _dequantised(np.array([ends.min, ends.max]), tensor).tolist()
    return low - (high - low) / 10, high + (high - low) / 10


def _type(tensor: Mapping[str, Any]) -> str:
    name = "float32" if _scale(tensor) else np.dtype(tensor["dtype"]).name
    return {"float32": "float", "float64": "double", "bytes": "string"}.get(name, name)


def _quantised(values: NDArray[Any], tensor: Mapping[str, Any]) -> NDArray[Any]:
    scale, zero, kind = _scale(tensor), tensor["quantization"][1], tensor["dtype"]
    return (
        (values / scale + zero).round().clip(np.iinfo(kind).min, np.iinfo(kind).max).astype(kind) if scale else values
    )


def _dequantised(values: NDArray[Any], tensor: Mapping[str, Any]) -> NDArray[Any]:
    scale, zero = _scale(tensor), tensor["quantization"][1]
    return (values.astype(np.float32) - zero) * scale if scale else values


def _packed_classes(path: Path) -> tuple[str, ...]:
    """A model with metadata ends in a zip archive, which may hold its labels, one to a line."""
    with suppress(Exception), ZipFile(path) as archive:  # zipfile raises many types on damaged archives
        (labels,) = [each for each in archive.infolist() if "label" in each.filename.lower()]
        if labels.file_size <= _MOST_LABEL_BYTES:
            return tuple(map(str.strip, archive.read(labels).decode("utf-8-sig").rstrip().splitlines()))
    return ()


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise NetmarkError(f"There is no model file at {path}. Check the path.")
    return path


def _unusable(path: Path, kind: str, error: Exception, advice: str = "") -> NetmarkError:
    return NetmarkError(
        f"{path} is damaged, is not {kind}, or needs operators of its own, which are never loaded "
        f"({first_line(error)}). Check the file{advice}."
    )


GRAPHS = {".onnx": onnx_graph, ".tflite": tflite_graph}
"""By a file's suffix."""
