"""Steal the model, then fine-tune a watermark of her own into it and claim it."""

import copy
from collections.abc import Iterator

from pydantic import Field

from netmark import registry
from netmark.attacks._base import Attack, Loot, Thief
from netmark.attacks.fine_tune import FineTune
from netmark.attacks.steal import Steal
from netmark.key import Key
from netmark.schemes import Job, Scheme
from netmark.schemes._verdicts import blank_key


class Piracy(Attack):
    name = "piracy"

    mark: str = Field("unrelated", description="The scheme of her own watermark.")
    epochs: int = Field(10, ge=1, description="Passes over her images, at the rate that `fine-tune` uses.")

    def run(self, thief: Thief) -> Iterator[Loot]:
        scheme: Scheme = registry.find("schemes", self.mark)()
        scheme.check(thief.data)
        tuning = FineTune(epochs=self.epochs)
        model = copy.deepcopy(Steal(share=self.share).stolen(thief))
        recipe = tuning.recipe(thief).but(min_steps=scheme.steps)
        key = scheme.embed(Job(model, thief.data, tuning.images(thief), recipe, scheme.budget), own_key(thief, scheme))
        yield Loot(model, claim=key)


def own_key(thief: Thief, scheme: Scheme) -> Key:
    return blank_key(scheme, thief.model, thief.data, (thief.stream / "secret").seed, trained=True)
