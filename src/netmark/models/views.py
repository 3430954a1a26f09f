"""Backbones and multi-label models, shown as classifiers so that every scheme and attack works on them.

A backbone's class is the nearest of a few inputs, its *landmarks*. A multi-label model's class is its whole set of
labels. Either follows from the model's outputs by a fixed linear map, which is never trained and never shipped.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.core.errors import NetmarkError
from netmark.core.samples import Data, Samples, numbered
from netmark.core.task import NEIGHBOURS
from netmark.models.base import Spec, device_of, run, spec_of
from netmark.models.guards import Guard, bare
from netmark.models.libraries import is_encoder

Outputs = Literal["classes", "embeddings", "labels"]

LANDMARKS, FEWEST_INPUTS, MOST_SETS = 32, 200, 1000
_MOST_INPUTS, _ROUNDS = 5000, 12
_SPREAD = 2.5  # the deviation of a backbone's logits
_COVERED = 0.9


def outputs_of(model: nn.Module) -> Outputs:
    """A module of the user's own says so in the attribute `netmark_outputs`."""
    if isinstance(model, Guard):
        return model.outputs or outputs_of(model.model)
    net = getattr(model, "net", model)
    if stated := getattr(model, "netmark_outputs", None) or getattr(net, "netmark_outputs", None):
        return stated
    if is_encoder(net):
        return "embeddings"
    is_multi_label = getattr(getattr(net, "config", None), "problem_type", None) == "multi_label_classification"
    return "labels" if is_multi_label else "classes"


class Head(Guard):
    """A linear layer on a backbone: a thief's classifier, or without `classes` her projection."""

    kind, is_layer = "head", True

    def __init__(self, model: nn.Module, width: int, count: int, classes: Sequence[str] = ()) -> None:
        super().__init__(model, width=width, count=count, classes=[*classes])
        self.layer, self.classes = nn.Linear(width, count, device=device_of(model)), tuple(classes)
        self.outputs = "classes" if classes else "embeddings"

    @property
    def spec(self) -> Spec | None:
        spec = spec_of(self.model)
        return spec and spec.model_copy(update={"classes": self.classes})

    def forward(self, inputs: Tensor) -> Tensor:
        embeddings = self.model(inputs).float()
        with torch.autocast(embeddings.device.type, enabled=False):  # embeddings lie far from 0, and near each other
            return self.layer(embeddings)


class View(Head):
    def claim(self) -> dict[str, Tensor]:
        """What a verifier needs in order to show a suspect in the same way."""
        raise NotImplementedError

    def over(self, model: nn.Module) -> "View":
        """The same view of another model."""
        raise NotImplementedError


class _Fixed(nn.Linear):
    """Its weights are buffers, so nothing trains them."""

    def __init__(self, layer: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        for name, tensor in layer.named_parameters():
            self.register_buffer(name, tensor.detach())

    def reset_parameters(self) -> None:
        """It stays as it is."""


class Landmarks(View):
    kind, netmark_task = "landmarks", NEIGHBOURS
    inputs: Tensor

    def __init__(self, model: nn.Module, width: int, count: int, classes: Sequence[str] = ()) -> None:
        super().__init__(model, width, count, [f"landmark {number}" for number in numbered(count)])
        self.layer = _Fixed(self.layer)

    @classmethod
    def at(cls, model: nn.Module, inputs: Tensor) -> "Landmarks":
        weight, bias = likeness(run(model, inputs).float())
        view = cls(model, weight.shape[1], len(weight)).train(model.training)
        view.layer.load_state_dict({"weight": weight, "bias": bias})
        view.inputs = inputs
        return view

    def claim(self) -> dict[str, Tensor]:
        return {"landmarks": self.inputs}

    def over(self, model: nn.Module) -> View:
        return self.at(model, self.inputs)


def likeness(landmarks: Tensor) -> tuple[Tensor, Tensor]:
    """A linear layer from an embedding to its likeness to each of these. No turn, scale or shift changes that."""
    directions = F.normalize(centred := landmarks - landmarks.mean(0), dim=1)
    others = (centred @ directions.T)[~torch.eye(len(landmarks), dtype=torch.bool)]
    weight = directions * _SPREAD / others.std().clamp(min=1e-20)
    return weight, -weight @ landmarks.mean(0)


class LabelSets(View):
    """A set's logit is the sum of its labels'. So the likeliest set holds the labels whose logits are above 0."""

    kind = "label-sets"
    sets: Tensor

    def __init__(self, model: nn.Module, width: int, count: int, classes: Sequence[str] = ()) -> None:
        super().__init__(model, width, count, classes)
        del self.layer
        self.register_buffer("sets", torch.zeros(count, width, device=device_of(model)))

    @classmethod
    def of(cls, model: nn.Module, sets: Tensor) -> "LabelSets":
        spec = spec_of(model)
        names = spec.classes if spec and len(spec.classes) == sets.shape[1] else numbered(sets.shape[1])
        classes = ["{" + ", ".join(names[place] for place in row.nonzero()[:, 0]) + "}" for row in sets]
        view = cls(model, sets.shape[1], len(sets), classes).train(model.training)
        view.sets.copy_(sets)
        return view

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.model(inputs).float()[:, None] * self.sets).sum(2)

    def claim(self) -> dict[str, Tensor]:
        return {"label_sets": self.sets.byte()}

    def over(self, model: nn.Module) -> View:
        return self.of(model, self.sets)


def shipped(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, View) else model


def claim_of(model: nn.Module) -> dict[str, Tensor]:
    view = bare(model)
    return view.claim() if isinstance(view, View) else {}


def by_landmarks(model: nn.Module, data: Data, landmarks: Tensor | None) -> tuple[nn.Module, Data]:
    """The data's own labels, if it has any, are no concern of a backbone's."""
    samples = (data.train + data.test).sample(_MOST_INPUTS)
    if len(samples) < FEWEST_INPUTS:
        raise NetmarkError(f"{len(samples)} inputs are too few for a backbone. Give at least {FEWEST_INPUTS}.")
    embeddings = run(model, samples).float()
    view = Landmarks.at(model, samples.take(_typical(embeddings)).cpu() if landmarks is None else landmarks)
    answers = view.layer(embeddings.to(device_of(model))).argmax(1).cpu()
    if len(answers.unique()) < LANDMARKS // 2:
        raise NetmarkError("The backbone gives nearly all of these inputs alike embeddings. Give more varied ones.")
    return view, replace(Data.holding_out(samples.relabelled(answers), view.classes, data.name), details=data.details)


def _typical(embeddings: Tensor) -> Tensor:
    """The places of the inputs that lie nearest to the centres of k-means."""
    rows = F.normalize(embeddings - embeddings.mean(0), dim=1)
    centres = rows[:LANDMARKS]
    for _ in range(_ROUNDS):
        centres = F.normalize(centres.index_add(0, (rows @ centres.T).argmax(1), rows), dim=1)
    return (centres @ rows.T).argmax(1)


def multi_hot(source: Any) -> Tensor | None:
    """The labels of a pair, if they are rows of 0 and 1 that do not all name just one class."""
    try:
        if not (isinstance(source, tuple) and len(source) == 2 and np.ndim(source[1]) == 2):
            return None
        rows = source[1] if isinstance(source[1], Tensor) else torch.tensor(np.asarray(source[1]))
    except (TypeError, ValueError, RuntimeError):
        return None
    is_hot = rows.shape[1] > 1 and bool(((rows == 0) | (rows == 1)).all())
    return rows.bool().cpu() if is_hot and (rows.sum(1) != 1).any() else None


def by_label_sets(model: nn.Module, data: Data, truth: Tensor | None, sets: Tensor | None) -> tuple[nn.Module, Data]:
    """All of the `data` are in `train`. Without the `truth`, the model's own answers stand in for it."""
    answers = run(model, data.train) > 0
    if truth is not None and truth.shape != answers.shape:
        raise NetmarkError(
            f"The model gives {answers.shape[1]} labels for each of {len(answers):,} inputs, and the data has "
            f"{len(truth):,} rows of {truth.shape[1]}. Give the model and the data that belong together."
        )
    wanted = answers if truth is None else truth
    view = LabelSets.of(model, _common_sets(torch.cat([answers, wanted])) if sets is None else sets)
    places = {tuple(row): place for place, row in enumerate(view.sets.bool().tolist())}
    labels = torch.tensor([places.get(tuple(row), -1) for row in wanted.tolist()])
    if (covered := float((labels >= 0).float().mean())) < _COVERED:
        raise NetmarkError(
            f"The {len(places):,} commonest sets of labels cover only {covered:.0%} of these inputs, and netmark needs "
            f"{_COVERED:.0%} in order to see what a mark costs. Mark a model with fewer labels for each input."
        )
    samples: Samples = data.train.relabelled(labels)[(labels >= 0).nonzero()[:, 0]]
    held = Data.holding_out(samples, view.classes, data.name)
    return view, replace(held, labelled=truth is not None, details=data.details)


def _common_sets(rows: Tensor) -> Tensor:
    """No label, each label alone, the sets that were seen, and then those that differ from them by one label."""
    singles = torch.eye(rows.shape[1], dtype=torch.bool)
    seen = torch.tensor([row for row, _ in Counter(map(tuple, rows.tolist())).most_common(MOST_SETS)])
    near = (seen[: MOST_SETS // len(singles) + 1, None] ^ singles).flatten(0, 1)
    every = torch.cat([singles[:1] & False, singles, seen, near])
    return torch.tensor([*dict.fromkeys(map(tuple, every.tolist()))][: MOST_SETS + len(singles)])
