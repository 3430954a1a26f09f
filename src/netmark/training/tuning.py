"""A recipe for training a model further, found from the model itself."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from netmark.core.catalogue import PRETRAINED, presets
from netmark.core.errors import unknown
from netmark.core.modality import modality_of
from netmark.core.samples import Data, Samples, floats
from netmark.models.base import accuracy, batches, predict, spec_of
from netmark.models.description import is_pretrained
from netmark.models.freezing import frozen, unfrozen
from netmark.training.loop import fit, seeded
from netmark.training.objective import Objective
from netmark.training.recipe import Recipe

_RATES = 7e-3, 4e-3, 1e-3, 3e-4, 1e-4, 3e-5
_AGREEMENT = 0.93
_FEW_WEIGHTS = 4  # how much faster the trainable part of a partly frozen model may have to move


def tuning_recipe(
    model: nn.Module, samples: Samples, fastest: float = _RATES[0], keeping: Objective | None = None
) -> Recipe:
    """The highest rate, up to `fastest`, at which a few trial steps cost the model under 5 points.

    Safe rates differ a hundredfold between a small convolutional network and a pretrained transformer. With an
    objective for `keeping` the model as it is, the steps may instead change 7% of its answers to varied samples: its
    training samples would not show what a pretrained model forgets.
    """
    if getattr(model, "learns_by_itself", False):
        return Recipe()
    large = math.prod(samples.shape[1:]) > 64**2
    sample = samples.sample(200 if large else 500)
    if keeping:
        sample = varied_copies(sample)
        sample = sample.relabelled(predict(model, sample))
    floor = _AGREEMENT if keeping else accuracy(model, sample) - 0.05
    rates = [rate for rate in _RATES if rate <= fastest]
    if frozen(model):
        rates = [_FEW_WEIGHTS * rates[0], _FEW_WEIGHTS / 2 * rates[0], *rates]
    for rate in rates:
        recipe = Recipe(rate=rate, smoothing=0.1, batch=32 if large else 128)
        trial = copy.deepcopy(model)
        with unfrozen(trial):
            fit(trial, samples, recipe.but(schedule="constant").lasting(10), keeping, title="Finding a rate")
        if accuracy(trial, sample) >= floor:
            break
    return recipe.lasting(400)


def varied_copies(samples: Samples) -> Samples:
    """The same every time."""
    modality = modality_of(samples.shape)
    with seeded(0):
        copies = [modality.stored(modality.varied(floats(part))) for part in batches(samples)]
    return Samples(torch.cat(copies), samples.labels)


def recipe_for(model: nn.Module, data: Data, preset: str = "fast", start: object = None) -> Recipe:
    """The recipe that trains this architecture on this data: from scratch, unless it had a pretrained `start`."""
    spec = spec_of(model)
    known = presets(PRETRAINED if is_pretrained(start) else spec.arch if spec else "")
    if preset.lower() not in known:
        raise unknown("recipe for this architecture", preset, known)
    recipe = Recipe.parse(known[preset.lower()])
    return recipe.but(flip=recipe.flip and data.mirrors)


def adjusted(recipe: Recipe, epochs: float | None, settings: Mapping[str, Any] | None) -> Recipe:
    """The recipe with the user's changes. A stated number of epochs is exact."""
    changes = dict(settings or {}) | ({} if epochs is None else {"epochs": epochs})
    if "epochs" in Recipe.parse(changes).model_fields_set:
        recipe = recipe.but(min_steps=0)
    return recipe.but(**changes)
