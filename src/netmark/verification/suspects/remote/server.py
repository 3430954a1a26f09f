"""A suspect behind HTTP: many requests at once, none paid for twice."""

import base64
import hashlib
import json
import math
import os
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from netmark.core import progress
from netmark.core.errors import Inconclusive, NetmarkError, listed
from netmark.core.key import Key
from netmark.core.samples import describe
from netmark.verification.suspects.forms import Candidates, Dims, Form, forms_of, sides
from netmark.verification.suspects.labelling import Labelling
from netmark.verification.suspects.oracle import Label, Oracle, Refused, Reply, Unanswered, filled, now
from netmark.verification.suspects.remote.client import Cancelled, Client
from netmark.verification.suspects.remote.endpoint import PLACEHOLDER, SINGLE, Endpoint
from netmark.verification.suspects.replies import answers_of

_SHAPING = {"url", "field", "fields", "body", "input", "headers", "model"}
_VALUES_PER_REQUEST = 100_000  # about 1 MB of JSON, which is where servers begin to refuse
_BATCH = 32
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
        try:
            (entry,) = json.loads(metadata)["inputs"]
            batch, *dims = sides(entry["shape"])
            found = cls(str(entry["name"]), str(entry["datatype"]), batch if (batch or 0) <= 4096 else None, dims)
        except (KeyError, TypeError, ValueError, RecursionError):
            return cls()
        sound = len(dims) <= 8 and f"{found.name}{found.datatype}".isprintable()
        return found if sound and found.values <= MOST_VALUES else cls()

    @property
    def values(self) -> int:
        """In one input, at least."""
        return math.prod(side or 1 for side in self.dims)


class HttpOracle(Oracle):
    def __init__(self, endpoint: Endpoint, key: Key) -> None:
        self.endpoint, self.key, self.title = endpoint, key, endpoint.shown
        self.names, self.remote = endpoint.classes or None, endpoint.public
        self.forms = forms_of(key.modality).parse({"send": endpoint.send, **(endpoint.model_extra or {})})
        named = set(Labelling(key.classes).indices(endpoint.classes))
        missing = [name for index, name in enumerate(key.classes) if index not in named]
        if missing and None in named:  # a list that is merely shorter is that of a suspect with fewer classes
            raise NetmarkError(
                f"The endpoint's classes lack some of the key's: {listed(missing)}. Spell them as the key does, or "
                "leave classes out, so that labels are matched from the answers."
            )
        self._asked: Counter[str] = Counter()
        self._working: set[Form] = set()
        self._unfinished = False
        self._labels: dict[str, set[Label]] = {}

    def __enter__(self) -> Self:
        endpoint = self.endpoint
        self.client = Client(endpoint)
        self.url = self.client.url
        if endpoint.spoken == "oip":
            self.url = self.url.copy_with(path=self.url.path.rstrip("/").removesuffix("/infer") + "/infer")
        name = self.key.stream / "journal" / endpoint.spoken / endpoint.model_dump_json(include=_SHAPING)
        for value in self.client.credentials.values.values():  # even a token may choose which model answers
            name /= value
        self.journal = Journal(endpoint.journal, name.bytes(16).tobytes().hex(), endpoint.resume)
        if times := [time for _, time in self.journal.earlier.values()]:
            progress.note(
                f"Resuming with {len(times):,} replies kept since {min(times)}; --set resume=false asks afresh"
            )
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.client.close()
        # Once there is a verdict the journal goes, so that a later test sees the server as it is then.
        self.journal.close(keep=bool(error) or self._unfinished or not self._working)

    @cached_property
    def signature(self) -> Signature:
        if self.endpoint.spoken == "oip":
            with suppress(Unanswered):  # a gateway may pass on nothing but inference
                metadata = self.client.text("GET", self.url.copy_with(path=self.url.path.removesuffix("/infer")))
                return Signature.declared(metadata)
        return Signature()

    @cached_property
    def candidates(self) -> Candidates:
        """The forms that the protocol, the server's signature and the endpoint's own fields leave open."""
        key, forms, integers = self.key, self.forms, "INT" in (self.signature.datatype or "")
        tensors = forms.tensors(key, self.signature.dims, integers)
        encodings = [encoding for encoding in self._encodings() if forms.send in (None, encoding)]
        groups = [group for each in encodings for group in (tensors if each == "tensor" else forms.files(key, each))]
        if not groups:
            raise NetmarkError(
                f"This key's {key.modality.noun}, of shape {describe(key.shape)}, cannot be sent to {self.title} in "
                f"any form that the protocol and options allow. Check body, {', '.join(type(forms).model_fields)}."
            )
        return [[form.but(batch=size) for form in group] for size in self._sizes() for group in groups]

    def forget(self, labels: set[Label] | None) -> None:
        self._unfinished = True
        for name, given in self._labels.items():
            if labels is None or given <= labels:
                self.journal.add(name, None, "")

    def ask(self, inputs: Tensor, form: Form) -> list[Reply]:
        parts = inputs.split(form.batch or 1)
        names = [self._name(part, form) for part in parts]
        replies: dict[int, Reply] = {}

        def fetch(number: int) -> None:
            try:
                self.client.pace.sleep(0)  # nothing is encoded after a failure
                replies[number] = self._reply(parts[number], form, names[number])
            except Cancelled:
                pass
            except BaseException:
                self.client.pace.cancelled.set()
                raise

        self._unfinished = True
        self.client.pace.cancelled.clear()
        try:
            if form not in self._working:  # one request shows whether the server takes this form at all
                fetch(0)
                self._working.add(form)
            with ThreadPoolExecutor(self.endpoint.concurrency) as pool:
                try:
                    futures = [pool.submit(fetch, number) for number in range(len(replies), len(parts))]
                    for future in progress.track(as_completed(futures), "Asking the suspect", len(futures)):
                        future.result()
                finally:  # requests under way still finish, and reach the journal
                    self.client.pace.cancelled.set()
        except Inconclusive as failure:
            if isinstance(failure, Refused) and form not in self._working:
                self._unfinished = False
                raise type(failure)(f"The suspect takes none of the forms tried. Sent {form}: {failure}") from None
            answered = sum(len(reply.answers) for reply in replies.values())
            again = " Replies so far are kept, and the same verification goes on from them." * bool(self._working)
            raise Unanswered(f"{failure}{again}", answered) from None
        self._unfinished = False
        return [replies[number] for number in range(len(parts))]

    def _name(self, inputs: Tensor, form: Form) -> str:
        """Inputs that are asked about twice get two answers, also after resuming."""
        digest = hashlib.sha256(form.model_dump_json().encode() + inputs.numpy().tobytes()).hexdigest()
        self._asked[digest] += 1
        return f"{digest}-{self._asked[digest]}"

    def _reply(self, inputs: Tensor, form: Form, name: str) -> Reply:
        count = self.signature.batch or len(inputs)
        if earlier := self.journal.earlier.get(name):
            body, time = earlier
        else:
            body = self.client.text("POST", self.url, count, **self._content(inputs, form))
            time = now()
        try:
            answers = answers_of(body, count, self.endpoint.reply, vectors=self.wants_vectors)[: len(inputs)]
        except Inconclusive as unclear:  # some servers report a bad request with status 200
            raise Refused(str(unclear)) from None
        if not earlier:
            self.journal.add(name, body, time)
        self._labels[name] = {answer.label for answer in answers}
        return Reply(answers, body, time, count)

    def _content(self, inputs: Tensor, form: Form) -> dict[str, Any]:
        """The arguments of one POST."""
        endpoint, inputs = self.endpoint, filled(inputs, self.signature.batch)
        template, kind = self._template(form), f"{form.media}/{form.encoding}"
        if form.encoding == "tensor":
            array = form.array(inputs, self.key)
            if form.decimals and array.dtype.kind == "f":
                array = array.astype(np.float64).round(form.decimals)
        else:
            suffixes, files = zip(*(form.file(one, self.key) for one in inputs), strict=True)
            if endpoint.field:
                upload = f"{form.media}.{suffixes[0]}", files[0], kind
                return {"files": {endpoint.field: upload}, "data": self._written(endpoint.fields, None)}
            if template is None:
                return {"content": files[0], "headers": {"Content-Type": kind}}
            texts = [base64.b64encode(file).decode() for file in files]
            if endpoint.spoken == "openai":
                texts = [f"data:{kind};base64,{text}" for text in texts]
            array = np.array([{"b64": text} for text in texts] if endpoint.spoken == "tf-serving" else texts, object)
        return {"json": self._written(template, array)}

    def _template(self, form: Form) -> Any:
        """The JSON body. None where a file is uploaded as it is."""
        name = self.endpoint.input
        match self.endpoint.spoken:
            case "oip":
                datatype = (self.signature.datatype or "FP32") if form.encoding == "tensor" else "BYTES"
                tensor = {"name": name or self.signature.name, "shape": "{{shape}}", "datatype": datatype}
                return {"inputs": [tensor | {"data": "{{flat}}"}]}
            case "openai":
                model = {"model": self.endpoint.model} if self.endpoint.model else {}
                return {name or "input": "{{inputs}}", **model, **self.endpoint.fields}
            case "tf-serving" if not name:
                return {"instances": "{{inputs}}"}
            case "tf-serving" | "mlflow":
                return {"inputs": {name: "{{inputs}}"} if name else "{{inputs}}"}
        return self.endpoint.body

    def _written(self, template: Any, array: Any) -> Any:
        if isinstance(template, dict):
            return {name: self._written(inner, array) for name, inner in template.items()}
        if isinstance(template, list):
            return [self._written(inner, array) for inner in template]
        if not isinstance(template, str):
            return template
        if array is None:
            return self.client.credentials.filled(template)
        if whole := PLACEHOLDER.fullmatch(template):
            return _part(array, whole[1])
        return PLACEHOLDER.sub(lambda name: str(_part(array, name[1])), self.client.credentials.filled(template))

    def _encodings(self) -> Sequence[str]:
        protocol, files = self.endpoint.spoken, self.forms.encodings
        if protocol in ("tf-serving", "mlflow"):
            return "tensor", *files
        if protocol == "openai":
            return files or ["tensor"]
        if protocol == "oip":
            return files if self.signature.datatype == "BYTES" or self.forms.send in files else ["tensor"]
        return files if self.endpoint.body is None else [*files, "tensor"]

    def _sizes(self) -> list[int]:
        """Inputs in a request. A server that refuses batches is asked one input at a time."""
        used = PLACEHOLDER.findall(json.dumps(self._template(Form())))
        if not used or SINGLE & {*used}:
            return [1]
        values = max(math.prod(self.key.shape), self.signature.values)
        if (fixed := self.signature.batch or 0) * values > MOST_VALUES:
            raise NetmarkError(
                f"The server takes only batches of {fixed:,}, and a request is limited to {MOST_VALUES:,} "
                "values. Test a deployment that takes smaller batches."
            )
        if stated := self.signature.batch or self.endpoint.batch:
            return [stated]
        size = min(_BATCH, _VALUES_PER_REQUEST // values, self.endpoint.budget or _BATCH)
        return [size, 1] if size > 1 else [1]


def _part(array: Any, name: str) -> Any:
    if name == "shape":
        return list(array.shape)
    values = (array.ravel() if name == "flat" else array).tolist()
    return values[0] if name in SINGLE else values


class Journal:
    """One line for each reply, written as it arrives."""

    def __init__(self, folder: Path | None, name: str, resume: bool) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "netmark", "journals")
        self.path = (folder or state).expanduser() / f"{name}.jsonl"
        self._lock = threading.Lock()
        self.earlier: dict[str, tuple[str, str]] = {}
        """The body and time of each request's reply."""
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.touch(0o600)
            self._file = self.path.open("a+b" if resume else "w+b", buffering=0)
        except OSError as error:
            raise self._unusable(error) from None
        for line in self.path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a line that a crash cut short
                request, body, time = json.loads(line)
                if body is None:
                    self.earlier.pop(str(request), None)
                else:
                    self.earlier[str(request)] = str(body), str(time)

    def add(self, request: str, body: str | None, time: str) -> None:
        """A line without a body withdraws the reply to its request."""
        with self._lock:  # the line break comes first, to end any line that was cut short
            try:
                self._file.write(b"\n" + json.dumps([request, body, time]).encode())
            except OSError as error:
                raise self._unusable(error) from None

    def close(self, *, keep: bool) -> None:
        self._file.close()
        with suppress(FileNotFoundError):
            if not (keep and self.path.stat().st_size):
                self.path.unlink()

    def _unusable(self, error: OSError) -> NetmarkError:
        return NetmarkError(
            f"Cannot keep a journal in {self.path.parent}: {error.strerror}. "
            "Fix that and run this again, or name a folder: --set journal=DIR."
        )
