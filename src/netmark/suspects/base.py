"""What can be asked of a model under test."""

from abc import ABC, abstractmethod

from torch import Tensor, nn


class Suspect(ABC):
    queries = 0
    """How many images it has been shown."""
    takes_floats = True
    """Whether pixels outside [0, 1] reach the model unchanged."""
    module: nn.Module | None = None
    """Its weights, where the verifier has them."""

    def labels(self, pixels: Tensor) -> Tensor:
        """The top label for each image, as an index into the key's classes. Raises `Inconclusive` on any failure."""
        self.queries += len(pixels)
        return self.answer(pixels)

    @abstractmethod
    def answer(self, pixels: Tensor) -> Tensor:
        """`pixels` are uint8 NCHW, or floats where `takes_floats`."""
