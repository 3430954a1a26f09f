"""A guard that lets other models outvote the one behind it."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.archs.guards.base import Guard, bare
from netmark.errors import NetmarkError

MOST_VOTERS = 16


class Vote(Guard):
    """Answers with the majority of the model and some others of its architecture. The others break ties."""

    kind = "vote"

    def __init__(self, model: nn.Module, others: int) -> None:
        super().__init__(model, others=others)
        if not 1 <= others <= MOST_VOTERS:
            raise NetmarkError(f"An ensemble has 1 to {MOST_VOTERS} other models, not {others}. Check the file.")
        self.others = nn.ModuleList(copy.deepcopy(bare(model)) for _ in range(others))

    def forward(self, pixels: Tensor) -> Tensor:
        logits = torch.stack([voter(pixels) for voter in (self.model, *self.others)])
        votes = F.one_hot(logits.argmax(2), logits.shape[2]).sum(0)
        return (votes + logits[1:].softmax(2).mean(0) / 2 + 1e-9).log()
