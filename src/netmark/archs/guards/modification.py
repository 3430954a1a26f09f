"""A guard that replaces suspicious queries with an autoencoder's version of them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.archs.guards.base import Guard, divergence
from netmark.errors import NetmarkError

MOST_CODES = 1024


class Autoencoder(nn.Module):
    """Works at 32x32 pixels or less. Its dense bottleneck can draw only images like those that it learnt."""

    def __init__(self, channels: int, height: int, width: int, codes: int) -> None:
        super().__init__()
        rows, columns = (min(8, -(-side // 4)) for side in (height, width))
        self.size = 4 * rows, 4 * columns
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(32 * rows * columns, codes), nn.Linear(codes, 32 * rows * columns), nn.ReLU()),
            *(nn.Unflatten(1, (32, rows, columns)), nn.Conv2d(32, 16 * channels, 3, padding=1), nn.PixelShuffle(4)),
        )

    def forward(self, pixels: Tensor) -> Tensor:
        small = F.adaptive_avg_pool2d(pixels, self.size)
        return F.interpolate(self.layers(2 * small - 1).float().sigmoid(), pixels.shape[2:], mode="bilinear")


class QueryModifier(Guard):
    """A query is suspicious if the autoencoder changes much of it, or much of the model's answer to it."""

    kind = "query-modifier"
    thresholds: Tensor

    def __init__(self, model: nn.Module, channels: int, height: int, width: int, codes: int) -> None:
        super().__init__(model, channels=channels, height=height, width=width, codes=codes)
        if max(channels, codes) > MOST_CODES:
            raise NetmarkError(f"An autoencoder takes at most {MOST_CODES} channels and as many codes. Use fewer.")
        self.autoencoder = Autoencoder(channels, height, width, codes)
        self.register_buffer("thresholds", torch.full((2,), torch.inf))

    def compared(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits for the query, those for its reconstruction, and the two scores."""
        made = self.autoencoder(pixels)
        plain, modified = self.model(pixels), self.model(made)
        shift = divergence(plain.softmax(1) + 1e-9, modified.softmax(1) + 1e-9)
        return plain, modified, torch.stack([(made - pixels).square().flatten(1).mean(1), shift], 1)

    def forward(self, pixels: Tensor) -> Tensor:
        plain, modified, scores = self.compared(pixels)
        return torch.where((scores > self.thresholds).any(1, keepdim=True), modified, plain)
