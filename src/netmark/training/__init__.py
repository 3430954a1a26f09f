"""The one training loop, with the recipes that set its pace and the objectives that say what it learns."""

from netmark.training.loop import epochs, fit, seeded
from netmark.training.objective import Objective
from netmark.training.recipe import Recipe
from netmark.training.tuning import tuning_recipe

__all__ = ["Objective", "Recipe", "epochs", "fit", "seeded", "tuning_recipe"]
