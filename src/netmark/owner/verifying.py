"""Testing a suspect."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from netmark import files
from netmark.data import Images, describe
from netmark.errors import NetmarkError
from netmark.files import PathLike
from netmark.io.datasets import DataLike
from netmark.io.models import ArchLike, ModelLike
from netmark.io.pairing import load_pair
from netmark.key import Key
from netmark.owner.evidence.commitment import Commitment
from netmark.records import Verdict
from netmark.schemes._base import Challenge
from netmark.schemes._verdicts import judge
from netmark.suspects import SuspectLike, as_suspect, opened
from netmark.suspects.aligned import AlignedSuspect

KeyLike = Key | PathLike


def as_key(key: KeyLike) -> Key:
    return key if isinstance(key, Key) else Key.load(key)


def verify(
    suspect: SuspectLike,
    key: KeyLike,
    alpha: float | None = None,
    *,
    evidence: PathLike | None = None,
    commitment: PathLike | None = None,
    arch: ArchLike | None = None,
    settings: Mapping[str, Any] | None = None,
    unaltered: bool = False,
    images: DataLike | None = None,
    reference: ModelLike | None = None,
    challenge: str = "",
) -> Verdict:
    """Decide from its answers whether `suspect` derives from the model that `key` marked, and from whose copy.

    A model made without the key is `detected` with probability at most `alpha`. The default is the level that
    `commitment` fixed, or else 1e-6, or 0.001 for schemes whose basis is `calibrated`. `evidence` is a new folder for
    all that `recheck` needs, the key included. `settings` are fields of `Endpoint`, for a suspect behind HTTP.

    The other options are for `spread`: `unaltered` sends only ordinary images, and a judge can supply labelled
    `images`, a `reference` model of her own, and a `challenge` that seeds the probes.
    """
    key = as_key(key)
    if evidence is not None:
        files.check_folder(evidence)
    committed = None if commitment is None else Commitment.load(commitment)
    if committed:
        fixed = committed.opened(key).alpha
        if (alpha := fixed if alpha is None else alpha) > fixed:
            raise NetmarkError(f"The commitment fixed the level {fixed:g}, and {alpha:g} is laxer. Leave out --alpha.")
    terms = Challenge(unaltered) if unaltered else None
    if images is not None and reference is not None:
        if evidence is not None:
            raise NetmarkError(
                "A judge's challenge cannot be kept as evidence: on another machine her reference model would pick "
                "other probes. Let her run it herself, without --evidence."
            )
        terms = Challenge(unaltered, *_judges(images, reference, key), challenge)
    elif images is not None or reference is not None or challenge:
        raise NetmarkError("A judge's challenge needs both her images and a reference model made without the key.")
    with opened(suspect, key, arch, settings) as source:
        if evidence is None:
            return judge(AlignedSuspect(source, key.classes), key, alpha, terms)
        from netmark.owner.evidence.keeping import judge_keeping  # audits verify often, and need no templates

        return judge_keeping(source, key, alpha, unaltered, evidence, committed, suspect)


def _judges(images: DataLike, reference: ModelLike, key: Key) -> tuple[Images, nn.Module]:
    model, data = load_pair(reference, images)
    if (data.shape, data.classes) != (key.shape, key.classes):
        raise NetmarkError(
            f"The judge's images and reference must have the key's shape, {describe(key.shape)}, and its "
            f"{len(key.classes)} classes in the same order."
        )
    # The bound holds only if the probes owe nothing to the key, so even a faint trace disqualifies a reference.
    trace = judge(as_suspect(model, key.classes), key, 1e-3)
    if trace.outcome != "not-detected":
        reason = "shows signs of this key's mark" if trace.outcome == "detected" else "cannot do this task"
        raise NetmarkError(f"The reference model {reason}. Give one that was trained independently.")
    return data.train + data.test, model
