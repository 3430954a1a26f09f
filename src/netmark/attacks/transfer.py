"""Reuse the backbone for another task, under a new head: the commonest real theft.

She tries several rates and keeps the one that serves her task best. The owner's accuracy means nothing to her, so
this attack costs her nothing, and wins if the mark is not found.
"""

import copy
from collections.abc import Iterator
from typing import Literal

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from netmark.attacks.common.base import Attack, AttackOutput, Thief, asked
from netmark.attacks.common.own_models import head_of
from netmark.attacks.fine_tune import FrozenBody, rates_around
from netmark.core.errors import NetmarkError, NotApplicable
from netmark.core.modality import load_data
from netmark.core.samples import Data, describe, numbered
from netmark.models.base import accuracy, count_classes, run, spec_of
from netmark.models.views import Head, Landmarks, shipped
from netmark.schemes.spreading.survey import Ridge
from netmark.training import Recipe, fit

_RATES = {"all": 1e-3, "last": 1e-2}
_JUDGED, _PROBED = 2000, 5000
_SURE = 12  # the logit of the right class


class Transfer(Attack):
    name = "transfer"
    axis = "learning rate"

    task: str | None = Field(None, description="Her labelled data. By default a task that needs no labels.")
    layers: Literal["all", "last"] = Field("all", description="Which layers train. `last` is a linear probe.")
    rate: float | None = Field(None, gt=0, description="Of Adam. By default she tries three, around the usual one.")
    epochs: float = Field(3, gt=0, description="Passes over her data.")
    samples: int = Field(20_000, ge=10, description="The most that she trains on.")

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        data = thief.once(("task", self.task), lambda: self._data(thief))
        train, test = data.train.sample(self.samples), data.test.sample(_JUDGED)
        recipe = Recipe(optimiser="adam", epochs=self.epochs, shift=thief.modality.extent(data.shape) // 12)
        objective, outputs = FrozenBody(0, 0, 0, 0, None) if self.layers == "last" else None, []
        for rate in [self.rate] if self.rate else rates_around(_RATES[self.layers]):
            model = self._with_new_head(thief, data)
            fit(model, train, recipe.but(rate=rate, flip=data.mirrors), objective, "Transferring")
            outputs.append(AttackOutput(model.requires_grad_(), rate, offered=False, accuracy=accuracy(model, test)))
        best = max(outputs, key=lambda output: output.accuracy or 0)
        for output in outputs:
            yield AttackOutput(output.model, output.at, offered=output is best, accuracy=output.accuracy)

    def _data(self, thief: Thief) -> Data:
        if self.task is None:
            samples = thief.modality.pretext(asked(thief, self.samples), 4)
            return Data.holding_out(samples, numbered(int(samples.labels.max()) + 1))
        spec, shape = spec_of(thief.model), thief.own.shape
        if (data := load_data(self.task, shape, spec.framing if spec else None)).shape != shape:
            raise NetmarkError(f"The model takes {describe(shape)}, and {data.name} has {describe(data.shape)}.")
        return data

    def _with_new_head(self, thief: Thief, data: Data) -> nn.Module:
        view = thief.copy().requires_grad_(self.layers == "all")
        if isinstance(view, Landmarks):
            probed = Head(view.model, view.layer.in_features, len(data.classes), data.classes)
            fitted = thief.once(("probe", self.task, self.samples), lambda: _probe(view.model, data, self.samples))
            probed.layer.load_state_dict({"weight": fitted[:-1].T, "bias": fitted[-1]})
            return probed
        (model := shipped(view)).netmark_outputs = "classes"  # type: ignore[assignment]
        head = head_of(model, thief)
        for name, old in [*head.named_parameters(recurse=False)]:
            setattr(head, name, nn.Parameter(old.new_empty(len(data.classes), *old.shape[1:])))
        setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", len(data.classes))
        head.reset_parameters()
        if (spec := spec_of(model)) and "spec" in vars(model):
            arguments = copy.deepcopy(spec.arguments)
            if "id2label" in arguments:
                arguments |= {"id2label": {str(n): name for n, name in enumerate(data.classes)}, "label2id": None}
                arguments |= {"problem_type": None}
            vars(model)["spec"] = spec.model_copy(update={"classes": data.classes, "arguments": arguments})
            vars(model).pop("netmark_origin", None)  # its library's files would name the old classes
        if count_classes(model, thief.own.inputs) != len(data.classes):
            raise NotApplicable("The model's last layer does not give its logits, so she cannot exchange it.")
        return model


def _probe(backbone: nn.Module, data: Data, samples: int) -> Tensor:
    """A head by least squares. At the rates that suit a backbone, a random one would hardly learn."""
    train = data.train.sample(min(samples, _PROBED))
    wanted = _SURE * F.one_hot(train.labels, len(data.classes)).float()
    return Ridge(run(backbone, train).float()).solved(wanted, 0.03)
