"""Cut the neurons that guessed triggers excite most, in the fully connected layers.

The neurons that remain take over what the cut ones did on ordinary images, by least squares, which lets the thief cut
deeper than Lee et al. could.
"""

from collections.abc import Iterator
from itertools import starmap

from netmark.attacks._base import Loot, Thief
from netmark.attacks._cutting import Cutter
from netmark.attacks._reconstruction import Adaptive
from netmark.attacks.prune import Pruning


class AdaptivePrune(Adaptive, Pruning):
    name = "adaptive-prune"

    def run(self, thief: Thief) -> Iterator[Loot]:
        yield from starmap(Loot, Cutter(thief).cut(self.guesses(thief).triggers, self.rates()))
