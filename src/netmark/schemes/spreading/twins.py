"""Twins: triggers that the backbone sees as it sees an ordinary input, their *anchor*, which the key picks.

Whatever head a thief puts on that backbone answers a trigger as it answers the anchor. The test compares answers with
each other, and so needs no class names, no label map and no reference model.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from netmark.core import stats
from netmark.core.key import Key
from netmark.core.modality import SLIGHT_MOVES, modality_of
from netmark.schemes.spreading.probes import unpacked

ANCHORS, MOST_TRIGGERS = 64, 1000
VIEWS = len(SLIGHT_MOVES)

_CLEAREST = 0.7  # the share of inputs whose features are too faint for an anchor
_WILD = 4  # times the usual length, at which features have exploded
_KEPT = 0.3  # the share of answers that a thief's model is expected to leave alike
_POINTS = 8


def far_apart(features: Tensor) -> Tensor:
    """The places of inputs with strong features, each as unlike the earlier ones as can be."""
    centred = features - features.mean(0)
    lengths, directions = centred.norm(dim=1), F.normalize(centred, dim=1)
    clear = (lengths >= lengths.quantile(_CLEAREST)) & (lengths < _WILD * lengths.median())
    likeness, chosen = torch.where(clear, -1.0, 1.0), []
    for _ in range(min(ANCHORS, len(features))):
        chosen.append(place := int(likeness.argmin()))
        likeness = torch.maximum(likeness, directions @ directions[place])
        likeness[place] = 2
    return torch.tensor(chosen)


@dataclass(frozen=True)
class Twins:
    triggers: Tensor
    anchors: Tensor

    @classmethod
    def of(cls, key: Key) -> Self | None:
        if "triggers" not in key.claim:
            return None
        return cls(unpacked(key, "triggers"), unpacked(key, "sources")[key.claim["anchors"]])

    @staticmethod
    def check(key: Key) -> None:
        if "triggers" in key.claim:
            key.require("anchors", torch.int64, range(2, ANCHORS + 1), below=len(unpacked(key, "sources")))
            if len(unpacked(key, "triggers")) > MOST_TRIGGERS:
                raise ValueError

    def picks(self, key: Key) -> Tensor:
        """Each trigger's anchor. They are uniform and independent."""
        return torch.from_numpy((key.bound / "anchors").integers(len(self.anchors), len(self.triggers)))

    def views(self, which: slice) -> Tensor:
        """For each of these slight moves, the triggers and then the anchors."""
        inputs = torch.cat([self.triggers, self.anchors])
        modality = modality_of(inputs.shape[1:])
        return torch.cat([modality.moved(inputs, torch.full((len(inputs),), move)) for move in SLIGHT_MOVES[which]])

    def points(self, kinds: Tensor) -> Tensor:
        """Triggers by anchors: how alike their answers to the `views` are. A rare answer counts for more."""
        kinds = kinds.unique(return_inverse=True)[1].view(-1, len(self.triggers) + len(self.anchors))
        triggers, anchors = F.one_hot(kinds).double().mean(0).split([len(self.triggers), len(self.anchors)])
        surprise = (_KEPT * anchors / anchors.mean(0).clamp(min=1e-9)).log1p()
        return (_POINTS * triggers @ surprise.T + 0.25).round().long()  # off the halves, where machines round apart

    def is_steady(self, kinds: Tensor) -> bool:
        """Whether an anchor keeps its answer under a slight move, more than answers drawn at random would."""
        first, second = kinds.view(-1, len(self.triggers) + len(self.anchors))[:2, len(self.triggers) :]
        chances = (first[:, None] == second).double().mean(1)
        return stats.reaches(stats.poisson_binomial_tail(int((first == second).sum()), chances.numpy()), 1e-3)


def tail(points: Tensor, picks: Tensor) -> float:
    """log10 of the chance that anchors picked at random earn as many points. The points owe nothing to the picks."""
    return stats.choice_tail(points.numpy(), int(points.gather(1, picks[:, None]).sum()))
