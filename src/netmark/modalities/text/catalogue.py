"""The architecture for text. Importing this does not import torch."""

from netmark.core.catalogue import Arch

_RECIPE = {"optimiser": "adam", "rate": 0.03, "epochs": 10, "batch": 128, "min_steps": 100}
_BUILDER = "netmark.modalities.text.tfidf:Tfidf"

ARCHS = {"tfidf": Arch("For text: a linear layer on the TF-IDF of words and pairs.", _BUILDER, (), {"fast": _RECIPE})}
