"""Steal while unlearning triggers guessed from knowledge of the scheme."""

from netmark.attacks._base import Thief
from netmark.attacks._reconstruction import Adaptive
from netmark.attacks.steal import Steal
from netmark.data import Images


class AdaptiveSteal(Adaptive, Steal):
    name = "adaptive-steal"

    def images(self, thief: Thief) -> Images:
        return self.informed(thief, super().images(thief))
