"""Let a model of her own answer the queries that look like `spread`'s: blends, crops, and those with odd features."""

import copy
from collections.abc import Iterator

import torch
from pydantic import Field

from netmark.attacks.common import informed
from netmark.attacks.common.base import Attack, AttackOutput, Strength, Thief
from netmark.attacks.common.own_models import head_of
from netmark.models.base import device_of, run
from netmark.models.guards import Diversion, bare
from netmark.schemes.spreading.survey import Ridge


class Divert(Attack):
    name = "divert"
    kind = "input"
    axis = "false-alarm rate"
    strength = Strength(axis, 1e-3, 0.99, lambda rate: 2 * rate)

    false_alarms: float | None = Field(
        None, gt=0, lt=1, description="The share of ordinary inputs to divert. By default 5% and 20% are tried."
    )

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        learnt, spared = thief.split()
        width = head_of(bare(thief.model), thief).weight.shape[1]
        guard = Diversion(thief.copy(), width).to(device_of(thief.model)).eval()
        guard.honest = copy.deepcopy(thief.unaided())
        made = informed.blends(thief, len(learnt)), informed.crops(thief, len(learnt) // 4 + 1)
        ordinary, odd = (run(guard, inputs, guard.features) for inputs in (learnt.inputs, torch.cat(made)))
        kinds = torch.cat([torch.zeros(len(ordinary), 1), torch.ones(len(odd), 1)])
        guard.direction.copy_(Ridge(torch.cat([ordinary, odd])).solved(kinds, 1e-2)[:-1, 0])
        guard.centre.copy_(ordinary.mean(0))
        oddness = run(guard, spared.inputs, lambda inputs: guard.oddness(guard.features(inputs)))
        for rate in self.levels([self.false_alarms] if self.false_alarms else (0.05, 0.2)):
            # A trigger lies far out, so a tenth of her false alarms is enough for that sign.
            limits = [column.quantile(1 - share * rate) for column, share in zip(oddness.T, (0.9, 0.1), strict=True)]
            guard.thresholds.copy_(torch.stack(limits))
            yield AttackOutput(guard, rate)
