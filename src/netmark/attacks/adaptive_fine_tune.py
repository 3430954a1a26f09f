"""Fine-tune while unlearning triggers guessed from knowledge of the scheme."""

from netmark.attacks._base import Thief
from netmark.attacks._reconstruction import Adaptive
from netmark.attacks.fine_tune import FineTune
from netmark.data import Images


class AdaptiveFineTune(Adaptive, FineTune):
    name = "adaptive-fine-tune"

    def images(self, thief: Thief) -> Images:
        return self.informed(thief, super().images(thief))
