"""The one trial: mark a model, attack it, and score each attack with the owner's key after the thief is done."""

import copy
import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from netmark.attacks import Attack, AttackOutput, Strength
from netmark.attacks.common.chain import Chain, resolved
from netmark.attacks.common.suites import Line
from netmark.attacks.prune import Pruning
from netmark.core.errors import Diverged, NotApplicable
from netmark.core.key import Key
from netmark.core.modality import modality_of
from netmark.core.records import AFFORDABLE_POINTS, AttackRecord, Details, Gap, Point, Score, Verdict
from netmark.core.samples import Data
from netmark.experiments.attack_data import Target
from netmark.experiments.steps import digest
from netmark.models.base import run
from netmark.models.guards import Filter
from netmark.schemes import Job, Scheme
from netmark.schemes.common.embedding import mark, marking_recipe
from netmark.schemes.common.keys import scheme_of
from netmark.training import Recipe
from netmark.verification.acceptance import Unfit, accepted
from netmark.verification.judge import verdict_on

_BISECTIONS = 4


def embedded(
    scheme: Scheme, model: nn.Module, data: Data, secret: bytes, recipe: Recipe | None, budget: float | None = None
) -> tuple[Job, Key, str | None]:
    """Mark a copy of a trained model, or with a `recipe` an untrained one. Last comes why it is unfit to ship, if so.

    Unlike `netmark.embed`, this keeps a weak or costly mark, since how well a mark takes is one of the results.
    """
    modality_of(data.shape).require(scheme)
    scheme.check(data)
    model = copy.deepcopy(model).eval()
    plan = marking_recipe(scheme, model, data, recipe)
    job, key = mark(scheme, model, data, plan, secret, trained=recipe is None, budget=budget)
    try:
        return job, accepted(scheme, job, key), None
    except Unfit as refusal:
        return job, key, refusal.reason


def baseline(target: Target, key: Key) -> Score:
    return Score(accuracy=target.accuracy, cost=0.0, verdict=verdict_on(target.model, key))


def attack_of(line: Line, scheme: str) -> Attack:
    """A suite's attack. An adaptive thief learns the scheme's name, and nothing else."""
    return resolved(line.attack, line.options, scheme)


def attack_digest(line: Line, scheme: str) -> str:
    attack = attack_of(line, scheme)
    return digest(attack.name, [link.version for link in Chain.of(attack).links], attack.model_dump(mode="json"))


def data_digest(data: Data) -> str:
    return digest(data.classes, data.mirrors, data.shape, data.train.digest, data.test.digest)


def tensor_digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data).hexdigest()


def scored(
    line: Line,
    key: Key,
    marked: Target,
    control: Target | None,
    alpha: float | None = None,
    *,
    escalate: bool = True,
    judge: Callable[[nn.Module, Key, float | None], Verdict] = verdict_on,
) -> AttackRecord:
    """One attack on the marked model, at its stated levels and then at those that the thief would go on to.

    An unmarked control goes through the stated levels, and through the level of the result.
    """
    attack, start = attack_of(line, scheme_of(key).known_as()), time.perf_counter()
    options = attack.model_dump(mode="json") | {"kind": attack.kind}
    record = AttackRecord(label=line.label, attack=attack.name, options=options, axis=attack.axis)

    def points(method: Attack) -> Iterator[Point]:
        for output, accuracy, _ in _stages(marked, method):
            evidence = key if output.accused else marked.evidence(key)  # an accused model is still the owner's own
            score, details = marked.gap.score(accuracy, judge(output.model, evidence, alpha)), marked.findings(output)
            if output.accuracy is not None:
                score = score.model_copy(update={"cost": 0.0, "kept": None})
            yield Point(
                at=output.at,
                marked=score,
                details=details | _detection(output.model, key, details),
                level=output.at if output.level is None else output.level,
                offered=output.offered,
                escalated=method.level is not None,
            )

    def beside_control(stages: list[Point], method: Attack) -> list[Point]:
        controls = {
            output.at: Score(accuracy=accuracy, cost=cost, verdict=judge(output.model, key, alpha))
            for output, accuracy, cost in (_stages(control, method) if control else ())
        }
        return [point.model_copy(update={"control": controls.get(point.at)}) for point in stages]

    try:
        curve = beside_control([*points(attack)], attack)
    except (NotApplicable, Diverged) as reason:
        return record.model_copy(update={"not_applicable": str(reason)})
    offered, further = [point for point in curve if point.offered], list[Point]()
    if attack.strength and escalate:
        scores = {point.level: point.marked for point in offered if point.level is not None}
        for level in levels(attack.strength, scores, marked.gap):
            for point in points(attack.at(level)):
                scores[level] = point.marked
                further.append(point)

    result = min(offered + further, key=lambda point: point.rank)
    if result.escalated and result.level:
        place = further.index(result)
        result = further[place] = beside_control([result], attack.at(result.level))[0]
    if isinstance(attack, Pruning):
        plausible = [point.at for point in curve if point.at and point.marked.within(attack.tolerance)]
        result = result.model_copy(update={"details": {"highest_plausible_rate": max(plausible, default=None)}})
    found = {"curve": curve, "escalation": further, "result": result, "gap": marked.gap}
    strength = attack.strength and attack.strength.name
    return record.model_copy(update=found | {"strength": strength, "seconds": time.perf_counter() - start})


def _stages(target: Target, attack: Attack) -> Iterator[tuple[AttackOutput, float, float]]:
    """A level that the audit chose gives its result alone, or nothing if the attack breaks down there."""
    if attack.level is None:
        yield from target.attacked(attack)
        return
    with suppress(NotApplicable, Diverged):
        for output, accuracy, cost in target.attacked(attack):
            if output.offered:
                yield replace(output, at=attack.level), accuracy, cost


def _detection(model: nn.Module, key: Key, details: Details) -> Details:
    """A query filter's accuracy on equal numbers of the owner's probes and fresh ordinary samples."""
    if not (isinstance(model, Filter) and isinstance(false_alarms := details["false_alarms"], float)):
        return {}
    if not len(probes := scheme_of(key).probes(key)):
        return {}
    caught = float(run(model, probes, model.flags).float().mean())
    return {"detection_accuracy": (caught + 1 - false_alarms) / 2}


def levels(strength: Strength, scores: dict[float, Score], gap: Gap) -> Iterator[float]:
    """Levels to try until the thief wins or cannot. The caller adds each to `scores` before it asks for the next.

    Only that number reaches the attack, never a verdict or the key.

    She goes up until the theft is worthless, and then looks between the last level that kept the mark and the first
    that lost it. Where even her mildest level lost it, she looks below that.
    """

    def won() -> bool:
        return any(score.affordable and not score.detected for score in scores.values())

    def spent(score: Score) -> bool:
        """Worthless beyond sampling error, and with nothing left to learn under the 5-point rule."""
        return score.cost > gap.allowance + gap.error and (score.cost > AFFORDABLE_POINTS or not score.detected)

    ceiling = None  # a level that gave no model, as when training diverges
    while scores and not won() and not spent(scores[top := max(scores, key=strength.rank)]):
        if (level := strength.above(top)) is None:
            break
        yield level
        if level not in scores:
            ceiling = level
            break

    for _ in range(_BISECTIONS):
        ladder = sorted(scores, key=strength.rank)
        strong = next((level for level in ladder if not scores[level].detected), ceiling)
        if won() or strong is None:
            return
        milder = [level for level in ladder if strength.rank(level) < strength.rank(strong)]
        if milder and spent(scores[milder[-1]]):
            return
        if (level := strength.between(milder[-1] if milder else strength.mildest, strong)) is None:
            return
        yield level
        if level not in scores:
            ceiling = level
