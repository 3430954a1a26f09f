"""The losses under which a thief's U-Nets guess triggers (Lee et al. 2022, Equations 1 to 5)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.archs.unet import Discriminator, UNet
from netmark.data import Shape
from netmark.model import device_of
from netmark.training import Objective
from netmark.training.replay import can_replay


class Reshaper(nn.Module):
    """Moves an image as little as it can, in squared error. For triggers from outside the task."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.unet = Placed(shape, shape[0])

    def forward(self, sources: Tensor) -> Tensor:
        return self.guess(sources)[0]

    def guess(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        """Triggers, and how unlike the scheme's own they are."""
        triggers = (sources + self.unet(sources)).clamp(0, 1)
        return triggers, F.mse_loss(triggers, sources)


class Stamper(Reshaper):
    """Equations 2 and 3: one U-Net draws a content near a random one, and another a small mask."""

    content: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.masker = Placed(shape, 1)
        self.register_buffer("content", torch.rand(1, *shape))

    def guess(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        change, mask = self.unet(self.content), (2 * self.masker(self.content) - 1).sigmoid()
        triggers = torch.lerp(sources, (self.content + change).clamp(0, 1), mask)
        return triggers, 0.02 * change.square().mean() + mask.mean()


class Adder(Reshaper):
    """Equation 4: one additive pattern, kept near noise of the scheme's kind."""

    noise: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.register_buffer("noise", 0.1 * torch.randn(1, *shape))

    def guess(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        change = self.unet(self.noise + 0.5)
        return (sources + self.noise + change).clamp(0, 1), change.square().mean()


class Disguiser(Reshaper):
    """Equation 5: images that a discriminator takes for ordinary ones. It aims at the label "real"."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.discriminator = Discriminator(shape[0])

    def guess(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        triggers, distance = super().guess(sources)
        return triggers, distance + 0.01 * sum(self.discriminator.losses(sources, triggers))


class Placed(nn.Module):
    """A U-Net plus a learnt image, because convolutions alone cannot tell where in the image they are."""

    def __init__(self, shape: Shape, outputs: int) -> None:
        super().__init__()
        self.unet, self.offset = UNet(shape[0], outputs, 8), nn.Parameter(torch.zeros(outputs, *shape[1:]))

    def forward(self, x: Tensor) -> Tensor:
        return self.unet(x) + 4 * self.offset


class Inversion(Objective):
    """Equation 1. The paper gives no lambda, so it adapts: down while 90% of guesses work, and up while fewer do."""

    def __init__(self, victim: nn.Module) -> None:
        self.victim, self.pull = victim, torch.tensor(0.3, device=device_of(victim))
        self.replayable = can_replay(victim)  # type: ignore[misc]

    def loss(self, model: nn.Module, pixels: Tensor, labels: Tensor) -> Tensor:
        assert isinstance(model, Reshaper)
        triggers, unlikeness = model.guess(pixels)
        logits = self.victim(triggers)
        self.pull *= 0.9 + 0.15 * ((logits.argmax(1) == labels).float().mean() < 0.9)
        return unlikeness + self.pull * F.cross_entropy(logits, labels)


GUESSERS: dict[str, type[Reshaper]] = {"content": Stamper, "additive": Adder, "in-distribution": Disguiser}
