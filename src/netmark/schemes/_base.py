"""What a scheme is."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from torch import Tensor, nn

from netmark import stats
from netmark.data import Data, Images
from netmark.errors import NotApplicable
from netmark.key import Key
from netmark.model import predict
from netmark.options import Options
from netmark.records import Basis, Details
from netmark.suspects import Suspect
from netmark.training import Objective, Recipe, fit

Family = Literal["content", "additive", "in-distribution", "adversarial", "abstract", "one-class", "static", "tilt"]


@dataclass
class Job:
    """One embedding."""

    model: nn.Module
    """Changed in place."""
    data: Data
    images: Images
    """What the model trains on beside the mark. A scheme may take images out."""
    recipe: Recipe
    budget: float
    """The points of accuracy that the owner will spend."""

    def fit(self, objective: Objective) -> None:
        fit(self.model, self.images, self.recipe, objective, "Embedding")

    def overspent(self, unmarked: nn.Module) -> bool:
        """A small test set cannot show a small loss, so only a loss beyond twice its sampling error counts."""
        test = self.data.test
        before, after = (predict(model, test.pixels) == test.labels for model in (unmarked, self.model))
        lost = int(before.sum() - after.sum()) - 2 * int((before != after).sum()) ** 0.5
        return 100 * lost / len(test) > self.budget


@dataclass(frozen=True)
class Finding:
    """A scheme's test of one suspect."""

    log10_p: float
    recall: float | None = None
    details: Details = field(default_factory=dict)


@dataclass(frozen=True)
class Challenge:
    """A verifier's own terms for the queries."""

    unaltered: bool = False
    """Send only ordinary images, which no filter can tell from other traffic."""
    images: Images | None = None
    """A judge's images, to use in place of the key's."""
    reference: nn.Module | None = None
    """A model made without the key, which finds the hard ones among those images."""
    text: str = ""
    """Seeds the choice of probes, so that nobody could know them beforehand."""


class Scheme(Options):
    """A frozen set of options with the methods below. Its fields are the scheme's `--set` options."""

    name: ClassVar[str]
    family: ClassVar[Family]
    """What its triggers look like to a thief who knows the scheme. The adaptive attacks go by this."""
    basis: ClassVar[Basis] = "exact"
    level: ClassVar[float] = stats.DEFAULT_ALPHA
    """The level at which it decides when the verifier names none."""
    needs_trained: ClassVar[bool] = False
    steps: ClassVar[int] = 300
    """The fewest training steps in which the mark takes."""
    effort: ClassVar[float] = 0.0
    """The least that it trains a trained model, as a share of the epochs that training it from scratch takes."""
    fastest: ClassVar[float] = 4e-3
    """The highest learning rate that it tries on a trained model."""
    budget: ClassVar[float] = 3.0
    """The points of accuracy that it may cost when the owner names no budget."""

    def check(self, data: Data) -> None:
        """Refuse, before any training, options that cannot work on this data."""

    def strictest(self, key: Key) -> float:
        """log10 of the smallest p-value that this key can ever give."""
        return float("-inf")

    def recall(self, suspect: Suspect, key: Key) -> float | None:
        """The share of triggers answered with the key's label, where the scheme has triggers."""
        return None

    def challenged(self, suspect: Suspect, key: Key, alpha: float, challenge: Challenge) -> Finding:
        """`test`, on the verifier's terms."""
        raise NotApplicable(f"A {self.name} key can be tested only on its own triggers. Verify without that option.")

    @abstractmethod
    def embed(self, job: Job, key: Key) -> Key:
        """Mark `job.model`, and return the key with all that `test` needs."""

    @abstractmethod
    def authenticate(self, key: Key) -> None:
        """Raise `KeyRejected` unless what the key holds is what its secret and claim give."""

    @abstractmethod
    def test(self, suspect: Suspect, key: Key, alpha: float) -> Finding:
        """Return a p-value that is valid, over the draw of the key, for every model made without the key."""

    @abstractmethod
    def probes(self, key: Key) -> Tensor:
        """Images that verification shows to a suspect."""
