"""How a photo becomes a model's input."""

from typing import Literal

from pydantic import PositiveInt

from netmark.records import Record

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]


class Framing(Record):
    """A photo is resized, and the model's input is cut from its centre. By default it is squashed to fit."""

    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The new length of the shorter side, or the new height and width."""
    interpolation: Interpolation = "bilinear"

    def uncropped(self, height: int, width: int) -> tuple[int, int]:
        """The size of a picture that reaches the model with its border cut off, and no other change."""
        if isinstance(self.resize, int):
            border = self.resize - min(height, width)
            return height + border, width + border
        return self.resize or (height, width)
