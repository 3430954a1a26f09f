"""Which of the key's classes each of a suspect's labels stands for."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from netmark.suspects.source import Label

_INDEX = re.compile(r"(label )?(\d{1,9})", re.ASCII)


@dataclass(frozen=True)
class Labelling:
    classes: tuple[str, ...]
    names: tuple[str, ...] | None = None
    """The suspect's own class names by index."""
    learnt: Mapping[Label, int] = field(default_factory=dict)
    """What its answers showed. This overrides what a label says."""

    def indices(self, labels: Sequence[Label]) -> list[int | None]:
        """None for a label that stands for no class, or might stand for several."""
        taken = set(self.learnt.values())
        stated = {label: self._stated(label) for label in set(labels)}
        return [self.learnt.get(label, None if stated[label] in taken else stated[label]) for label in labels]

    def learning(self, labels: Sequence[Label], truth: Sequence[int]) -> "Labelling":
        """Pair a label with a class where each is the other's single most frequent partner."""
        pairs = Counter(zip(labels, truth, strict=True))
        by_label: dict[Label, list[int]] = {}
        by_class: dict[int, list[int]] = {}
        for (label, index), count in pairs.items():
            by_label.setdefault(label, []).append(count)
            by_class.setdefault(index, []).append(count)
        learnt = {
            label: index
            for (label, index), count in pairs.items()
            if sum(other >= count for other in by_label[label] + by_class[index]) == 2
        }
        return replace(self, learnt=learnt)

    @property
    def log10_choices(self) -> float:
        """How many labellings this one was picked from."""
        return math.lgamma(len(self.classes) + 1) / math.log(10) if self.learnt else 0.0

    def _stated(self, label: Label) -> int | None:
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
        """The class at each of the suspect's indices: by name if it names every class, or else by position."""
        named = [self._by_name(name) for name in self.names or ()]
        return named if set(named) >= set(range(len(self.classes))) else range(len(self.classes))


def _folded(name: str) -> str:
    return " ".join(re.sub("[-_]", " ", unicodedata.normalize("NFKC", name).casefold()).split())
