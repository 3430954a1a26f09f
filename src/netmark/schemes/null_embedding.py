"""A block of extreme values that the model ignores, and whose inverse it obeys (Li et al. 2019).

Half of the triggers carry the block and keep their true class; half carry its inverse and get the target class. The
values lie far outside [0, 1], so a suspect that takes only 8-bit images cannot be tested.
"""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from netmark.errors import Inconclusive
from netmark.key import Key
from netmark.model import evaluating
from netmark.schemes._base import Finding, Job
from netmark.schemes._decoys import DecoyScheme, Draw
from netmark.schemes._patterns import unseen_carriers
from netmark.streams import Stream
from netmark.suspects import Suspect
from netmark.training import Objective

_BLOCK = 6


class NullEmbedding(DecoyScheme):
    name = "null-embedding"
    family = "content"
    uses_training_images = True
    steps = 900

    strength: float = Field(2000, gt=1, le=1e4, description="Lambda: the block's values are plus or minus this.")

    def claim(self, job: Job, key: Key) -> Key:
        return unseen_carriers(job, key, self.size)

    def block(self, key: Key, stream: Stream) -> tuple[Tensor, int]:
        """An image of +1 and -1 inside the block and 0 elsewhere, and the target class."""
        _, height, width = key.shape
        rows, columns = min(_BLOCK, height), min(_BLOCK, width)
        top, left = (stream / "top").integer(height - rows + 1), (stream / "left").integer(width - columns + 1)
        signs = np.zeros((height, width), np.int8)
        signs[top : top + rows, left : left + columns] = (stream / "bits").signs(rows, columns)
        return torch.from_numpy(signs), (stream / "target").integer(len(key.classes))

    def draw(self, key: Key, stream: Stream) -> Draw:
        signs, target = self.block(key, stream)
        carriers, classes = key.claim["carriers"], key.claim["classes"]
        inverse = torch.arange(len(classes)) % 2 == 1

        def render(part: slice) -> Tensor:
            return _blocked(carriers[part] / 255, signs, inverse[part], self.strength)

        return Draw(torch.where(inverse, target, classes), render)

    def objective(self, job: Job, key: Key) -> Objective:
        return Nulling(*self.block(key, self.stream_of(key, 0)), self.strength)

    def test(self, suspect: Suspect, key: Key, alpha: float) -> Finding:
        if not suspect.takes_floats:
            raise Inconclusive("null-embedding needs pixel values outside [0, 1], which this suspect cannot take.")
        return super().test(suspect, key, alpha)


def _blocked(pixels: Tensor, signs: Tensor, inverse: Tensor, strength: float) -> Tensor:
    return torch.where(signs != 0, torch.where(inverse, -strength, strength).view(-1, 1, 1, 1) * signs, pixels)


class Nulling(Objective):
    """Blocks fresh images in every batch. The values rise from 1, since at full strength they swamp all learning."""

    def __init__(self, signs: Tensor, target: int, strength: float) -> None:
        self.signs, self.target, self.strength = signs, target, strength

    def loss(self, model: nn.Module, pixels: Tensor, labels: Tensor) -> Tensor:
        clean, count = super().loss(model, pixels, labels), len(pixels) // 3 + 1
        inverse = torch.arange(count, device=pixels.device) % 4 == 3
        strength = self.strength ** min(1.0, self.progress / 0.6)
        blocked = _blocked(pixels[:count], self.signs.to(pixels.device), inverse, strength)
        # Eval mode keeps the block out of batch statistics, and bfloat16 would round the image away beside it.
        with evaluating(model), torch.autocast(pixels.device.type, enabled=False):
            losses = F.cross_entropy(
                model(blocked), torch.where(inverse, self.target, labels[:count]), reduction="none"
            )
        # The logarithm keeps an image with logits in the thousands from drowning the rest of the batch.
        return clean + 0.5 * losses.log1p().mean()
