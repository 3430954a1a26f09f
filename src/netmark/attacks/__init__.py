"""Attacks, one to a file, and what a new one builds on. None can reach the owner's key."""

from typing import TYPE_CHECKING

from netmark.attacks.common.base import Attack, AttackOutput, Strength, Thief
from netmark.core import registry

Loot = AttackOutput

if TYPE_CHECKING:
    from netmark.attacks.divert import Divert as Divert
    from netmark.attacks.ensemble import Ensemble as Ensemble
    from netmark.attacks.fine_tune import FineTune as FineTune
    from netmark.attacks.overwrite import Overwrite as Overwrite
    from netmark.attacks.permute import Permute as Permute
    from netmark.attacks.piracy import Piracy as Piracy
    from netmark.attacks.prune import Prune as Prune
    from netmark.attacks.quantise import Quantise as Quantise
    from netmark.attacks.regularise import Regularise as Regularise
    from netmark.attacks.shift_weights import ShiftWeights as ShiftWeights
    from netmark.attacks.steal import Steal as Steal
    from netmark.attacks.transfer import Transfer as Transfer
    from netmark.modalities.image.attacks.adaptive_evade import AdaptiveEvade as AdaptiveEvade
    from netmark.modalities.image.attacks.adaptive_fine_tune import AdaptiveFineTune as AdaptiveFineTune
    from netmark.modalities.image.attacks.adaptive_prune import AdaptivePrune as AdaptivePrune
    from netmark.modalities.image.attacks.adaptive_steal import AdaptiveSteal as AdaptiveSteal
    from netmark.modalities.image.attacks.ambiguity import Ambiguity as Ambiguity
    from netmark.modalities.image.attacks.dehydra import Dehydra as Dehydra
    from netmark.modalities.image.attacks.distort import Distort as Distort
    from netmark.modalities.image.attacks.evade import Evade as Evade
    from netmark.modalities.image.attacks.false_claim import FalseClaim as FalseClaim
    from netmark.modalities.image.attacks.neural_cleanse import NeuralCleanse as NeuralCleanse
    from netmark.modalities.image.attacks.reconstruct import Reconstruct as Reconstruct
else:

    def __getattr__(name: str) -> type:
        return registry.exported("attacks", name)


__all__ = ["Attack", "AttackOutput", "Loot", "Strength", "Thief"]
