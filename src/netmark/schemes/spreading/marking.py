"""Putting `spread` into a model: making the claim, training the last stage, and fitting the head."""

import copy
import math
from collections.abc import Iterator
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor, nn

from netmark.core import progress
from netmark.core.key import Key
from netmark.core.modality import modality_of
from netmark.core.samples import Samples, floats
from netmark.models import adapter
from netmark.models.base import batch_size, batches, device_of, task_of
from netmark.models.stages import Anatomy, LinearHead, Stage
from netmark.schemes.common.base import Job
from netmark.schemes.common.fidelity import Cost, with_rare_classes_repeated
from netmark.schemes.spreading import detector, plan, probes, signs, survey, teaching, tilt, twins
from netmark.schemes.spreading.plan import Plan
from netmark.schemes.spreading.probes import Probes
from netmark.schemes.spreading.survey import Ridge, Survey, surveyed, with_ones
from netmark.schemes.spreading.teaching import Lesson, Teaching, TeachingLive
from netmark.schemes.spreading.tilt import HeadFit, Tilt
from netmark.schemes.spreading.twins import Twins
from netmark.training import fit

_STAGE_SHARE = 0.3
_SOURCE_BYTES, _TRIGGER_BYTES = 7_500_000, 1_500_000
_MOST_SOURCE_VALUES = 2**29
_JUNK = 0.1  # of the rehearsed inputs
_HARM = 0.5  # of the budget, that the twins may cost
_NOISE, _NOISE_ALLOWED = 0.5, 0.37  # of the features' deviation, and of the budget
_PACES = 1, 0.3, 0.08
"""Of the learning rate, in each try."""
_LEAST_PROGRESS = 30  # steps at the full rate, under which twins do not take
_TAUGHT, _TAUGHT_TO_BACKBONES = 0.7, 0.45  # of the tilt that the budget allows, where training has to write it


class Marking:
    """One job's work, which its recipients' copies share."""

    def __init__(self, job: Job, seconds: float | None, points: float) -> None:
        """`points` of the job's budget are for the weights."""
        self.job, self.points = job.with_unmarked(), points
        self.anatomy = anatomy = Anatomy.of(job.model, job.samples[:3].inputs)
        self.head = anatomy.linear_head()
        self.is_backbone = task_of(job.model).is_agreement
        self.stage = self._stage(anatomy)
        count, mixed = len(job.data.train), survey.is_mixed(anatomy)
        passes = plan.passes_in(seconds, anatomy, mixed) if seconds else plan.usual_passes(anatomy, count)
        self.plan = Plan.within(passes, self.stage, len(job.samples), len(job.data.classes))
        self.capacity = survey.capacity(self.stage)
        self.plan = self.plan._replace(rehearsed=min(self.plan.rehearsed, self.capacity // 2))
        if self.is_backbone and not seconds:
            self.plan = self.plan._replace(steps=max(self.plan.steps, plan.backbone_steps(self.stage)))
        if (asked := job.recipe.steps(count)) > 1 or ((job.loop or not self.head) and not self.plan.steps):
            self.plan = self.plan._replace(steps=asked if asked > 1 else 100)
        own = set(self.head.layer.parameters()) if self.head else set()
        self.weights = [weight for weight in self.stage.weights if weight not in own]
        if self.head and not job.loop and not modality_of(job.data.shape).carries_twins:
            self.weights = []
        if not self.weights:
            self.plan = self.plan._replace(steps=0)
        self.fidelity = self.job.fidelity_within(self.plan.checked)

    def claimed(self, key: Key, carriers: int, triggers: int) -> Key:
        """The key with its probes, carriers and twins: all that is fixed before the signs and anchors are drawn."""
        modality, count = key.modality, min(self.plan.sources, _MOST_SOURCE_VALUES // math.prod(key.shape))
        chosen = self.job.samples.sample(max(2, count), key.stream / "sources").inputs.cpu()
        key = key.claiming(sources=modality.packed(chosen, _SOURCE_BYTES))
        sources = probes.unpacked(key, "sources")
        seeds = probes.seeds(key.stream / "blends", len(sources), self.plan.blends)
        seeds[len(sources) :, 1] = modality.partners(sources, *seeds[len(sources) :, :2].long().T)
        self._read(key, sources, seeds)
        logits, features, midway = (part[self.plan.rehearsed :] for part in self.read[:3])
        references = self.fidelity.scale * torch.stack([logits, survey.shadow(midway, logits)], 2)
        usual = slice(self._junk, self.plan.rehearsed + 2 * len(sources))
        along = survey.carriers(self.read.features, self.read.logits, carriers, usual)
        made, self.order = Probes.sorted(sources, seeds, references, along[self.plan.rehearsed :])
        key = key.claiming(**made.claim())
        if not triggers:
            self.paces = []
        progress.note(self._forecast(bool(triggers)))
        if not self.paces:
            return key
        rows = torch.from_numpy((key.stream / "triggers").integers(len(self.job.samples), triggers))
        crops = [modality.stored(modality.cropped(floats(part))).cpu() for part in batches(self.job.samples[rows])]
        packed = modality.packed(torch.cat(crops), _TRIGGER_BYTES)
        return key.claiming(triggers=packed, anchors=twins.far_apart(features[: len(sources)]))

    def adopt(self, key: Key) -> None:
        """In place of `claimed`, for a key that exists."""
        made = Probes.of(key)
        count = min(len(made), self.plan.sources + self.plan.blends)
        rows = torch.linspace(0, len(made) - 1, count).round().long()
        self._read(key, made.sources, made.seeds[rows[shuffled := torch.randperm(count)]])
        self.order = torch.full((len(made),), -1).index_put((rows[shuffled],), torch.arange(count))

    def install(self, key: Key) -> None:
        """Mark the job's model with the owner's signs."""
        made, read, scale = Probes.of(key), self.read, self.fidelity.scale
        self.known = made.known.at(self.order >= 0)
        self.places = self.plan.rehearsed + self.order[self.order >= 0]
        chances = (scale * read.logits[self.places]).softmax(1)
        self.unmarked_tilt = Tilt.fit(Ridge(read.features[self.places]), made.carriers[self.order >= 0], chances)
        weights = signs.of_owner(key, self.unmarked_tilt.centres.numel())
        if self.head is None:
            self.teach(self.job, key, weights)
            return

        start = copy.deepcopy(self.job.model.state_dict())
        for pace in *(self.paces if Twins.of(key) else ()), 0:
            self.job.model.load_state_dict(start)
            if pace:
                self._train(self.job, self.stage, self.weights, key, None, pace)
            self.head_fit = self._head_fit(self.head, trained=bool(pace))
            if not pace or self.head_fit.harm() <= _HARM * self.points:
                break
            progress.note("The twins cost too much accuracy. Starting again more gently, or without them.")
        self.plain_head = copy.deepcopy(self.head.layer.state_dict())
        self.head.add(self.head_fit.change(weights, self.points, key.classes)[0])

    def copy_for(self, key: Key, name: str) -> tuple[nn.Module, Cost, float]:
        """A copy with her own head, its cost, and log10 of its p-value for her. The backbone is not run."""
        assert self.head
        model, layer = copy.deepcopy((self.job.model, self.head.layer))
        layer.load_state_dict(self.plain_head)
        weights = signs.of_copy(key, name, self.head_fit.tilt.centres.numel())
        change, cost = self.head_fit.change(weights, self.points, key.classes)
        (head := LinearHead(layer)).add(change)
        adapter.round_off(model)
        cached = self.places < len(self.features)
        top = head.logits(self.features[self.places[cached]]).topk(2)
        leads, classes = top.values[:, 0] - top.values[:, 1], torch.arange(len(key.classes))
        found = detector.directions(self.known.at(cached), top.indices[:, 0], leads, classes)
        return model, cost, signs.traced(found.get("scores", found["labels"]), key, name)

    def teach(self, job: Job, key: Key, weights: Tensor) -> None:
        """Where the head cannot be fitted, training writes the tilt. One that overspends starts again more gently."""
        anatomy = Anatomy.of(job.model, job.samples[:3].inputs)
        stage = self._stage(anatomy)
        start = copy.deepcopy(job.model.state_dict())
        for share in (1, 0.6, 0.3):
            job.model.load_state_dict(start)
            self._train(
                job,
                stage,
                stage.weights,
                key,
                (_TAUGHT_TO_BACKBONES if self.is_backbone else _TAUGHT) * share * self._ideal(weights),
                share**2,
            )
            if not self.fidelity.cost(job.model).excess(self.points, key.classes):
                break

    def _stage(self, anatomy: Anatomy) -> Stage:
        return anatomy.whole() if self.job.loop else anatomy.last_stage(_STAGE_SHARE)

    def _forecast(self, wants_twins: bool) -> str:
        if self.paces:
            return (
                f"Training {'the last stage' if self.stage.cut else 'all layers'} for {self.plan.steps} steps. The "
                "tilt is made to survive stealing, and the twins a new head and fine-tuning. Hard fine-tuning for "
                "another task removes both."
            )
        remedy = " More --time or --budget may make room for them." if self.weights and wants_twins else ""
        return (
            "There will be no twins. The tilt is made to survive stealing, pruning and gentle fine-tuning, but a new "
            f"head or another task will remove the mark.{remedy}"
        )

    def _read(self, key: Key, sources: Tensor, seeds: Tensor) -> None:
        """The rehearsed inputs come first, and then the probes."""
        count, times = self.plan.rehearsed + len(seeds), self._times
        parts = chain(
            self._rehearsed(key, times * batch_size(sources)), probes.in_batches(sources, seeds, times, key.modality)
        )
        self.read: Survey = surveyed(self.stage, parts, count, min(count, self.capacity) * bool(self.plan.steps))

    @property
    def _junk(self) -> int:
        return int(_JUNK * self.plan.rehearsed) + 1

    @cached_property
    def _times(self) -> int:
        return 8 if device_of(self.job.model).type == "cuda" else 2

    def _rehearsed(self, key: Key, size: int) -> Iterator[Tensor]:
        """Junk comes first. Without it, the model would learn to be sure of all that is unusual, as of a trigger."""
        samples, modality = with_rare_classes_repeated(self.job.samples), key.modality
        for number, rows in enumerate(torch.arange(self._junk).split(size)):
            stream, quarter = key.stream / "junk" / number, len(rows) // 4
            yield torch.cat([modality.noise(stream, quarter, key), modality.made_up(stream, len(rows) - quarter, key)])
        count = self.plan.rehearsed - self._junk
        for rows in torch.randperm(max(len(samples), count))[:count].split(size):
            inputs = floats(samples.take(rows % len(samples)))
            yield modality.stored(modality.varied(inputs, 1.5 * torch.rand(len(rows), 1, device=inputs.device))).cpu()

    @cached_property
    def paces(self) -> list[float]:
        """The shares of the learning rate that are worth a try."""
        first = self._first_pace(self.head) if self.head else 1.0
        worth = (first * pace for pace in _PACES if self.job.loop or first * pace * self.plan.steps >= _LEAST_PROGRESS)
        return [*worth] if self.plan.steps else []

    def _first_pace(self, head: LinearHead) -> float:
        """Training leaves noise in the features. The more a given noise would cost this model, the gentler it is."""
        features, logits = self.read.features, self.fidelity.logits.repeat(4, 1)
        noise = _NOISE * features.var(0).mean().sqrt() * torch.randn(len(logits), features.shape[1])
        cost = tilt.expected_cost(
            self.fidelity.chances.repeat(4, 1), logits + head.logits(noise) - head.logits(0 * noise)
        )
        return min(1.0, _NOISE_ALLOWED * self.points / max(cost, 1e-9))

    def _ideal(self, weights: Tensor) -> Tensor:
        """The tilt that the budget would allow if it could be added to the unmarked model exactly."""
        change, chances = self.unmarked_tilt.change(weights), self.fidelity.chances
        leaning = with_ones(self.read.features[torch.arange(len(chances)) % len(self.read.features)]) @ change
        logits = self.fidelity.scale * self.fidelity.logits
        strength = tilt.strongest(lambda size: tilt.expected_cost(chances, logits + size * leaning), self.points)
        return strength * change / self.fidelity.scale

    def _train(
        self, job: Job, stage: Stage, weights: list[nn.Parameter], key: Key, change: Tensor | None, pace: float
    ) -> None:
        read, count = self.read, len(self.read.activations)
        ordinary = Lesson(read.activations, read.features[: count or None])
        logits = read.logits[:count]
        if self.is_backbone and change is not None and not job.loop:
            ordinary, logits, change = *teaching.tilted(ordinary, logits, change, self.anatomy.head), None
        manner = teaching.FOR_BACKBONES if self.is_backbone else teaching.USUAL
        parts = stage, weights, ordinary, logits, change, self.fidelity.scale, self._twins(key, manner), pace, manner
        if job.loop:
            assert self.job.unmarked is not None
            job.fit(TeachingLive(*parts, Anatomy.of(self.job.unmarked, job.samples[:3].inputs)))
            return
        recipe = job.recipe.lasting(self.plan.steps)
        if recipe.rate == plan.FOUND:
            recipe = recipe.but(rate=teaching.learning_rate(stage, weights, read.activations[-32:]))
        recipe = recipe.but(
            rate=pace * recipe.rate, mixed_precision=recipe.mixed_precision and survey.is_mixed(self.anatomy)
        )
        rows = torch.arange(count)
        fit(job.model, Samples(rows[:, None], rows), recipe, Teaching(*parts), "Embedding")

    def _twins(self, key: Key, manner: teaching.Manner) -> Lesson | None:
        if not (pairs := Twins.of(key)):
            return None
        assert self.job.unmarked is not None
        # Training leaves the layers before the stage as they were, and the unmarked model has the anchors' features.
        views = pairs.views(slice(None)).unflatten(0, (twins.VIEWS, -1))
        triggers, count = views[:, : len(pairs.triggers)].flatten(0, 1), len(pairs.anchors)
        unmarked = Anatomy.of(self.job.unmarked, pairs.anchors).whole()
        anchors, mean = surveyed(unmarked, batches(pairs.anchors), count).features, self.read.features.mean(0)
        given = surveyed(self.stage, batches(triggers), len(triggers), len(triggers)).activations
        wanted = mean + manner.overshoot * (anchors[pairs.picks(key)] - mean)
        return Lesson(given, wanted.repeat(twins.VIEWS, 1)[: len(given)])

    def _head_fit(self, head: LinearHead, trained: bool) -> HeadFit:
        adapter.round_off(self.job.model)
        read, self.features = self.read, self.read.features
        if trained:
            self.features = survey.resurveyed(self.stage, read.activations, self._times * batch_size(self.job.samples))
        count, samples = len(self.features), self.fidelity.everything
        carriers = (with_ones(read.features[:count]) @ self.unmarked_tilt.reader)[:, :-1]
        checked = surveyed(self.stage, batches(samples, self._times), len(samples)).features
        return HeadFit.of(head, self.features, read.logits[:count], carriers, self.fidelity, checked)
