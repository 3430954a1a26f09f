"""Leave the model alone, and pass every query through JPEG, a smaller size or a shift."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from netmark.archs.guards import Distortion
from netmark.attacks._base import Attack, Loot, Thief
from netmark.errors import NotApplicable


class Distort(Attack):
    name = "distort"

    transform: Literal["jpeg", "resize", "shift"] = Field("jpeg", description="What happens to each query.")
    quality: int = Field(75, ge=1, le=100, description="For jpeg.")
    scale: float = Field(0.75, gt=0, le=1, description="For resize: down to this share of each side, and back up.")
    distance: int = Field(1, ge=1, le=256, description="For shift: pixels down and to the right.")

    def run(self, thief: Thief) -> Iterator[Loot]:
        if self.transform == "jpeg" and thief.own.shape[0] not in (1, 3):
            raise NotApplicable("JPEG takes grey or RGB images only.")
        amount = {"jpeg": self.quality, "resize": self.scale, "shift": self.distance}[self.transform]
        yield Loot(Distortion(thief.copy(), self.transform, amount).eval())
