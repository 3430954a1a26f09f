"""Leave the model alone, and answer at random to queries that read like no ordinary text.

She judges them by a bigram model of her own texts. The threshold is set on texts that it did not see, so that the
false-alarm rate holds on fresh ones.
"""

from collections.abc import Iterator

import torch
from pydantic import Field

from netmark.attacks.common.base import FALSE_ALARM_RATE, Attack, AttackOutput, Thief
from netmark.core.errors import NotApplicable
from netmark.modalities.text.guards import PerplexityFilter
from netmark.models.base import device_of

_FALSE_ALARMS = 0.01, 0.02, 0.04
_FOLDS = 10


class Perplexity(Attack):
    name = "perplexity"
    modality = "text"
    kind = "input"
    axis = FALSE_ALARM_RATE.name
    strength = FALSE_ALARM_RATE

    false_alarms: float | None = Field(
        None, gt=0, lt=1, description="The share of ordinary texts to refuse. By default 1% to 4% are tried."
    )

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        if len(own := thief.own.inputs) < _FOLDS:
            raise NotApplicable(f"The thief needs {_FOLDS} texts to learn what ordinary ones look like.")
        guard, surprises = PerplexityFilter(thief.copy()).to(device_of(thief.model)).eval(), []
        for held in (torch.arange(len(own)) % _FOLDS == fold for fold in range(_FOLDS)):
            guard.learn(own[~held])
            surprises.append(guard.surprise(own[held]))
        guard.learn(own)
        for rate in self.levels([self.false_alarms] if self.false_alarms else _FALSE_ALARMS):
            guard.threshold.copy_(torch.cat(surprises).quantile(1 - rate))
            yield AttackOutput(guard, rate)
