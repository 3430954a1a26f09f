"""Which schemes can enter, the attacks that they face, and their trials. Each method declares what it needs."""

import random
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from torch import nn

from netmark.attacks.common.chain import resolved
from netmark.attacks.common.suites import SUITES, Line
from netmark.attacks.fine_tune import FineTune
from netmark.attacks.prune import Pruning
from netmark.core import registry
from netmark.core.errors import NetmarkError, NotApplicable
from netmark.core.key import Key
from netmark.core.modality import modality_of
from netmark.core.price import cheap_keys
from netmark.core.records import AttackRecord, Verdict
from netmark.core.samples import Data
from netmark.core.stats import reaches
from netmark.core.trials import LEVEL, TrialRecord
from netmark.experiments.attack_data import AttackData, Target, marked_target
from netmark.experiments.executor import fault_of
from netmark.experiments.recommending.config import FEARS, RaceConfig
from netmark.experiments.recommending.race import RaceEntry
from netmark.experiments.trial import baseline, embedded, scored
from netmark.models.base import accuracy, best_device
from netmark.models.formats import as_model
from netmark.schemes import Job, Scheme
from netmark.training import seeded
from netmark.verification.judge import verdict_on

_FREE = ("permute",)
"""Attacks that take no time and cost the thief no accuracy. No scheme should get past the opening without them."""


def schemes(named: Sequence[str], data: Data, config: RaceConfig) -> tuple[list[str], dict[str, str]]:
    """Those that enter, and why the others cannot. In a fixed order, the same ones would always miss a short race."""
    kinds = None, modality_of(data.shape).name
    names = named or [
        name for name in registry.summaries("schemes") if registry.modality_of_method("schemes", name) in kinds
    ]
    dropped = {name: reason for name in names if (reason := obstacle(name, data, config))}
    return random.SystemRandom().sample(entrants := [*{*names} - {*dropped}], len(entrants)), dropped


def obstacle(name: str, data: Data, config: RaceConfig) -> str | None:
    """Why the scheme cannot serve, where that is known without training."""
    try:
        scheme: Scheme = registry.resolve("schemes", name, {})
        modality_of(data.shape).require(scheme)
        if scheme.family == "weights" and config.fear != "leak":
            return "Its mark lies in the weights, which a copy trained on the model's answers does not share."
        if scheme.family in ("served", "ties") and config.fear != "extraction":
            return "Its mark lies in the answers of a wrapper, so a leaked file has none."
        if scheme.level > LEVEL:
            return f"It may accuse an honest model with a chance of {scheme.level:g}, and the race allows {LEVEL:g}."
        scheme.check(data)
        if config.recipients:
            scheme.check_copies()
    except NetmarkError as reason:
        return str(reason)
    return None


def caveats(name: str) -> list[str]:
    """What the owner must know about a scheme, and no measurement shows."""
    scheme: Scheme = registry.resolve("schemes", name, {})
    notes = {
        "Verifying it takes the suspect's weights: answers are not enough.": scheme.family == "weights",
        "It marks nothing unless you serve the model through its wrapper.": scheme.family in ("served", "ties"),
        f"Its test is calibrated, so a false accusation has a chance of up to {scheme.level:g}, however strong the "
        "mark is.": scheme.basis == "calibrated",
        f"Survival here means p of {LEVEL:g} or less. A verdict asks for {scheme.level:g} unless you give --alpha, and "
        "a weakened mark may reach only the first.": scheme.level < LEVEL,
    }
    return [note for note, applies in notes.items() if applies]


def category(line: Line) -> str:
    """Where an attack counts in the thesis's points. Empty if nowhere."""
    attack = resolved(line.attack, line.options)
    if attack.kind == "extraction":
        return "extraction"
    return "pruning" if isinstance(attack, Pruning) else "fine-tuning" if isinstance(attack, FineTune) else ""


def attacks(config: RaceConfig) -> tuple[list[Line], list[Line]]:
    """The opening, which is the `quick` suite, and the rest of `full` with the kinds taking turns."""

    def feared(line: Line) -> bool:
        return line.kind in FEARS[config.fear] and (not config.weights or category(line) in config.weights)

    full = SUITES["full"].lines
    labels = {line.label for line in full}
    quick = [
        line._replace(label=f"{line.label}, quick") if line not in full and line.label in labels else line
        for line in SUITES["quick"].lines
    ]
    opening = [line for line in (*quick, *(line for line in full if line.attack in _FREE)) if feared(line)]

    # A method's first use tells more than a variation of one already tried.
    uses, turns = [line.attack for line in opening], []
    for line in (line for line in full if feared(line) and line not in opening):
        turns.append((uses.count(line.attack), line))
        uses.append(line.attack)
    rest = [line for _, line in sorted(turns, key=lambda turn: turn[0])]
    kinds = [[line for line in rest if line.kind == kind] for kind in reversed(FEARS[config.fear])]
    return opening, [line for group in zip_longest(*kinds) for line in group if line]


@dataclass(frozen=True)
class RaceTrials:
    """What all the trials of a race share. Each marks the model with a fresh key, as `embed` would, and attacks it."""

    model: nn.Module
    accuracy: float
    attack_data: AttackData
    lines: Mapping[str, Line]
    config: RaceConfig
    issue: Callable[[Scheme, Job, Key, Sequence[str]], tuple[Mapping[str, nn.Module], Key]]
    """Makes recipients' copies."""
    remote: bool = False
    """Whether trials run on other machines, and so on whichever device is best there."""

    def __call__(self, entry: RaceEntry) -> Iterator[TrialRecord]:
        # Training and the thief vary from key to key, and alike for every scheme.
        attack_data = self.attack_data.reseeded((1009 * self.attack_data.seed + entry.number) % 2**32)
        start, data, names = time.monotonic(), attack_data.data, self.config.recipients
        model = self.model.to(best_device()) if self.remote else self.model
        scheme = registry.resolve("schemes", entry.scheme, {})
        try:
            with cheap_keys(), seeded(attack_data.seed):
                job, key, unfit = embedded(scheme, model, data, secrets.token_bytes(32), None, self.config.spend)
                marked = scheme.served(job.model, key)
                if names and not unfit:  # one copy stands for all, but the verdict pays for testing every name
                    copies, key = self.issue(scheme, job, key, names[:1])
                    marked, key = as_model(copies[names[0]]), replace(key, recipients=names)
        except NotApplicable as reason:
            yield entry.trial(refused=str(reason))
            return
        if unfit:
            yield entry.trial(unfit=unfit)
            return
        target = marked_target(marked, attack_data, key)
        found = {"marked": baseline(target, key), "accuracy": accuracy(marked, data.test)}
        yield (trial := entry.trial(unmarked_accuracy=self.accuracy, seconds=time.monotonic() - start, **found))
        for label in entry.attacks:
            record = attacked(self.lines[label], target, key)
            yield (trial := trial.model_copy(update={"attacks": [*trial.attacks, record]}))


def attacked(line: Line, target: Target, key: Key) -> AttackRecord:
    """Unlike an audit, this judges every scheme at one level."""

    def judge(model: nn.Module, evidence: Key, level: float | None) -> Verdict:
        verdict = verdict_on(model, evidence, level)
        log10_p = _evidence(verdict, key)
        outcome = "detected" if reaches(log10_p, LEVEL) else "not-detected"
        return verdict.model_copy(update={"log10_p": log10_p, "outcome": outcome})

    start = time.monotonic()
    try:
        record = scored(line, key, target, None, LEVEL, judge=judge)
    except Exception as error:  # an attack that breaks is no fault of the scheme
        record = AttackRecord(label=line.label, attack=line.attack, options={}, not_applicable=fault_of(error).message)
    return record.model_copy(update={"seconds": time.monotonic() - start})


def _evidence(verdict: Verdict, key: Key) -> float:
    """An owner who must trace has lost once the copy's recipient cannot be named."""
    if not key.recipients:
        return verdict.log10_p
    traced = verdict.details.get("recipients_log10_p")
    own = traced.get(key.recipients[0]) if isinstance(traced, dict) else None
    return max(verdict.log10_p, own) if isinstance(own, float) else 0.0
