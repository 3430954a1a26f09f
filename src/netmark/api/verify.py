"""Testing a suspect."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import product
from typing import Any, TypedDict, Unpack

from torch import nn

from netmark.core import files
from netmark.core.errors import NetmarkError
from netmark.core.files import PathLike
from netmark.core.key import Key, KeyLike, as_key
from netmark.core.modality import DataLike
from netmark.core.records import Verdict
from netmark.core.samples import Samples, describe
from netmark.models.formats import ArchLike, ModelLike, as_model
from netmark.models.pairing import load_pair
from netmark.models.wrapping import reading
from netmark.schemes.common.base import Challenge
from netmark.schemes.tiebreaking import recorded
from netmark.verification.evidence.commitment import Commitment
from netmark.verification.judge import judge
from netmark.verification.suspects import SuspectLike, as_suspect, opened
from netmark.verification.suspects.alignment import AlignedSuspect


class VerifyOptions(TypedDict, total=False):
    """The options of `verify` that `verify_all` applies to every pair."""

    arch: ArchLike | None
    settings: Mapping[str, Any] | None
    unaltered: bool
    images: DataLike | None
    reference: ModelLike | None
    challenge: str
    record: PathLike | None
    clients: Sequence[str]


def several(given: object) -> list[Any]:
    """A path or a model is one thing, even where it can be iterated."""
    return [*given] if isinstance(given, Iterable) and not isinstance(given, str | nn.Module) else [given]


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
    record: PathLike | None = None,
    clients: Sequence[str] = (),
    pairs: int = 1,
) -> Verdict:
    """Decide from its answers whether `suspect` derives from the model that `key` marked, and from whose copy.

    Args:
        suspect: A module, a model's file or folder, an ONNX or TFLite file, a URL, an `Endpoint` or its file, or any
            callable from a batch of inputs to scores or labels.
        key: The key that `embed` made, or its file.
        alpha: The greatest chance that a model made without the key is `detected`. The default is the level that
            `commitment` fixed, or else 1e-6, or 0.001 for schemes whose basis is `calibrated`.
        evidence: A new folder for all that `recheck` needs. It will hold the key.
        commitment: The file that `commit` wrote. Only the recipients that it covers are tested.
        arch: The architecture or preprocessing of a file that does not record its own, as for `load`.
        settings: Fields of `Endpoint` for a suspect behind HTTP, or how to feed an ONNX file.
        unaltered: For `spread`: send only ordinary images.
        images: For `spread`: a judge's labelled images, to probe with in place of the key's.
        reference: With `images`: the judge's own model, made without the key.
        challenge: With `images`: the judge's text, which seeds the probes.
        record: The folder in which a server kept the ties that it broke with this key.
        clients: With `record`: read only these clients' ties, and so more of each where not all fit in memory.
        pairs: How many tests share `alpha`. `verify_all` sets it.

    Returns:
        The verdict. Its `outcome` is `detected`, `not-detected`, which clears no one, or `inconclusive` where the
        suspect fails or cannot be tested fairly.

    Raises:
        NetmarkError: If a file cannot be read, the key was altered or does not match the commitment, `evidence`
            is in use, or the options do not suit the suspect or the scheme.

    Examples:
        >>> verdict = netmark.verify(marked, key)
        >>> verdict.outcome, verdict.log10_p < -6
        ('detected', True)
        >>> netmark.verify(lambda batch: model(batch).argmax(1), key).outcome
        'not-detected'
    """
    if clients and record is None:
        raise NetmarkError("Clients are those of a record of ties. Give the server's folder as --record too.")
    key = tested = as_key(key) if record is None else recorded.from_disk(as_key(key), record, several(clients))
    if pairs < 1:
        raise NetmarkError(f"pairs counts the tests that share the level, so it is at least 1, not {pairs}.")
    if evidence is not None:
        files.check_folder(evidence)
    committed = None if commitment is None else Commitment.load(commitment)
    if committed:
        opening = committed.opened(key)
        fixed, tested = opening.alpha, opening.covered(key)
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
    with opened(suspect, key, arch, settings) as oracle:
        if evidence is None:
            verdict = judge(AlignedSuspect(oracle, key.classes), tested, alpha, terms, pairs)
        else:
            from netmark.verification.evidence.folder import judge_keeping

            verdict = judge_keeping(oracle, key, tested, alpha, unaltered, evidence, committed, pairs)
    if later := len(key.recipients) - len(tested.recipients):
        said = (
            f"The {later:,} added to the recipients after the commitment were not tested. Verify without it for them."
        )
        return verdict.model_copy(
            update={"details": verdict.details | {"uncovered": said}, "message": f"{verdict.message} {said}"}
        )
    return verdict


def verify_all(
    suspects: Iterable[SuspectLike] | SuspectLike,
    keys: Iterable[KeyLike] | KeyLike,
    alpha: float | None = None,
    *,
    evidence: PathLike | None = None,
    commitments: Iterable[PathLike] = (),
    **options: Unpack[VerifyOptions],
) -> list[Verdict]:
    """Test every suspect with every key: the first suspect with each key in turn, then the next.

    Args:
        suspects: One or more of whatever `verify` takes.
        keys: One or more keys, or their files.
        alpha: The greatest chance that any pair at all is wrongly `detected`. The default is as in `verify`.
        evidence: A new folder, which gets one folder for each pair, numbered from 1.
        commitments: One for each key, in the same order, or none.
        **options: `arch`, `settings`, `unaltered`, `images`, `reference`, `challenge`, `record` and `clients`, as in
            `verify`.

    Returns:
        A verdict for each pair. Each p-value allows for all the pairs.

    Raises:
        NetmarkError: If there is no pair, the commitments do not pair with the keys, or `verify` refuses a pair.

    Examples:
        >>> [verdict.outcome for verdict in netmark.verify_all([marked, model], key)]
        ['detected', 'not-detected']
    """
    loaded = [as_key(key) for key in several(keys)]
    fixed: list[PathLike | None] = [*several(commitments)] or [None] * len(loaded)
    if len(fixed) != len(loaded):
        raise NetmarkError("Give one commitment for each key, in the same order, or none at all.")
    pairs = [*product(several(suspects), zip(loaded, fixed, strict=True))]
    if not pairs:
        raise NetmarkError("There is nothing to test. Give at least one suspect and one key.")
    with nullcontext() if evidence is None else files.writing_folder(evidence) as draft:
        if draft:
            draft.chmod(0o700)
        return [
            verify(
                suspect,
                key,
                alpha,
                evidence=draft and draft / str(number),
                commitment=commitment,
                pairs=len(pairs),
                **options,
            )
            for number, (suspect, (key, commitment)) in enumerate(pairs, 1)
        ]


def _judges(images: DataLike, reference: ModelLike, key: Key) -> tuple[Samples, nn.Module]:
    model, data = load_pair(reading(as_model(reference), key.shape, key.details), images)
    if (data.shape, data.classes) != (key.shape, key.classes):
        raise NetmarkError(
            f"The judge's {key.modality.noun} and reference must have the key's shape, {describe(key.shape)}, and its "
            f"{len(key.classes)} classes in the same order."
        )
    # The bound holds only if the probes owe nothing to the key, so even a faint trace disqualifies a reference.
    trace = judge(as_suspect(model, key.classes), key, 1e-3)
    if trace.outcome != "not-detected":
        reason = "shows signs of this key's mark" if trace.outcome == "detected" else "cannot do this task"
        raise NetmarkError(f"The reference model {reason}. Give one that was trained independently.")
    return data.train + data.test, model
