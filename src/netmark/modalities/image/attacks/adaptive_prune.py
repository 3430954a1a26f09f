"""Cut the neurons that guessed triggers excite most, in the fully connected layers.

The neurons that remain take over what the cut ones did on ordinary images, by least squares, which lets the thief cut
deeper than Lee et al. could.
"""

from collections.abc import Iterator
from itertools import starmap

from netmark.attacks.common.base import AttackOutput, Thief
from netmark.attacks.prune import Pruning
from netmark.modalities.image.attacks.common.cutting import Cutter
from netmark.modalities.image.attacks.common.reconstruction import Adaptive


class AdaptivePrune(Adaptive, Pruning):
    name = "adaptive-prune"
    paper = "https://arxiv.org/abs/2106.10147"
    modality = "image"
    version = 2

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        yield from starmap(AttackOutput, Cutter(thief).cut(self.guesses(thief).triggers, self.rates()))
