"""An oracle, put in the key's terms.

The form of the inputs and the meaning of the labels are chosen from answers to ordinary inputs and their variants
alone. Those are bound into the key before its labels or signs are drawn, so the choice costs the verdict nothing.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import compress, cycle, filterfalse, islice
from typing import NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from netmark.core import stats
from netmark.core.errors import Inconclusive
from netmark.core.key import Key
from netmark.core.modality import modality_of
from netmark.core.samples import Samples, floats
from netmark.core.suspect import DECLINED, Suspect
from netmark.models.pairing import beyond_luck
from netmark.verification.suspects.forms import Candidates, Form, forms_of
from netmark.verification.suspects.labelling import Grades, Labelling, graded
from netmark.verification.suspects.oracle import Answer, Faltered, Label, Oracle, Refused, Unanswered
from netmark.verification.suspects.reading import Ask, reading, reads_vectors

_GLANCE, _STEP = 16, 60
_WORSE, _BETTER, _REORDERED, _CLEARLY = -1.5, 1.5, 2.5, 3.0  # in standard errors of the difference between two forms
_SPACING, _MOST, _WINDOW, _LUCK = 12, 12, 8, 1e-4


class Alignment(NamedTuple):
    form: Form
    grades: Grades


class OtherTask(Inconclusive):
    """The suspect answers, but not with the key's classes."""

    def __init__(self, message: str, likeliest: Alignment) -> None:
        super().__init__(message)
        self.likeliest = likeliest


class AlignedSuspect(Suspect):
    """Until `align` is called, it takes inputs as a local model does, and its labels mean what they say."""

    def __init__(self, oracle: Oracle, classes: tuple[str, ...]) -> None:
        self.oracle, self.module = oracle, oracle.module
        self.form, self.labelling = Form(), Labelling(classes, oracle.names)
        self._canaries: Canaries | None = None
        self._kinds: dict[Label, int] = {}
        self._ask: Ask = self._counted

    def read_as(self, key: Key) -> None:
        """For the key of a backbone or a multi-label model."""
        if reads_vectors(key):
            self.oracle.wants_vectors, self._ask = True, reading(self._counted, key)

    def align(self, samples: Samples, unaltered: bool = False) -> str:
        """Settle the form and the labelling, and say what they are. Raises `Inconclusive` unless it does the task.

        With `unaltered` it is shown no variants of the samples, and no other form once it gets them all right.
        """
        oracle, noun = self.oracle, modality_of(samples.shape).noun
        search = FormSearch(self._ask, samples, Labelling(self.labelling.classes, oracle.names), unaltered)
        try:
            best = (search.as_in_format_1 if oracle.first_format else search.best)(oracle.candidates)
        except OtherTask as other:
            self.form, self.labelling = other.likeliest.form, other.likeliest.grades.labelling
            raise
        self.form, self.labelling, self.takes_floats = best.form, best.grades.labelling, best.form.takes_floats
        self.groups = self.labelling.groups if self.labelling.joined else None
        self._canaries = None if oracle.steady else Canaries(self._ask, oracle, samples, best)
        return (
            f"Sent as {best.form}, the suspect got {int(best.grades.right.sum())} of {len(samples)} ordinary "
            f"{noun} right. {self.labelling}"
        )

    def labels(self, inputs: Tensor) -> Tensor:
        return self.answer(inputs)  # which counts the ordinary inputs among them too

    def answer(self, inputs: Tensor) -> Tensor:
        return self.scored(inputs)[0]

    def scored(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        answers = self._answers(inputs)
        labels = [answer.label for answer in answers]
        if self.oracle.first_format:
            _require_mapped(self.labelling, labels)
        leads = [math.nan if answer.lead is None else answer.lead for answer in answers]
        classes = self.labelling.answers(labels)
        unknown = Counter(compress(labels, (classes == DECLINED).tolist()))
        self.foreign += sum(count for label, count in unknown.items() if not self.labelling.declines(label))
        return classes, torch.tensor(leads)

    def kinds(self, inputs: Tensor) -> Tensor:
        labels = (self.labelling.plain(answer.label) for answer in self._answers(inputs))
        return torch.tensor([self._kinds.setdefault(label, len(self._kinds)) for label in labels], dtype=torch.int64)

    def _answers(self, inputs: Tensor) -> list[Answer]:
        return self._canaries.among(inputs) if self._canaries and len(inputs) else self._ask(inputs, self.form)

    def _counted(self, inputs: Tensor, form: Form) -> list[Answer]:
        self.queries += len(inputs)
        try:
            return [answer for reply in self.oracle.ask(inputs, form) for answer in reply.answers]
        except Unanswered as failure:
            self.queries -= len(inputs) - failure.answered
            raise


class Canaries:
    """Ordinary inputs among the probes, which show that the suspect still does its task."""

    def __init__(self, ask: Ask, oracle: Oracle, samples: Samples, alignment: Alignment) -> None:
        self.ask, self.oracle, self.samples, self.alignment = ask, oracle, samples, alignment
        grades = alignment.grades
        known: dict[int, list[int]] = {}
        for place in grades.right.nonzero()[:, 0].tolist():
            known.setdefault(int(grades.wanted[place]), []).append(place)
        # Inputs that it got right, from each of its classes in turn, so that no constant answer can pass.
        self._turns = map(next, cycle([cycle(places) for places in known.values()]))
        self._slips = (int((~grades.right & (grades.wanted >= 0)).sum()) + 2) / (len(samples) + 2)
        self._seen: list[tuple[Label, bool]] = []

    def among(self, inputs: Tensor) -> list[Answer]:
        """The answers to these probes. The ordinary inputs' places depend on the count alone, and one comes last."""
        count = min(_MOST, math.ceil(len(inputs) / _SPACING))
        ordinary = torch.zeros(len(inputs) + count, dtype=torch.bool)
        ordinary[torch.arange(1, count + 1) * len(ordinary) // count - 1] = True
        answers = self._mixed(inputs, ordinary)
        labels = [answer.label for answer in answers]
        if not self._seen[-1][1] or labels[-4:] == 4 * labels[-1:]:
            self._mixed(inputs[:0], torch.ones(_WINDOW, dtype=torch.bool))
        return [answer for answer, skipped in zip(answers, ordinary.tolist(), strict=True) if not skipped]

    def _mixed(self, probes: Tensor, ordinary: Tensor) -> list[Answer]:
        known = self.samples[torch.tensor([*islice(self._turns, int(ordinary.sum()))])]
        inputs = probes.new_empty(len(ordinary), *probes.shape[1:])
        inputs[~ordinary] = probes
        inputs[ordinary] = floats(known.inputs) if probes.is_floating_point() else known.inputs
        answers = self.ask(inputs, self.alignment.form)
        given = [answers[place].label for place in ordinary.nonzero()[:, 0].tolist()]
        grades = Grades(self.alignment.grades.labelling, given, known.labels)
        for seen in zip(given, grades.right.tolist(), strict=True):
            self._seen.append(seen)
            recent = self._seen[-_WINDOW:]
            wrong = [label for label, right in recent if not right]
            stuck = len(recent) == _WINDOW and len({label for label, _ in recent}) == 1
            if stuck or stats.reaches(stats.binomial_tail(len(wrong), len(recent), min(1, self._slips)), _LUCK):
                self._give_up(wrong or [seen[0]])
        return answers

    def _give_up(self, wrong: list[Label]) -> NoReturn:
        self.oracle.forget(set(wrong) if len(set(wrong)) == 1 else None)
        raise Inconclusive(
            f"The suspect stopped doing its task during the test: it answered {wrong[-1]!r:.80} to ordinary "
            f"{modality_of(self.samples.shape).noun} that it had got right. A quota may have run out. "
            "Run this again once it works."
        )


class FormSearch:
    """Tries forms until one works, and then lets the others of its group challenge it."""

    def __init__(self, ask: Ask, samples: Samples, labelling: Labelling, unaltered: bool) -> None:
        self.ask, self.samples, self.labelling, self.unaltered = ask, samples, labelling, unaltered
        self._variants = cache(partial(forms_of(modality_of(samples.shape))().harder, samples))
        self._answers: dict[tuple[Form, bool | None], list[Answer]] = {}
        self._refusals: dict[Form, Refused] = {}
        self._turns: dict[Form, int] = {}
        self._poor: dict[Form, Grades] = {}

    def best(self, candidates: Candidates) -> Alignment:
        best = self._first(candidates)
        if best and (faltered := [form for form, why in self._refusals.items() if isinstance(why, Faltered)]):
            for form in faltered:  # the server is up now, and may not have been then
                del self._refusals[form]
            best = self._first(candidates)
        if best:
            return best
        raise self._none_works()

    def as_in_format_1(self, candidates: Candidates) -> Alignment:
        """Evidence of that format rechecks only while this asks exactly what was asked then."""
        labelling = self.labelling
        stated = replace(labelling, names=labelling.names if labelling.names_all else None, refusals=frozenset())
        for group in candidates:
            best: Alignment | None = None
            for form in filterfalse(self._is_poor, group):
                try:
                    labels = [answer.label for answer in self.ask(self.samples.inputs, form)]
                except Refused as refusal:
                    self._refusals.setdefault(form, refusal)
                    continue
                alignment = Alignment(form, _paired(stated, labels, self.samples))
                if not _above_chance(alignment.grades):
                    self._poor[form] = alignment.grades
                elif best is None or _replaces(alignment, best):
                    best = alignment
                if best and best.grades.right.all():
                    break
            if best:
                _require_mapped(best.grades.labelling, best.grades.labels)
                return best
        raise self._none_works()

    def _none_works(self) -> Inconclusive:
        noun = modality_of(self.samples.shape).noun
        if not self._poor:
            return [*self._refusals.values(), Inconclusive(f"The suspect cannot take {noun} of the key's shape.")][0]
        nearest = max(self._poor.values(), key=lambda grades: int(grades.right.sum()))
        # Inputs on a wrong scale nearly all get one answer.
        variety = {form: len({*map(each.labelling.plain, each.labels)}) for form, each in self._poor.items()}
        form = max(variety, key=lambda form: (form.presumed and variety[form] > 1, variety[form]))
        return OtherTask(
            f"The suspect gets only {int(nearest.right.sum())} of {len(nearest.right)} ordinary {noun} right, which is "
            "near chance. It does another task, expects other preprocessing, or has labels that do not map. "
            f"Its first answers: {', '.join(f'{label!r:.40}' for label in nearest.labels[:3])}.",
            Alignment(form, self._poor[form]),
        )

    def _first(self, candidates: Candidates) -> Alignment | None:
        for group in candidates:
            best, waiting = None, [*group]
            while form := _next(waiting, best):
                waiting.remove(form)
                if self._is_futile(form, group[0]):
                    continue
                try:
                    best = self._winner(best, form) if best else self._tried(form)
                except Refused as refusal:
                    self._refusals[form] = refusal
                if best and self.unaltered and best.grades.right.all():
                    break
            if best:
                return best
        return None

    def _is_futile(self, form: Form, first: Form) -> bool:
        """Whether what came of another form already tells what would come of this one."""
        refused = form in self._refusals or (first in self._refusals and form.wire == first.wire)
        return refused or self._is_poor(form)

    def _is_poor(self, form: Form) -> bool:
        return any(poor.but(batch=form.batch) == form for poor in self._poor)

    def _tried(self, form: Form) -> Alignment | None:
        answers = self._asked(form, self.samples.inputs)
        turn = self._turns.setdefault(form, len(self._turns) + 1)
        grades = graded(self.labelling, [answer.label for answer in answers], self.samples.labels, turn)
        if not grades.competent(turn):
            self._poor[form] = grades
            return None
        return Alignment(form, grades)

    def _winner(self, holder: Alignment, form: Form) -> Alignment:
        """The holder, unless the other form does better. Asking stops as soon as that is settled."""
        count, grades, twins = len(self.samples), holder.grades, _twins(form, holder.form)
        usual = _CLEARLY if holder.form.presumed else _BETTER
        needed = form.handicap(self.samples.inputs) * _REORDERED if twins else usual
        if needed == math.inf:
            return holder
        sound = not grades.labelling.joined and 4 * grades.right.sum() >= 3 * count
        if sound and self._lead(Alignment(form, grades), holder, min(_GLANCE, count)) <= _WORSE:
            return holder
        if not (rival := self._tried(form)):
            return holder
        lead, least, more = self._lead(rival, holder, count), _WORSE, 0
        while least < lead < _CLEARLY and not self.unaltered and more < len(self._variants(twins)):
            least, more = needed - _REORDERED, more + _STEP
            lead = self._lead(rival, holder, count + more)
        return rival if lead >= needed else holder

    def _lead(self, rival: Alignment, holder: Alignment, count: int) -> float:
        """How much better the rival does on `count` samples, ordinary ones first, in standard errors."""
        twins, samples, more = _twins(rival.form, holder.form), self.samples[:count], count - len(self.samples)
        answers = [self._asked(alignment.form, samples.inputs) for alignment in (rival, holder)]
        if more > 0:
            variants = self._variants(twins)[:more]
            for given, alignment in zip(answers, (rival, holder), strict=True):
                given += self._asked(alignment.form, variants.inputs, twins)
        truth = torch.cat([samples.labels, variants.labels]) if more > 0 else samples.labels
        grades = [
            Grades(alignment.grades.labelling, [answer.label for answer in given], truth)
            for alignment, given in zip((rival, holder), answers, strict=True)
        ]
        # Larger inputs make a model surer, so it declines less. That is no merit, unless it declined most samples.
        fair = torch.ones(len(truth), dtype=torch.bool)
        for alignment, each in zip((rival, holder), grades, strict=True):
            if not twins and alignment.grades.declined.double().mean() <= 0.5:
                fair &= ~each.declined
        merits = [each.worth[fair] for each in grades]
        leads = torch.tensor([[math.nan if each.lead is None else each.lead for each in given] for given in answers])
        leads = leads.double().masked_fill(torch.stack([each.declined for each in grades]), 0)
        if leads.isfinite().all() and grades[0].labelling.joined == grades[1].labelling.joined:
            signed = [torch.where(each.right, lead, -lead)[fair] for each, lead in zip(grades, leads, strict=True)]
            # Mere confidence can rule a twin out at a glance, but never in.
            merits = [*map(_likelihood, signed)] if more > 0 else signed if twins and more < 0 else merits
        gain = merits[0] - merits[1]
        return float(gain.sum() / gain.norm().clamp(min=1e-9))

    def _asked(self, form: Form, inputs: Tensor, kind: bool | None = None) -> list[Answer]:
        """`inputs` are the first so many of one `kind`. None is asked about twice."""
        answers = self._answers.setdefault((form, kind), [])
        if len(answers) < len(inputs):
            answers += self.ask(inputs[len(answers) :], form)
        return answers[: len(inputs)]


def _next(waiting: list[Form], best: Alignment | None) -> Form | None:
    """Once a form works, the others in its order, and then only the best one's twin."""
    alike = [form for form in waiting if not best or form.order == best.form.order]
    return next(iter(alike or [form for form in waiting if best and _twins(form, best.form)]), None)


def _twins(one: Form, other: Form) -> bool:
    return one.but(**other.order, presumed=other.presumed) == other


def _likelihood(leads: Tensor) -> Tensor:
    """Of each answer's being right, at the best temperature: else larger inputs would win by mere confidence."""
    scaled = leads / leads.abs().mean().clamp(min=1e-9) * 2 ** torch.arange(-2, 5, 0.5).double()[:, None]
    fits = F.logsigmoid(scaled)
    return fits[fits.sum(1).argmax()]


# The rules of format 1.


def _require_mapped(labelling: Labelling, labels: Sequence[Label]) -> None:
    if None in (indices := labelling.indices(labels)):
        raise Inconclusive(
            f"The suspect answered {labels[indices.index(None)]!r:.80}, which is none of the key's "
            f"{len(labelling.classes)} classes, or might be several of them, so its labels do not map."
        )


def _paired(stated: Labelling, labels: list[Label], samples: Samples) -> Grades:
    """A label is paired with a class where each is the other's single most frequent partner."""
    pairs = Counter(zip(labels, samples.labels.tolist(), strict=True))
    partners: dict[tuple[int, Label], list[int]] = {}
    for pair, count in pairs.items():
        for side in enumerate(pair):
            partners.setdefault(side, []).append(count)
    paired = {
        label: index
        for (label, index), count in pairs.items()
        if sum(other >= count for other in partners[0, label] + partners[1, index]) == 2
    }
    plain, learnt = (Grades(each, labels, samples.labels) for each in (stated, replace(stated, learnt=paired)))
    completes = None in stated.indices(labels) and None not in learnt.labelling.indices(labels)
    return learnt if (learnt.clearly_beats(plain, 0.01) or completes) and _above_chance(learnt) else plain


def _above_chance(grades: Grades) -> bool:
    return beyond_luck(int(grades.right.sum()), grades.truth, grades.labelling.log10_choices)


def _replaces(alignment: Alignment, best: Alignment) -> bool:
    gain = alignment.grades.right.long() - best.grades.right.long()
    return int(gain.sum()) > (math.sqrt(int(gain.abs().sum())) if best.form.presumed else 0)
