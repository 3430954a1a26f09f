"""Plain stacks of convolutions: SimpleNet and VGG-16."""

from torch import nn

from netmark.archs.blocks import averaged, conv_norm, pool
from netmark.data import Shape


def simplenet(shape: Shape, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    inputs = shape[0]
    stages = (64, 128, 128, 128), (128, 128, 256), (256, 256), (512, 2048, 256), (256,)
    for number, stage in enumerate(stages):
        if number:
            layers += [pool(), nn.Dropout2d(0.1)]
        for outputs in stage:
            size = 1 if 2048 in (inputs, outputs) else 3
            conv = nn.Conv2d(inputs, outputs, size, padding=size // 2)
            nn.init.xavier_uniform_(conv.weight, nn.init.calculate_gain("relu"))
            layers += [conv, nn.BatchNorm2d(outputs, momentum=0.05), nn.ReLU()]
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(inputs, classes))


def vgg16(shape: Shape, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    inputs = shape[0]
    for outputs, depth in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(depth):
            layers += [*conv_norm(inputs, outputs, bias=True), nn.ReLU()]
            inputs = outputs
        layers.append(pool())
    head = nn.Flatten(), nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, classes)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *head)


def airnet(shape: Shape, classes: int) -> nn.Module:
    """In the manner of Jordan's airbench: a 2x2 stem, then three wide stages that pool before they normalise."""
    layers: list[nn.Module] = [nn.Conv2d(shape[0], 24, 2), nn.GELU()]
    inputs = 24
    for outputs in (64, 256, 256):
        first, norm = conv_norm(inputs, outputs)
        layers += [first, pool(), norm, nn.GELU(), *conv_norm(outputs, outputs), nn.GELU()]
        inputs = outputs
    return nn.Sequential(*layers, *averaged(inputs, classes))
