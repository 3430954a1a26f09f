"""What an attack is, and what it may use."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from netmark.core.errors import NotApplicable
from netmark.core.key import Key
from netmark.core.modality import Modality, modality_of
from netmark.core.options import Method
from netmark.core.records import AFFORDABLE_POINTS, Details
from netmark.core.samples import Data, Samples
from netmark.core.streams import Stream
from netmark.models.base import predict
from netmark.models.guards import bare
from netmark.training import seeded


class Strength(NamedTuple):
    """The quantity that an audit raises. Both bounds are positive, and either may be the larger."""

    name: str
    mildest: float
    strongest: float
    step: Callable[[float], float]
    """From one level to a stronger one."""
    whole: bool = False

    def rank(self, level: float) -> float:
        """Sorts levels from mild to strong."""
        return level if self.mildest < self.strongest else -level

    def above(self, level: float) -> float | None:
        """None at the end of the range."""
        raised = self._fitted(self.step(level))
        return raised if self.rank(raised) > self.rank(level) else None

    def between(self, mild: float, strong: float) -> float | None:
        """None if there is no such level."""
        middle = self._fitted(math.sqrt(self._fitted(mild) * strong))
        return middle if self.rank(mild) < self.rank(middle) < self.rank(strong) else None

    def _fitted(self, level: float) -> float:
        low, high = sorted((self.mildest, self.strongest))
        return min(max(round(level) if self.whole else float(f"{level:.3g}"), low), high)


LEARNING_RATE = Strength("learning rate", 1e-6, 100, lambda rate: 3 * rate)
FALSE_ALARM_RATE = Strength("false-alarm rate", 1e-4, 0.99, lambda rate: 2 * rate)
PRUNING_RATE = Strength("pruning rate", 0.01, 0.999, lambda rate: (1 + rate) / 2)

T = TypeVar("T")

Kind = Literal["input", "model", "extraction", "claim"]
"""What an attack works on: the queries, the weights, a new model, or the question of who owns it."""


def _none() -> nn.Module:
    raise NotApplicable("This thief has no model of her own.")


@dataclass
class Thief:
    """Holds the model, some labelled samples and some unlabelled ones. She has no key and no training data."""

    model: nn.Module
    """Never changed: attacks work on `copy()`."""
    own: Samples
    aux: Tensor
    classes: tuple[str, ...]
    mirrors: bool
    seed: int
    details: Details = field(default_factory=dict)
    """Of her samples."""
    allowance: Callable[[], float] = lambda: AFFORDABLE_POINTS
    """The points of accuracy that she can lose before the theft is worthless."""
    unaided: Callable[[], nn.Module] = _none
    """The best model that she can make without stealing. It is shared, so copy it before changing it."""
    _memory: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def stream(self) -> Stream:
        return Stream(b"thief") / self.seed

    @property
    def data(self) -> Data:
        """Her labelled samples, for code that wants a data set."""
        name = f"the thief's {self.modality.noun}"
        return Data(self.own, self.own, self.classes, name, self.mirrors, details=self.details)

    @property
    def modality(self) -> Modality:
        return modality_of(self.own.shape)

    def copy(self) -> nn.Module:
        return copy.deepcopy(self.model).requires_grad_()

    def holding(self, model: nn.Module) -> "Thief":
        """The same thief with another model, to which none of her shared work applies."""
        return self if model is self.model else replace(self, model=model, _memory={})

    def split(self) -> tuple[Samples, Samples]:
        """Her labelled samples to learn from, and a fifth of them to judge by."""
        if len(self.own) < 10:
            raise NotApplicable(
                f"The thief has too few labelled {self.modality.noun} to spare some for checking her work."
            )
        cut = len(self.own) // 5
        return self.own[cut:], self.own[:cut]

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """Work that several attacks share. It has its own seed, so it does not matter which attack asks first."""
        if name not in self._memory:
            with seeded((self.stream / str(name)).integer(2**32)):
                self._memory[name] = make()
        return self._memory[name]


@dataclass(frozen=True)
class AttackOutput:
    """A model that an attack made. It is valid until the attack is asked for its next one."""

    model: nn.Module
    at: float | None = None
    """Its place on the attack's `axis`."""
    offered: bool = True
    """False for a stage on the way, which is drawn in the curve but is not a result."""
    claim: Key | None = None
    """A key of the thief's own, with which she claims the model."""
    details: Details = field(default_factory=dict)
    accused: bool = False
    """True where she has not touched the model, and `claim` falsely accuses it."""
    level: float | None = None
    """Its level of the attack's `strength`, where `at` counts something else."""
    accuracy: float | None = None
    """On a task of her own, where the model no longer does the owner's."""


class Attack(Method):
    """A frozen set of options with one method. Its fields are the attack's `--set` options."""

    kind: ClassVar[Kind] = "model"
    axis: ClassVar[str | None] = None
    strength: ClassVar[Strength | None] = None
    """What an audit raises. `run` takes its levels from `levels`."""
    tolerance: ClassVar[float] = AFFORDABLE_POINTS
    """`netmark attack` keeps the last result that costs at most this many points."""

    share: float = Field(0.5, gt=0, lt=1, description="The share of the test set that the thief holds.")

    _level: float | None = None

    @property
    def level(self) -> float | None:
        """The level that `at` fixed."""
        return self._level

    def at(self, level: float) -> Self:
        """The same attack at this one level of its strength, whatever its options say."""
        fixed = self.model_copy()
        fixed._level = level
        return fixed

    def but(self, **changes: Any) -> Self:
        changed = super().but(**changes)
        return changed if self._level is None else changed.at(self._level)

    def levels(self, stated: Sequence[float]) -> Sequence[float]:
        """The levels to run: those that the options state, unless `at` fixed another."""
        return stated if self._level is None else [self._level]

    def require(self, model: nn.Module) -> None:
        if self.kind == "model" and getattr(bare(model), "learns_by_itself", False):
            raise NotApplicable(f"{self.name} changes a network's weights, and this model has none. Try steal.")

    def __add__(self, other: "Attack") -> "Attack":
        """The chain that runs this attack and then the other."""
        from netmark.attacks.common.chain import Chain

        return Chain.of(self, other)

    @abstractmethod
    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        """Yield results, mildest first. Raise `NotApplicable` where the attack cannot work."""


def asked(thief: Thief, queries: int | None) -> Tensor:
    """The auxiliary samples that fit a query budget."""
    if queries is None:
        return thief.aux
    return thief.aux[(thief.stream / "queries").permutation(len(thief.aux))[:queries]]


def answered(thief: Thief, queries: int | None = None) -> Samples:
    """Auxiliary samples with the marked model's top labels."""
    inputs = asked(thief, queries)
    return Samples(inputs, thief.once(("answers", queries), lambda: predict(thief.model, inputs)))


def joined(*parts: Samples) -> Samples:
    """One set. If any part has probabilities, the others' labels become probabilities too."""
    classes = max((part.labels.shape[1] for part in parts if part.labels.ndim == 2), default=0)
    labels = [F.one_hot(p.labels, classes).float() if classes and p.labels.ndim == 1 else p.labels for p in parts]
    return Samples(torch.cat([part.inputs for part in parts]), torch.cat(labels))
