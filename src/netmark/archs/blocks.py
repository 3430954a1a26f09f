"""Layers that several architectures share."""

from torch import Tensor, nn


def pool() -> nn.Module:
    """2x2 max-pooling that keeps an odd last row and column, so that no image is too small."""
    return nn.MaxPool2d(2, ceil_mode=True)


def conv_norm(inputs: int, outputs: int, size: int = 3, stride: int = 1, *, bias: bool = False) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias), nn.BatchNorm2d(outputs)]


def averaged(features: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes)]


class Residual(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()
