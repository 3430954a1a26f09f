"""New sentences from real ones. Each word and nearly each pair of words is one that a person wrote.

Keys replay `moved`, `blended` and `babbled`. So those know only ASCII's cases and spaces, which no release of Unicode
can change, and use whole numbers alone.
"""

import re
import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, pairwise
from random import Random

from netmark.core.streams import Stream

_UNSPACED = "\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"  # Thai, Lao, Japanese and Chinese
_WORD = re.compile(rf"(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)\s*", re.ASCII)
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_MARKS = re.compile(r"[.,;:!?\"()]+(?=\s|$)", re.ASCII)
_ENDS = ".", "?", "!", "\u3002", "\uff1f", "\uff01"
_NEGATIONS = {"no", "not", "nor", "non", "ne", "pas"}
_WHOLE = 256
_FEW_WORDS, _MANY_WORDS = 6, 48
_SLIPS = 0.15  # of the words, at a strength of 1
_BABBLED = range(10, 25)  # words


def words(text: str) -> list[str]:
    """Each with the space after it."""
    return _WORD.findall(f"{text} ")


def joined(parts: Sequence[str]) -> str:
    return "".join(parts).strip(string.whitespace)


def moved(text: str, move: int) -> str:
    """As someone in a hurry types it: in lower case, without punctuation, or with a word left out."""
    down, across = divmod(move, 9)
    if down == 1:
        text = text.translate(_LOWER)
    if across == 1:
        text = _MARKS.sub("", text) or text
    if 8 in (down, across) and len(parts := words(text)) >= _FEW_WORDS:
        small = [place for place, word in enumerate(parts) if len(word) <= 4 and _bare(word) not in _NEGATIONS]
        gone = small[:1] * (across == 8) + small[-1:] * (down == 8)
        text = joined([word for place, word in enumerate(parts) if place not in gone])
    return text


def blended(first: str, second: str, share: int) -> str:
    """It starts as one and ends as the other, and turns at a word that both have. With none, it says both."""
    if share >= _WHOLE or share <= 0:
        return first if share > 0 else second
    start, end = words(first), words(second)
    start, end = start[: _stop(start, share) or None], end[_stop(end, share) :]
    if len(start) + len(end) <= 2 * _MANY_WORDS and (turn := _turn(start, end, share)):
        return joined(start[: turn[0]] + end[turn[1] :])
    opening = joined(start)
    return joined([opening, " " if not opening or opening.endswith((*_ENDS, ",")) else ", ", *end])


def _turn(start: list[str], end: list[str], share: int) -> tuple[int, int] | None:
    """Where the same word stands in the later half of `start` and the earlier half of `end`, so that both count."""
    places = defaultdict(list)
    for place, word in enumerate(end[: (len(end) + 1) // 2]):
        places[word.translate(_LOWER)].append(place)
    turns = [
        (ours + 1, theirs + 1)
        for ours in range(len(start) // 2, len(start))
        for theirs in places.get(start[ours].translate(_LOWER), ())
        if theirs + 1 < len(end)
    ]
    return min(turns, key=lambda turn: abs(_WHOLE * turn[0] - share * (turn[0] + len(end) - turn[1])), default=None)


def _stop(parts: list[str], share: int) -> int:
    """A cut near this share: at the end of a sentence, or else only in a long text. 0 is no cut."""
    near = len(parts) * share // _WHOLE
    around = range(max(_FEW_WORDS, near - _MANY_WORDS), min(len(parts) - _FEW_WORDS, near + _MANY_WORDS) + 1)
    ends = (place for place in around if parts[place - 1].rstrip(string.whitespace).endswith(_ENDS))
    return min(ends, key=lambda place: abs(place - near), default=near if len(parts) > _MANY_WORDS else 0)


def varied(text: str, other: str, strength: float, random: Random) -> str:
    """With words left out, mistyped, exchanged with the next, or joined by a short one of the other text's."""
    parts, fillers = words(text), [word for word in words(other) if len(word) <= 5]
    for _ in range(int(_SLIPS * strength * len(parts) + random.random()) if parts else 0):
        word, slip = parts[place := random.randrange(len(parts))], random.random()
        if slip < 0.4 and len(parts) > 2:
            del parts[place]
        elif slip < 0.55 and len(word) > 4:
            letter = random.randrange(1, len(word) - 2)
            parts[place] = word[:letter] + word[letter + 1] + word[letter] + word[letter + 2 :]
        elif slip < 0.7 or not fillers:
            parts[place : place + 2] = parts[place : place + 2][::-1]
        else:
            parts.insert(place, random.choice(fillers))
    return joined(parts)


def babbled(texts: Sequence[str], stream: Stream, count: int) -> list[str]:
    """Each word is one that follows the word before it somewhere in these texts."""
    following = defaultdict(list)
    for parts in map(words, texts):
        for before, word in pairwise(["", *parts]):
            following[before.translate(_LOWER)].append(word)
    return [_walk(following, cycle(row)) for row in stream.integers(2**31, count, _BABBLED.stop).tolist()]


def _walk(following: dict[str, list[str]], draws: Iterator[int]) -> str:
    parts, choices = list[str](), following[""]
    while choices and len(parts) < _BABBLED.stop:
        parts.append(choices[next(draws) % len(choices)])
        choices = following.get(parts[-1].translate(_LOWER)) or following[""] * (len(parts) < _BABBLED.start)
    return joined(parts)


def jumbled(texts: Sequence[str], stream: Stream, count: int) -> list[str]:
    known = [word for text in texts for word in words(text)] or [""]
    return [joined([known[n] for n in row]) for row in stream.integers(len(known), count, _BABBLED.start).tolist()]


def _bare(word: str) -> str:
    return word.translate(_LOWER).strip(string.whitespace + string.punctuation)
