"""Doing a study's step, inside a worker. A result depends on the step alone, never on what the worker did before."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from netmark.attacks import Attack, AttackOutput
from netmark.attacks.common.suites import Line
from netmark.core import registry
from netmark.core.errors import Diverged, NetmarkError
from netmark.core.key import Key
from netmark.core.modality import load_data
from netmark.core.price import cheap_keys
from netmark.core.samples import Data
from netmark.experiments.attack_data import SCRATCH, AttackData, Backbone, Target, marked_target
from netmark.experiments.steps import KEY, MODEL, Fatal, StepFolder, StepResult, digest
from netmark.experiments.studies.planning import DataSource, StudyStep
from netmark.experiments.trial import baseline, data_digest, embedded, scored, tensor_digest
from netmark.models import formats
from netmark.models.base import accuracy, best_device
from netmark.models.building import create
from netmark.models.description import is_pretrained
from netmark.training import Recipe, fit, seeded

T = TypeVar("T")
Made = tuple[StepResult, dict[str, Callable[[Path], None]]]

_KEPT_BYTES = 512 * 2**20


class Execution:
    """Its worker cache holds the data, the model under attack, and the thief's work on that and on the control."""

    def __init__(self, folder: StepFolder) -> None:
        self.folder = folder
        self.cache: dict[str, tuple[object, Any]] = {}

    def __call__(self, step: StudyStep) -> Iterator[StepResult]:
        if not (self.folder.private / "secret").exists():
            raise Fatal(f"A worker cannot see {self.folder.root}. Choose a folder that all the nodes share.")
        do = {"train": self._train, "embed": self._embed, "verify": self._verify, "attack": self._attack}[step.kind]
        try:
            data, start = self._cached("data", step.data, lambda: _data(step.data)), time.perf_counter()
            with seeded(step.seed), cheap_keys():
                result, savers = do(step, data)
        except Exception:
            self.cache.clear()  # the thief's work may be half done
            raise
        self.folder.keep(step.id, result := result.model_copy(update={"seconds": time.perf_counter() - start}), savers)
        yield result

    def _train(self, step: StudyStep, data: Data) -> Made:
        try:
            model = fit(_untrained(step, data), data.train, _recipe(step, data))
        except Diverged as reason:
            return StepResult(refused=str(reason)), {}
        return StepResult(accuracy=accuracy(model, data.test)), {MODEL: partial(formats.save, model)}

    def _embed(self, step: StudyStep, data: Data) -> Made:
        method, secret = registry.resolve("schemes", step.scheme, step.options), self.folder.secret_for(step.id)
        model = self._model(step.unmarked) if step.unmarked else _untrained(step, data)
        try:
            job, key, unfit = embedded(method, model, data, secret, None if step.unmarked else _recipe(step, data))
        except NetmarkError as reason:
            return StepResult(refused=str(reason)), {}
        measured = accuracy(method.served(job.model, key), data.test)
        return StepResult(accuracy=measured, unfit=unfit), {KEY: key.save, MODEL: partial(formats.save, job.model)}

    def _verify(self, step: StudyStep, data: Data) -> Made:
        target, key = self._marked(step, data)
        marked, control = baseline(target, key), baseline(Target(self._model(step.unmarked), target.attack_data), key)
        return StepResult(marked=marked, control=control, thief=target.attack_data.description), {}

    def _attack(self, step: StudyStep, data: Data) -> Made:
        (target, key), control = self._marked(step, data), None
        attack_data = target.attack_data
        if name := step.unmarked:
            control = self._cached("control", (name, attack_data), lambda: Control(self._model(name), attack_data))
        line = Line("", step.attack, step.attack_options)
        return StepResult(attack=scored(line, key, target, control, escalate=step.escalate)), {}

    def _marked(self, step: StudyStep, data: Data) -> tuple[Target, Key]:
        """The thief's own model serves all the marks on one architecture and seed."""
        samples = self._cached("samples", (step.data, step.aux, step.share), lambda: _attack_data(step, data))
        attack_data = self._cached("thief", (samples, step.arch, step.victim), lambda: samples.reseeded(step.victim))
        if step.kind == "attack":
            self._cached("unaided", attack_data, lambda: self._train_unaided(step, data, attack_data))

        def load() -> tuple[Target, Key]:
            key = Key.load(self.folder.step(step.model) / KEY)
            target = marked_target(self._model(step.model), attack_data, key)
            target.thief.seed = step.seed
            return target, key

        return self._cached("marked", (step.model, attack_data), load)

    def _train_unaided(self, step: StudyStep, data: Data, attack_data: AttackData) -> None:
        """One from a pretrained backbone takes long, so the workers share it."""
        with seeded(step.victim):
            plain = _untrained(step, data)  # a scheme may have changed the marked network
        if not is_pretrained(step.arch):
            attack_data.alone(plain, SCRATCH)
            return
        kept = self.folder.private / "thieves" / digest(step.data.digest, step.arch, step.share, step.victim)
        attack_data.alone(plain, Backbone(plain.state_dict(), f"from {step.arch}"), kept)

    def _model(self, step: str | None) -> nn.Module:
        assert step
        return formats.as_model(self.folder.step(step) / MODEL)

    def _cached(self, slot: str, identity: object, make: Callable[[], T]) -> T:
        if slot not in self.cache or self.cache[slot][0] != identity:
            self.cache[slot] = identity, make()
        return self.cache[slot][1]


class Control(Target):
    """The unmarked model. An attack does the same to it whatever the key, so its stages are kept while they fit."""

    def __init__(self, model: nn.Module, attack_data: AttackData) -> None:
        super().__init__(model, attack_data)
        self.stages: dict[str, list[tuple[AttackOutput, float, float]]] = {}
        self.room = _KEPT_BYTES

    def attacked(self, attack: Attack) -> Iterator[tuple[AttackOutput, float, float]]:
        if (name := f"{attack.name} {attack.model_dump_json()} {attack.level}") in self.stages:
            yield from ((_copied(output), after, cost) for output, after, cost in self.stages[name])
            return
        kept, size = [], 0
        for output, after, cost in super().attacked(attack):
            size += sum(tensor.nbytes for tensor in output.model.state_dict().values())
            if size <= self.room:
                kept.append((_copied(output), after, cost))
            yield output, after, cost
        if size <= self.room:
            self.stages[name], self.room = kept, self.room - size


def _data(source: DataSource) -> Data:
    _check(source, data_digest(loaded := load_data(source.where)))
    return replace(loaded, name=source.name, has_test=True)  # a study trains its models itself


def _attack_data(step: StudyStep, data: Data) -> AttackData:
    attack_data = AttackData(data, step.aux.where if step.aux else None, step.share, 0)
    if step.aux:
        _check(step.aux, tensor_digest(attack_data.aux))
    return attack_data


def _untrained(step: StudyStep, data: Data) -> nn.Module:
    return create(step.arch, data).to(best_device())


def _recipe(step: StudyStep, data: Data) -> Recipe:
    recipe = Recipe.parse(step.recipe)
    return recipe.but(flip=recipe.flip and data.mirrors)


def _check(source: DataSource, found: str) -> None:
    if found != source.digest:
        raise NetmarkError(f"{source.name} changed during the study, or differs on this node. Run the study again.")


def _copied(output: AttackOutput) -> AttackOutput:
    return replace(output, model=copy.deepcopy(output.model))
