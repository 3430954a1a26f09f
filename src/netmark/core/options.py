"""Validated, frozen options. Their fields give the `--set` names and the reference that `netmark list` prints."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from netmark.core.errors import NetmarkError, unknown

_UNITS = {"s": 1, "m": 60, "h": 3600}
_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?)\s*"
_LONGEST = 14 * 24 * 3600


class Options(BaseModel):
    """Base of schemes, attacks and recipes."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    version: ClassVar[int] = 1
    """Raise it when the same options come to give other results. Studies then run the method's steps again."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Build from values as users type them: strings, in any letter case, with hyphens or underscores."""
        fields = {field_name(name): value for name, value in values.items()}
        for name in fields:
            if name not in cls.model_fields:
                raise unknown("option", name, cls.model_fields)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            place = f"Option {problem['loc'][0]}={problem['input']!r}" if problem["loc"] else "The options"
            raise NetmarkError(f"{place}: {problem['msg']}.") from None

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return self.parse(self.model_dump() | changes)


class Method(Options):
    """Base of schemes and attacks."""

    name: ClassVar[str]
    paper: ClassVar[str] = ""
    """A link to where it was published."""
    modality: ClassVar[str | None] = None
    """The kind of input that it needs. None suits any."""
    outputs: ClassVar[str | None] = None
    """`embeddings` if it needs a backbone."""


def duration(typed: str | float, name: str) -> float:
    """In seconds. A typed time needs its unit, since `embed --budget` counts points of accuracy."""
    if isinstance(typed, str):
        text = typed.strip().lower()
        if len(text) > 100 or not re.fullmatch(f"(?:{_PART})+", text):
            raise NetmarkError(f"The {name} is a time with its unit, such as 90s, 10m or 1h30m, not '{typed}'.")
        typed = sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_PART, text))
    if not 0 < typed <= _LONGEST:
        raise NetmarkError(f"The {name} must be above 0 and at most 14 days, not {typed:g} seconds.")
    return float(typed)


def field_name(typed: str) -> str:
    """The field that a typed option name stands for."""
    return typed.strip().lower().replace("-", "_")
