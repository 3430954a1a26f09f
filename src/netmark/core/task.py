"""What a model is for: how it learns, what its answer is, and when two answers are the same."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor


class Task(ABC):
    """A model names its task in the attribute `netmark_task`. Without one it is a classifier."""

    is_agreement: ClassVar[bool] = False
    """Whether the right answer is the unmarked model's own, so that any change is a loss."""
    budget: ClassVar[float | None] = None
    """The points that a mark may cost when the owner names no budget, if that is not for the scheme to say."""

    @abstractmethod
    def loss(self, outputs: Tensor, labels: Tensor, smoothing: float = 0.0, reduction: str = "mean") -> Tensor: ...

    @abstractmethod
    def distillation(self, outputs: Tensor, teacher: Tensor) -> Tensor:
        """Each sample's loss for departing from another model's outputs."""

    @abstractmethod
    def answers(self, outputs: Tensor) -> Tensor:
        """What a service would tell its client, in the form of labels."""

    @abstractmethod
    def same(self, answers: Tensor, others: Tensor) -> Tensor:
        """For each sample. The share that equal their labels is the accuracy, in which budgets are counted."""


class Classification(Task):
    def loss(self, outputs: Tensor, labels: Tensor, smoothing: float = 0.0, reduction: str = "mean") -> Tensor:
        return F.cross_entropy(outputs, labels, label_smoothing=smoothing, reduction=reduction)

    def distillation(self, outputs: Tensor, teacher: Tensor) -> Tensor:
        """At a temperature that follows the logits' spread, since an overfit model's say little but their top."""
        temperature = (teacher.std(1).mean() / 3).clamp(min=1)
        added = outputs.shape[1] - teacher.shape[1]  # a mark may add a class
        chances = F.pad((teacher / temperature).softmax(1), (0, added))
        return temperature * F.cross_entropy(outputs / temperature, chances, reduction="none")

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def same(self, answers: Tensor, others: Tensor) -> Tensor:
        return answers == others


class Neighbours(Classification):
    """A backbone's: its answer is the nearest of some landmarks."""

    is_agreement, budget = True, 15.0


CLASSIFICATION, NEIGHBOURS = Classification(), Neighbours()
