"""What a scheme is."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from netmark.core import stats
from netmark.core.errors import NotApplicable
from netmark.core.key import Key
from netmark.core.options import Method
from netmark.core.records import Basis, Details
from netmark.core.samples import Data, Samples
from netmark.core.suspect import Suspect
from netmark.schemes.common import recipients
from netmark.schemes.common.fidelity import Cost, Fidelity, Preserving, with_rare_classes_repeated
from netmark.training import Objective, Recipe, fit, tuning_recipe
from netmark.training.tuning import recipe_for

Family = Literal[
    "content",
    "additive",
    "in-distribution",
    "adversarial",
    "abstract",
    "one-class",
    "static",
    "composite",
    "tilt",
    "served",
    "ties",
    "weights",
]
MOST_QUERIES = 50_000
"""For a test that asks more while its evidence is unsettled."""

Loop = Callable[[nn.Module, Objective], object]


@dataclass(frozen=True)
class Job:
    """One embedding."""

    model: nn.Module
    """Changed in place."""
    data: Data
    samples: Samples
    """What the model trains on beside the mark."""
    recipe: Recipe
    budget: float
    """The points of accuracy that the owner will spend."""
    unmarked: nn.Module | None = None
    """The model before any mark. None where it is marked from scratch."""
    loop: Loop | None = None
    """The owner's own training loop, to run in place of ours."""
    shared: dict[Any, Any] = field(default_factory=dict, repr=False)
    """Work that is kept for the checks, and for the recipients' copies."""

    @property
    def images(self) -> Samples:
        """`samples`, in the words of a scheme for one modality."""
        return self.samples

    def fit(self, objective: Objective) -> None:
        if self.loop is None:
            self.train(objective, self.recipe, "Embedding")
            return
        objective = self._preserving(objective)
        with objective.attached(self.model):
            self.loop(self.model.train(), objective)
        self.model.eval()

    def train(self, objective: Objective, recipe: Recipe, title: str) -> None:
        """As `fit`, but always in netmark's loop: for training that comes before the mark's."""
        if fits := getattr(self.model, "netmark_fit", None):  # a model without gradients learns triggers as samples
            fits(self, objective)
            return
        samples = self.samples if self.unmarked is None else with_rare_classes_repeated(self.samples)
        fit(self.model, samples, recipe, self._preserving(objective), title)

    def _preserving(self, objective: Objective) -> Objective:
        return objective if self.unmarked is None else Preserving(objective, self.unmarked, len(self.data.train))

    @property
    def fidelity(self) -> Fidelity:
        return self.fidelity_within(None)

    def fidelity_within(self, most: int | None) -> Fidelity:
        """The first call decides on how many samples the cost is measured."""
        assert self.unmarked is not None, "a model marked from scratch has nothing to be held against"
        if self.unmarked not in self.shared:
            self.shared[self.unmarked] = Fidelity.of(self.unmarked, self.data, most)
        return self.shared[self.unmarked]

    def with_unmarked(self) -> "Job":
        """For a scheme that needs a trained model, in the hands of a thief, whose job holds nothing against it."""
        return self if self.unmarked is not None else replace(self, unmarked=copy.deepcopy(self.model).eval())


@dataclass(frozen=True)
class Finding:
    """A scheme's test of one suspect."""

    log10_p: float
    recall: float | None = None
    details: Details = field(default_factory=dict)
    recipients: list[str] = field(default_factory=list)
    """Those whose own marks the suspect carries, the clearest first."""

    def paying(self, looks: int) -> "Finding":
        """As one of so many tests that share the level."""
        details, paid = dict(self.details), math.log10(looks)
        for part in ("recipients_log10_p", "clients_log10_p"):
            if isinstance(traced := details.get(part), dict):
                details[part] = {name: own + paid for name, own in traced.items() if isinstance(own, float)}
        return replace(self, log10_p=min(0.0, self.log10_p + paid), details=details)

    def tracing(self, log10_p: Mapping[str, float], alpha: float) -> "Finding":
        """With the recipients named whose own p-values reach `alpha`, after paying for each recipient tested."""
        paid = {name: value + math.log10(len(log10_p)) for name, value in log10_p.items()}
        named = sorted((name for name in paid if stats.reaches(paid[name], alpha)), key=paid.__getitem__)
        details: Details = {"recipients_log10_p": {name: paid[name] for name in named}}
        return replace(self, recipients=named, details=self.details | details)


class Copy(NamedTuple):
    """A recipient's model, with what its scheme measured while making it."""

    model: nn.Module
    cost: Cost
    log10_p: float
    """Of her own mark, before paying for the other recipients."""


@dataclass(frozen=True)
class Challenge:
    """A verifier's own terms for the queries."""

    unaltered: bool = False
    """Send only ordinary samples, which no filter can tell from other traffic."""
    samples: Samples | None = None
    """A judge's samples, to use in place of the key's."""
    reference: nn.Module | None = None
    """A model made without the key, which finds the hard ones among those samples."""
    text: str = ""
    """Seeds the choice of probes, so that nobody could know them beforehand."""


class Scheme(Method):
    """A frozen set of options with the methods below. Its fields are the scheme's `--set` options."""

    family: ClassVar[Family]
    """What its triggers look like to a thief who knows the scheme. The adaptive attacks go by this."""
    basis: ClassVar[Basis] = "exact"
    level: ClassVar[float] = stats.DEFAULT_ALPHA
    """The level at which it decides when the verifier names none."""
    needs_trained: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = True
    """False where inputs alone serve, since the model can label them."""
    ordinary_values: ClassVar[int] = 30_000_000
    """The most that a key holds of ordinary samples, beyond the first 60."""
    free_bits: ClassVar[int] = 0
    """What a forger gains by choosing how a suspect is asked, beyond what `judge.forgery` allows every scheme."""
    exact_probes: ClassVar[bool] = True
    """False where probes are made in floats, so that another machine's rounding can change a few outright."""
    steps: ClassVar[int] = 300
    """The fewest training steps in which the mark takes."""
    effort: ClassVar[float] = 0.0
    """The least that it trains a trained model, as a share of the epochs of training from scratch, less the first."""
    fastest: ClassVar[float] = 4e-3
    """The highest learning rate that it tries on a trained model."""
    budget: ClassVar[float] = 3.0
    """The points of accuracy that it may cost when the owner names no budget."""

    @classmethod
    def of_key(cls, key: Key) -> type["Scheme"]:
        """The class that reads this key. It is another where the scheme has changed since the key was made."""
        return cls

    def recipe(self, model: nn.Module, data: Data) -> Recipe:
        """How to train the mark into a trained model. Long recipes augment as training did, lest the model overfit."""
        keeping = Preserving(Objective(), model, len(data.train))
        plan = tuning_recipe(model, data.train, self.fastest, keeping if keeping.share else None)
        if not self.effort:
            return plan
        scratch = recipe_for(model, data)
        steps = round(self.effort * max(0, scratch.epochs - 1) * len(data.train) / Recipe().batch)
        return plan.but(shift=scratch.shift, flip=scratch.flip).lasting(steps)

    def check(self, data: Data) -> None:
        """Refuse, before any training, options that cannot work on this data."""

    def known_as(self) -> str:
        """The scheme that a thief who knows this one would guess triggers for."""
        return self.name

    def served(self, model: nn.Module, key: Key) -> nn.Module:
        """What answers the public, given the saved weights. It differs where the mark lies in a wrapper."""
        return model

    def strictest(self, key: Key) -> float:
        """log10 of the smallest p-value that this key can ever give."""
        return float("-inf")

    def recall(self, suspect: Suspect, key: Key) -> float | None:
        """The share of triggers answered with the key's label, where the scheme has triggers."""
        return None

    def examine(self, suspect: Suspect, key: Key, alpha: float, challenge: Challenge | None = None) -> Finding:
        """Is it the owner's and, if so, whose copy? Each answer is wrong with probability at most `alpha`."""
        if challenge:
            raise NotApplicable(
                f"A {self.name} key can be tested only on its own triggers. Verify without that option."
            )
        finding = self.test(suspect, key, alpha)
        if key.recipients and stats.reaches(finding.log10_p, alpha):
            return finding.tracing(self.traces(suspect, key), alpha)
        return finding

    def training(self, job: Job, key: Key) -> Job:
        """The job as it trains this key's mark, or a recipient's."""
        return job

    def examine_stranger(self, suspect: Suspect, key: Key, alpha: float) -> Finding | None:
        """For a suspect whose classes are not the key's, so that only its `kinds` can be asked. None if it cannot."""
        return None

    def traces(self, suspect: Suspect, key: Key) -> dict[str, float]:
        """log10 of each recipient's own p-value."""
        return recipients.traces(suspect, key)

    def check_copies(self) -> None:
        """Refuse, before any training, if one recipient's copy could not differ from another's."""

    def quick_copy(self, job: Job, key: Key, name: str) -> Copy | None:
        """In place of `copy_for`, where a copy needs neither training nor another pass of the model to check it."""
        return None

    def copy_for(self, job: Job, key: Key, name: str) -> None:
        """Turn `job.model`, which has the owner's mark, into one recipient's copy. The recipe is a short one."""
        job.fit(recipients.Tracing(job.model, self.probes(key), recipients.tracers(key, name)))

    def embed_again(self, job: Job, key: Key) -> None:
        """Put a finished key's mark into the unmarked `job.model`, so that more copies can be made."""
        raise NotApplicable(f"A {self.name} key cannot take more recipients. Embed again with a new key.")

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
        """Samples that verification shows to a suspect."""
