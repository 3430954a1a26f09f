"""The Open Inference Protocol of Triton, KServe and MLServer, with its extension for binary tensors."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from netmark.verification.suspects.forms import Candidates, Dims
from netmark.verification.suspects.oracle import Unanswered
from netmark.verification.suspects.remote.batch import Batch, Kind
from netmark.verification.suspects.remote.protocols import Content, Protocol, Signature, listed

_LENGTH = "Inference-Header-Content-Length"
_HALVES = "FP16", "BF16"  # Triton neither reads nor writes these in JSON
_TYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{name}{8 * size}": f"<{code}{size}"
    for name, code in {"UINT": "u", "INT": "i", "FP": "f"}.items()
    for size in (1, 2, 4, 8)
}


class Oip(Protocol):
    tensors_first = True
    unbatched = False
    """Whether the declared shape is that of one input, as under Triton's `max_batch_size: 0`."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.model = self.url.copy_with(path=self.url.path.rstrip("/").removesuffix("/infer"))
        self.url, self.client.readable = self.model.copy_with(path=f"{self.model.path}/infer"), _readable

    @cached_property
    def metadata(self) -> str:
        with suppress(Unanswered):  # a gateway may pass on nothing but inference
            return self.client.text("GET", self.model)
        return ""

    @cached_property
    def inputs(self) -> list[tuple[str, str, Dims]]:
        declared = listed(self.metadata, "inputs")
        return [each for each in declared if each[0] == self.endpoint.input] or declared

    @cached_property
    def outputs(self) -> list[tuple[str, str, Dims]]:
        return listed(self.metadata, "outputs")

    def groups(self, kind: Kind) -> Candidates:
        """Also settles what the declared shape means."""
        if len(self.inputs) != 1:
            self.signature = Signature(batch=Signature.of(*self.inputs[0]).batch if self.inputs else None)
            return self._groups(self.forms.tensors(self.key), bool(self.forms.send))
        ((name, datatype, shape),) = self.inputs
        self.signature = Signature.of(name, datatype, shape)
        if datatype == "BYTES":
            return self._groups(self.forms.tensors(self.key) if kind == "strings" else [], True)
        if self._takes_a_file:
            return self._groups([], True)
        if kind == "strings":
            return []
        several, one = (self.forms.tensors(self.key, dims, "INT" in datatype) for dims in (shape[1:], shape))
        # The outputs of a model that takes batches begin with the same side as its input.
        unlike = any(output[:1] != shape[:1] for *_, output in self.outputs)
        if one and shape and (not several or len(shape) == 1 or (unlike and len(shape) <= len(self.key.shape))):
            self.signature, self.unbatched, several = Signature.of(name, datatype, [1, *shape]), True, one
        return self._groups(several, bool(self.forms.send))

    @property
    def _takes_a_file(self) -> bool:
        """As a row of bytes of any length, which is how a DALI pipeline gets what it decodes."""
        _, datatype, shape = self.inputs[0] if len(self.inputs) == 1 else ("", "", ())
        return datatype == "UINT8" and len(shape) in (1, 2) and shape[-1] is None and bool(self.forms.encodings)

    def batched(self, kind: Kind) -> bool:
        return not self._takes_a_file

    def usual(self, batch: Batch) -> Iterator[Content]:
        name, signature = self.endpoint.input or self.signature.name, self.signature
        if batch.kind == "columns" and not self.endpoint.input and (tensors := self._columns(batch)):
            yield self._request(tensors, {"content_type": "pd"})
        if self._takes_a_file:
            row = np.frombuffer(batch.files[0][1], np.uint8)
            yield self._request([_tensor(name, "UINT8", row[None] if signature.dims else row)])
        elif batch.kind in ("files", "strings"):
            shape = [-1, *[1] * len(signature.dims)]
            yield self._request([_tensor(name, "BYTES", batch.array.reshape(shape), batch.kind == "strings")])
            if batch.kind == "files":
                raw = np.array([content for _, content in batch.files], object).reshape(shape)
                yield self._request([_tensor(name, "BYTES", raw)], binary=True)
        else:
            tensors = [_tensor(name, signature.datatype or "FP32", batch.array[0] if self.unbatched else batch.array)]
            if signature.datatype in _HALVES:
                yield self._request(tensors, binary=True)
            yield self._request(tensors)

    def _columns(self, batch: Batch) -> list[dict[str, Any]]:
        """A tensor for each column, unless the model declares other inputs."""
        declared = self.inputs or [(name, _type_of(cells), [None, 1]) for name, cells in batch.columns.items()]
        if any(name not in batch.columns for name, *_ in declared):
            return []
        tensors = []
        for name, datatype, shape in declared:
            cells = np.array([_as(datatype, cell) for cell in batch.columns[name]], object)
            tensors.append(_tensor(name, datatype, cells.reshape(-1, *[1] * len(shape[1:9])), datatype == "BYTES"))
        return tensors

    def _request(
        self, tensors: list[dict[str, Any]], parameters: Content | None = None, binary: bool = False
    ) -> Content:
        parameters = parameters or {}
        if any(datatype in _HALVES for _, datatype, _ in self.outputs):
            parameters["binary_data_output"] = True
        request = {"inputs": tensors} | ({"parameters": parameters} if parameters else {})
        if not binary:
            return {"json": request | {"inputs": [each | {"data": each["data"].tolist()} for each in tensors]}}
        (tensor,) = tensors
        raw, told = (
            _raw(tensor["data"], tensor["datatype"]),
            {name: tensor[name] for name in ("name", "shape", "datatype")},
        )
        header = to_json(request | {"inputs": [told | {"parameters": {"binary_data_size": len(raw)}}]})
        return {
            "content": header + raw,
            "headers": {"Content-Type": "application/octet-stream", _LENGTH: str(len(header))},
        }


def _tensor(name: str, datatype: str, array: NDArray[Any], text: bool = False) -> dict[str, Any]:
    """Without a content type, MLServer hands its model bytes."""
    tensor = {"name": name, "shape": [*array.shape], "datatype": datatype, "data": array.ravel()}
    return tensor | {"parameters": {"content_type": "str"}} if text else tensor


def _type_of(cells: list[Any]) -> str:
    kinds = {*map(type, cells)} - {type(None)}
    return "BYTES" if str in kinds else "BOOL" if kinds == {bool} and None not in cells else "FP64"


def _as(datatype: str, cell: Any) -> Any:
    if cell is None or isinstance(cell, str):
        return cell
    return (
        str(cell)
        if datatype == "BYTES"
        else bool(cell)
        if datatype == "BOOL"
        else round(cell)
        if "INT" in datatype
        else cell
    )


def _raw(values: NDArray[Any], datatype: str) -> bytes:
    if datatype == "BYTES":
        return b"".join(len(each).to_bytes(4, "little") + each for each in values)
    if datatype == "BF16":  # the upper half of a float32, rounded
        values = (values.astype("<f4").view("<u4") + 0x8000) >> 16
    return values.astype(_TYPES[datatype]).tobytes()


def _values(raw: bytes, datatype: str) -> list[Any]:
    if datatype != "BYTES":
        values = np.frombuffer(raw, _TYPES[datatype])
        return ((values.astype("<u4") << 16).view("<f4") if datatype == "BF16" else values).tolist()
    texts, start = [], 0
    while start < len(raw):
        end = start + 4 + int.from_bytes(raw[start : start + 4], "little")
        texts.append(raw[start + 4 : end].decode())
        start = end
    return texts


def _readable(response: httpx.Response, body: bytes) -> bytes:
    """A reply with binary tensors, as the JSON that says the same."""
    if not (response.is_success and _LENGTH in response.headers):
        return body
    try:
        reply = json.loads(body[: (start := int(response.headers[_LENGTH]))])
        for output in reply["outputs"]:
            if (size := (output.get("parameters") or {}).pop("binary_data_size", None)) is not None:
                output["data"], start = _values(body[start : start + size], output["datatype"]), start + size
        if start == len(body):
            return json.dumps(reply).encode()
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise Unanswered("The server's reply does not hold the binary tensors that it announces.")
