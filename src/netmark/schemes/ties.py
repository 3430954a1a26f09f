"""Let a keyed coin choose between two answers that are almost equally likely, and record the query. For an API.

Such an answer costs nearly nothing and looks like any other hard case, yet whoever trains on it learns it by heart.
Each client has coins of her own, so the record names the thief. The weights stay as they are. docs/ties.md has more.
"""

import torch
from torch import Tensor, nn

from netmark.core import progress
from netmark.core.errors import NetmarkError, NotApplicable
from netmark.core.key import Key
from netmark.core.samples import Data, floats
from netmark.core.suspect import Suspect
from netmark.models.base import batches, run
from netmark.schemes.common.base import MOST_QUERIES, Finding, Job, Scheme
from netmark.schemes.tiebreaking import coins, recorded
from netmark.schemes.tiebreaking.coins import TiedModel
from netmark.training import Recipe

_OWN_RECORD = 40  # ties of the owner's, which show that the wrapper is in place
_MOST_TRIED = 40_000


class Ties(Scheme):
    name = "ties"
    family = "ties"
    needs_trained = True
    needs_labels = False
    budget = 0.2

    def recipe(self, model: nn.Module, data: Data) -> Recipe:
        return Recipe()

    def embed(self, job: Job, key: Key) -> Key:
        key = key.claiming(**coins.rule(job.with_unmarked(), key, job.budget))
        progress.note("The weights carry no mark. Answer through `netmark serve` or netmark.TieBreaker, with this key.")
        served, modality, sample = TiedModel(job.model, key), key.modality, job.samples.sample(2000, key.stream / "own")
        for _ in range(_MOST_TRIED // len(sample) + 1):
            for part in batches(sample):  # blends of two are often ties
                varied, shares = modality.stored(modality.varied(floats(part))), torch.randint(128, 257, (len(part),))
                run(served, modality.blended(varied, part.roll(1, 0), shares))
                if len(served.record) >= _OWN_RECORD:
                    return self.sealed(served.evidence())
        raise NetmarkError("The model is almost never torn between two answers. Raise the budget, or use spread.")

    def served(self, model: nn.Module, key: Key) -> nn.Module:
        return TiedModel(model, key)

    def check_copies(self) -> None:
        raise NotApplicable("ties marks answers, not copies. Each client of the server has coins of her own already.")

    def sealed(self, key: Key) -> Key:
        return key.keeping(seal=key.seal)

    def authenticate(self, key: Key) -> None:
        key.require_seal()
        coins.check_rule(key)
        recorded.check(key)

    def probes(self, key: Key) -> Tensor:
        return recorded.inputs(key)

    def test(self, suspect: Suspect, key: Key, alpha: float) -> Finding:
        found = recorded.tested(suspect, key, alpha, MOST_QUERIES - suspect.queries)
        return recorded.without_record(found) if recorded.clients(key) == [TiedModel.client] else found
