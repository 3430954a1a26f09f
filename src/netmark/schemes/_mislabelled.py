"""Schemes whose triggers are training images under wrong labels."""

import torch

from netmark.key import Key
from netmark.schemes._base import Job
from netmark.schemes._triggers import RandomLabelScheme, take_out


class MislabelledScheme(RandomLabelScheme):
    family = "in-distribution"
    uses_training_images = True
    excludes = True

    def claim(self, job: Job, key: Key) -> Key:
        index = (key.stream / "images").permutation(len(job.images))[: self.size]
        chosen = take_out(job, torch.from_numpy(index))
        return key.claiming(images=chosen.pixels, excluded=chosen.labels)
