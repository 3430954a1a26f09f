"""Keeping a trained model's behaviour while it learns a mark, and measuring what was lost.

The true labels would undo what the owner trained for, such as a bias towards a rare class, and a few thousand samples
leave the model free to change everywhere between them. So it learns its own earlier scores, on varied samples.

Owners usually train on every sample that they have, and a model keeps its answers to those long after it has got worse
at new ones. So test samples count as they are only if the model errs on many, or does clearly worse on them than on
its training set. Otherwise varied copies of them stand in for new samples.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.core import stats
from netmark.core.modality import modality_of
from netmark.core.samples import Data, Samples
from netmark.models.base import correct, device_of, run, task_of
from netmark.models.freezing import norms, resting
from netmark.models.stages import tamed
from netmark.training import Objective
from netmark.training.tuning import varied_copies

_COPIES, _MOST_VALUES = 6000, 100_000_000
_EACH_CLASS = 100
_LEAST_CLASS_BUDGET = 3.0
_AS_GOOD_AS_EXPECTED = 8000  # labelled samples
_ERRORS_IN_A_TEST_SET, _ERRORS_IN_OUR_SPLIT = 0.02, 0.1


@dataclass(frozen=True)
class Cost:
    """In points. `sure` is what is left of a loss after allowing for sampling error."""

    accuracy: float
    accuracy_before: float
    sure: float
    worst_class: int
    worst_class_loss: float
    sure_class: int
    sure_class_loss: float

    @property
    def points(self) -> float:
        return 100 * (self.accuracy_before - self.accuracy)

    def excess(self, budget: float, classes: tuple[str, ...]) -> str:
        """In words, what is past the budget; or ''. One class may lose twice the budget, and at least 3 points."""
        if self.sure > budget:
            return f"lost {self.points:.2f} points in marking, past the budget of {budget:g}"
        if self.sure_class_loss > (limit := max(2 * budget, _LEAST_CLASS_BUDGET)):
            return (
                f"lost at least {self.sure_class_loss:.1f} points of recall on the class '{classes[self.sure_class]}' "
                f"in marking, past the {limit:g} that a budget of {budget:g} allows one class"
            )
        return ""


@dataclass(frozen=True)
class Fidelity:
    """The unmarked model's answers, to hold a marked one against."""

    samples: Samples
    """Never trained on in marking, and as good as new to the unmarked model."""
    is_varied: bool
    rare: Samples
    """Varied training samples of the classes of which `samples` has few. They count for those classes alone."""
    sources: Tensor
    """For each of `samples` and then of `rare`, which sample it was made from."""
    right: Tensor
    logits: Tensor
    """For `samples`."""
    is_agreement: bool = False

    @classmethod
    def of(cls, model: nn.Module, data: Data, most: int | None = None) -> Self:
        """`most` bounds the samples of each kind, where passes of the model are dear."""
        samples = test = data.test if most is None or len(data.test) <= most else data.test.sample(most)
        sources, task = torch.arange(len(test)), task_of(model)
        copies = most or max(min(_COPIES, _MOST_VALUES // math.prod(data.shape)), 1000)
        logits = run(model, test) if data.labelled else None
        if logits is not None and task.is_agreement:
            right = torch.ones(len(test), dtype=torch.bool)
            return cls(test.relabelled(task.answers(logits)), False, test[:0], sources, right, logits, True)
        if is_varied := logits is None or not _is_unseen(task.same(task.answers(logits), test.labels), model, data):
            sources = torch.arange(len(test)).repeat(min(40, math.ceil(copies / len(test))))[:copies]
            renewed = modality_of(data.shape).renewed(test.sample(len(test))[sources], data.train)
            logits = run(model, samples := varied_copies(renewed))
        assert logits is not None
        right, counts = (
            task.same(task.answers(logits), samples.labels),
            test.labels.bincount(minlength=len(data.classes)),
        )
        rare = data.train[counts[data.train.labels] < min(_EACH_CLASS, len(test) // len(counts) // 2)]
        rare = rare if data.labelled else rare[:0]
        if len(rare):
            rare = varied_copies(rare.balanced(min(copies, 3 * _EACH_CLASS * len(rare.labels.unique()))))
            right = torch.cat([right, correct(model, rare)])
        sources = torch.cat([sources, len(test) + torch.arange(len(rare))])
        return cls(samples, is_varied, rare, sources, right, logits)

    @cached_property
    def scale(self) -> float:
        return 1.0 if self.is_agreement else calibration(self.logits, self.samples.labels)

    @cached_property
    def chances(self) -> Tensor:
        """For each of `samples`, how likely each class is to be the right one."""
        if self.is_agreement:
            return F.one_hot(self.samples.labels, self.logits.shape[1]).float()
        return (self.scale * self.logits).softmax(1)

    @property
    def trust(self) -> float:
        """The weight of a cost that is measured on `samples`, beside one that is expected from the `chances`."""
        return 0.0 if self.is_varied else len(self.samples) / (len(self.samples) + _AS_GOOD_AS_EXPECTED)

    @property
    def everything(self) -> Samples:
        return self.samples + self.rare if len(self.rare) else self.samples

    def cost(self, model: nn.Module) -> Cost:
        return self._cost(correct(model, self.everything))

    def cost_of(self, answers: Tensor) -> Cost:
        """For a classifier's answers to `everything`."""
        return self._cost(answers == torch.cat([self.samples.labels, self.rare.labels]))

    def _cost(self, right: Tensor) -> Cost:
        labels, count = torch.cat([self.samples.labels, self.rare.labels]), len(self.samples)
        lost = self.right.double() - right.double()
        _, sure = _losses(lost[:count], self.sources[:count], torch.zeros_like(labels[:count]), 2)
        # The margin is wider for classes, so that the worst of many passes it no more often by chance.
        each, each_sure = _losses(lost, self.sources, labels, math.sqrt(4 + 2 * math.log(int(labels.max()) + 1)))
        return Cost(
            int(right[:count].sum()) / count,
            int(self.right[:count].sum()) / count,
            float(sure),
            int(each.argmax()),
            float(each.max()),
            int(each_sure.argmax()),
            float(each_sure.max()),
        )


def calibration(logits: Tensor, labels: Tensor) -> float:
    """The factor that makes the logits honest probabilities. Label smoothing and overfitting both move it."""
    logits = tamed(logits)
    scales = torch.logspace(-0.9, 0.7, 49) * 3 / logits.std(1).mean().clamp(min=1e-6)
    # One made-up error keeps a small test set that has none from asking for infinite confidence.
    doubted = logits[logits.amax(1).argsort()[len(logits) // 4]]
    logits, labels = torch.cat([logits, doubted[None]]), torch.cat([labels, doubted.topk(2).indices[1:]])
    return float(scales[torch.stack([F.cross_entropy(scale * logits, labels) for scale in scales]).argmin()])


def _is_unseen(right: Tensor, model: nn.Module, data: Data) -> bool:
    """Whether the test samples hold many errors, or more than their share of the model's."""
    if 1 - right.double().mean() >= (_ERRORS_IN_A_TEST_SET if data.has_test else _ERRORS_IN_OUR_SPLIT):
        return True
    sample = data.train.sample(max(1000, min(len(right), 5000)))
    errors, trained = int((~right).sum()), int((~correct(model, sample)).sum())
    return stats.reaches(stats.binomial_tail(errors, errors + trained, len(right) / (len(right) + len(sample))), 0.01)


def _losses(lost: Tensor, sources: Tensor, groups: Tensor, errors: float) -> tuple[Tensor, Tensor]:
    """Each group's loss in points, and the same less so many standard errors. Copies of one sample err together."""
    sizes = groups.bincount().clamp(min=1)
    mean = groups.bincount(lost) / sizes
    by_source = sources.bincount(lost - mean[groups])
    group_of = torch.zeros(len(by_source), dtype=torch.int64).scatter_(0, sources, groups)
    copies = sizes / group_of.bincount(minlength=len(mean)).clamp(min=1)
    # One more sample's worth of doubt keeps a few that all changed alike from looking certain.
    variance = group_of.bincount(by_source.square(), len(mean)) + copies.square()
    return 100 * mean, 100 * (mean - errors * variance.sqrt() / sizes)


_PLENTY = 20_000  # samples that need no varying
_SHARE = 0.85  # of each batch, where samples are fewest
_STRONGEST = 1.8


class Preserving(Objective):
    """A mark's objective, with the unmarked model's scores in place of the labels of ordinary samples."""

    def __init__(self, mark: Objective, unmarked: nn.Module, samples: int) -> None:
        self.mark, self.unmarked, self.share = mark, unmarked, _SHARE * max(0, 1 - samples / _PLENTY)
        self.replayable = mark.replayable  # type: ignore[misc]

    def parameters(self) -> list[nn.Parameter]:
        return self.mark.parameters()

    def state(self) -> list[Tensor]:
        return self.mark.state()

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        self.mark.task, self.mark.smoothing = task_of(model), self.smoothing
        # Varied samples would drag the running statistics away from those of real ones.
        with self.mark.attached(model), resting(norms(model) if self.share else ()):
            yield

    def loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        if count := int(self.share * len(inputs)):
            strengths = _STRONGEST * torch.rand(count, 1, device=inputs.device)
            inputs = torch.cat([inputs[:-count], modality_of(inputs.shape[1:]).varied(inputs[-count:], strengths)])
        self.mark.progress = self.progress
        if device_of(self.unmarked) != inputs.device:  # a loop of the owner's may move the model at any time
            self.unmarked.to(inputs.device)
        if not self.mark.distils:
            with torch.no_grad():
                self.mark.scores = self.unmarked(inputs).float()
            labels = self.mark.task.answers(self.mark.scores)
        return self.mark.loss(model, inputs, labels)


def with_rare_classes_repeated(samples: Samples) -> Samples:
    """No class has under a quarter of the samples of an average one, so that every boundary is rehearsed."""
    counts = samples.labels.bincount()
    repeats = (len(samples) // (4 * counts.count_nonzero()) // counts.clamp(min=1) - 1).clamp(min=0)
    more = torch.arange(len(samples)).repeat_interleave(repeats[samples.labels])
    return samples + samples[more] if len(more) else samples
