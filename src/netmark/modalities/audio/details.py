"""What the shape of a clip does not say."""

from typing import Annotated, Self

from pydantic import Field, ValidationError

from netmark.core.errors import NetmarkError
from netmark.core.records import Details, Record

LEAST_RATE, USUAL_RATE, MOST_RATE = 1000, 16_000, 192_000
FEWEST_SAMPLES, MOST_SAMPLES = 256, 160_000
"""In a stored clip. A key holds 60 clips as they are."""
MOST_DECLARED = 30 * 48_000
"""Samples that a suspect may ask for."""

Rate = Annotated[int, Field(ge=LEAST_RATE, le=MOST_RATE)]


class Sampling(Record):
    rate: Rate | None = None
    """In hertz. Bare arrays do not tell, and are then never resampled."""
    ragged: bool = False
    """Whether some clips are shorter than the shape, and end in zeros that are no part of them."""
    elastic: bool = False
    """Of a model: whether it also takes clips that are shorter than its shape."""

    @classmethod
    def of(cls, details: Details) -> Self:
        try:
            return cls.model_validate(details)
        except ValidationError as error:
            problem = error.errors()[0]
            raise NetmarkError(
                f"The sound's {problem['loc'][0]} is given as {problem['input']!r:.40}: {problem['msg']}. Correct it."
            ) from None

    @property
    def details(self) -> Details:
        return self.model_dump(exclude_defaults=True)
