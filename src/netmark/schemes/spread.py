"""A faint secret tilt of the model's answers, which copies inherit, and twins in its backbone. The default.

Whoever imitates the model imitates the tilt, and whoever keeps the backbone keeps the twins, under any head.
docs/spread.md has the method, the proof of the bound, and what defeats it.
"""

import pkgutil
from collections.abc import Iterator
from dataclasses import replace

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from netmark.core import stats
from netmark.core.errors import NetmarkError, NotApplicable
from netmark.core.key import Key
from netmark.core.options import duration
from netmark.core.samples import Data, Samples
from netmark.core.streams import Stream
from netmark.core.suspect import Suspect
from netmark.models.stages import Anatomy, centred
from netmark.schemes.common.base import MOST_QUERIES, Challenge, Copy, Finding, Job, Scheme
from netmark.schemes.common.fidelity import calibration
from netmark.schemes.spreading import plan, probes, sequential, signs, survey
from netmark.schemes.spreading.marking import Marking
from netmark.schemes.spreading.probes import MOST_CARRIERS, MOST_SOURCES, Probes
from netmark.schemes.spreading.twins import MOST_TRIGGERS, VIEWS, Twins
from netmark.schemes.tiebreaking import coins, recorded
from netmark.training import Recipe

_MOST_SIGNS = 8192
_RECORD_QUERIES = 25_000
_BESIDE_THE_PROBES = 2000  # queries for the twins' anchors, and ordinary inputs among the probes
_CHALLENGE_PROBES = 12_000


class Spread(Scheme):
    name = "spread"
    version = 2
    family = "tilt"
    needs_trained = True
    needs_labels = False
    exact_probes = False
    free_bits = 1  # she may send the labels alone
    ordinary_values = 9_000_000
    budget = 1.0
    steps = 0

    time: float | None = Field(
        None, description="The time to spend, such as 90s or 10m. By default about that of one epoch of fine-tuning."
    )
    carriers: int | None = Field(
        None, ge=1, le=MOST_CARRIERS, description="Directions of tilt for each class. By default 24, or more for few."
    )
    twins: int | None = Field(
        None, ge=0, le=MOST_TRIGGERS, description="Their number. By default 48 to 128, by the time."
    )
    ties: float = Field(0, ge=0, le=10, description="Points of the budget for breaking ties when the model is served.")

    @field_validator("time", mode="before")
    @classmethod
    def _seconds(cls, typed: str | float | None) -> float | None:
        return None if typed is None else duration(typed, "time")

    @classmethod
    def of_key(cls, key: Key) -> type[Scheme]:
        earlier = "netmark.modalities.image.schemes.common.first_spread:FirstSpread"
        return pkgutil.resolve_name(earlier) if "far" in key.options else cls

    def recipe(self, model: nn.Module, data: Data) -> Recipe:
        """Unless the owner changes them, the rate is found from the model, and the steps follow from the time."""
        return Recipe(optimiser="adam", rate=plan.FOUND, batch=plan.BATCH).lasting(0)

    def embed(self, job: Job, key: Key) -> Key:
        marking, classes = self._marking(job), len(key.classes)
        count = self.carriers or max(2, min(max(24, 256 // (classes - 1)), MOST_CARRIERS, _MOST_SIGNS // classes))
        key = marking.claimed(key, count, marking.plan.triggers if self.twins is None else self.twins)
        key = self.sealed(key.claiming(**coins.rule(marking.job, key, self.ties)) if self.ties else key)
        if not stats.reaches(self.strictest(key), self.level**2):
            raise NotApplicable("This model has too few features to carry the mark. Choose another scheme.")
        marking.install(key)
        return key

    def embed_again(self, job: Job, key: Key) -> None:
        (marking := self._marking(job)).adopt(key)
        marking.install(key)

    def _marking(self, job: Job) -> Marking:
        if self.ties >= job.budget:
            raise NetmarkError(f"The option ties takes {self.ties:g} points of a budget of {job.budget:g}. Raise that.")
        kind = getattr(job.model, "netmark_marking", Marking)  # a model without gradients brings its own
        job.shared[Marking] = marking = kind(job, self.time, job.budget - self.ties)
        return marking

    def quick_copy(self, job: Job, key: Key, name: str) -> Copy | None:
        marking: Marking = job.shared[Marking]
        return Copy(*marking.copy_for(key, name)) if marking.head else None

    def copy_for(self, job: Job, key: Key, name: str) -> None:
        count = len(key.classes) * key.claim["carriers"].shape[1]
        job.shared[Marking].teach(job, key, signs.of_copy(key, name, count))

    def served(self, model: nn.Module, key: Key) -> nn.Module:
        return coins.TiedModel(model, key) if self.ties else model

    def sealed(self, key: Key) -> Key:
        return key.keeping(seal=key.seal)

    def authenticate(self, key: Key) -> None:
        key.require_seal()
        Probes.check(key)
        Twins.check(key)
        if self.ties or recorded.has_record(key):
            coins.check_rule(key)
        if recorded.has_record(key):
            recorded.check(key)

    def strictest(self, key: Key) -> float:
        return sequential.strictest(key)

    def probes(self, key: Key) -> Tensor:
        made, pairs = Probes.of(key), Twins.of(key)
        blends = made.inputs(slice(len(made.sources), len(made.sources) + 500))
        return torch.cat([pairs.triggers, blends]) if pairs else blends

    def test(self, suspect: Suspect, key: Key, alpha: float) -> Finding:
        return self.examine(suspect, key, alpha)

    def examine(self, suspect: Suspect, key: Key, alpha: float, challenge: Challenge | None = None) -> Finding:
        if not recorded.has_record(key):
            found = self._weights(suspect, key, alpha, challenge or Challenge())
            return recorded.without_record(found) if self.ties else found
        # The record and the weights get half of the level each, whether or not the record is long enough to test.
        try:
            tied = recorded.tested(suspect, key, alpha / 2, _RECORD_QUERIES).paying(2)
        except recorded.TooFew:
            tied = Finding(0.0)
        marked = self._weights(suspect, key, alpha / 2, challenge or Challenge()).paying(2)
        details = tied.details | marked.details
        if stats.reaches(marked.log10_p, alpha):  # which needs no trust in the record
            details.pop("assumes", None)
        log10_p = marked.log10_p if stats.reaches(marked.log10_p, alpha) else min(marked.log10_p, tied.log10_p)
        return Finding(log10_p, details=details, recipients=[*marked.recipients, *tied.recipients])

    def examine_stranger(self, suspect: Suspect, key: Key, alpha: float) -> Finding | None:
        if not (pairs := Twins.of(key)) or not (stages := sequential.stranger_stages(suspect, pairs)):
            return None
        found = sequential.decided(stages, key, alpha)
        said = "The suspect does not answer with the key's classes, so only the twins were tested."
        return replace(found, details=found.details | {"limited": said})

    def _weights(self, suspect: Suspect, key: Key, alpha: float, challenge: Challenge) -> Finding:
        return sequential.decided(self.stages(suspect, key, challenge), key, alpha)

    def stages(self, suspect: Suspect, key: Key, challenge: Challenge) -> Iterator[sequential.Stage]:
        """What the test measures. It depends on the claim, and never on the signs or the picks."""
        made, pairs = Probes.of(key), Twins.of(key)
        if challenge.samples and challenge.reference:
            made, pairs = _judges(made, challenge.samples, challenge.reference, challenge.text), None
        room = MOST_QUERIES - _RECORD_QUERIES * recorded.has_record(key) - _BESIDE_THE_PROBES
        room -= VIEWS * len(pairs.triggers) if pairs else 0
        return sequential.stages(suspect, made, pairs, challenge.unaltered, room)


def _judges(own: Probes, samples: Samples, reference: nn.Module, text: str) -> Probes:
    """Probes from a judge's inputs. The key's probes teach her model to read the carriers and the unmarked logits."""
    stream, whole = Stream(b"challenge") / text, Anatomy.of(reference, own.sources).whole()

    def seen(sources: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        read = survey.surveyed(whole, probes.in_batches(sources, seeds), len(seeds))
        return read.logits, torch.cat([read.features, read.midway], 1)

    chosen, known = samples.sample(MOST_SOURCES, stream), own.known.at(slice(_CHALLENGE_PROBES))
    seeds = probes.seeds(stream / "blends", len(chosen), _CHALLENGE_PROBES)
    logits, features = seen(chosen.inputs, seeds)
    # The owner's logits, where a class that the key leaves out counts as its least likely one
    kept = known.references[..., 0].float()
    owners = centred(kept[:, -1:].repeat(1, own.classes).scatter(1, known.likely, kept))
    reader = survey.Ridge(seen(own.sources, own.seeds[: len(kept)])[1])
    carriers, guessed = (
        survey.with_ones(features) @ reader.solved(part, 1e-3) for part in (own.carriers[: len(kept)], owners)
    )
    references = torch.stack([guessed, calibration(logits[: len(chosen)], chosen.labels) * logits], 2)
    return Probes.sorted(chosen.inputs, seeds, references, carriers)[0]
