"""From a key and a suspect to a verdict."""

import math
from functools import partial

import torch
from torch import nn

from netmark import memory, registry, stats
from netmark.data import Data, Images
from netmark.errors import Inconclusive, KeyRejected, NetmarkError
from netmark.key import Key
from netmark.model import predict, spec_of
from netmark.records import Verdict
from netmark.schemes._base import Challenge, Scheme
from netmark.suspects.aligned import AlignedSuspect

_ORDINARY_VALUES = 30_000_000


def scheme_of(key: Key) -> Scheme:
    """The key's scheme, once the key has passed its checks."""
    kind = registry.find("schemes", key.scheme)
    try:
        scheme: Scheme = kind.parse(key.options)
    except NetmarkError as error:
        raise NetmarkError(f"The key's options are not ones that {kind.name} takes. {error}") from None
    key.check()
    try:
        ordinary(key)
        with memory.explained("check the key"):
            scheme.authenticate(key)
    except NetmarkError:
        raise
    except (LookupError, RuntimeError, ArithmeticError, ValueError, TypeError):
        raise KeyRejected.because(f"it lacks what a {key.scheme} key holds") from None
    return scheme


def blank_key(scheme: Scheme, model: nn.Module, data: Data, secret: bytes, *, trained: bool) -> Key:
    """A key before any mark: everyday images, and the model's preprocessing where it is known.

    A verifier maps a suspect's labels and finds its preprocessing with these. They are part of the claim, so those
    choices owe nothing to the labels or signs, and a forger cannot steer them.
    """
    key = Key(scheme.name, scheme.model_dump(mode="json"), data.classes, data.shape, secret)
    count = max(60, min(4 * len(data.classes), _ORDINARY_VALUES // math.prod(data.shape)))
    sample = data.train.balanced(3 * count, key.stream / "ordinary")
    known = (sample[predict(model, sample.pixels) == sample.labels] if trained else sample).balanced(count)
    key = key.claiming(ordinary=known.pixels, ordinary_labels=known.labels)
    if spec := spec_of(model):
        key = key.claiming(pixel_mean=torch.tensor(spec.mean), pixel_std=torch.tensor(spec.std))
        sides = torch.tensor(spec.shape[1:])
        cut = torch.tensor(spec.framing.uncropped(*spec.shape[1:])) - sides
        if cut.any() and (cut >= 0).all():  # what the crop takes from above and below, and from left and right
            first = torch.tensor([*map(spec.framing.margin, (sides + cut).tolist(), sides.tolist())])
            key = key.claiming(border=torch.stack([first, cut - first], 1))
    return key


def ordinary(key: Key) -> Images:
    return Images(key.claim["ordinary"], key.claim["ordinary_labels"])


def level_of(scheme: Scheme, alpha: float | None) -> float:
    if alpha is not None and not 0 < alpha < 1:
        raise NetmarkError(f"alpha is a probability between 0 and 1, such as 1e-6, not {alpha:g}.")
    return alpha or scheme.level


@memory.explained("test the suspect")
def judge(suspect: AlignedSuspect, key: Key, alpha: float | None = None, challenge: Challenge | None = None) -> Verdict:
    scheme = scheme_of(key)
    level, before = level_of(scheme, alpha), suspect.queries
    verdict = partial(Verdict, scheme=key.scheme, basis=scheme.basis, control_recall=key.notes.get("control_recall"))
    try:
        if not stats.reaches(scheme.strictest(key), level):
            raise Inconclusive(
                f"This {key.scheme} key cannot reach the level {level:g}: the best it supports is "
                f"{stats.written(scheme.strictest(key))}. Ask for that level or a larger one."
            )
        alignment = suspect.align(ordinary(key))
        finding = scheme.examine(suspect, key, level, challenge)
    except Inconclusive as reason:
        queries = suspect.queries - before
        return verdict(outcome="inconclusive", log10_p=0.0, alpha=level, queries=queries, message=str(reason))

    p, detected = stats.written(finding.log10_p), stats.reaches(finding.log10_p, level)
    message = (
        f"The suspect carries this key's mark. A model made without the key would do this with probability at most "
        f"{p}. That is {stats.bits(finding.log10_p):.0f} bits, which outweighs a forger who tried fewer than "
        f"2^{math.floor(stats.bits(finding.log10_p))} keys."
        if detected
        else f"No mark was found at the level {level:g} (p = {p}). This clears no one: a thief may have removed it."
    )
    if detected and (assumed := finding.details.get("assumes")):
        message = f"The suspect matches this key, with p = {p}. That is no bound by itself: it assumes {assumed}."
    details = finding.details | {"alignment": alignment}
    if key.recipients:
        details["whose_copy"] = whose = _whose_copy(finding.recipients, len(key.recipients), level)
        message = f"{message} {whose}"
    return verdict(
        outcome="detected" if detected else "not-detected",
        log10_p=finding.log10_p,
        alpha=level,
        queries=suspect.queries - before,
        message=message,
        recipients=finding.recipients,
        recall=finding.recall,
        details=details,
    )


def _whose_copy(named: list[str], count: int, level: float) -> str:
    if not named:
        return "No recipient's copy could be singled out."
    return (
        f"It derives from the {'copies' if named[1:] else 'copy'} given to {', '.join(named)}. The chance that an "
        f"innocent recipient is named is at most {level:g}, over all {count}."
    )
