"""Train a new model from scratch on the marked model's answers.

By default she is the thief of Lee et al.: half of the test set with its true labels, plus auxiliary images that the
marked model labels. Give images of the task itself as auxiliary data to steal with in-domain queries.
"""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field
from torch import nn

from netmark.archs.building import create, recipe_for
from netmark.attacks._base import Attack, Loot, Thief
from netmark.attacks._data import answered, joined
from netmark.data import Images
from netmark.model import device_of, reinitialised
from netmark.training import fit


class Steal(Attack):
    name = "steal"

    answers: Literal["labels", "scores"] = Field("labels", description="What the marked model tells her.")
    queries: int | None = Field(None, ge=1, description="Her query budget. By default, every auxiliary image.")
    arch: str | None = Field(None, description="Her architecture. By default the marked model's.")
    epochs: float | None = Field(
        None, gt=0, description="By default her architecture's recipe, but up to 20 on few images."
    )
    own: bool = Field(True, description="Add her share of the test set. Without it she has only the answers.")

    def images(self, thief: Thief) -> Images:
        asked = answered(thief, scores=self.answers == "scores", queries=self.queries)
        return joined(thief.own, asked) if self.own else asked

    def stolen(self, thief: Thief) -> nn.Module:
        """The extracted model. Attacks that start from it share it, so copy it before changing it."""

        def extract() -> nn.Module:
            model = create(self.arch, thief.data) if self.arch else reinitialised(thief.model)
            images = self.images(thief)
            recipe = recipe_for(model, thief.data).but(smoothing=0)
            at_least = min(200_000 // recipe.batch, 20 * recipe.steps_per_epoch(len(images)))
            recipe = recipe.but(epochs=self.epochs, min_steps=0) if self.epochs else recipe.but(min_steps=at_least)
            return fit(model.to(device_of(thief.model)), images, recipe, title="Stealing")

        return thief.once((self.name, self.model_dump_json()), extract)

    def run(self, thief: Thief) -> Iterator[Loot]:
        yield Loot(self.stolen(thief), details={"queries": min(self.queries or len(thief.aux), len(thief.aux))})
