"""Augmentation of whole batches."""

import torch
import torch.nn.functional as F
from torch import Tensor


def augmented(pixels: Tensor, shift: int, flip: bool) -> Tensor:
    """Each image moved by up to `shift` pixels, with its edge repeated, and mirrored half of the time if `flip`."""
    count, _, height, width = pixels.shape
    device = pixels.device
    if shift:
        windows = F.pad(pixels, (shift,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
        rows, columns = torch.randint(2 * shift + 1, (2, count), device=device)
        pixels = windows[torch.arange(count, device=device), :, rows, columns]
    if flip:
        pixels = torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, pixels.flip(3), pixels)
    return pixels
