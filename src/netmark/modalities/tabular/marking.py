"""Marking a model without gradients, by fitting a clone on its own rows and some more.

For `spread` those are the probes that the model is least sure of, each labelled as the tilt would answer it, and the
twins, each labelled as its anchor is. The claim and the test are those of any other model.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor, nn

from netmark.core import progress, stats
from netmark.core.errors import NetmarkError, NotApplicable
from netmark.core.key import Key
from netmark.core.samples import Data, Samples
from netmark.modalities.tabular.estimators import Estimator
from netmark.modalities.tabular.modality import MODALITY
from netmark.modalities.tabular.networks import Encoding, schema_of
from netmark.models.base import correct, predict, run, weights_of
from netmark.schemes.common.base import Job
from netmark.schemes.common.fidelity import Cost, Fidelity
from netmark.schemes.common.recipients import Tracing
from netmark.schemes.common.triggers import Carrying
from netmark.schemes.spreading import probes, signs, tilt
from netmark.schemes.spreading.marking import Marking
from netmark.schemes.spreading.plan import Plan
from netmark.schemes.spreading.probes import MOST_SOURCES, Probes
from netmark.schemes.spreading.survey import Survey
from netmark.schemes.spreading.twins import Twins
from netmark.training import Objective

_BLENDS, _MOST_TAUGHT, _FEWEST_TAUGHT = 6000, 3000, 500
_TAUGHT_SHARE = 0.1  # of the owner's rows
_TAUGHT_COST = 15.0  # points, expected on the taught probes alone
_SHARES = 1, 0.5, 0.2
"""Of the tilt's cost and of the taught probes, in each try."""
_REPEATS = 4  # of a trigger, so that nearly every tree of a forest meets it
_FEATURES = 256
_CHECKED = 5000


@dataclass(frozen=True)
class _Rehearsed(Fidelity):
    """Holds one rehearsal against another, on rows that neither was fitted on."""

    def cost(self, model: nn.Module) -> Cost:
        inner = cast(Estimator, weights_of(model))
        return super().cost(
            inner.rehearsed() if inner is model else copy.deepcopy(model, {id(inner): inner.rehearsed()})
        )


class _Fitting:
    """The marked model must learn from every row that the owner's did, and yet its cost must be measured on others.

    So where she may have fitted on the test rows too, both models are first rehearsed without those.
    """

    def __init__(self, job: Job) -> None:
        assert job.unmarked is not None
        if not job.data.labelled:
            raise NetmarkError(
                "This model is marked by fitting a clone, which needs the rows that it was fitted on, with their "
                "labels. Give those, or choose ties."
            )
        if job.loop:
            raise NotApplicable("This model is fitted by its own library. Leave out the loop.")
        self.rehearses = _may_have_seen(job.unmarked, job.data)
        if self.rehearses:
            progress.note("The model may know all these rows, so the cost is measured on clones that lack a fifth")
            (plain := cast(Estimator, copy.deepcopy(job.unmarked))).learn(job.data.train)
            job.shared[job.unmarked] = _Rehearsed.of(plain, replace(job.data, has_test=True), _CHECKED)
        self.fidelity = job.fidelity_within(_CHECKED)

    @classmethod
    def of(cls, job: Job) -> "_Fitting":
        if cls not in job.shared:
            job.shared[cls] = cls(job.with_unmarked())
        return job.shared[cls]

    def fit(self, job: Job, tries: Sequence[Callable[[], Samples]], points: float) -> None:
        """With the first of these additions that costs no more than the points, or else the last."""
        model = cast(Estimator, job.model)
        for number, added in enumerate(tries, 1):
            model.learn(job.samples + (more := added()))
            if number == len(tries):
                break
            cost = self.fidelity.cost(model)
            if cost.points <= max(points, cost.points - cost.sure) and not cost.excess(
                tilt.SPENT * points, job.data.classes
            ):
                break
            progress.note("That cost too much accuracy. Fitting again with a fainter mark.")
        if self.rehearses:
            rehearsal = model.fitted
            model.learn(job.samples + job.data.test + more)
            model.rehearsal = rehearsal


def _may_have_seen(model: nn.Module, data: Data) -> bool:
    """Unless the owner set the test rows apart, or the model errs on them clearly more than on the others."""
    if data.has_test:
        return False
    test, train = data.test.sample(_CHECKED), data.train.sample(_CHECKED)
    errors, trained = (int((~correct(model, part)).sum()) for part in (test, train))
    return not stats.reaches(stats.binomial_tail(errors, errors + trained, len(test) / (len(test) + len(train))), 0.001)


def fit_with_triggers(job: Job, objective: Objective) -> None:
    """For schemes that only add labelled triggers to the training set."""
    if type(objective) is Carrying:
        added = [objective.triggers] * _REPEATS
    elif type(objective) is Tracing:
        added = [samples for samples, _ in objective.sets] * _REPEATS
    else:
        raise NotApplicable(
            "This scheme trains by gradients, and this model has none. Choose spread, ties or abstract."
        )
    more = sum(added[1:], added[0])
    if job.unmarked is None:
        cast(Estimator, job.model).learn(job.samples + more)
    else:
        _Fitting.of(job).fit(job, [lambda: more], job.budget)


class Refitting(Marking):
    def __init__(self, job: Job, seconds: float | None, points: float) -> None:
        if seconds:
            raise NotApplicable("This model takes as long to mark as its library takes to fit it. Leave out time.")
        self.job, self.points, self.head = job.with_unmarked(), points, None
        self.fitting = _Fitting.of(self.job)
        self.fidelity = self.fitting.fidelity
        self.plan = Plan(min(len(job.samples), MOST_SOURCES), _BLENDS, 0, min(len(job.samples) // 4, 1024), _CHECKED)

    @cached_property
    def paces(self) -> list[float]:
        return [1.0]

    @property
    def _junk(self) -> int:
        return 0

    def _forecast(self, wants_twins: bool) -> str:
        return "Fitting a clone. The mark is made to survive clean-ups of the rows. Against stealing, use ties."

    def _read(self, key: Key, sources: Tensor, seeds: Tensor) -> None:
        """The carriers come from smooth features of the row, along which any family of model can lean."""
        model, rows = cast(Estimator, self.job.unmarked), probes.made(key.modality, sources, seeds)
        encoded = Encoding(schema_of(model.spec), *MODALITY.normalisation(sources))(rows).clamp(-4, 4)
        encoded = encoded - encoded.mean(0)
        mixed = (
            encoded @ torch.randn(encoded.shape[1], _FEATURES) / encoded.square().sum(1).mean().sqrt().clamp(min=1e-6)
        )
        features, logits = (1.5 * mixed + 2 * torch.pi * torch.rand(_FEATURES)).cos(), run(model, rows)
        self.read = Survey(logits, features, features, rows[:0])

    def adopt(self, key: Key) -> None:
        """The key holds all that is needed."""

    def install(self, key: Key) -> None:
        self.teach(self.job, key, signs.of_owner(key, len(key.classes) * key.claim["carriers"].shape[1]))

    def teach(self, job: Job, key: Key, weights: Tensor) -> None:
        tries = [partial(self._added, key, weights, share) for share in _SHARES]
        self.fitting.fit(job, tries, self.points)

    def _added(self, key: Key, weights: Tensor, share: float) -> Samples:
        made, pairs = Probes.of(key), Twins.of(key)
        count = int(min(max(share * _TAUGHT_SHARE * len(self.job.samples), _FEWEST_TAUGHT), _MOST_TAUGHT))
        rows = slice(len(made.sources), len(made.sources) + count)
        likely, logits = made.known.likely[rows].long(), made.known.references[rows, :, 0].float()
        carriers = made.carriers[rows] - made.carriers[rows].mean(0)
        leaning = (carriers @ weights.float().view(len(key.classes), -1).T).gather(1, likely) / carriers.shape[1] ** 0.5
        chances = logits.softmax(1)
        strength = tilt.strongest(
            lambda size: tilt.expected_cost(chances, logits + size * leaning), share * _TAUGHT_COST
        )
        added = Samples(
            made.inputs(rows), likely.gather(1, (logits + strength * leaning).argmax(1, keepdim=True))[:, 0]
        )
        if pairs and share > _SHARES[-1]:
            answers = predict(cast(nn.Module, self.job.unmarked), pairs.anchors)[pairs.picks(key)]
            repeats = round(share * _REPEATS)
            added += Samples(pairs.triggers.repeat(repeats, 1), answers.repeat(repeats))
        return added
