"""Tidy every query: its case, punctuation or spelling, its rare words, or its length."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from netmark.attacks.common.base import Attack, AttackOutput, Strength, Thief
from netmark.modalities.text.guards import Tidying, dictionary
from netmark.modalities.text.sentences import words
from netmark.modalities.text.strings import decoded

_STRENGTHS = {
    "rare": Strength("least count", 1, 100_000, lambda count: 2 * count, whole=True),
    "truncate": Strength("words kept", 2000, 1, lambda count: int(0.75 * count), whole=True),
}
_COUNTS = 1, 2, 4
_UNCUT = 0.95, 0.8, 0.6  # of her own texts


class CleanUp(Attack):
    name = "clean-up"
    modality = "text"
    kind = "input"

    step: Literal["all", "lower", "punctuation", "spelling", "rare", "truncate"] = Field(
        "all", description="`all` is lower, punctuation and spelling. Her dictionary comes from her own texts."
    )
    amount: int | None = Field(
        None, ge=1, description="For rare, how often she must have seen a word. For truncate, the words to keep."
    )

    @property
    def strength(self) -> Strength | None:  # type: ignore[override]
        return _STRENGTHS.get(self.step)

    @property
    def axis(self) -> str | None:  # type: ignore[override]
        return self.strength and self.strength.name

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        texts = decoded(thief.own.inputs)
        steps = ["lower", "punctuation", "spelling"] if self.step == "all" else [self.step]
        counts = dictionary(texts) if {"spelling", "rare"} & {*steps} else {}
        if not self.strength:
            yield AttackOutput(Tidying(thief.copy(), steps, 1, counts).eval())
            return
        lengths = sorted(max(1, len(words(text))) for text in texts)
        usual = _COUNTS if self.step == "rare" else [*dict.fromkeys(lengths[int(len(texts) * each)] for each in _UNCUT)]
        for amount in self.levels([self.amount] if self.amount else usual):
            yield AttackOutput(Tidying(thief.copy(), steps, int(amount), counts).eval(), amount)
