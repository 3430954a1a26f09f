"""Embed marks of her own, by the owner's scheme, in the hope that they crowd the owner's out."""

from collections.abc import Iterator

from pydantic import Field

from netmark import registry
from netmark.attacks._base import Attack, Loot, Thief
from netmark.attacks._claims import marked
from netmark.errors import NetmarkError, NotApplicable
from netmark.schemes import Scheme
from netmark.training import tuning_recipe


class Overwrite(Attack):
    name = "overwrite"
    axis = "marks added"

    scheme: str = Field(registry.DEFAULT_SCHEME, description="The scheme of her marks: the one she knows was used.")
    marks: int = Field(2, ge=1, le=100, description="How many she adds, one after another, each with a fresh key.")

    def run(self, thief: Thief) -> Iterator[Loot]:
        scheme: Scheme = registry.find("schemes", self.scheme)()
        model, recipe = thief.copy(), tuning_recipe(thief.model, thief.own)
        for number in range(1, self.marks + 1):
            try:
                scheme.check(thief.data)
                key = marked(thief, model, scheme, thief.own, recipe, f"mark {number}")
            except NetmarkError as reason:
                if number > 1:  # the marks so far stand
                    return
                raise NotApplicable(f"She cannot embed {scheme.name} with her images. {reason}") from None
            yield Loot(model, number, claim=key)
