"""An evidence folder: the record of a verification, how it is taken down and played back, and the hashes around it.

The record's fields named `images` count inputs of any modality.
"""

import base64
import hashlib
import json
import re
from collections import Counter
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, BinaryIO, Generic, Literal, TypeVar
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, TypeAdapter
from torch import Tensor, nn

from netmark.core import files, progress, registry, roster, tensorfile
from netmark.core.errors import Inconclusive, NetmarkError
from netmark.core.files import PathLike
from netmark.core.key import Key
from netmark.core.records import Details, Record, Verdict
from netmark.models.formats import as_model, native
from netmark.schemes.common.base import Challenge
from netmark.schemes.common.keys import scheme_of
from netmark.verification.evidence import statement
from netmark.verification.evidence.commitment import Commitment
from netmark.verification.judge import judge
from netmark.verification.suspects.alignment import AlignedSuspect
from netmark.verification.suspects.forms import Candidates, Form, Match
from netmark.verification.suspects.oracle import Answer, Faltered, Label, Oracle, Refused, Reply, Unanswered, now
from netmark.verification.suspects.replies import answers_of
from netmark.verification.suspects.vectors import Vector

F = TypeVar("F", bound=Form)
_Time = Annotated[str, Field(pattern="^[0-9T:.+-]{1,40}$")]

FORMAT = 2

STATEMENT = "statement.html"
RECORD = "record.json"
KEY = "owner.key"
REQUESTS = "requests.zip"
REPLIES = "replies.jsonl"
COMMITMENT = "commitment.json"
WEIGHTS = "suspect.safetensors"
SUMS = "SHA256SUMS"

_MOST_BYTES = 100_000_000
_SUM = re.compile(r"([0-9a-f]{64})  (\w[\w.-]{0,99})", re.ASCII)
_LONGEST_LINE = 500_000_000
_STRAYS = 500
"""Without `exact_probes`, one probe in this many may differ outright: rounding can tip what it is made from."""
_CAUSES = {"faltered": Faltered, "refused": Refused, "unanswered": Unanswered}  # the narrowest first
_PACKING = {"f32": ZIP_DEFLATED}
_LABELS = TypeAdapter(list[Label])


class RequestFailure(Record):
    kind: Literal["refused", "faltered", "unanswered", "other"]
    message: str
    answered: NonNegativeInt = 0


class Round(Record, Generic[F]):
    """Inputs that were asked about together. A round that failed keeps no requests or replies."""

    form: F
    images: NonNegativeInt
    steady: bool = True
    """False where ordinary inputs go among the probes, to see that the suspect keeps working."""
    failure: RequestFailure | None = None


class KeptReply(Record):
    """One line of the replies."""

    images: PositiveInt
    rows: PositiveInt | None = None
    time: str | None = None
    leads: list[FiniteFloat | None] | None = None
    """For a local suspect that gives scores, how far each top label leads."""
    vectors: list[str | None] | None = None
    """For a local suspect whose whole rows were read, each as little-endian float32 in base64."""
    body: str
    """What the server sent. For a local suspect, its top labels as JSON."""


class Evidence(tensorfile.Header, Generic[F]):
    """The statement shows the version and the times as facts, so they cannot hold words."""

    format: Annotated[int, Field(ge=1)]
    version: Annotated[str, Field(pattern="^[0-9][0-9a-z.!+]{0,39}$")]
    """Of netmark."""
    started: _Time
    finished: _Time
    suspect: str
    suspect_sha256: str | None
    endpoint: Details | None
    names: tuple[str, ...] | None
    candidates: list[list[F]]
    weights: bool
    """Whether the scheme reads the suspect's weights, which are then kept."""
    key_digest: str
    unaltered: bool
    unlisted: bool = False
    """Whether the key's list of recipients was missing."""
    pairs: Annotated[int, Field(ge=1, le=10**9)] = 1
    """Of a suspect and a key, which were tested together."""
    rounds: list[Round[F]]
    verdict: Verdict


class Mismatch(NetmarkError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The evidence does not recheck: {cause}. Do not rely on it; ask for an unchanged copy.")


class RecordingOracle(Oracle):
    """Passes on another oracle's answers, and writes down all that it is asked and says."""

    def __init__(self, oracle: Oracle, key: Key, requests: ZipFile, replies: BinaryIO) -> None:
        self.oracle, self.key, self.requests, self.replies = oracle, key, requests, replies
        self.title, self.names, self.steady = oracle.title, oracle.names, oracle.steady
        self.rounds: list[Round[Form]] = []
        self.times: set[str] = set()
        self._count = 0

    @cached_property
    def candidates(self) -> Candidates:
        return self.oracle.candidates

    def forget(self, labels: set[Label] | None) -> None:
        self.oracle.forget(labels)

    def ask(self, inputs: Tensor, form: Form) -> list[Reply]:
        asked = partial(Round, form=form, images=len(inputs), steady=self.steady)
        self.oracle.wants_vectors = self.wants_vectors
        try:
            replies = self.oracle.ask(inputs, form)
        except Inconclusive as error:
            kind = next((name for name, cause in _CAUSES.items() if isinstance(error, cause)), "other")
            failure = {"kind": kind, "message": str(error), "answered": getattr(error, "answered", 0)}
            self.rounds.append(asked(failure=RequestFailure.model_validate(failure)))
            raise
        self.rounds.append(asked())
        for one in progress.track(inputs, "Keeping the requests", len(inputs)):
            self._count += 1
            suffix, content = form.file(one, self.key)
            self.requests.writestr(f"{self._count:06}.{suffix}", content, _PACKING.get(suffix, ZIP_STORED))
        for answers, body, time, rows in replies:
            leads = [answer.lead for answer in answers] if body is None else None
            text = json.dumps([answer.label for answer in answers]) if body is None else body
            vectors = [_packed(answer.vector) for answer in answers] if body is None and self.wants_vectors else None
            line = KeptReply(images=len(answers), rows=rows, time=time, leads=leads, vectors=vectors, body=text)
            self.replies.write(line.model_dump_json(exclude_none=True).encode() + b"\n")
            self.times |= {time} if time else set()
        return replies


class ReplayOracle(Oracle):
    """Answers from an evidence folder, and only about the inputs that are kept there."""

    def __init__(self, evidence: Evidence[Form], key: Key, requests: ZipFile, replies: BinaryIO) -> None:
        self.evidence, self.key, self.requests, self.replies = evidence, key, requests, replies
        self.title, self.names, self.candidates = evidence.suspect, evidence.names, evidence.candidates
        self.first_format = evidence.format == 1 and key.cost is None  # a newer key gets no choice of two searches
        self.steady = all(kept.steady for kept in evidence.rounds)
        self.matches: Counter[Match] = Counter()
        self._rounds = iter(evidence.rounds)

    def ask(self, inputs: Tensor, form: Form) -> list[Reply]:
        kept = next(self._rounds, None)
        if not kept or (kept.form, kept.images) != (form, len(inputs)):
            raise Mismatch("the key and the replies call for other requests than those recorded")
        if failure := kept.failure:
            if failure.kind == "other":
                raise Inconclusive(failure.message)
            raise _CAUSES[failure.kind](failure.message, failure.answered)
        scheme = registry.find("schemes", self.key.scheme).of_key(self.key)
        strays = 0 if scheme.exact_probes else len(inputs) // _STRAYS
        for one in progress.track(inputs, "Checking the requests", len(inputs)):
            match = self._compared(one, form)
            self.matches[match] += 1
            if (strays := strays - (match == "other")) < 0:
                raise Mismatch(f"request {self.matches.total()} is not the key's probe")
        replies, left = [], len(inputs)
        while left:
            replies.append(self._reply(left))
            left -= len(replies[-1].answers)
        return replies

    def finish(self) -> None:
        if next(self._rounds, None) or self.replies.read(1) or len(self.requests.infolist()) != self.matches.total():
            raise Mismatch("it holds requests or replies that the test does not use")

    def _compared(self, one: Tensor, form: Form) -> Match:
        suffix, expected = form.file(one, self.key)
        name = f"{self.matches.total() + 1:06}.{suffix}"
        try:
            with self.requests.open(name) as file:
                content = file.read(len(expected) + 16 * one.numel() + 10_000)
        except Exception:  # zipfile raises many types on damaged archives
            raise Mismatch(f"{name} in {REQUESTS} is missing or damaged") from None
        return form.compared(content, expected, suffix)

    def _reply(self, most: int) -> Reply:
        endpoint = self.evidence.endpoint
        try:
            kept = KeptReply.model_validate_json(self.replies.readline(_LONGEST_LINE))
            if endpoint is None:
                labels = _LABELS.validate_json(kept.body)
                nothing = [None] * len(labels)
                vectors = map(_unpacked, kept.vectors) if kept.vectors and self.wants_vectors else nothing
                answers = [*map(Answer, labels, kept.leads or nothing, vectors)]
            else:
                path, count = str(endpoint.get("reply", "")), kept.rows or kept.images
                answers = answers_of(kept.body, count, path, first_format=self.first_format, vectors=self.wants_vectors)
        except (ValueError, Inconclusive):
            raise Mismatch(f"a reply in {REPLIES} is missing or holds no labels") from None
        if kept.images > min(most, len(answers)):
            raise Mismatch(f"the replies in {REPLIES} do not fit the requests")
        return Reply(answers[: kept.images])


def _packed(vector: Vector | None) -> str | None:
    return None if vector is None else base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _unpacked(text: str | None) -> Vector | None:
    if text is None:
        return None
    vector = np.frombuffer(base64.b64decode(text, validate=True), "<f4").astype(np.float32)
    if len(vector) < 2 or not np.isfinite(vector).all():
        raise ValueError
    return vector


def judge_keeping(
    oracle: Oracle,
    key: Key,
    tested: Key,
    alpha: float | None,
    unaltered: bool,
    out: PathLike,
    fixed: Commitment | None,
    pairs: int,
) -> Verdict:
    """The folder appears complete or not at all. `tested` is the key as far as the commitment covers it."""
    started = now()
    with files.writing_folder(out) as draft:
        draft.chmod(0o700)
        # Other schemes are not shown the weights, so that the verdict rests on nothing that the folder lacks.
        module = oracle.module if scheme_of(key).family == "weights" else None
        if module is not None:
            _keep_weights(module, draft / WEIGHTS)
        files.write(draft / KEY, key.packed(), secret=True)
        with ZipFile(draft / REQUESTS, "w") as requests, (draft / REPLIES).open("wb") as replies:
            recording = RecordingOracle(oracle, key, requests, replies)
            recording.module, recording.wants_vectors = module, oracle.wants_vectors
            verdict = _judged(recording, tested, alpha, unaltered, pairs)
        evidence: Evidence[Form] = Evidence(
            format=FORMAT,
            version=version("netmark"),
            started=min({started, *recording.times}),  # a resumed test began with its first reply
            finished=now(),
            suspect=oracle.title,
            suspect_sha256=sha256(oracle.file) if oracle.file and oracle.file.is_file() else None,
            endpoint=oracle.remote,
            names=oracle.names,
            candidates=recording.candidates if recording.rounds else [],
            weights=module is not None,
            key_digest=key.digest,
            unaltered=unaltered,
            unlisted=isinstance(tested.recipients, roster.Partial),
            pairs=pairs,
            rounds=recording.rounds,
            verdict=verdict,
        )
        (draft / RECORD).write_text(evidence.model_dump_json(indent=1), "utf-8")
        if fixed:
            (draft / COMMITMENT).write_text(fixed.model_dump_json(indent=2) + "\n", "utf-8")
        sums = {path.name: sha256(path) for path in draft.iterdir()}
        page = statement.render(evidence, verdict, key, fixed, fingerprint(sums))
        (draft / STATEMENT).write_bytes(page.encode())
        sums[STATEMENT] = sha256(draft / STATEMENT)
        (draft / SUMS).write_bytes(listing(sums).encode())
        for name in {*sums, SUMS} - {STATEMENT}:
            (draft / name).chmod(0o600)
    return verdict.model_copy(update={"details": verdict.details | {"fingerprint": fingerprint(sums)}})


def _keep_weights(module: nn.Module, path: Path) -> None:
    native.save(module, path)
    try:
        as_model(path)
    except NetmarkError:
        raise NetmarkError(
            "This scheme reads the suspect's weights, and a class of your own cannot be loaded from evidence, "
            "which never holds code. Verify without evidence, and hand over the model and the key."
        ) from None


def replayed(path: Path, record: Evidence[Form], key: Key, whole: bool = True) -> tuple[Verdict, int]:
    """The verdict that the kept replies give, and how many kept requests differ from those made here."""
    try:
        requests = ZipFile(path / REQUESTS)
    except Exception:  # zipfile raises many types on damaged archives
        raise Mismatch(f"{REQUESTS} is damaged") from None
    with requests, (path / REPLIES).open("rb") as replies:
        replay = ReplayOracle(record, key, requests, replies)
        if record.weights:
            if scheme_of(key).family != "weights":
                raise Mismatch("it says that the test read weights, and this scheme reads none")
            replay.module = as_model(path / WEIGHTS)
        verdict = _judged(replay, key, record.verdict.alpha, record.unaltered, record.pairs)
        if whole:
            replay.finish()
    return verdict, replay.matches.total() - replay.matches["same"]


def _judged(oracle: Oracle, key: Key, alpha: float | None, unaltered: bool, pairs: int) -> Verdict:
    return judge(AlignedSuspect(oracle, key.classes), key, alpha, Challenge(True) if unaltered else None, pairs)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def listing(sums: dict[str, str]) -> str:
    """As `sha256sum` writes it."""
    return "".join(f"{sums[name]}  {name}\n" for name in sorted(sums))


def fingerprint(sums: dict[str, str]) -> str:
    """One hash for all files but the statement, which shows it."""
    return hashlib.sha256(listing({name: sums[name] for name in sums.keys() - {STATEMENT}}).encode()).hexdigest()


def checked_sums(folder: Path) -> dict[str, str]:
    """The hash of each listed file, once all of them match."""
    if not (folder / SUMS).is_file():
        raise NetmarkError(f"{folder} has no {SUMS}, so it is no evidence folder. Give what `verify --evidence` wrote.")
    sums = {}
    for line in text(folder, SUMS).splitlines():
        if not (entry := _SUM.fullmatch(line)):
            raise Mismatch(f"{SUMS} is damaged")
        sums[entry[2]] = entry[1]
        if sha256(_inside(folder, entry[2])) != entry[1]:
            raise Mismatch(f"{entry[2]} no longer matches its hash")
    present = {name for name in (COMMITMENT, WEIGHTS) if (folder / name).exists()}
    if unlisted := ({STATEMENT, RECORD, KEY, REQUESTS, REPLIES} | present) - sums.keys():
        raise Mismatch(f"{SUMS} does not list {min(unlisted)!r}")
    return sums


def text(folder: Path, name: str) -> str:
    file = _inside(folder, name)
    if file.stat().st_size > _MOST_BYTES:
        raise Mismatch(f"{name} is over {_MOST_BYTES:,} bytes")
    return file.read_text("utf-8-sig", "replace")


def _inside(folder: Path, name: str) -> Path:
    file = folder / name
    if not (file.is_file() and file.resolve().is_relative_to(folder.resolve())):
        raise Mismatch(f"{name} is missing")
    return file
