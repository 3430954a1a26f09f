"""Steal while unlearning triggers guessed from knowledge of the scheme."""

from functools import partial

from netmark.attacks.common.base import Thief, asked
from netmark.attacks.steal import Steal
from netmark.core.samples import Samples
from netmark.modalities.image.attacks.common.reconstruction import Adaptive


class AdaptiveSteal(Adaptive, Steal):
    name = "adaptive-steal"
    paper = "https://arxiv.org/abs/2106.10147"
    modality = "image"
    version = 2

    def samples(self, thief: Thief) -> Samples:
        has_scores = self.answers == "scores" or self.family == "tilt"  # against a tilt she may hold the weights
        return self.informed(thief, partial(super().samples, thief), asked(thief, self.queries), has_scores)
