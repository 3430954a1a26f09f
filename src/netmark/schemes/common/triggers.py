"""Schemes that train a model to give chosen labels to a set of triggers."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from netmark.core import stats
from netmark.core.errors import KeyRejected, NetmarkError
from netmark.core.key import Key
from netmark.core.modality import modality_of
from netmark.core.records import Details
from netmark.core.samples import Data, Samples
from netmark.core.suspect import Suspect, Tally, require_enough
from netmark.models.base import device_of
from netmark.schemes.common.base import Finding, Job, Scheme
from netmark.training import Objective
from netmark.training.objective import picked

MOST_TRIGGERS = 100_000


class Carrying(Objective):
    """Adds some triggers to every batch, and as many of the `look_alikes`, which must not act as triggers."""

    replayable = True

    def __init__(self, triggers: Samples, per_step: int, look_alikes: Samples | None = None) -> None:
        self.triggers, self.per_step, self.look_alikes = triggers, per_step, look_alikes

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        self.triggers = self.triggers.to(device_of(model))
        self.look_alikes = self.look_alikes and self.look_alikes.to(device_of(model))
        yield

    def extra(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """This step's triggers and their labels. They are never augmented."""
        return picked(self.triggers, self.per_step, inputs.device)

    def loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        parts = [(inputs, labels), self.extra(inputs, labels)]
        if self.look_alikes:
            parts.append(picked(self.look_alikes, self.per_step, inputs.device))
        all_inputs, all_labels = map(torch.cat, zip(*parts, strict=True))
        return self.task_loss(model(all_inputs), all_labels)


class TriggerScheme(Scheme):
    size: int = Field(100, ge=1, le=MOST_TRIGGERS, description="The number of triggers.")

    exposures: ClassVar[int] = 50
    """How often training should show each trigger."""
    uses_training_samples: ClassVar[bool] = False

    @abstractmethod
    def claim(self, job: Job, key: Key) -> Key:
        """Add to the key's claim the tensors that triggers are made from."""

    @abstractmethod
    def derive(self, key: Key) -> Samples:
        """The triggers and their labels, from the key's secret and claim alone."""

    def objective(self, job: Job, key: Key) -> Objective:
        triggers = self.triggers(key)
        return Carrying(triggers, self.per_step(job, len(triggers)))

    def check(self, data: Data) -> None:
        if self.uses_training_samples and self.size > len(data.train) // 2:
            noun = modality_of(data.shape).noun
            raise NetmarkError(
                f"{self.name} makes its {self.size} triggers from training {noun}, and needs twice as many of those, "
                f"but there are {len(data.train)}. Set size to at most {len(data.train) // 2}."
            )

    def per_step(self, job: Job, count: int) -> int:
        needed = math.ceil(self.exposures * count / job.recipe.steps(len(job.samples)))
        return min(max(8, needed), 4 * job.recipe.batch)

    def embed(self, job: Job, key: Key) -> Key:
        key = self.sealed(self.claim(job, key))
        self.embed_again(job, key)
        return key

    def embed_again(self, job: Job, key: Key) -> None:
        job = self.training(job, key)
        job.fit(self.objective(job, key))

    def withheld(self, job: Job, key: Key) -> Tensor | None:
        """The places of the training samples that triggers are made from, if training must never see those."""
        return None

    def training(self, job: Job, key: Key) -> Job:
        if (index := self.withheld(job, key)) is None:
            return job
        return replace(
            job, samples=job.samples[torch.ones(len(job.samples), dtype=torch.bool).index_fill_(0, index, False)]
        )

    def sealed(self, key: Key) -> Key:
        """The key with its triggers and labels, drawn now that the claim is complete."""
        triggers = self.derive(key)
        return key.keeping(triggers=triggers.inputs, labels=triggers.labels)

    def triggers(self, key: Key) -> Samples:
        return Samples(key.extras["triggers"], key.extras["labels"])

    def probes(self, key: Key) -> Tensor:
        return key.extras["triggers"]

    def recall(self, suspect: Suspect, key: Key) -> float:
        return share(self.hits(suspect, key))

    def hits(self, suspect: Suspect, key: Key) -> Tensor:
        return self.tally(suspect, key).hits

    def tally(self, suspect: Suspect, key: Key) -> Tally:
        triggers = self.triggers(key)
        return Tally.of(suspect, suspect.labels(triggers.inputs), triggers.labels)

    def authenticate(self, key: Key) -> None:
        count = len(_required(key, "extras/triggers"))
        key.require("extras/labels", torch.int64, count, below=len(key.classes))
        stored, derived = self.triggers(key), self.derive(key)
        if derived.labels.shape != (len(derived),):  # else a forger could have one lucky answer counted many times
            raise KeyRejected.because("it does not have one label for each trigger")
        if not (torch.equal(stored.inputs, derived.inputs) and torch.equal(stored.labels, derived.labels)):
            raise KeyRejected.because("its triggers and labels are not the ones that its secret gives")


def share(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits)


def counted(hits: Tensor, chance: float) -> Finding:
    """The finding for independent trials."""
    if hits.ndim != 1:
        raise KeyRejected.because("it would count one answer more than once")
    count = int(hits.sum())
    details: Details = {"hits": count, "trials": len(hits), "chance": chance}
    return Finding(stats.binomial_tail(count, len(hits), chance), share(hits), details)


def tallied(suspect: Suspect, tally: Tally, chances: Tensor, alpha: float) -> Finding:
    """The finding for independent trials, of which only some count, each with its own chance."""
    require_enough(suspect, tally.counted, chances, alpha)
    chance = float(chances[0] if len(chances.unique()) == 1 else chances.mean())
    details: Details = {"hits": tally.score, "trials": len(chances), "chance": chance}
    return Finding(stats.poisson_binomial_tail(tally.score, chances.numpy()), share(tally.hits), details)


class RandomLabelScheme(TriggerScheme):
    """Each trigger's label is drawn on its own, after all the samples are fixed, so the test is a binomial tail.

    `claim` adds `images`, and may add `excluded`: for each sample, one class that its label must not be.
    """

    excludes: ClassVar[bool] = False

    def choices(self, classes: int) -> int:
        """With two classes nothing is excluded, since one choice would be no evidence."""
        return classes - 1 if self.excludes and classes > 2 else classes

    def check(self, data: Data) -> None:
        super().check(data)
        needed = stats.trials_needed(1 / self.choices(len(data.classes)), self.level)
        if self.size < needed:
            raise NetmarkError(
                f"{self.size} triggers over {len(data.classes)} classes cannot reach the level {self.level:g}, even "
                f"with a perfect score. Set size to at least {needed}."
            )

    def derive(self, key: Key) -> Samples:
        samples, choices = key.claim["images"], self.choices(len(key.classes))
        labels = torch.from_numpy((key.bound / "labels").integers(choices, len(samples)))
        if choices < len(key.classes):
            labels = (key.claim["excluded"] + 1 + labels) % len(key.classes)
        return Samples(samples, labels)

    def authenticate(self, key: Key) -> None:
        count = len(_required(key, "images"))
        if self.choices(len(key.classes)) < len(key.classes):
            # A large float here would swallow the random part of each label, and leave the choice to a forger.
            key.require("excluded", torch.int64, count, below=len(key.classes))
        super().authenticate(key)

    def strictest(self, key: Key) -> float:
        return -len(key.claim["images"]) * math.log10(self.choices(len(key.classes)))

    def test(self, suspect: Suspect, key: Key, alpha: float) -> Finding:
        tally, classes = self.tally(suspect, key), len(key.classes)
        excluded = key.claim["excluded"] if self.choices(classes) < classes else None
        finding = tallied(suspect, tally, tally.chances(suspect, classes, excluded), alpha)
        return replace(finding, recall=share(self.recalled(tally.hits, key)))

    def recalled(self, hits: Tensor, key: Key) -> Tensor:
        """Those of the hits and misses that the recall is over."""
        return hits


class MislabelledScheme(RandomLabelScheme):
    family = "in-distribution"
    uses_training_samples = True
    excludes = True

    def withheld(self, job: Job, key: Key) -> Tensor:
        return torch.from_numpy((key.stream / "images").permutation(len(job.samples))[: self.size])

    def claim(self, job: Job, key: Key) -> Key:
        chosen = job.samples[self.withheld(job, key)]
        return key.claiming(images=chosen.inputs, excluded=chosen.labels)


def _required(key: Key, name: str) -> Tensor:
    """Triggers may be floats, beside the types in which inputs are stored."""
    return key.require(name, (torch.uint8, key.modality.stored_type, torch.float32), None, *key.shape)
