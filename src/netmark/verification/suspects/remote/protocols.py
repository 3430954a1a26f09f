"""What each kind of server takes. Many leave the body's shape to the model, so a protocol lists the usual ones."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from pydantic_core import to_json

from netmark.core.key import Key
from netmark.verification.suspects.forms import Candidates, Dims, Forms, sides
from netmark.verification.suspects.remote.batch import Batch, Kind
from netmark.verification.suspects.remote.client import Client
from netmark.verification.suspects.remote.endpoint import PLACEHOLDER, SINGLE, Endpoint

Content = dict[str, Any]
"""The arguments of one POST."""

ANY: tuple[Kind, ...] = "files", "strings", "columns", "numbers"
MOST_VALUES = 20_000_000
"""In one request of the shape that a server declares."""


class Signature(NamedTuple):
    """A model's input, as far as its server declares it."""

    name: str = "input"
    datatype: str | None = None
    batch: int | None = None
    dims: Dims = ()

    @classmethod
    def declared(cls, metadata: str) -> "Signature":
        """From the Open Inference Protocol's model metadata, which may list no inputs."""
        inputs = listed(metadata, "inputs")
        return cls.of(*inputs[0]) if len(inputs) == 1 else cls()

    @classmethod
    def of(cls, name: str, datatype: str, shape: Dims) -> "Signature":
        batch, *dims = shape or [1]
        found = cls(name, datatype, batch if (batch or 0) <= 4096 else None, dims)
        return found if len(dims) <= 8 and found.values <= MOST_VALUES else cls()

    @property
    def values(self) -> int:
        """In one input, at least."""
        return math.prod(side or 1 for side in self.dims)


def listed(metadata: str, part: str) -> list[tuple[str, str, Dims]]:
    """The name, type and shape of each of a model's inputs or outputs."""
    try:
        found = [
            (str(each["name"]), str(each["datatype"]), sides(each["shape"])) for each in json.loads(metadata)[part]
        ]
    except (KeyError, TypeError, ValueError, RecursionError):
        return []
    return found if all(f"{name}{datatype}".isprintable() for name, datatype, _ in found) else []


class Protocol:
    """The generic one: the user's template or form, or else one input as the whole request."""

    takes: ClassVar[tuple[Kind, ...]] = "files", "strings"
    batches: ClassVar[tuple[Kind, ...]] = ()
    """What it takes several of in one request."""
    tensors_first: ClassVar[bool] = False
    missing: ClassVar[Any] = "null"
    """How JSON spells NaN."""
    signature = Signature()

    def __init__(self, endpoint: Endpoint, client: Client, key: Key, forms: Forms) -> None:
        self.endpoint, self.client, self.key, self.forms, self.url = endpoint, client, key, forms, client.url

    def groups(self, kind: Kind) -> Candidates:
        """The forms that it leaves open. `kind` is that of the key's inputs, where they are not sent as files."""
        takes = ANY if self.endpoint.body is not None else ("files", "strings") if self.endpoint.field else self.takes
        return self._groups(self.forms.tensors(self.key) if kind in takes else [], "files" in takes)

    def _groups(self, tensors: Candidates, files: bool) -> Candidates:
        encodings: Sequence[str] = self.forms.encodings if files else ()
        encodings = ["tensor", *encodings] if self.tensors_first else [*encodings, "tensor"]
        kept = [each for each in encodings if self.forms.send in (None, each)]
        return [group for each in kept for group in (tensors if each == "tensor" else self.forms.files(self.key, each))]

    def batched(self, kind: Kind) -> bool:
        if self.endpoint.body is not None:
            return not SINGLE & {*PLACEHOLDER.findall(json.dumps(self.endpoint.body))}
        return kind in self.batches and not self.endpoint.field

    def contents(self, batch: Batch) -> Iterator[Content]:
        """The likeliest first. Which there are depends only on the batch's form."""
        endpoint = self.endpoint
        if endpoint.body is not None:
            yield from ({"json": self._written(endpoint.body, batch, each)} for each in batch.lists)
        elif endpoint.field:
            part = batch.upload if batch.kind == "files" else (None, batch.values[0].encode())
            yield {"files": {endpoint.field: part}, "data": self.fields}
        else:
            yield from self.usual(batch)

    def usual(self, batch: Batch) -> Iterator[Content]:
        yield whole(batch)
        if re.search("/invocations/?$", self.url.path):  # a container of SageMaker's has the same path as MLflow
            yield {"json": {"inputs": batch.values}}

    def asked(self, content: Content, count: int) -> str:
        """The text that holds the answers."""
        if "json" in content:
            headers = {"Content-Type": "application/json"} if not self.client.has_header("Content-Type") else {}
            body = to_json(content["json"], inf_nan_mode=self.missing)
            content = {"content": body, "headers": headers | content.get("headers", {})}
        return self.client.text("POST", self.url, count, **content)

    @property
    def fields(self) -> dict[str, str]:
        return {name: self.client.credentials.filled(text) for name, text in self.endpoint.fields.items()}

    def _written(self, template: Any, batch: Batch, values: list[Any]) -> Any:
        if isinstance(template, dict):
            return {name: self._written(inner, batch, values) for name, inner in template.items()}
        if isinstance(template, list):
            return [self._written(inner, batch, values) for inner in template]
        if not isinstance(template, str):
            return template
        if alone := PLACEHOLDER.fullmatch(template):
            return _part(batch, values, alone[1])
        filled = self.client.credentials.filled(template)
        return PLACEHOLDER.sub(lambda name: str(_part(batch, values, name[1])), filled)


def _part(batch: Batch, values: list[Any], name: str) -> Any:
    if name in ("shape", "flat", "columns"):
        return (
            [*batch.array.shape]
            if name == "shape"
            else batch.array.ravel().tolist()
            if name == "flat"
            else [*batch.columns]
        )
    values = batch.records if name.startswith("record") and batch.kind == "columns" else values
    return values[0] if name in SINGLE else values


def whole(batch: Batch, media_type: str | None = None) -> Content:
    """One file or text as the body."""
    if batch.kind == "strings":
        return {"content": batch.values[0].encode(), "headers": {"Content-Type": "text/plain; charset=utf-8"}}
    return {"content": batch.files[0][1], "headers": {"Content-Type": media_type or batch.media_type}}


def instances(batch: Batch) -> Iterator[list[Any]]:
    """The lists that a field of that name may hold."""
    if batch.kind == "columns":
        yield batch.records
    yield from [[{"b64": text} for text in batch.values]] if batch.kind == "files" else batch.lists


def split(batch: Batch) -> Content:
    return {"json": {"dataframe_split": {"columns": [*batch.columns], "data": batch.rows}}}


class TorchServe(Protocol):
    def usual(self, batch: Batch) -> Iterator[Content]:
        yield whole(batch)


class TfServing(Protocol):
    takes = batches = ANY
    tensors_first = True
    missing = "constants"

    def usual(self, batch: Batch) -> Iterator[Content]:
        name = self.endpoint.input
        for each in instances(batch):
            yield {"json": {"inputs": {name: each}} if name else {"instances": each}}
        # Keras gives each of its inputs a last axis.
        if batch.kind == "strings":
            each = [[text] for text in batch.values]
            yield {"json": {"inputs": {name: each}} if name else {"instances": each}}
        elif batch.kind == "columns":
            yield {"json": {"inputs": {name: [[cell] for cell in cells] for name, cells in batch.columns.items()}}}


class Mlflow(Protocol):
    takes = batches = ANY
    tensors_first = True

    def usual(self, batch: Batch) -> Iterator[Content]:
        name = self.endpoint.input
        if batch.kind == "columns" and not name:
            yield split(batch)
        yield from ({"json": {"inputs": {name: each} if name else each}} for each in batch.lists)
        if batch.kind == "strings":
            yield {
                "json": {"dataframe_split": {"columns": [name or "text"], "data": [[text] for text in batch.values]}}
            }


class HuggingFace(Protocol):
    batches = ("strings",)

    def usual(self, batch: Batch) -> Iterator[Content]:
        if batch.kind == "files":
            yield whole(batch)
        else:
            yield {"json": {"inputs": batch.values[0] if batch.form.batch == 1 else batch.values}}


class OpenAi(Protocol):
    batches = "files", "strings"

    def usual(self, batch: Batch) -> Iterator[Content]:
        model = {"model": self.endpoint.model} if self.endpoint.model else {}
        yield {"json": {self.endpoint.input or "input": batch.inline, **model, **self.fields}}


class Netmark(Protocol):
    """`netmark serve`."""

    takes = ANY
    batches = "strings", "columns", "numbers"

    def usual(self, batch: Batch) -> Iterator[Content]:
        yield from (
            [whole(batch)] if batch.kind == "files" else ({"json": {"instances": each}} for each in instances(batch))
        )
