"""Guards that tidy the texts that a model is asked about, or refuse those that look odd."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from zlib import crc32

import torch
from torch import Tensor, nn

from netmark.core.errors import NetmarkError, unknown
from netmark.core.samples import floats
from netmark.modalities.text import sentences
from netmark.modalities.text.strings import Texts, decoded, encoded
from netmark.models.base import device_of
from netmark.models.guards import Filter, Guard, coin

STEPS = "lower", "punctuation", "spelling", "rare", "truncate"

_TERM = re.compile(r"\w+(?:['\u2019]\w+)*")
_MARK = re.compile(r"[^\w\s'\u2019]|(?<!\w)['\u2019]|['\u2019](?!\w)")
_MOST_WORDS, _SPELLED = 50_000, range(4, 25)  # words in a dictionary, and letters in one that is worth correcting
_BUCKETS = 2**18


def terms(text: str) -> list[str]:
    return [term for word in sentences.words(text.lower()) for term in _TERM.findall(word)]


def dictionary(texts: Iterable[str]) -> dict[str, int]:
    return dict(Counter(term for text in texts for term in terms(text)).most_common(_MOST_WORDS))


class Tidying(Guard):
    """Passes every query through some of `STEPS`, in that order."""

    kind = "tidying"

    def __init__(self, model: nn.Module, steps: Sequence[str], amount: int, counts: Mapping[str, int]) -> None:
        """`amount` is how often a word must have been seen, or how many words are kept."""
        super().__init__(model, steps=[*steps], amount=amount, counts=dict(counts))
        if strange := {*steps} - {*STEPS}:
            raise unknown("clean-up", min(strange), STEPS)
        if amount < 1 or len(counts) > _MOST_WORDS:
            raise NetmarkError("A clean-up has an amount under 1, or too long a dictionary. Check the file.")
        self.steps, self.amount, self.counts = steps, amount, counts
        rarest_first = sorted(counts, key=lambda word: (counts[word], word)) if "spelling" in steps else ()
        self.near = {slip: word for word in rarest_first if len(word) < _SPELLED.stop for slip in _shortened(word)}

    def tidied(self, text: str) -> str:
        if "lower" in self.steps:
            text = text.lower()
        if "punctuation" in self.steps:
            text = " ".join(_MARK.sub(" ", text).split())
        if "spelling" in self.steps:
            text = _TERM.sub(lambda found: self._corrected(found[0]), text)
        if "rare" in self.steps:
            text = sentences.joined([word for word in sentences.words(text) if all(map(self._is_common, terms(word)))])
        return sentences.joined(sentences.words(text)[: self.amount]) if "truncate" in self.steps else text

    def _corrected(self, word: str) -> str:
        """The commonest known word that is the same once either has lost a letter."""
        if word.lower() in self.counts or len(word) not in _SPELLED or not word.isalpha():
            return word
        known = (self.near[slip] for slip in _shortened(word.lower()) if slip in self.near)
        return max(known, key=self.counts.__getitem__, default=word)

    def _is_common(self, term: str) -> bool:
        return self.counts.get(term, 0) >= self.amount

    def forward(self, inputs: Texts) -> Tensor:
        return self.model(floats(encoded(map(self.tidied, decoded(inputs)))).to(device_of(self.model)))


def _shortened(word: str) -> Iterator[str]:
    """As it is, and without each letter in turn."""
    return (word[:place] + word[place + 1 :] for place in range(len(word) + 1))


class PerplexityFilter(Filter):
    """Answers at random where a bigram model, with Witten-Bell smoothing, finds a query too surprising."""

    kind = "perplexity"
    words: Tensor
    pairs: Tensor
    followers: Tensor
    threshold: Tensor

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        for name, size in ("words", _BUCKETS), ("pairs", _BUCKETS), ("followers", _BUCKETS), ("threshold", 1):
            self.register_buffer(name, torch.zeros(size))

    def learn(self, inputs: Texts) -> None:
        _, first, second, both = self._hashed(inputs)
        novel = torch.stack([first, both]).unique(dim=1)[0]
        for counts, seen in (self.words, second), (self.pairs, both), (self.followers, novel):
            counts.copy_(seen.bincount(minlength=_BUCKETS))

    def surprise(self, inputs: Texts) -> Tensor:
        """The logarithm of each text's perplexity."""
        rows, first, second, both = self._hashed(inputs)
        alone = (self.words[second] + 0.1) / (self.words.sum() + self.words.count_nonzero())
        novel = self.followers[first].clamp(min=1)
        chances = (self.pairs[both] + novel * alone) / (self.words[first] + novel)
        return rows.bincount(-chances.log()) / rows.bincount()

    def flags(self, inputs: Tensor) -> Tensor:
        return self.surprise(inputs) > self.threshold

    def forward(self, inputs: Texts) -> Tensor:
        given = inputs if isinstance(inputs, Tensor) else floats(encoded(decoded(inputs))).to(self.words.device)
        scores = self.model(given)
        return torch.where(self.flags(given)[:, None], coin(given, scores.shape[1]).to(scores), scores)

    def _hashed(self, inputs: Texts) -> Tensor:
        """For each pair of words: its text's place, and the buckets of the first, the second and both."""
        found = [
            (row, *(crc32(part.encode(errors="replace")) % _BUCKETS for part in (*pair, " ".join(pair))))
            for row, text in enumerate(decoded(inputs))
            for pair in pairwise(["", *terms(text), ""])
        ]
        return torch.tensor(found, device=self.words.device).T


GUARDS: dict[str, type[nn.Module]] = {guard.kind: guard for guard in (Tidying, PerplexityFilter)}
