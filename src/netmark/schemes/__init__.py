"""Watermarking schemes, one to a file, and what a new one builds on. A scheme's class is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

from netmark.core import registry
from netmark.schemes.common.base import Finding, Job, Scheme
from netmark.schemes.common.bits import BitScheme
from netmark.schemes.common.triggers import RandomLabelScheme

if TYPE_CHECKING:
    from netmark.modalities.image.schemes.app import App as App
    from netmark.modalities.image.schemes.blackmarks import BlackMarks as BlackMarks
    from netmark.modalities.image.schemes.common.patterns import PatternScheme as PatternScheme
    from netmark.modalities.image.schemes.common.patterns import Stamp as Stamp
    from netmark.modalities.image.schemes.content import Content as Content
    from netmark.modalities.image.schemes.encoder import Encoder as Encoder
    from netmark.modalities.image.schemes.entangled import Entangled as Entangled
    from netmark.modalities.image.schemes.frontier import Frontier as Frontier
    from netmark.modalities.image.schemes.hash_chain import HashChain as HashChain
    from netmark.modalities.image.schemes.ipguard import IpGuard as IpGuard
    from netmark.modalities.image.schemes.margin import Margin as Margin
    from netmark.modalities.image.schemes.mark import Mark as Mark
    from netmark.modalities.image.schemes.mea import Mea as Mea
    from netmark.modalities.image.schemes.new_label import NewLabel as NewLabel
    from netmark.modalities.image.schemes.noise import Noise as Noise
    from netmark.modalities.image.schemes.null_embedding import NullEmbedding as NullEmbedding
    from netmark.modalities.image.schemes.passport import Passport as Passport
    from netmark.modalities.image.schemes.unrelated import Unrelated as Unrelated
    from netmark.schemes.abstract import Abstract as Abstract
    from netmark.schemes.dawn import Dawn as Dawn
    from netmark.schemes.deepmarks import DeepMarks as DeepMarks
    from netmark.schemes.deepsigns import DeepSigns as DeepSigns
    from netmark.schemes.deepsigns_whitebox import DeepSignsWhiteBox as DeepSignsWhiteBox
    from netmark.schemes.exp_weighting import ExpWeighting as ExpWeighting
    from netmark.schemes.ingrain import Ingrain as Ingrain
    from netmark.schemes.riga import Riga as Riga
    from netmark.schemes.spread import Spread as Spread
    from netmark.schemes.ties import Ties as Ties
    from netmark.schemes.uchida import Uchida as Uchida
else:

    def __getattr__(name: str) -> type:
        if name in ("PatternScheme", "Stamp"):
            return getattr(import_module("netmark.modalities.image.schemes.common.patterns"), name)
        return registry.exported("schemes", name)


__all__ = ["BitScheme", "Finding", "Job", "RandomLabelScheme", "Scheme"]
