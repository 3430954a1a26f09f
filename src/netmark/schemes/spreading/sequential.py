"""The test of `spread`: it asks in stages, and stops once the evidence is settled.

What each stage measures depends on the claim and the suspect alone. Each has a fixed share of the level, so the bound
holds wherever the test stops, and whatever decides that.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from netmark.core import stats
from netmark.core.key import Key
from netmark.core.records import Details
from netmark.core.suspect import DECLINED, Suspect, too_few
from netmark.models.base import batch_size
from netmark.schemes.common.base import Finding
from netmark.schemes.spreading import detector, signs, twins
from netmark.schemes.spreading.probes import Probes
from netmark.schemes.spreading.twins import Twins

_GLANCE, _USUAL = 320, 12_000  # blends
_EARLY = 0.1  # of the level, for each stage but the deep ones
_EITHER, _BOTH = 0.45, 0.1  # of a stage's level: for the tilt or the twins alone, and for the two together
_PROMISING = 0.01  # the p-value under which the last probes are worth asking
_SOURCES_WEIGHT = 0.5
_BATCHES_AT_ONCE = 64


class Stage(NamedTuple):
    """All that a verdict needs of the answers so far. It owes nothing to the key's secret."""

    share: float
    """Of the level."""
    directions: dict[str, Tensor]
    points: Tensor | None
    asked: int = 0
    answered: int = 0
    next_is_costly: bool = False


def stages(suspect: Suspect, probes: Probes, pairs: Twins | None, unaltered: bool, room: int) -> Iterator[Stage]:
    """Each asks only when it is reached. `room` bounds the number of probes."""
    asking, sources = _Asking(suspect, probes), slice(len(probes.sources))
    if unaltered:
        yield asking.stage(1.0, None, sources)
        return
    start, end = sources.stop, max(sources.stop, min(len(probes), room))
    kinds = suspect.kinds(pairs.views(slice(1))) if pairs else None
    yield asking.stage(_EARLY, _points(pairs, kinds), slice(start, min(end, start + _GLANCE)))
    if pairs and kinds is not None:
        kinds = torch.cat([kinds, suspect.kinds(pairs.views(slice(1, None)))])
    yield asking.stage(_EARLY, points := _points(pairs, kinds), sources)  # a filter of blends cannot spoil this one
    ends = [start + _USUAL, end] if end - start > 1.5 * _USUAL else [end]
    for last in ends:
        stage = asking.stage((1 - 2 * _EARLY) / len(ends), points, slice(start, last), sources)
        yield stage._replace(next_is_costly=True)


def stranger_stages(suspect: Suspect, pairs: Twins) -> list[Stage] | None:
    """For a suspect with other classes. None unless its answers tell inputs apart."""
    kinds = suspect.kinds(pairs.views(slice(None)))
    return [Stage(1 - 2 * _EARLY, {}, pairs.points(kinds))] if pairs.is_steady(kinds) else None


def decided(measured: Iterator[Stage] | list[Stage], key: Key, alpha: float) -> Finding:
    pairs, findings = Twins.of(key), []
    for stage in measured:
        findings.append(found := _judged(stage, key, pairs, alpha))
        best = min(reversed(findings), key=lambda finding: finding.log10_p)
        traced = [finding for finding in findings if finding.recipients]
        if stats.is_settled(best.log10_p, alpha) and (traced or not key.recipients):
            break
        if stage.next_is_costly and not stats.reaches(found.log10_p, max(alpha, _PROMISING)):
            break
    # The tilt shows where a model is unsure, so the few probes that it is sure of cannot speak for its absence.
    if 2 * stage.answered < stage.asked and not stats.reaches(best.log10_p, alpha):
        raise too_few(stage.answered, stage.asked)
    if not traced:
        return best
    named = {"recipients_log10_p": traced[-1].details["recipients_log10_p"]}
    return replace(best, recipients=traced[-1].recipients, details=best.details | named)


def strictest(key: Key) -> float:
    count, pairs = len(key.classes) * key.claim["carriers"].shape[1], Twins.of(key)
    tilt = max(-count * math.log10(2), stats.SMALLEST_LOG10_TAIL) + math.log10(4)
    matched = -len(pairs.triggers) * math.log10(len(pairs.anchors)) if pairs else 0.0
    return min(0.0, min(tilt, matched) - math.log10(_EARLY * _EITHER))


def _judged(stage: Stage, key: Key, pairs: Twins | None, alpha: float) -> Finding:
    paid, details = -math.log10(stage.share), Details()
    tilt = signs.tested(stage.directions, key, 1.0) if stage.directions else Finding(0.0)
    log10_p = tilt.log10_p
    if stage.directions:
        details = {"z": tilt.details["z"], "looks": tilt.details["looks"], "tilt_log10_p": tilt.log10_p}
    if pairs and stage.points is not None:
        details["twins_log10_p"] = matched = twins.tail(stage.points, pairs.picks(key))
        product = matched + log10_p  # Fisher's method: the signs and the picks are independent
        together = product + math.log10(1 - product * math.log(10))
        log10_p = min(min(log10_p, matched) - math.log10(_EITHER), together - math.log10(_BOTH))
    found = Finding(min(0.0, log10_p + paid), details=details)
    own = tilt.details.get("recipients_log10_p")
    if not (isinstance(own, dict) and stats.reaches(found.log10_p, alpha)):
        return found
    named = {name: p + paid for name, p in own.items() if isinstance(p, float) and stats.reaches(p + paid, alpha)}
    return replace(found, recipients=[*named], details=details | {"recipients_log10_p": {**named}})


def _points(pairs: Twins | None, kinds: Tensor | None) -> Tensor | None:
    return pairs.points(kinds) if pairs and kinds is not None else None


class _Asking:
    """No probe is asked about twice, and only a few are in memory at a time."""

    def __init__(self, suspect: Suspect, probes: Probes) -> None:
        self.suspect, self.probes = suspect, probes
        self.answers, self.leads = torch.full((len(probes),), DECLINED), torch.full((len(probes),), torch.nan)
        self.asked = torch.zeros(len(probes), dtype=torch.bool)

    def stage(self, share: float, points: Tensor | None, rows: slice, sources: slice | None = None) -> Stage:
        found = self._directions(rows)
        for look, more in (self._directions(sources) if sources else {}).items():
            found[look] = signs.unit(found.get(look, 0) + _SOURCES_WEIGHT * more)
        # Classes of its own are no refusal, where the twins can judge them.
        answered = int((self.answers != DECLINED).sum()) + (0 if points is None else self.suspect.foreign)
        return Stage(share, found, points, int(self.asked.sum()), answered)

    def _directions(self, rows: slice) -> dict[str, Tensor]:
        start, end, _ = rows.indices(len(self.probes))
        size = _BATCHES_AT_ONCE * batch_size(self.probes.sources)
        for first in range(start + int(self.asked[rows].sum()), end, size):
            part = slice(first, min(first + size, end))
            labels, self.leads[part] = self.suspect.scored(self.probes.inputs(part))
            self.answers[part], self.asked[part] = self.suspect.grouped(labels), True
        groups = self.suspect.grouped(torch.arange(self.probes.classes))
        return detector.directions(self.probes.known.at(rows), self.answers[rows], self.leads[rows], groups)
