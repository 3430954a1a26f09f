"""Suspects in this process: any callable, a torch module, or an exported graph."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from netmark.core.errors import NetmarkError, first_line, unknown
from netmark.core.key import Key
from netmark.core.modality import modality_of
from netmark.core.options import field_name
from netmark.core.samples import describe
from netmark.models.base import batch_size, run, spec_of
from netmark.models.description import Description, read
from netmark.models.wrapping import reading
from netmark.schemes.common.keys import ordinary
from netmark.verification.suspects.forms import Candidates, Form, forms_of, presuming, sides
from netmark.verification.suspects.graphs import GRAPHS
from netmark.verification.suspects.oracle import Answer, Oracle, Refused, Reply, filled
from netmark.verification.suspects.replies import answers_in
from netmark.verification.suspects.vectors import as_vector, chosen

_TYPES = {"float": "f4", "float16": "f2", "double": "f8", "uint8": "u1", "int32": "i4", "int64": "i8"}
_MOST_BATCH = 4096


class CallableOracle(Oracle):
    """A function from a batch of float inputs to scores, label indices or class names."""

    title = "a Python function"
    fixed_batch: int | None = None

    def __init__(self, call: Callable[[Any], Any], key: Key | None) -> None:
        """Without a key, it is given inputs only as they are."""
        self.call, self.key = call, key

    @cached_property
    def candidates(self) -> Candidates:
        return [presuming(forms_of(self.key.modality)().tensors(self.key)[0] if self.key else [Form()])]

    @torch.no_grad()
    def ask(self, inputs: Tensor, form: Form) -> list[Reply]:
        size = self.fixed_batch or form.batch or batch_size(inputs)
        return [Reply(self._answers(part, form)) for part in inputs.split(size)]

    def _called(self, inputs: Tensor) -> Any:
        return self.key.modality.called(self.call, inputs, self.key.details) if self.key else self.call(inputs)

    def _answers(self, inputs: Tensor, form: Form) -> list[Answer]:
        try:
            reply = self._called(form.tensor(inputs, self.key).to(torch.float32, copy=True))
            if self.wants_vectors and isinstance(reply, Mapping):  # as encoders of Transformers answer
                named = {name: _array(part) for name, part in reply.items() if isinstance(part, Tensor | np.ndarray)}
                reply = chosen(named, len(inputs))
            parts = reply if isinstance(reply, torch.return_types.topk) else [reply]
            outputs = [_array(part) for part in parts]
        except Exception as error:  # it is someone else's code, and a failure is never a miss
            shown = f"{modality_of(inputs.shape[1:]).noun} of shape {describe(inputs.shape[1:])}"
            raise Refused(f"The suspect failed on {shown}: {first_line(error)}.") from error
        return answers_in(outputs, len(inputs), self.wants_vectors)


class ModuleOracle(CallableOracle):
    steady = True

    def __init__(self, module: nn.Module, key: Key | None, file: Path | None = None) -> None:
        module = reading(module, key.shape, key.details) if key else module
        super().__init__(partial(run, module), key)
        self.title, spec = f"the model {file.name}" if file else "a PyTorch module", spec_of(module)
        self.module, self.names, self.file = module, spec.classes if spec else None, file
        if spec and key:  # it records its preprocessing, but not the order that it expects
            self.candidates = [presuming(forms_of(key.modality)().described(key, spec))]

    def _called(self, inputs: Tensor) -> Any:
        return self.call(inputs)


def _array(reply: Any) -> NDArray[Any]:
    if isinstance(reply, Tensor):
        return np.asarray(reply.cpu().double() if reply.is_floating_point() else reply.cpu())
    if isinstance(reply, list | tuple):  # its entries may differ in kind and length, as where some are declined
        rows = (row.tolist() if isinstance(row, Tensor | np.ndarray | np.generic) else row for row in reply)
        return np.fromiter(rows, object)
    return np.asarray(reply)


def _within(span: tuple[float, float], form: Form, key: Key) -> bool:
    values = form.array(ordinary(key).inputs[:16], key).astype(np.float64)
    return bool(((values < span[0]) | (values > span[1])).mean() < 0.01)


class GraphOracle(CallableOracle):
    """An ONNX or TFLite file."""

    steady = True

    def __init__(self, path: Path, key: Key, settings: Mapping[str, Any], described: Description) -> None:
        kinds, noun = forms_of(key.modality), key.modality.noun
        options = [name for name in kinds.model_fields if name not in kinds.remote]
        said = {field_name(name): value for name, value in settings.items()}
        if strange := said.keys() - {*options, "classes"}:
            raise unknown("option", min(strange), [*options, "classes"])
        classes, forms = read({"classes": said.pop("classes", ())}).classes, kinds.parse(said)
        super().__init__((graph := GRAPHS[path.suffix.lower()](path)).run, key)
        self.title, self.file, self.width = f"the {graph.format} file {path.name}", path, len(key.classes)
        inputs, entry, self.outputs = graph.inputs, graph.entry, graph.outputs
        with suppress(KeyError, TypeError):  # only `netmark export` writes this entry
            self.names = tuple(map(str, entry["classes"]))
        self.feed = forms.feed(key, inputs, path, entry, described) if inputs else None
        kind = inputs[0].type.removeprefix("tensor(").removesuffix(")") if len(inputs) == 1 else None
        if kind not in _TYPES and not self.feed:
            raise NetmarkError(f"{path} does not take one batch of {noun}. Give a classifier of {noun}.")
        self.input, self.dtype = inputs[0].name, np.dtype(_TYPES.get(kind or "", "O"))
        self.fixed_batch, *dims = sides(inputs[0].shape) or [None]
        if (batch := self.fixed_batch or 1) > _MOST_BATCH:
            raise NetmarkError(f"{path} takes batches of {batch:,} {noun}. Export it with {_MOST_BATCH} or fewer.")
        exported, self.names = bool(self.names), classes or described.classes or self.names or graph.classes or None
        if self.feed:
            self.candidates = [presuming([kinds.form(batch=getattr(self.feed, "batch", None))])]
            return
        groups = forms.tensors(key, dims, self.dtype.kind != "f", described if described.size else None)
        if not groups and (described.size or forms.model_dump(exclude_defaults=True)):
            raise NetmarkError(
                f"What --arch and --set say does not fit {self.title}, which takes {self.dtype} {noun} of shape "
                f"{[side or 'any' for side in dims]}, and the key's {noun}, of shape {describe(key.shape)}. "
                f"Check {', '.join(['size', 'mean', *options])}."
            )
        if graph.span:  # clipping turns a wrong scale into more contrast, which can pass for the right one
            groups = [[form for form in group if _within(graph.span, form, key)] or group for group in groups]
        self.candidates = [presuming(group) if exported else group for group in groups]

    def _answers(self, inputs: Tensor, form: Form) -> list[Answer]:
        batch = filled(inputs, self.fixed_batch)
        feed = self.feed(batch) if self.feed else {self.input: form.array(batch, self.key).astype(self.dtype)}
        try:
            outputs = [np.asarray(output) for output in self.call(feed)]
        except Exception as error:  # the runtimes' errors share no base class
            raise Refused(f"The suspect failed on {form}: {first_line(error)}.") from None
        rows = [output.reshape(len(batch), -1) for output in outputs if output.shape[:1] == (len(batch),)] or outputs
        # Beside its scores a model may give a label, or features. TopK gives scores and their indices, which are int64.
        indices = [row for row in rows if row.dtype == np.int64 and row.ndim == 2 and row.shape[1] > 1]
        scores = [row for row in rows if row.dtype.kind == "f"]
        ranked = [[row, index] for index in indices for row in scores if row.shape == index.shape]
        whole = [[row] for row in scores if row.shape[1:] == (self.width,)]
        single = sorted((row for row in rows if row.shape[1:] == (1,)), key=lambda row: row.dtype.kind == "f")
        labelled = [*ranked, *whole, *([row[:, :1]] for row in [*single, *indices])]
        named = dict(zip(self.outputs, outputs, strict=True))
        vectors = chosen(named, len(batch), feed.get("attention_mask")) if self.wants_vectors else None
        best = [*labelled, rows[:1] if vectors is None else [vectors]][0]
        answers = answers_in(best, len(batch))[: len(inputs)]
        if vectors is None:
            return answers
        if np.isnan(vectors).any():
            raise Refused("The suspect's embeddings are not numbers (NaN).")
        return [answer._replace(vector=as_vector(row)) for answer, row in zip(answers, vectors, strict=False)]
