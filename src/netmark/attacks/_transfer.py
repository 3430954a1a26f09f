"""Models that owe nothing to the marked one's weights."""

import torch
from torch import nn

from netmark.archs.building import create, recipe_for
from netmark.archs.guards import bare
from netmark.attacks._base import Thief
from netmark.attacks._data import asked
from netmark.data import Images
from netmark.errors import NetmarkError, NotApplicable
from netmark.io.models import load
from netmark.model import layers_in_order, reinitialised, spec_of
from netmark.training import fit

_FLIPS = (), (2,), (3,), (2, 3)


def honest(thief: Thief, number: int) -> nn.Module:
    """One of a series of models trained on her true labels alone. It is shared, so copy it before changing it."""

    def train() -> nn.Module:
        model = reinitialised(bare(thief.model))
        return fit(model, thief.own, recipe_for(model, thief.data), title="Training a model of her own")

    return thief.once(("honest", number), train)


def head_of(model: nn.Module, thief: Thief) -> nn.Conv2d | nn.Linear:
    layers = layers_in_order(model, thief.own.pixels)
    if not layers:
        raise NotApplicable("The model has no convolution or linear layer to serve as its last.")
    return layers[-1]


def pretrained(model: nn.Module, thief: Thief, steps: int) -> nn.Module:
    """Auxiliary images have no labels, so the model learns which way each was flipped. Then it gets a fresh head."""
    head, flips = head_of(model, thief), _FLIPS[: len(thief.classes)]
    parts = asked(thief, 20_000).tensor_split(len(flips))
    pixels = torch.cat([part.flip(axes) for part, axes in zip(parts, flips, strict=True)])
    labels = torch.cat([torch.full((len(part),), number) for number, part in enumerate(parts)])
    fit(
        model, Images(pixels, labels), recipe_for(model, thief.data).but(flip=False).lasting(steps), None, "Pretraining"
    )
    head.reset_parameters()
    return model


def transplanted(path: str, thief: Thief) -> nn.Module:
    """A classifier for her task, with every weight of the file's model that fits, except its last layer's."""
    donor = bare(load(path))
    spec = spec_of(donor)
    if spec is None or spec.shape != thief.own.shape:
        raise NetmarkError(f"{path} takes images of another shape. Give a model trained on images like these.")
    model = create(spec.arch, thief.data)
    own = model.state_dict()
    if own.keys() != donor.state_dict().keys():
        raise NetmarkError(f"{path} is not a plain {spec.arch}. Give a model that `netmark train` could have made.")
    model.load_state_dict(own | {name: old for name, old in donor.state_dict().items() if old.shape == own[name].shape})
    head_of(model, thief).reset_parameters()
    return model
