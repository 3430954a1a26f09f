"""The architecture for tables. Importing this does not import torch."""

from netmark.core.catalogue import Arch

_RECIPE = {"rate": 0.01, "epochs": 20, "batch": 128, "min_steps": 300, "smoothing": 0.1}
_BUILDER = "netmark.modalities.tabular.modality:mlp"

ARCHS = {"mlp": Arch("For tables: hidden layers of 384 and 128.", _BUILDER, (384, 128), {"fast": _RECIPE})}
