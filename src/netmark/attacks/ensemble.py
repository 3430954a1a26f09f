"""Leave the model alone, and answer with the majority of it and some models of her own (Hitaj et al. 2019)."""

from collections.abc import Iterator

from pydantic import Field

from netmark.attacks.common.base import Attack, AttackOutput, Thief
from netmark.attacks.common.own_models import honest
from netmark.models.guards import MOST_VOTERS, Vote


class Ensemble(Attack):
    name = "ensemble"
    paper = "https://doi.org/10.1109/SDS.2019.8768572"
    kind = "input"

    others: int = Field(2, ge=2, le=MOST_VOTERS, description="How many models she trains on her labelled samples.")

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        vote = Vote(thief.copy(), self.others)
        for number, voter in enumerate(vote.others):
            voter.load_state_dict(honest(thief, number).state_dict())
        yield AttackOutput(vote.eval())
