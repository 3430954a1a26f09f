"""LeNet-1, -3 and -5, in the sizes of Lederer's thesis."""

from itertools import pairwise

from torch import nn

from netmark.archs.blocks import pool
from netmark.data import Shape


def lenet(shape: Shape, classes: int, filters: tuple[int, int], hidden: tuple[int, ...]) -> nn.Module:
    channels, height, width = shape
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((channels, *filters)):
        # Pooling and ReLU commute, and this order leaves ReLU a quarter of the work.
        layers += [nn.Conv2d(inputs, outputs, 5, padding=2), pool(), nn.ReLU()]
    layers.append(nn.Flatten())
    for inputs, outputs in pairwise((filters[1] * -(-height // 4) * -(-width // 4), *hidden, classes)):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
