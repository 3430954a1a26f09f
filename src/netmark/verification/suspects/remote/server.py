"""A suspect behind HTTP: many requests at once, none paid for twice."""

import hashlib
import json
import math
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

from torch import Tensor

from netmark.core import progress
from netmark.core.errors import Inconclusive, NetmarkError, listed
from netmark.core.key import Key
from netmark.core.samples import describe
from netmark.schemes.common.keys import ordinary
from netmark.verification.suspects.forms import Candidates, Form, forms_of
from netmark.verification.suspects.labelling import Labelling
from netmark.verification.suspects.oracle import Faltered, Label, Oracle, Refused, Reply, Unanswered, filled, now
from netmark.verification.suspects.remote import hosted, protocols
from netmark.verification.suspects.remote.batch import Batch
from netmark.verification.suspects.remote.client import Cancelled, Client
from netmark.verification.suspects.remote.endpoint import Endpoint, Spoken
from netmark.verification.suspects.remote.oip import Oip
from netmark.verification.suspects.remote.protocols import MOST_VALUES, Content, Protocol
from netmark.verification.suspects.remote.protocols import Signature as Signature
from netmark.verification.suspects.replies import answers_of

_PROTOCOLS: dict[Spoken, type[Protocol]] = {
    "generic": Protocol,
    "oip": Oip,
    "tf-serving": protocols.TfServing,
    "mlflow": protocols.Mlflow,
    "torchserve": protocols.TorchServe,
    "hugging-face": protocols.HuggingFace,
    "openai": protocols.OpenAi,
    "netmark": protocols.Netmark,
    "sagemaker": hosted.SageMaker,
    "vertex": hosted.Vertex,
    "custom-vision": hosted.CustomVision,
    "roboflow": hosted.Roboflow,
    "replicate": hosted.Replicate,
    "gradio": hosted.Gradio,
}
_SHAPING = {"url", "field", "fields", "body", "input", "headers", "model"}
_VALUES_PER_REQUEST = 100_000  # about 1 MB of JSON, which is where servers begin to refuse
_BYTES_PER_VALUE = 10
_BATCH = 32


class _Unread(Refused):
    """The server took the request, and its reply holds no labels. Some report a bad request with status 200."""


class HttpOracle(Oracle):
    def __init__(self, endpoint: Endpoint, key: Key) -> None:
        self.endpoint, self.key, self.title = endpoint, key, endpoint.shown
        self.names, self.remote, self._path = endpoint.classes or None, endpoint.public, endpoint.reply_path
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
        self._places: dict[object, int] = {}
        """Which of the protocol's contents the server takes, by a form's `wire`."""
        self._searching = threading.Lock()

    def __enter__(self) -> Self:
        endpoint = self.endpoint
        self.client = Client(endpoint)
        self.protocol = _PROTOCOLS[endpoint.spoken](endpoint, self.client, self.key, self.forms)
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
    def candidates(self) -> Candidates:
        """The forms that the protocol, the server's signature and the endpoint's own fields leave open."""
        key, forms, samples = self.key, self.forms, ordinary(self.key).inputs
        plain = Batch(samples[:1], forms.form(), key)
        if not (groups := self.protocol.groups(plain.kind)):
            raise NetmarkError(
                f"This key's {key.modality.noun}, of shape {describe(key.shape)}, cannot be sent to {self.title} in "
                f"any form that the protocol and options allow. Check body, {', '.join(type(forms).model_fields)}."
            )
        sizes = [self._sizes(Batch(samples, group[0], key)) for group in groups]
        return [
            [form.but(batch=form.batch or each[turn]) for form in group]
            for turn in (0, 1)
            for group, each in zip(groups, sizes, strict=True)
            if turn < len(each)
        ]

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
        batch = Batch(filled(inputs, self.protocol.signature.batch), form, self.key)
        if earlier := self.journal.earlier.get(name):
            reply = self._read(*earlier, len(batch))
        else:
            reply = self._sent(batch)
            self.journal.add(name, reply.body, reply.time or "")
        answers = reply.answers[: len(inputs)]
        self._labels[name] = {answer.label for answer in answers}
        return reply._replace(answers=answers)

    def _sent(self, batch: Batch) -> Reply:
        """The first request in a form is sent in each of the protocol's ways, until the server takes one."""
        contents = self.protocol.contents(batch)
        with self._searching:
            if (wire := batch.form.wire) not in self._places:
                refusals = []
                for place, content in enumerate(contents):
                    try:
                        reply = self._posted(content, len(batch))
                    except Refused as refusal:
                        refusals.append(refusal)
                    else:
                        self._places[wire] = place
                        return reply
                raise max(refusals, key=lambda each: (isinstance(each, _Unread), isinstance(each, Faltered)))
        return self._posted(next(islice(contents, self._places[wire], None)), len(batch))

    def _posted(self, content: Content, count: int) -> Reply:
        return self._read(self.protocol.asked(content, count), now(), count)

    def _read(self, body: str, time: str, count: int) -> Reply:
        try:
            return Reply(answers_of(body, count, self._path, vectors=self.wants_vectors), body, time, count)
        except Inconclusive as unclear:
            raise _Unread(str(unclear)) from None

    def _sizes(self, samples: Batch) -> list[int]:
        """Inputs in a request. A server that refuses batches is asked one input at a time."""
        signature = self.protocol.signature
        first = Batch(samples.inputs[:1], samples.form, self.key)
        if not self.protocol.batched(first.kind):
            return [1]
        if first.kind == "strings":  # which are sent without their padding
            values = 1 + max(len(text.encode()) for text in samples.values) // _BYTES_PER_VALUE
        else:
            values = max(math.prod(self.key.shape), signature.values, first.array.size)
        if (fixed := signature.batch or 0) * values > MOST_VALUES:
            raise NetmarkError(
                f"The server takes only batches of {fixed:,}, and a request is limited to {MOST_VALUES:,} "
                "values. Test a deployment that takes smaller batches."
            )
        if stated := signature.batch or self.endpoint.batch:
            return [stated]
        size = min(_BATCH, _VALUES_PER_REQUEST // values, self.endpoint.budget or _BATCH)
        return [size, 1] if size > 1 else [1]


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
