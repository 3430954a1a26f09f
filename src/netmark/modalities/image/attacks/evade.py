"""Leave the model alone, and answer at random to queries that look like no ordinary image.

One autoencoder for each class learns the thief's images of that class. Thresholds are set on images that the
autoencoders did not see, so that the false-alarm rate holds on fresh ones.
"""

from collections.abc import Iterator

import torch
from pydantic import Field

from netmark.attacks.common.base import FALSE_ALARM_RATE, Attack, AttackOutput, Thief
from netmark.core.errors import NotApplicable
from netmark.core.samples import floats
from netmark.modalities.image.guards import QueryFilter
from netmark.models.base import device_of, predict, run

_FALSE_ALARMS = 0.001, 0.01, 0.02, 0.04
_FOLDS = 5


class Evade(Attack):
    name = "evade"
    paper = "https://arxiv.org/abs/2106.10147"
    modality = "image"
    kind = "input"
    axis = FALSE_ALARM_RATE.name
    strength = FALSE_ALARM_RATE

    false_alarms: float | None = Field(
        None, gt=0, lt=1, description="The share of ordinary images to refuse. By default 0.1% to 4% are tried."
    )
    codes: int = Field(24, ge=1, description="The width of each autoencoder's hidden layer.")

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        own, classes, device = thief.own, len(thief.classes), device_of(thief.model)
        fold = torch.empty(len(own), dtype=torch.int64)
        fold[own.labels.argsort(stable=True)] = torch.arange(len(own)) % _FOLDS
        if torch.bincount(own.labels, minlength=classes).min() < _FOLDS:
            raise NotApplicable(f"The thief needs {_FOLDS} images of every class to train its autoencoder.")
        seen = run(thief.model, own.inputs, QueryFilter.flattened)
        guard = QueryFilter(thief.copy(), classes, seen.shape[1], self.codes).to(device).eval()
        predicted, scores = predict(thief.model, own.inputs), torch.empty(len(own), 3)
        for held in (fold == number for number in range(_FOLDS)):
            guard.learn(seen[~held], own.labels[~held])
            scores[held] = guard.scores(floats(own.inputs[held]).to(device), predicted[held].to(device)).cpu()
        guard.learn(seen, own.labels)

        # Each class and score has its own centre and spread, and one cut on the largest of the three sets the rate.
        groups = [scores[(predicted == label) | (own.labels == label)] for label in range(classes)]
        centres = torch.stack([group.mean(0) for group in groups])
        spreads = torch.stack([group.std(0) for group in groups]) + 1e-9
        oddness = ((scores - centres[predicted]) / spreads[predicted]).amax(1)
        for rate in self.levels([self.false_alarms] if self.false_alarms else _FALSE_ALARMS):
            guard.thresholds.copy_(centres + spreads * oddness.quantile(1 - rate))
            yield AttackOutput(guard, rate)
