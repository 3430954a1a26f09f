"""From a key and a suspect to a verdict."""

import math
from dataclasses import replace
from functools import partial

from torch import nn

from netmark.core import memory, price, roster, stats
from netmark.core.errors import Inconclusive, NetmarkError, NotApplicable
from netmark.core.key import Key
from netmark.core.records import Details, Verdict
from netmark.models.views import shipped
from netmark.schemes.common.base import Challenge, Finding, Scheme
from netmark.schemes.common.keys import ordinary, scheme_of
from netmark.verification.suspects import opened
from netmark.verification.suspects.alignment import AlignedSuspect, OtherTask


def level_of(scheme: Scheme, alpha: float | None, pairs: int = 1) -> float:
    """A calibrated scheme's own level is the best that one test supports, so it grows with the number of tests."""
    if alpha is not None and not 0 < alpha < 1:
        raise NetmarkError(f"alpha is a probability between 0 and 1, such as 1e-6, not {alpha:g}.")
    return alpha or (min(0.5, pairs * scheme.level) if scheme.basis == "calibrated" else scheme.level)


@memory.explained("test the suspect")
def judge(
    suspect: AlignedSuspect, key: Key, alpha: float | None = None, challenge: Challenge | None = None, pairs: int = 1
) -> Verdict:
    """`pairs` of a suspect and a key are tested together, and share the level."""
    scheme = scheme_of(key)
    level, before, paid = level_of(scheme, alpha, pairs), suspect.queries, math.log10(pairs)
    verdict = partial(
        Verdict, scheme=key.scheme, basis=scheme.basis, alpha=level, control_recall=key.notes.get("control_recall")
    )
    if unlisted := isinstance(key.recipients, roster.Partial) and _takes_recipients(scheme):
        key = replace(key, recipients=roster.looking_ahead(key.recipients))
    try:
        if not stats.reaches(best := min(0.0, scheme.strictest(key) + paid), level):
            raise Inconclusive(
                f"This {key.scheme} key cannot reach the level {level:g}: the best it supports is "
                f"{stats.written(best)}. Ask for that level or a larger one."
            )
        alignment, finding = _examined(scheme, suspect, key, level / pairs, challenge)
    except Inconclusive as reason:
        return verdict(outcome="inconclusive", log10_p=0.0, queries=suspect.queries - before, message=str(reason))

    finding = finding.paying(pairs)
    log10_p, assumed = finding.log10_p, finding.details.get("assumes")
    p, detected = stats.written(log10_p), stats.reaches(log10_p, level)
    price = forgery(scheme, key, log10_p, assumed)
    details = finding.details | {"alignment": alignment, "forgery": price}
    if not detected:
        message = (
            f"No mark was found at the level {level:g} (p = {p}). This clears no one: a thief may have removed it."
        )
        message += f" The test assumes {assumed}." if assumed else ""
    elif assumed:
        message = (
            f"The suspect matches this key, with p = {p}. That is no bound by itself: it assumes {assumed}. "
            "So the verdict is not fit for a third party who cannot check that."
        )
    else:
        message = (
            "The suspect carries this key's mark. If the key was drawn honestly, a model made without it would do this "
            f"with probability at most {p} ({stats.bits(log10_p):.0f} bits). {in_words(price, key)}"
        )
        if challenge and challenge.samples:
            message += (
                f" That price holds only if the judge chose her {key.modality.noun} and her text herself, and once."
            )
    if pairs > 1:
        details["pairs"] = pairs
        message += f" The figures allow for all {pairs} pairs of a suspect and a key."
    if detected and key.cost is None and not finding.recipients and _takes_recipients(scheme):
        message += " A key of format 1 knows of later recipients only from the .recipients file beside it."
    if said := details.get("limited"):
        message += f" {said}"
    clients = details.get("clients_log10_p") or {}
    assert isinstance(clients, dict)
    if clients:
        message += (
            f" It learnt from the answers that were given to {', '.join(clients)}. The chance that an innocent client "
            f"is named is at most {level:g}, over all {details['clients']:,}, if the record is whole."
        )
        details["places"] = details["clients"]
    if key.recipients:
        whose = _whose_copy([name for name in finding.recipients if name not in clients], key, level, unlisted)
        details |= {"whose_copy": whose, "places": len(key.recipients)}
        message = f"{message} {whose}"
    return verdict(
        outcome="detected" if detected else "not-detected",
        log10_p=log10_p,
        queries=suspect.queries - before,
        message=message,
        recipients=finding.recipients,
        recall=finding.recall,
        details=details,
    )


def _examined(
    scheme: Scheme, suspect: AlignedSuspect, key: Key, alpha: float, challenge: Challenge | None
) -> tuple[str, Finding]:
    """How the suspect was asked, in words, and what was found."""
    suspect.read_as(key)
    try:
        alignment = suspect.align(ordinary(key), bool(challenge and challenge.unaltered))
    except OtherTask:
        finding = None if challenge else scheme.examine_stranger(suspect, key, alpha)
        # One that has the key's own class names, and gets them wrong, is fed wrongly. Its silence means nothing.
        named = suspect.labelling.names_all and len(suspect.labelling.names or ()) == len(key.classes)
        if finding is None or (named and not stats.reaches(finding.log10_p, alpha)):
            raise
        return f"Sent as {suspect.form}, the suspect did not answer with the key's classes.", finding
    return alignment, scheme.examine(suspect, key, alpha, challenge)


def verdict_on(model: nn.Module, key: Key, alpha: float | None = None) -> Verdict:
    """For a module in this process."""
    with opened(shipped(model), key) as oracle:
        return judge(AlignedSuspect(oracle, key.classes), key, alpha)


def _takes_recipients(scheme: Scheme) -> bool:
    try:
        scheme.check_copies()
    except NotApplicable:
        return False
    return True


def _whose_copy(named: list[str], key: Key, level: float, unlisted: bool) -> str:
    count = len(key.recipients)
    said = (
        f"It derives from the {'copies' if named[1:] else 'copy'} given to {', '.join(named)}. The chance that an "
        f"innocent recipient is named is at most {level:g}, over all {count:,}."
        if named
        else "No recipient's copy could be singled out."
    )
    if named and key.cost is None:
        said += " That holds only if nobody searched for the name, which is cheap with a key of format 1."
    if unlisted:
        said += f" The key's .recipients file is missing or damaged, so places 1 to {count:,} were tested."
    if any(map(roster.is_nameless, named)):
        said += " The name for that number is in the list as it was first written."
    return said


_FREE_BITS = 4
"""A scheme with its own `examine` lets one try be looked at in several ways. Sending unaltered inputs or not doubles a
forger's chance. Ending the list of recipients where it suits her gains 1 + (1 + 1/2 + ... + 1/100,000) / 2, or 7.05."""


def forgery(scheme: Scheme, key: Key, log10_p: float, assumed: object = None) -> Details:
    """A test that rests on an assumption has no price: whoever breaks the assumption needs no search."""
    if assumed:
        return {"fit_for_third_party": False}
    bits = stats.bits(log10_p)
    if type(scheme).examine is not Scheme.examine:
        bits = max(0.0, bits - _FREE_BITS - scheme.free_bits)
        if key.cost is None and key.recipients:  # she finds a secret for half of the evidence, then a name for the rest
            bits /= 2
    years = price.log10_years(bits, key.cost)
    return {
        "log2_tries": bits,
        "seconds_per_try": price.seconds_per_try(key.cost),
        "log10_processor_years": years,
        "fit_for_third_party": years > math.log10(price.FIT_YEARS),
    }


def in_words(found: Details, key: Key) -> str:
    bits, years = found["log2_tries"], found["log10_processor_years"]
    assert isinstance(bits, float) and isinstance(years, float)
    why = ""
    if key.cost is None:
        why = " A key of format 1 makes a try cheap"
        why += ", and a recipient's name can be searched as well as the secret." if key.recipients else "."
    elif key.cost < price.FULL_COST:
        why = " This key was made cheap, for a test or a simulation."
    fit = "fit" if found["fit_for_third_party"] else "not fit"
    return (
        f"Forging a key that does as well takes about 2^{int(bits)} tries of {found['seconds_per_try']:.2g} s, or "
        f"{_years(years)} processor-years.{why} The verdict is {fit} for a third party, who should ask for more "
        f"than {price.FIT_YEARS:,}."
    )


def _years(log10: float) -> str:
    """Rounded down."""
    exponent = math.floor(log10)
    return f"{int(10**log10):,}" if 0 <= exponent < 6 else f"{int(10 ** (log10 - exponent))}e{exponent}"
