"""Which of the key's classes each of a suspect's labels stands for, and how well its answers then fit the truth."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from netmark.core import stats
from netmark.core.suspect import DECLINED
from netmark.models.pairing import beyond_luck, clearly_better
from netmark.verification.suspects.oracle import Label

_INDEX = re.compile(r"(label )?(\d{1,9})", re.ASCII)
_REFUSALS = frozenset(
    ["", "unknown", "unsure", "uncertain", "none", "null", "n/a", "abstain", "rejected", "low confidence", "no match"]
)
_FEWEST = 3  # answers to inputs of a class, before they can show that the suspect has no label for it
_LUCK = 0.02
_EXPLAINED = 0.8  # of the answers. A model that is merely bad must not pass for one with fewer classes


@dataclass(frozen=True)
class Labelling:
    classes: tuple[str, ...]
    names: tuple[str, ...] | None = None
    """The suspect's own class names by index."""
    learnt: Mapping[Label, int] = field(default_factory=dict)
    """What its answers showed. This overrides what a label says."""
    joined: Mapping[int, int] = field(default_factory=dict)
    """For each class without a label of its own, the class whose label it gets, or `DECLINED` if it gets several."""
    logits: bool = False
    """Whether a lone score is a logit, and not a probability."""
    refusals: frozenset[str] = _REFUSALS

    def indices(self, labels: Sequence[Label]) -> list[int | None]:
        """None for a label that stands for no class."""
        taken, found = set(self.learnt.values()), {}
        for label in set(labels):
            stated = self._stated(plain := self.plain(label))
            found[label] = self.learnt.get(plain, None if stated in taken else stated)
        return [found[label] for label in labels]

    def answers(self, labels: Sequence[Label]) -> Tensor:
        return torch.tensor([DECLINED if index is None else index for index in self.indices(labels)], dtype=torch.int64)

    @cached_property
    def groups(self) -> Tensor:
        """As `Suspect.groups`."""
        return torch.tensor([*(self.joined.get(index, index) for index in range(len(self.classes))), DECLINED])

    def declines(self, label: Label) -> bool:
        """Whether the label says in so many words that it is no answer."""
        if isinstance(label, str):
            return label.strip() == "-1" not in self.classes or _folded(label) in self.refusals - self._alike.keys()
        return label is None or (label < 0 and not self.logits and "-1" not in self.classes)

    def learning(self, labels: Sequence[Label], truth: Sequence[int]) -> "Labelling":
        """Give each label its most frequent class, unless it is strewn over classes that have other labels."""
        pairs = Counter(
            (self.plain(label), index) for label, index in zip(labels, truth, strict=True) if not self.declines(label)
        )
        by_label: dict[Label, dict[int, int]] = {}
        usual: dict[int, Label] = {}
        for (label, index), count in pairs.most_common():
            by_label.setdefault(label, {})[index] = count
            usual.setdefault(index, label)
        sizes, learnt = Counter(truth), {}
        for label, counts in by_label.items():
            own = {index: count for index, count in counts.items() if usual[index] == label}
            index, count = next(iter((own or counts).items()))
            mostly = 2 * sum(own.values()) > sum(counts.values()) or count == sizes[index] >= _FEWEST
            if mostly or (len(counts) == 1 and count >= max(2, sizes[index] / 3)):  # or it is one part of a class
                learnt[label] = index
        return replace(self, learnt=learnt)

    def completed(self, other: "Labelling", labels: Sequence[Label]) -> "Labelling":
        """With the other's meanings for the labels that have none here, if they are classes that it never names."""
        named = set(self.indices(labels))
        more = {label: to for label, to in other.learnt.items() if self._stated(label) is None and to not in named}
        return replace(self, learnt=more)

    def joining(self, labels: Sequence[Label], truth: Sequence[int]) -> "Labelling":
        """With the classes that the suspect never names. One that lists them all is taken at its word."""
        if self.names_all and not self.learnt:
            return self
        answers = self.indices(labels)
        named, given = set(answers), dict[int, Counter[int]]()
        for answer, index in zip(answers, truth, strict=True):
            if answer is not None and index not in named:
                given.setdefault(index, Counter())[answer] += 1
        joined = {}
        for index, counts in given.items():
            ((usual, count),) = counts.most_common(1)
            if counts.total() >= _FEWEST:
                joined[index] = usual if 3 * count > 2 * counts.total() else DECLINED
        return replace(self, joined=joined)

    @property
    def log10_choices(self) -> float:
        """About how many labellings this one was picked from."""
        count = len(self.classes)
        pairings = math.lgamma(count + 1) / math.log(10) + max(0, len(self.learnt) - count) * math.log10(count)
        return pairings * bool(self.learnt) + len(self.joined) * math.log10(count - len(self.joined) + 1)

    @cached_property
    def names_all(self) -> bool:
        return {*map(self._by_name, self.names or ())} >= {*range(len(self.classes))}

    def __str__(self) -> str:
        labels = "were matched to the key's classes from those answers" if self.learnt else "match the key's"
        fewer = f" It has no label of its own for {len(self.joined)} of the classes." * bool(self.joined)
        return f"Its labels {labels}.{fewer}"

    def plain(self, label: Label) -> Label:
        """A lone score becomes the index 0 or 1."""
        if isinstance(label, float) or (self.logits and isinstance(label, int)):
            return int(label > (0 if self.logits else 0.5))
        return label

    def _stated(self, label: Label) -> int | None:
        if label is None or isinstance(label, float):
            return None
        if isinstance(label, int):
            order = self._order
            return order[label] if 0 <= label < len(order) else None
        if _folded(label) in self._alike:
            return self._by_name(label)
        # Servers without class names answer "3" or "LABEL_3". A bare number may instead be a class that the key lacks.
        number = _INDEX.fullmatch(_folded(label))
        if number and (number[1] or not any(name.isdecimal() for name in self.classes)):
            return self._stated(int(number[2]))
        return None

    def _by_name(self, name: str) -> int | None:
        alike = self._alike.get(_folded(name), [])
        found = [index for index in alike if self.classes[index] == name] or alike
        return found[0] if len(found) == 1 else None

    @cached_property
    def _alike(self) -> dict[str, list[int]]:
        table: dict[str, list[int]] = {}
        for index, name in enumerate(self.classes):
            table.setdefault(_folded(name), []).append(index)
        return table

    @cached_property
    def _order(self) -> Sequence[int | None]:
        """The class at each of the suspect's indices: by name if most are the key's names, or else by position."""
        named = [self._by_name(name) for name in self.names or ()]
        return named if self.names_all or 2 * named.count(None) < len(named) else range(len(self.classes))


class Grades:
    """Which of a suspect's labels are right, under one labelling."""

    def __init__(self, labelling: Labelling, labels: Sequence[Label], truth: Tensor) -> None:
        self.labelling, self.labels, self.truth = labelling, labels, truth
        self.given, self.wanted = labelling.groups[labelling.answers(labels)], labelling.groups[truth]
        self.right = (self.given == self.wanted) & (self.wanted != DECLINED)
        # Where labels were given a meaning to fit these answers, one that got none is a miss.
        declines = torch.tensor([*map(labelling.declines, labels)])
        self.declined = declines if labelling.learnt else self.given == DECLINED
        self.counted = ~self.declined & (self.wanted != DECLINED)

    @property
    def worth(self) -> Tensor:
        """A right answer is worth less the more classes its label stands for."""
        groups = self.labelling.groups[:-1]
        sizes = torch.bincount(groups + 1)[self.wanted + 1].double()
        return self.right * (1 - sizes.log() / math.log(len(groups)))

    def competent(self, turn: int) -> bool:
        """`turn` counts the forms tried. Each gets less of the luck allowed, so that many do not add up to much."""
        hits, wanted = int(self.right.sum()), self.wanted[self.counted]
        choices = self.labelling.log10_choices + 2 * math.log10(turn)
        if not self.labelling.joined:
            return hits > 0 and beyond_luck(hits, wanted, choices)
        shares = torch.bincount(wanted + 1, minlength=len(self.labelling.groups)).double() / max(1, len(wanted))
        luck = stats.poisson_binomial_tail(hits, shares[self.given[self.counted] + 1].numpy())
        return hits >= _EXPLAINED * len(wanted) and stats.reaches(luck + choices, 0.01)

    def clearly_beats(self, other: "Grades", luck: float) -> bool:
        return clearly_better(self.right, other.right, luck)


def graded(labelling: Labelling, labels: Sequence[Label], truth: Tensor, turn: int) -> Grades:
    """What the labels say is preferred: a learnt labelling always fits a little better, so it must win clearly."""
    scores, classes = [label for label in labels if isinstance(label, float)], truth.tolist()
    stated = replace(labelling, logits=any(not 0 <= score <= 1 for score in scores))
    learnt = stated.learning(labels, classes)
    plain, completed, relearnt = (
        Grades(each, labels, truth) for each in (stated, stated.completed(learnt, labels), learnt)
    )
    for grades in [relearnt] * relearnt.clearly_beats(completed, _LUCK) + [completed, plain]:
        joined = grades.labelling.joining(labels, classes)
        if joined.joined and (fewer := Grades(joined, labels, truth)).competent(turn):
            return fewer
        if grades.competent(turn):
            return grades
    return plain


def _folded(name: str) -> str:
    return " ".join(re.sub("[-_]", " ", unicodedata.normalize("NFKC", name).casefold()).split())
