"""Round every row's numbers, clip them to their range, or drop rows that are outliers."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from netmark.attacks.common.base import Attack, AttackOutput, Strength, Thief
from netmark.modalities.tabular.guards import Screening, Snapping
from netmark.modalities.tabular.schema import Schema
from netmark.models.base import device_of

_WAYS = {
    "round": (Snapping.rounding, Strength("step in deviations", 0.01, 4, lambda step: 1.5 * step), (0.1, 0.25, 0.5, 1)),
    "clip": (Snapping.clipping, Strength("share clipped", 1e-4, 0.4, lambda share: 2 * share), (1e-4, 0.01, 0.05)),
    "outliers": (Screening.flagging, Strength("share flagged", 1e-3, 0.9, lambda share: 2 * share), (0.01, 0.05, 0.1)),
}


class CleanRows(Attack):
    name = "clean-rows"
    modality = "tabular"
    kind = "input"

    how: Literal["round", "clip", "outliers"] = Field("outliers", description="round, clip or outliers.")
    amount: float | None = Field(
        None, gt=0, le=4, description="The step in deviations, or the share of rows. By default a range is tried."
    )

    @property
    def strength(self) -> Strength:  # type: ignore[override]
        return _WAYS[self.how][1]

    @property
    def axis(self) -> str | None:  # type: ignore[override]
        return None if self.amount else self.strength.name

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        guarded, strength, ladder = _WAYS[self.how]
        schema = Schema.of(thief.details, thief.own.shape[0])
        for amount in self.levels((min(self.amount, strength.strongest),) if self.amount else ladder):
            guard = guarded(thief.copy(), thief.own.inputs, schema, amount).to(device_of(thief.model))
            yield AttackOutput(guard.eval(), amount if self.axis else None, level=amount)
