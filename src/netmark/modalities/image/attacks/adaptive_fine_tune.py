"""Fine-tune while unlearning triggers guessed from knowledge of the scheme."""

from functools import partial

from netmark.attacks.common.base import Thief, asked
from netmark.attacks.fine_tune import FineTune
from netmark.core.samples import Samples
from netmark.modalities.image.attacks.common.reconstruction import Adaptive


class AdaptiveFineTune(Adaptive, FineTune):
    name = "adaptive-fine-tune"
    paper = "https://arxiv.org/abs/2106.10147"
    modality = "image"
    version = 2

    def samples(self, thief: Thief) -> Samples:
        queries = asked(thief, self.queries) if self.with_aux else thief.aux[:0]
        return self.informed(thief, partial(super().samples, thief), queries, has_scores=True)
