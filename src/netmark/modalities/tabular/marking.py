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
from netmark.modalities.tabular import trees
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
from netmark.training.tuning import varied_copies

_BLENDS, _MOST_TAUGHT, _FEWEST_TAUGHT = 6000, 3000, 250
_TAUGHT_SHARE = 0.1  # of the owner's rows
_TAUGHT_COST = 15.0  # points, expected on the taught probes alone
_TRIES = (1, 1), (0.5, 1), (0.5, 0), (0.2, 0.5), (0, 0.5)
"""The share of the taught probes, and that of the twins' repeats."""
_REPEATS = 4  # of a trigger, so that nearly every tree of a forest meets it
_ENOUGH = 0.85  # of the rows that the model was fitted on
_FEATURES = 256
_CHECKED, _PLENTY = 5000, 2000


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
        self.data, self.owners, self.plain = job.data, job.unmarked, cast(Estimator, copy.deepcopy(job.unmarked))
        self.rehearses = _may_have_seen(job.unmarked, job.data)
        if self.rehearses:
            progress.note("The model may know all these rows, so the cost is measured on clones that lack a fifth")
            self.plain.learn(job.data.train)
            job.shared[job.unmarked] = _Rehearsed.of(self.plain, replace(job.data, has_test=True), _CHECKED)
        self.fidelity = job.fidelity_within(_CHECKED)

    @classmethod
    def of(cls, job: Job) -> "_Fitting":
        if cls not in job.shared:
            job.shared[cls] = cls(job.with_unmarked())
        return job.shared[cls]

    def fit(self, job: Job, tries: Sequence[Callable[[], Samples]], points: float) -> None:
        """With the first of these additions that costs no more than the points."""
        model, losses = cast(Estimator, job.model), []
        for number, added in enumerate(tries):
            if number:
                progress.note("That cost too much accuracy. Fitting again with a fainter mark, which survives less.")
            model.learn(job.samples + (more := added()))
            if not number:
                self._require_all_rows(job, len(job.samples) + len(more))
            cost = self.fidelity.cost(model)
            lost = cost.points if len(job.data.test) >= _PLENTY else self._estimated(model) - self._unmarked
            if lost <= tilt.SPENT * points and not cost.excess(points, job.data.classes):
                break
            losses.append(max(lost, cost.points))
        else:
            raise NetmarkError(
                f"The cheapest mark would cost this model about {min(losses):.1f} points, or one class "
                f"too many, for a budget of {points:g}. Nothing was saved. Raise the budget, or choose ties."
            )
        if self.rehearses:
            rehearsal = model.fitted
            model.learn(job.samples + job.data.test + more)
            model.rehearsal = rehearsal

    def _require_all_rows(self, job: Job, count: int) -> None:
        """A clone of fewer rows is a worse model, and those same rows cannot show it."""
        theirs, ours = (trees.size(cast(Estimator, each).handed_back()) for each in (self.owners, job.model))
        given = len(job.samples) + self.rehearses * len(job.data.test)
        if ours and (fitted := count * theirs / ours) * _ENOUGH > given:
            raise NetmarkError(
                f"The model was fitted on about {fitted:,.0f} rows, and its clone would get {given:,}. "
                "Give all the rows that it was fitted on, or choose ties."
            )

    def _estimated(self, model: nn.Module) -> float:
        """A few test rows cannot show the loss of a point. Varied copies can, by their labels and by their chances."""
        copies, chances = self._copies
        logits = run(model, copies)
        wrong = 100 * float((logits.argmax(1) != copies.labels).float().mean())
        return (wrong + tilt.expected_cost(chances, logits)) / 2

    @cached_property
    def _copies(self) -> tuple[Samples, Tensor]:
        copies = varied_copies(self.data.test[torch.arange(_CHECKED) % len(self.data.test)])
        return copies, (self.fidelity.scale * run(self.plain, copies)).softmax(1)

    @cached_property
    def _unmarked(self) -> float:
        """Any refit strays from those chances. One on nearly the same rows shows how far, at no real loss."""
        (again := copy.deepcopy(self.plain)).learn(self.data.train.sample(round(0.99 * len(self.data.train)) - 1))
        return self._estimated(again)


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
        tries = [partial(self._added, key, weights, *shares) for shares in _TRIES]
        self.fitting.fit(job, tries, self.points)

    def _added(self, key: Key, weights: Tensor, share: float, twins: float) -> Samples:
        count = round(share * min(max(_TAUGHT_SHARE * len(self.job.samples), _FEWEST_TAUGHT), _MOST_TAUGHT))
        added = _tilted(Probes.of(key), weights, count) if count else self.job.samples[:0]
        if (pairs := Twins.of(key)) and twins:
            answers = predict(cast(nn.Module, self.job.unmarked), pairs.anchors)[pairs.picks(key)]
            repeats = round(twins * _REPEATS)
            added += Samples(pairs.triggers.repeat(repeats, 1), answers.repeat(repeats))
        return added


def _tilted(made: Probes, weights: Tensor, count: int) -> Samples:
    """The hardest blends, as the unmarked model would answer them if it had this tilt."""
    rows = slice(len(made.sources), len(made.sources) + count)
    likely, logits = made.known.likely[rows].long(), made.known.references[rows, :, 0].float()
    carriers, chances = made.carriers[rows] - made.carriers[rows].mean(0), logits.softmax(1)
    leaning = (carriers @ weights.float().view(made.classes, -1).T).gather(1, likely) / carriers.shape[1] ** 0.5
    strength = tilt.strongest(lambda size: tilt.expected_cost(chances, logits + size * leaning), _TAUGHT_COST)
    return Samples(made.inputs(rows), likely.gather(1, (logits + strength * leaning).argmax(1, keepdim=True))[:, 0])
