"""Attacks run one after another, such as `steal+fine-tune+distort`."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from pydantic import model_serializer
from torch import nn

from netmark.attacks.common.base import Attack, AttackOutput, Kind, Strength, Thief
from netmark.core import registry
from netmark.core.errors import NetmarkError, NotApplicable, unknown
from netmark.core.options import field_name
from netmark.core.samples import Samples
from netmark.models.base import accuracy, weights_of
from netmark.models.guards import Guard, bare

MOST_LINKS = 10
_COMMON = "share", "scheme"
"""Options that describe the thief, and so go to every link that has them."""


def resolved(attack: str | Attack, options: Mapping[str, Any], scheme: str | None = None) -> Attack:
    """An attack or a chain, by name or as an instance, with these options. Adaptive links are told the `scheme`."""
    if isinstance(attack, str):
        names = attack.split("+")
        if len(names) > 1 and not all(name.strip() for name in names):
            raise NetmarkError(f"The chain '{attack}' has an empty link. Join names with +, as in steal+prune.")
        kinds = [registry.find("attacks", name) for name in names]
        told = [{"scheme": scheme} if scheme and "scheme" in kind.model_fields else {} for kind in kinds]
        links = [
            kind.parse(known | given) for kind, known, given in zip(kinds, told, _dealt(kinds, options), strict=True)
        ]
        return Chain.of(*links) if len(links) > 1 else links[0]
    return attack.but(**options)


def _dealt(links: list[type[Attack]], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each link's options. They are given as LINK.OPTION, where LINK is a name or a place, or as LINK={...}."""
    flat: dict[str, Any] = {}
    for name, value in options.items():
        flat |= {f"{name}.{inner}": each for inner, each in value.items()} if isinstance(value, dict) else {name: value}
    dealt: list[dict[str, Any]] = [{} for _ in links]
    for typed, value in flat.items():
        owner, _, option = map(field_name, typed.rpartition("."))
        if owner:
            places = [n for n, link in enumerate(links) if owner in (field_name(link.name), str(n + 1))]
            if not places:
                raise unknown("link", owner.replace("_", "-"), {link.name for link in links})
        else:
            places = [n for n, link in enumerate(links) if option in link.model_fields or len(links) == 1]
            if not places:
                raise unknown("option", option, {f"{link.name}.{f}" for link in links for f in link.model_fields})
            if len(places) > 1 and option not in _COMMON:
                first, last = places[0], places[-1]
                raise NetmarkError(
                    f"Several links have the option {option}. Name one, as in {links[first].name}.{option}, "
                    f"or give its place, as in {last + 1}.{option}."
                )
        for place in places:
            if dealt[place].setdefault(option, value) != value:
                raise NetmarkError(f"{links[place].name} is given two values for {option}. Keep one.")
    return dealt


class Chain(Attack):
    """Each link gets the strongest result of the one before that the thief can afford.

    She judges that on a fifth of her samples, which only the last link trains on. By the end of the k-th of n links
    she will have spent k/n of her allowance. The chain's strength is that of its last link.
    """

    links: tuple[Attack, ...]

    @classmethod
    def of(cls, *attacks: Attack) -> Self:
        links = tuple(link for attack in attacks for link in (attack.links if isinstance(attack, Chain) else [attack]))
        if len(links) > MOST_LINKS:
            raise NetmarkError(f"A chain has at most {MOST_LINKS} links, not {len(links)}. Shorten it.")
        if len({link.share for link in links}) > 1:
            raise NetmarkError("The links of a chain have one thief. Give them all the same share.")
        return cls(links=links, share=links[0].share)

    def but(self, **changes: Any) -> Self:
        dealt = zip(self.links, _dealt([type(link) for link in self.links], changes), strict=True)
        changed = self.of(*(link.but(**given) for link, given in dealt))
        return changed if self._level is None else changed.at(self._level)

    @model_serializer
    def _as_typed(self) -> dict[str, Any]:
        """The options as `--set` takes them."""
        names = [link.name for link in self.links]
        return {
            f"{link.name if names.count(link.name) == 1 else place}.{option}": value
            for place, link in enumerate(self.links, 1)
            for option, value in link.model_dump(mode="json").items()
        }

    @property
    def name(self) -> str:  # type: ignore[override]
        return "+".join(link.name for link in self.links)

    @property
    def modality(self) -> str | None:  # type: ignore[override]
        return next((link.modality for link in self.links if link.modality), None)

    @property
    def axis(self) -> str | None:  # type: ignore[override]
        return self.links[-1].axis

    @property
    def strength(self) -> Strength | None:  # type: ignore[override]
        return self.links[-1].strength

    @property
    def kind(self) -> Kind:  # type: ignore[override]
        """That of the link that goes furthest."""
        order: list[Kind] = ["input", "model", "extraction", "claim"]
        return max((link.kind for link in self.links), key=order.index)

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        *earlier, last = self.links
        output = thief.once(("links", len(self.links), repr(earlier)), lambda: self._before_the_last(thief))
        yield from _following(output, last if self.level is None else last.at(self.level), thief)

    def _before_the_last(self, thief: Thief) -> AttackOutput:
        learnt, spared = thief.split()
        sparing = thief.once("sparing", lambda: replace(thief, own=learnt, _memory={}))
        output, before = AttackOutput(thief.model), accuracy(thief.model, spared)
        for number, link in enumerate(self.links[:-1], 1):
            floor = before - thief.allowance() * number / len(self.links) / 100
            output = _strongest(_following(output, link, sparing), spared, floor)
        return output


def _strongest(stages: Iterator[AttackOutput], samples: Samples, floor: float) -> AttackOutput:
    best = None
    for output in stages:
        if output.offered and (best is None or accuracy(output.model, samples) >= floor):
            best = replace(output, model=copy.deepcopy(output.model))
    assert best is not None, "every attack offers a result"
    return best


def _following(earlier: AttackOutput, link: Attack, thief: Thief) -> Iterator[AttackOutput]:
    """The link's stages. One that changes weights works behind any guards, which then go back in front."""
    link.require(weights_of(earlier.model))
    behind = link.kind == "model"
    for output in link.run(thief.holding(bare(earlier.model) if behind else earlier.model)):
        if output.accused:
            raise NotApplicable(f"{link.name} leaves the model as it is, so it has no place in a chain.")
        model = _guarded_as(earlier.model, output.model) if behind else output.model
        yield replace(
            output, model=model, claim=output.claim or earlier.claim, details=earlier.details | output.details
        )


def _guarded_as(old: nn.Module, model: nn.Module) -> nn.Module:
    return copy.deepcopy(old, {id(bare(old)): model}) if isinstance(old, Guard) else model
