"""A watermarking scheme for netmark: quilts of patches from training images, each with its own random label."""

import torch
from pydantic import Field

from netmark import Key
from netmark.schemes import Job, RandomLabelScheme


class Quilt(RandomLabelScheme):
    name = "quilt"
    family = "in-distribution"  # what a thief who knows the scheme would search for

    patches: int = Field(3, ge=2, le=8, description="Patches along each side.")

    def claim(self, job: Job, key: Key) -> Key:
        _, height, width = key.shape
        rows, columns = (torch.arange(side) * self.patches // side for side in (height, width))
        patch = rows[:, None] * self.patches + columns
        quilts = torch.zeros(self.size, *key.shape, dtype=torch.uint8)
        for number in range(self.patches**2):
            donors = job.images[(key.stream / number).integers(len(job.images), self.size)]
            quilts = torch.where(patch == number, donors.pixels, quilts)
        return key.claiming(images=quilts)
