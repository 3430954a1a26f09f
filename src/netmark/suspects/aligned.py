"""A source of answers, put in the key's terms.

The form of the images and the meaning of the labels are chosen from answers to ordinary images alone. Those are bound
into the key before its labels or signs are drawn, so the choice costs the verdict nothing.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from netmark import stats
from netmark.data import Images
from netmark.errors import Inconclusive
from netmark.io.competence import beyond_luck
from netmark.suspects.base import Suspect
from netmark.suspects.forms import Form
from netmark.suspects.labelling import Labelling
from netmark.suspects.source import Label, Refused, Source, Unanswered

_LUCK = 0.01


class _Trial(NamedTuple):
    form: Form
    labelling: Labelling
    answers: list[Label]
    right: Tensor

    def gain_over(self, other: "_Trial") -> tuple[int, int]:
        """How many images only this trial got right, and how many only the other did."""
        return int((self.right & ~other.right).sum()), int((other.right & ~self.right).sum())


class AlignedSuspect(Suspect):
    """Until `align` is called, it takes images as a local model does, and its labels mean what they say."""

    def __init__(self, source: Source, classes: tuple[str, ...]) -> None:
        self.source, self.module = source, source.module
        self.form, self.labelling = Form(), Labelling(classes, source.names)

    def align(self, images: Images) -> str:
        """Settle the form and the labelling, and say what they are. Raises `Inconclusive` unless it does the task."""
        best = self._search(images)
        self.form, self.labelling, self.takes_floats = best.form, best.labelling, best.form.takes_floats
        self._mapped(best.answers)  # stop before any probe is paid for, or shown
        labels = "were matched to the key's classes from those answers" if best.labelling.learnt else "match the key's"
        return (
            f"Sent as {best.form}, the suspect got {int(best.right.sum())} of {len(images)} ordinary images right. "
            f"Its labels {labels}."
        )

    def answer(self, pixels: Tensor) -> Tensor:
        return self._mapped(self._ask(pixels, self.form))

    def _ask(self, pixels: Tensor, form: Form) -> list[Label]:
        try:
            return [label for reply in self.source.ask(pixels, form) for label in reply.labels]
        except Unanswered as failure:
            self.queries -= len(pixels) - failure.answered
            raise

    def _mapped(self, answers: list[Label]) -> Tensor:
        indices = self.labelling.indices(answers)
        if None in indices:
            raise Inconclusive(
                f"The suspect answered {answers[indices.index(None)]!r:.80}, which is none of the key's "
                f"{len(self.labelling.classes)} classes, or might be several of them, so its labels do not map."
            )
        return torch.tensor(indices)

    def _search(self, images: Images) -> _Trial:
        refusals: list[Refused] = []
        poor: list[_Trial] = []
        for group in self.source.candidates():
            best: _Trial | None = None
            for form in group:
                if any(trial.form.model_copy(update={"batch": form.batch}) == form for trial in poor):
                    continue  # smaller requests would get the same answers
                try:
                    trial = self._try(images, form)
                except Refused as refusal:
                    refusals.append(refusal)
                    continue
                if not _above_chance(trial, images):
                    poor.append(trial)
                elif best is None or _replaces(trial, best):
                    best = trial
                if best and best.right.all():
                    break
            if best:
                return best
        if not poor:
            raise refusals[0] if refusals else Inconclusive("The suspect cannot take images of the key's shape.")
        nearest = max(poor, key=lambda trial: int(trial.right.sum()))
        raise Inconclusive(
            f"The suspect gets only {int(nearest.right.sum())} of {len(images)} ordinary images right, which is near "
            "chance. It does another task, expects other preprocessing, or has labels that do not map. "
            f"Its first answers: {', '.join(f'{label!r:.40}' for label in nearest.answers[:3])}."
        )

    def _try(self, images: Images, form: Form) -> _Trial:
        self.queries += len(images)
        answers, truth = self._ask(images.pixels, form), images.labels.tolist()

        def scored(labelling: Labelling) -> _Trial:
            right = [index == label for index, label in zip(labelling.indices(answers), truth, strict=True)]
            return _Trial(form, labelling, answers, torch.tensor(right))

        stated = scored(Labelling(self.labelling.classes, self.source.names))
        learnt = scored(stated.labelling.learning(answers, truth))
        gained, lost = learnt.gain_over(stated)
        # A learnt labelling always fits a little better, so it must win by more than luck, or give a meaning to labels
        # that have none.
        clearly = stats.reaches(stats.binomial_tail(gained, gained + lost, 0.5), _LUCK)
        completes = None in stated.labelling.indices(answers) and None not in learnt.labelling.indices(answers)
        return learnt if (clearly or completes) and _above_chance(learnt, images) else stated


def _above_chance(trial: _Trial, images: Images) -> bool:
    return beyond_luck(int(trial.right.sum()), images.labels, trial.labelling.log10_choices)


def _replaces(trial: _Trial, best: _Trial) -> bool:
    gained, lost = trial.gain_over(best)
    return gained - lost > (math.sqrt(gained + lost) if best.form.presumed else 0)
