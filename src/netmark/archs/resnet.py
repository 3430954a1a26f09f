"""Residual networks in their CIFAR form, with a 3x3 stem."""

from torch import nn

from netmark.archs.blocks import Residual, averaged, conv_norm, pool
from netmark.data import Shape


def resnet(shape: Shape, classes: int, depths: tuple[int, ...], width: int = 64, bottleneck: bool = False) -> nn.Module:
    layers = [*conv_norm(shape[0], width), nn.ReLU()]
    if min(shape[1:]) > 64:  # photos would otherwise cost 16 times the work of the ImageNet form
        layers = [*conv_norm(shape[0], width, 7, 2), nn.ReLU(), pool()]
    inputs = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            inner, stride = width * 2**stage, 2 if stage and not block else 1
            outputs = 4 * inner if bottleneck else inner
            if bottleneck:
                body = [*conv_norm(inputs, inner, 1), nn.ReLU(), *conv_norm(inner, inner, 3, stride), nn.ReLU()]
                body += conv_norm(inner, outputs, 1)
            else:
                body = [*conv_norm(inputs, inner, 3, stride), nn.ReLU(), *conv_norm(inner, outputs)]
            shortcut: list[nn.Module] = []
            if stride > 1 or inputs != outputs:
                # The thesis's ResNet-50 has no affine terms here, and its parameter count depends on that.
                norm = nn.BatchNorm2d(outputs, affine=not bottleneck)
                shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm]
            layers.append(Residual(body, shortcut))
            inputs = outputs
    return nn.Sequential(*layers, *averaged(inputs, classes))


def resnet10(shape: Shape, classes: int) -> nn.Module:
    """Sized for a CPU: the stem halves the image at once, and one residual block follows at each of three sizes."""
    layers: list[nn.Module] = []
    inputs = shape[0]
    for outputs in (32, 64, 128):
        layers += [nn.Conv2d(inputs, outputs, 3 if layers else 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers.append(Residual([*conv_norm(outputs, outputs), nn.ReLU(), *conv_norm(outputs, outputs)], []))
        inputs = outputs
    return nn.Sequential(*layers, *averaged(inputs, classes))
