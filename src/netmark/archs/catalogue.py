"""The architectures' names and recipes. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]

LENET: Settings = {"rate": 0.014, "epochs": 1.5, "batch": 256, "min_steps": 300, "smoothing": 0.1}
DEEP: Settings = {
    "rate": 0.012,
    "epochs": 12,
    "batch": 256,
    "min_steps": 300,
    "smoothing": 0.1,
    "shift": 2,
    "flip": True,
}
AIR: Settings = DEEP | {"batch": 1024, "rate": 0.025, "weight_decay": 0.1}
OTHER: Settings = DEEP | {"rate": 2e-3, "batch": 128}
"""For architectures that netmark knows nothing about."""

# Table 6.7 of the thesis. Its epoch counts are where early stopping ended, out of at most 200.
_THESIS: Settings = {"optimiser": "sgd", "rate": 0.1, "weight_decay": 5e-4, "batch": 64, "epochs": 200, "patience": 20}
_STEPS: Settings = _THESIS | {"schedule": "steps", "mixed_precision": False}
_COSINE: Settings = _STEPS | {"schedule": "cosine", "shift": 4, "flip": True}
_ADAM: Settings = _STEPS | {"optimiser": "adam", "rate": 1e-3, "weight_decay": 0}


@dataclass(frozen=True)
class Arch:
    summary: str
    builder: str
    """`module:function` under `netmark.archs`, called with the shape, the class count and `arguments`."""
    arguments: tuple[Any, ...]
    fast: Settings
    thesis: Settings


ARCHS = {
    "lenet1": Arch("LeNet-1: two convolutions and one linear layer.", "lenet:lenet", ((4, 12), ()), LENET, _ADAM),
    "lenet3": Arch("LeNet-3: two convolutions and two linear layers.", "lenet:lenet", ((6, 16), (84,)), LENET, _STEPS),
    "lenet5": Arch(
        "LeNet-5: two convolutions, three linear layers.", "lenet:lenet", ((6, 16), (120, 84)), LENET, _STEPS
    ),
    "simplenet": Arch("SimpleNet: 13 convolutions.", "plain:simplenet", (), DEEP, _STEPS),
    "densenet": Arch("The thesis's DenseNet, with growth 16.", "densenet:densenet", (), DEEP, _COSINE),
    "resnet10": Arch("A small residual network that trains on a CPU.", "resnet:resnet10", (), DEEP, _COSINE),
    "resnet18": Arch("ResNet-18.", "resnet:resnet", ((2, 2, 2, 2),), DEEP, _COSINE),
    "resnet34": Arch("ResNet-34.", "resnet:resnet", ((3, 4, 6, 3),), DEEP, _COSINE),
    "resnet50": Arch("ResNet-50, with bottleneck blocks.", "resnet:resnet", ((3, 4, 6, 3), 64, True), DEEP, _COSINE),
    "resnet56": Arch("ResNet-56: deep and narrow.", "resnet:resnet", ((9, 9, 9), 16), DEEP, _COSINE),
    "airnet": Arch("A wide, shallow network that trains in seconds on a GPU.", "plain:airnet", (), AIR, _COSINE),
    "vgg16": Arch("VGG-16 with batch normalisation.", "plain:vgg16", (), DEEP, _COSINE),
}


def presets(arch: str) -> dict[str, Settings]:
    """An architecture's recipes, by name."""
    return {"fast": ARCHS[arch].fast, "thesis": ARCHS[arch].thesis} if arch in ARCHS else {"fast": OTHER}
