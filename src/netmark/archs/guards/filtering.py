"""Guards that answer some queries at random."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.archs.guards.base import Guard, coin, divergence, gaussian


class QueryFilter(Guard):
    """Answers at random when the autoencoder of the predicted class cannot reproduce the query.

    Each class has a linear autoencoder with tied weights, on images of at most 32x32 pixels. The three
    scores are the L1 and L2 distances and the Jensen-Shannon divergence between the two images' intensities.
    """

    kind = "query-filter"
    centres: Tensor
    bases: Tensor
    thresholds: Tensor

    def __init__(self, model: nn.Module, classes: int, values: int, codes: int) -> None:
        super().__init__(model, classes=classes, values=values, codes=codes)
        self.register_buffer("centres", torch.zeros(classes, values))
        self.register_buffer("bases", torch.zeros(classes, values, codes))
        self.register_buffer("thresholds", torch.full((classes, 3), torch.inf))

    @staticmethod
    def flattened(pixels: Tensor) -> Tensor:
        return (F.adaptive_avg_pool2d(pixels, 32) if pixels[0, 0].numel() > 32 * 32 else pixels).flatten(1)

    def learn(self, seen: Tensor, labels: Tensor) -> None:
        """Fit the autoencoders to flattened images. Their best weights are the principal components."""
        for label, (centre, basis) in enumerate(zip(self.centres, self.bases, strict=True)):
            members = seen[labels == label]
            components = torch.pca_lowrank(members, min(basis.shape[1], *members.shape), niter=4)[2]
            centre.copy_(members.mean(0))
            basis.zero_()[:, : components.shape[1]] = components

    def scores(self, pixels: Tensor, predicted: Tensor) -> Tensor:
        seen = self.flattened(pixels)
        made = torch.empty_like(seen)
        for label in predicted.unique():
            basis, centre, chosen = self.bases[label], self.centres[label], predicted == label
            made[chosen] = ((seen[chosen] - centre) @ basis @ basis.T + centre).clamp(0, 1).to(made.dtype)
        p, q = (F.normalize(image.clamp(0, 1) + 1e-4, p=1) for image in (seen, made))
        return torch.stack([(seen - made).abs().mean(1), (seen - made).square().mean(1).sqrt(), divergence(p, q)], 1)

    def flags(self, pixels: Tensor, logits: Tensor | None = None) -> Tensor:
        predicted = (self.model(pixels) if logits is None else logits).argmax(1)
        return (self.scores(pixels, predicted) > self.thresholds[predicted]).any(1)

    def forward(self, pixels: Tensor) -> Tensor:
        logits = self.model(pixels)
        return torch.where(self.flags(pixels, logits)[:, None], coin(pixels, logits.shape[1]), logits)


class Dither(Guard):
    """Adds noise to the logits, which changes answers only near the decision boundary."""

    kind = "dither"

    def __init__(self, model: nn.Module, noise: float) -> None:
        super().__init__(model, noise=noise)

    def forward(self, pixels: Tensor) -> Tensor:
        logits = self.model(pixels)
        return logits + self.settings["noise"] * gaussian(pixels, logits.shape[1])
