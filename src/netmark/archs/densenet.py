"""The DenseNet of Lederer's thesis: DenseNet-121's block depths, with growth 16 and a 1x1 stem."""

import torch
from torch import Tensor, nn

from netmark.archs.blocks import averaged
from netmark.data import Shape

_GROWTH = 16


class Grow(nn.Sequential):
    """Appends its output to its input."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)


def densenet(shape: Shape, classes: int) -> nn.Module:
    def norm_conv(inputs: int, outputs: int, size: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(inputs), nn.ReLU(), nn.Conv2d(inputs, outputs, size, padding=size // 2)]

    width = 16
    layers: list[nn.Module] = [nn.Conv2d(shape[0], width, 1)]
    for block, depth in enumerate((6, 12, 24, 16)):
        if block:
            layers += [*norm_conv(width, width // 2, 1), nn.AvgPool2d(2, ceil_mode=True)]
            width //= 2
        for _ in range(depth):
            layers.append(Grow(*norm_conv(width, 128, 1), *norm_conv(128, _GROWTH, 3)))
            width += _GROWTH
    return nn.Sequential(*layers, *averaged(width, classes))
