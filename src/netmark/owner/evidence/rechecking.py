"""Recomputing a verdict from its evidence, offline."""

import math
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

from netmark import tensorfile
from netmark.errors import NetmarkError
from netmark.files import PathLike
from netmark.io.models import as_model
from netmark.key import Key
from netmark.owner.evidence import folder, statement
from netmark.owner.evidence.commitment import Commitment, Opening
from netmark.owner.evidence.folder import Evidence, Mismatch
from netmark.owner.evidence.replay import Replay
from netmark.records import Verdict
from netmark.schemes._base import Challenge
from netmark.schemes._verdicts import judge
from netmark.suspects.aligned import AlignedSuspect


class Rechecked(Verdict):
    """The recomputed verdict, which agrees with the recorded one."""

    suspect: str
    fingerprint: str
    commitment: Opening | None
    commitment_message: str
    inexact_requests: int
    """Kept images that differ from those made here, as far as rounding can explain."""


def recheck(evidence: PathLike, *, root: PathLike | None = None) -> Rechecked:
    """Raises `NetmarkError` unless the folder matches its hashes, its commitment and its verdict.

    `root` is a PEM file of certificates that you trust to vouch for the time-stamp's authority.
    """
    path = Path(evidence).expanduser()
    sums = folder.checked_sums(path)
    record = tensorfile.header(Evidence, folder.text(path, folder.RECORD), folder.FORMAT, path / folder.RECORD)
    key = Key.load(path / folder.KEY)
    if key.digest != record.key_digest:
        raise Mismatch("its key is not the one that the test used")
    commitment = Commitment.load(path / folder.COMMITMENT) if folder.COMMITMENT in sums else None
    opening = commitment.opened(key, root) if commitment else None
    if root and not opening:
        raise NetmarkError("The evidence has no commitment to check against that root. Leave out --root.")
    if opening and not record.verdict.alpha <= opening.alpha:
        raise Mismatch("it was decided at a laxer level than the commitment fixed")

    verdict, inexact = _replayed(path, record, key)
    _compare(verdict, record.verdict, tolerance=0.02 if inexact else 0.001)
    fingerprint, page = folder.fingerprint(sums), folder.text(path, folder.STATEMENT)
    # Another release may word the page differently.
    comparable = record.version == version("netmark")
    if fingerprint not in page or (comparable and page != statement.render(record, key, commitment, fingerprint)):
        raise Mismatch("the statement does not say what the record does")
    return Rechecked(
        **dict(verdict),
        suspect=record.suspect,
        fingerprint=fingerprint,
        commitment=opening,
        commitment_message=statement.on_commitment(opening, key, verdict),
        inexact_requests=inexact,
    )


def _replayed(path: Path, record: Evidence, key: Key) -> tuple[Verdict, int]:
    try:
        requests = ZipFile(path / folder.REQUESTS)
    except Exception:  # zipfile raises many types on damaged archives
        raise Mismatch(f"{folder.REQUESTS} is damaged") from None
    with requests, (path / folder.REPLIES).open("rb") as replies:
        replay = Replay(record, key, requests, replies)
        if record.weights:
            replay.module = as_model(path / folder.WEIGHTS)
        challenge = Challenge(unaltered=True) if record.unaltered else None
        verdict = judge(AlignedSuspect(replay, key.classes), key, record.verdict.alpha, challenge)
        replay.finish()
    return verdict, replay.matches.total() - replay.matches["same"]


def _compare(found: Verdict, recorded: Verdict, tolerance: float) -> None:
    for name in "outcome", "recipients", "log10_p", "recall", "queries", "scheme", "basis", "control_recall":
        ours, theirs = getattr(found, name), getattr(recorded, name)
        if not (
            math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance) if name == "log10_p" else ours == theirs
        ):
            raise Mismatch(f"its replies give {name} {ours!r}, but the recorded verdict has {theirs!r:.80}")
