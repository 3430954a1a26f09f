"""The architectures for tables. Importing this does not import torch."""

from netmark.core.catalogue import Arch

_RECIPE = {"rate": 0.01, "epochs": 20, "batch": 128, "min_steps": 300, "smoothing": 0.1}
_HOME = "netmark.modalities.tabular"

ARCHS = {
    "mlp": Arch("For tables: hidden layers of 384 and 128.", f"{_HOME}.networks:mlp", (384, 128), {"fast": _RECIPE}),
    "forest": Arch("For tables: scikit-learn's random forest.", f"{_HOME}.estimators:forest", (), {"fast": {}}),
    "boosting": Arch("For tables: scikit-learn's boosted trees.", f"{_HOME}.estimators:boosting", (), {"fast": {}}),
}
