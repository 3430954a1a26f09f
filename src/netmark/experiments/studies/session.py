"""One run of a planned study: the steps that are missing and then the report, or else an estimate of their time."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch

from netmark.attacks.common.chain import Chain, resolved
from netmark.core import progress, registry
from netmark.core.files import cache_folder
from netmark.core.modality import modality_of
from netmark.core.samples import Samples
from netmark.core.trials import Setup, Study, Summary, TrialFailure, TrialRecord, Work
from netmark.experiments import executor
from netmark.experiments.steps import FORMAT, Scheduler, StepFolder, StepResult
from netmark.experiments.studies.config import StudyConfig, note_finished, states
from netmark.experiments.studies.execution import Execution
from netmark.experiments.studies.planning import DataSource, Plan, Sources, StudyStep, TrialSteps
from netmark.models.base import best_device
from netmark.report.study import write
from netmark.training import Recipe, fit, seeded

_LOOK = 0.35
"""Classifying a sample takes about this share of the time of training on it."""
_VERDICT = 3_000  # samples
_ESCALATED = 4  # levels, for a typical attack with a strength
_STAGES = {None: 1, "epoch": 5, "learning rate": 3}


class Session:
    def __init__(self, config: StudyConfig, pointed: Mapping[str, str], folder: StepFolder, dry: bool) -> None:
        self.folder, self.note = folder, config.header.note.strip()
        self.title = config.header.title or config.file.stem
        sources = Sources(config, pointed, folder, dry)
        self.plan = Plan(config, sources, folder.check())
        # A finished study keeps the rule that it was made with. One report never mixes two rules.
        if self.plan.format < FORMAT and any(step.kind == "attack" for step in self._missing()):
            progress.note("This folder's attacks were judged by the 5-point rule, so all are run under today's rule")
            self.plan = Plan(config, sources)

    def preview(self, workers: int | None) -> Summary:
        missing, count = self._missing(), workers or executor.capacity()
        times, work, ends = _seconds(missing, self.plan.sources), list[Work](), dict[str, float]()
        for step, taken in zip(missing, times, strict=True):
            work.append(Work(kind=step.kind, title=step.title, seconds=taken))
            ends[step.id] = taken + max((ends.get(parent, 0) for parent in step.needs), default=0)
        seconds = max([sum(times) / count, *ends.values()])
        return self._summary(work=work, workers=count, estimated_seconds=seconds)

    def run(self, workers: int | None, ray: str | None, asked: str) -> Summary:
        self.folder.adopt_secret(cache_folder())
        self.plan.sources.remember()
        data, missing = states(self.plan.sources.watched()), self._missing()
        failures = self._do(missing, workers, ray) if missing else {}
        progress.note("Writing the report")
        results = {step: result for step in self.plan.steps if (result := self.folder.result(step))}
        study = Study(
            format=1 if self.plan.format == 1 else 2,
            title=self.title,
            note=self.note,
            noun=" or ".join(dict.fromkeys(source.noun for source in self.plan.sources.found.values())),
            trials=[self._trial(setup, row, results, failures) for setup, row in self.plan.rows.items()],
            seconds=sum(result.seconds for result in results.values()),
        )
        write(study, self.folder.root)
        ran = sum(step.id in results for step in missing)
        summary = self._summary(ran=ran, failed=study.failed, conclusion=study.conclusion)
        methods = {name for step in self.plan.steps.values() for name in (step.scheme, *step.attack.split("+"))}
        note_finished(self.folder, asked, data, methods, summary)
        return summary

    def _summary(self, **more: object) -> Summary:
        counts = {"models": len(self.plan.rows), "cells": self.plan.cells, "steps": len(self.plan.steps)}
        return Summary.model_validate({"title": self.title} | counts | more)

    def _missing(self) -> list[StudyStep]:
        """The steps with no result, less those that a parent's refusal rules out."""
        missing, barred = [], set[str]()
        for step in self.plan.steps.values():
            if barred.intersection(step.needs):
                barred.add(step.id)
            elif not self.folder.has(step.id):
                missing.append(step)
            elif step.kind in ("train", "embed") and (result := self.folder.result(step.id)) and result.refused:
                barred.add(step.id)
        return missing

    def _do(self, steps: list[StudyStep], workers: int | None, ray: str | None) -> dict[str, str]:
        """Returns what went wrong, by step. Even one worker is a process, so that a crash costs a step at most."""
        here = executor.Executor(executor.Process, workers or executor.capacity())
        with nullcontext(here) if ray is None else executor.cluster(ray, workers) as pool:
            scheduler = Scheduler(steps, "Study")
            replace(pool, count=min(pool.count, len(steps))).run(scheduler, Execution(self.folder))
        return {
            step.id: fault.message.replace(str(self.folder.root), "OUT").replace(step.data.where, step.data.name)
            for step in steps
            if (fault := scheduler.faults.get(step.id))
        }

    def _trial(self, setup: Setup, row: TrialSteps, results: dict[str, StepResult], why: dict[str, str]) -> TrialRecord:
        """Each kind of step measured its own fields of the record. `why` has the steps that failed."""
        step, blank = self.plan.steps[row.embedded], StepResult()
        trained, *later = (results.get(each, blank) for each in (row.trained, row.embedded, row.verified))
        found: dict[str, Any] = {"refused": trained.refused, "unmarked_accuracy": trained.accuracy}
        found |= {name: value for result in later for name, value in result if value not in (None, "")}
        records = {label: results.get(each, blank).attack for label, each in row.attacks.items()}
        cells = {"": row.verified} if row.verified in why else row.attacks
        return TrialRecord(
            setup=setup,
            scheme=step.scheme,
            options={name: value for name, value in step.options.items() if name != step.data.noun},
            attacks=[record.model_copy(update={"label": label}) for label, record in records.items() if record],
            failures=[TrialFailure(label=label, message=why[each]) for label, each in cells.items() if each in why],
            **found | {"seconds": results.get(row.embedded, blank).seconds},
        )


def _seconds(steps: list[StudyStep], sources: Sources) -> list[float]:
    """A rough time for each: the samples that it will train on, at a speed measured on this machine."""
    facts = attrgetter("kind", "data.name", "recipe", "aux", "scheme", "attack", "attack_options", "escalate")
    names = [repr((facts(step), step.unmarked is None)) for step in steps]
    samples = {name: _samples(step) for name, step in dict(zip(names, steps, strict=True)).items()}
    models = [(step.arch, step.data.digest) for step in steps]
    paces = {
        model: _pace(step.arch, step.data, sources) for model, step in dict(zip(models, steps, strict=True)).items()
    }
    return [samples[name] * paces[model] for name, model in zip(names, models, strict=True)]


def _samples(step: StudyStep) -> float:
    recipe, data = Recipe.parse(step.recipe), step.data
    steps, held = recipe.steps(data.train), data.test / 2
    if step.kind == "train":
        return steps * recipe.batch + _LOOK * data.test
    if step.kind == "verify":
        return 2 * _LOOK * (held + _VERDICT)
    if step.kind == "embed":
        kind = registry.find("schemes", step.scheme)
        further = max(128 * max(400, kind.steps), kind.effort * (recipe.epochs - 1) * data.train)
        trained = further if step.unmarked else max(steps, kind.steps) * recipe.batch
        return 1.3 * trained + _LOOK * (2 * data.test + _VERDICT)
    attack, own = resolved(step.attack, step.attack_options, step.scheme), step.share * data.test
    aux, trained = step.aux.train if step.aux else min(12 * own, 60_000), 0.0
    stages = _STAGES.get(attack.axis, 9)
    for link in Chain.of(attack).links:
        asked = min(aux, getattr(link, "queries", None) or aux) if getattr(link, "with_aux", True) else 0
        trained += getattr(link, "epochs", 0) * (own + asked) + 128 * stages * getattr(link, "repair", 0)
    stated = trained + stages * _LOOK * (held + _VERDICT * (2 if step.unmarked else 1))
    runs = 1 if attack.axis in (None, "epoch") else stages
    return stated * (1 + _ESCALATED / runs if step.escalate and attack.strength else 1)


def _pace(arch: str, data: DataSource, sources: Sources) -> float:
    """Seconds of training for each sample, on one thread. Batches grow until they take long enough to time."""
    with executor.one_thread(), seeded(0):
        model = sources.untrained(arch, data).to(best_device())
        for batch in (8, 32, 128):
            if examples := sources.examples.get(data.digest):
                samples = examples.train
            else:
                inputs = torch.randint(256, (batch, *data.shape), dtype=modality_of(data.shape).stored_type)
                samples = Samples(inputs, torch.randint(data.classes, (batch,)))
            for steps in (1, 2):  # the first only warms up
                start = time.perf_counter()
                fit(model, samples, Recipe(optimiser="sgd", rate=1e-6, batch=batch).lasting(steps), title="Timing")
            if (taken := (time.perf_counter() - start) / 2) > 0.05:
                break
    return taken / batch
