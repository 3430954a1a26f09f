"""Putting a mark into a model. `embed`, studies and `recommend` all come this way."""

import copy

from torch import nn

from netmark.core.key import Key
from netmark.core.samples import Data
from netmark.models import adapter
from netmark.models.base import task_of
from netmark.models.freezing import unfrozen
from netmark.schemes.common.base import Job, Loop, Scheme
from netmark.schemes.common.keys import blank_key
from netmark.training import Recipe


def mark(
    scheme: Scheme,
    model: nn.Module,
    data: Data,
    recipe: Recipe,
    secret: bytes | Key,
    *,
    trained: bool,
    budget: float | None = None,
    loop: Loop | None = None,
) -> tuple[Job, Key]:
    """Mark `model` in place, under a new key with this secret, or again under a key that exists."""
    unmarked = copy.deepcopy(model) if trained else None
    job = Job(model, data, data.train, recipe, budget or task_of(model).budget or scheme.budget, unmarked, loop)
    with unfrozen(model):
        if isinstance(key := secret, Key):
            scheme.embed_again(job, key)
        else:
            key = scheme.embed(job, blank_key(scheme, model, data, key, trained=trained))
    adapter.round_off(model)
    return job, key


def marking_recipe(scheme: Scheme, model: nn.Module, data: Data, given: Recipe | None = None) -> Recipe:
    """Long enough for the mark to take. Without one `given`, it is the recipe for a trained model."""
    recipe = given or scheme.recipe(model, data)
    return recipe.but(min_steps=max(recipe.min_steps, scheme.steps))
