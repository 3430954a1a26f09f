"""Pass every clip through MP3, resampling, noise, trimming or the like."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from netmark.attacks.common.base import AttackOutput, Strength, Thief
from netmark.attacks.common.repair import Repairing
from netmark.core.samples import Samples
from netmark.modalities.audio.details import USUAL_RATE, Sampling
from netmark.modalities.audio.guards import TRANSFORMS, Degradation
from netmark.modalities.audio.sounds import quantised
from netmark.models.base import run

Name = Literal["resample", "mp3", "ogg", "noise", "gain", "shift", "trim"]


class Degrade(Repairing):
    name = "degrade"
    modality = "audio"
    kind = "input"

    transform: Name = Field("resample", description=f"What happens to each query: {', '.join(TRANSFORMS)}.")
    amount: float | None = Field(
        None, description="A share of the rate, a compression level, decibels or ms. By default a range is tried."
    )
    repair: int = Field(0, ge=0, le=10**6, description="Steps of training the model on her clips, so degraded.")

    @property
    def axis(self) -> str | None:  # type: ignore[override]
        return TRANSFORMS[self.transform].unit if self.amount is None else None

    @property
    def strength(self) -> Strength:  # type: ignore[override]
        _, unit, (least, most), ladder = TRANSFORMS[self.transform]
        if ladder[0] > ladder[-1]:
            return Strength(unit, most, max(least, 0.01), lambda amount: 0.7 * amount)
        return Strength(unit, max(least, 0.01), most, lambda amount: 1.5 * amount)

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        rate = Sampling.of(thief.data.details).rate or USUAL_RATE
        for amount in self.levels(TRANSFORMS[self.transform].ladder if self.amount is None else [self.amount]):
            guard = Degradation(thief.copy(), self.transform, amount, rate).eval()
            if self.repair:
                heard = quantised(run(guard, thief.own.inputs, guard.degraded))
                self.repaired(thief, guard.model, Samples(heard, thief.own.labels))
            yield AttackOutput(guard, amount if self.axis else None, level=amount)
