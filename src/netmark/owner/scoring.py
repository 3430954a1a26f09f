"""Scoring attacks with the owner's key, after the thief is done."""

import time

from torch import nn

from netmark.archs.guards import QueryFilter
from netmark.attacks import Attack
from netmark.attacks._chain import resolved
from netmark.attacks._suites import Line
from netmark.attacks.prune import Pruning
from netmark.errors import Diverged, NotApplicable
from netmark.key import Key
from netmark.model import run
from netmark.owner.arena import Target
from netmark.owner.verifying import verify
from netmark.records import AttackRecord, Details, Point, Score
from netmark.schemes._verdicts import scheme_of


def baseline(target: Target, key: Key) -> Score:
    return Score(accuracy=target.accuracy, cost=0.0, verdict=verify(target.model, key))


def attack_of(line: Line, scheme: str) -> Attack:
    """A suite's attack. An adaptive thief learns the scheme's name, and nothing else."""
    return resolved(line.attack, line.options, scheme)


def scored(line: Line, key: Key, marked: Target, control: Target | None, alpha: float | None = None) -> AttackRecord:
    """One attack on the marked model and, if there is one, on the unmarked control."""
    attack, start = attack_of(line, scheme_of(key).known_as()), time.perf_counter()
    options = attack.model_dump(mode="json") | {"kind": attack.kind}
    record = AttackRecord(label=line.label, attack=attack.name, options=options, axis=attack.axis)
    curve, offered = [], []
    try:
        controls = {
            loot.at: Score(accuracy=accuracy, cost=cost, verdict=verify(loot.model, key, alpha))
            for loot, accuracy, cost in (control.attacked(attack) if control else ())
        }
        for loot, accuracy, cost in marked.attacked(attack):
            evidence = key if loot.accused else marked.evidence(key)  # an accused model is still the owner's own
            score = Score(accuracy=accuracy, cost=cost, verdict=verify(loot.model, evidence, alpha))
            details = marked.findings(loot)
            details |= _detection(loot.model, key, details)
            curve.append(Point(at=loot.at, marked=score, control=controls.get(loot.at), details=details))
            offered += curve[-1:] if loot.offered else []
    except (NotApplicable, Diverged) as reason:
        return record.model_copy(update={"not_applicable": str(reason)})

    result = min(offered, key=_for_the_thief)
    if isinstance(attack, Pruning):
        plausible = [point.at for point in curve if point.at and point.marked.cost <= attack.tolerance + 1e-9]
        result = result.model_copy(update={"details": {"highest_plausible_rate": max(plausible, default=None)}})
    return record.model_copy(update={"curve": curve, "result": result, "seconds": time.perf_counter() - start})


def _for_the_thief(point: Point) -> tuple[float, ...]:
    """Best first: the cheapest win; else the least evidence that she can afford; else the cheapest stage."""
    score, verdict = point.marked, point.marked.verdict
    if not score.affordable:
        return (2, score.cost)
    if verdict.outcome != "detected":
        return (0, score.cost)
    return (1, -verdict.log10_p, verdict.recall or 0, score.cost)


def _detection(model: nn.Module, key: Key, details: Details) -> Details:
    """A query filter's accuracy on equal numbers of the owner's probes and fresh ordinary images."""
    if not (isinstance(model, QueryFilter) and isinstance(false_alarms := details["false_alarms"], float)):
        return {}
    if not len(probes := scheme_of(key).probes(key)):
        return {}
    caught = float(run(model, probes, model.flags).float().mean())
    return {"detection_accuracy": (caught + 1 - false_alarms) / 2}
