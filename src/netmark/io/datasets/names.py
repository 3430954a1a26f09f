"""Class names, which people and libraries spell and sort in different ways."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence


def plain(name: str) -> str:
    """Without letter case, Unicode form, spaces, underscores or leading zeros."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_]+", "", re.sub(r"(?<![\d.])0+(?=\d)", "", folded))


def positions(names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """Where each name is among the classes. One that fits none, or several, is left out."""
    exact, loose = _unique(classes), _unique(list(map(plain, classes)))
    found = {name: exact.get(name, loose.get(plain(name))) for name in names}
    return {name: index for name, index in found.items() if index is not None}


def natural(name: str) -> list[int | str]:
    """The key by which timm sorts class folders: without case, and 2 before 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def _unique(names: Sequence[str]) -> dict[str, int]:
    counts = Counter(names)
    return {name: index for index, name in enumerate(names) if counts[name] == 1}
