"""What a thief can put in front of a model. A guarded model is saved, loaded and verified like any other."""

from netmark.archs.guards.base import Guard, bare
from netmark.archs.guards.distortion import Distortion
from netmark.archs.guards.filtering import Dither, QueryFilter
from netmark.archs.guards.modification import QueryModifier
from netmark.archs.guards.voting import Vote

__all__ = ["GUARDS", "Distortion", "Dither", "Guard", "QueryFilter", "QueryModifier", "Vote", "bare"]

GUARDS: dict[str, type[Guard]] = {guard.kind: guard for guard in (QueryFilter, Dither, Distortion, QueryModifier, Vote)}
