"""Leave the model alone, and answer with the majority of it and some models of her own (Hitaj et al. 2019)."""

from collections.abc import Iterator

from pydantic import Field

from netmark.archs.guards import Vote
from netmark.archs.guards.voting import MOST_VOTERS
from netmark.attacks._base import Attack, Loot, Thief
from netmark.attacks._transfer import honest


class Ensemble(Attack):
    name = "ensemble"
    kind = "input"

    others: int = Field(2, ge=2, le=MOST_VOTERS, description="How many models she trains on her labelled images.")

    def run(self, thief: Thief) -> Iterator[Loot]:
        vote = Vote(thief.copy(), self.others)
        for number, voter in enumerate(vote.others):
            voter.load_state_dict(honest(thief, number).state_dict())
        yield Loot(vote.eval())
