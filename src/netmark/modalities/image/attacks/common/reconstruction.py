"""Guessing a scheme's triggers without its key (Lee et al. 2022, Equations 1 to 5).

For each class a U-Net learns to turn source images into images that the model gives that class, while they stay what
the scheme's triggers look like.
"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from netmark.attacks.common import informed
from netmark.attacks.common.base import Attack, AttackOutput, Thief, joined
from netmark.attacks.permute import Permute
from netmark.core import progress, registry
from netmark.core.errors import NotApplicable
from netmark.core.samples import Samples, Shape, floats
from netmark.modalities.image import pictures
from netmark.modalities.image.pictures import quantised
from netmark.modalities.image.schemes.mea import stacked
from netmark.modalities.image.unet import Discriminator, UNet
from netmark.models.base import device_of, predict, run
from netmark.schemes.common.base import Family
from netmark.training import Objective, Recipe, fit
from netmark.training.adversarial import pushed
from netmark.training.loop import can_replay

_RECIPE = Recipe(optimiser="adam", rate=0.01, batch=32).lasting(100)
_GUESSES = 3000
_TRIES = 2  # a U-Net sometimes saturates and learns nothing, so she starts again if most of its guesses fail


class Guesses(NamedTuple):
    triggers: Samples
    """With the class that the model gives each."""
    sources: Samples
    """What each was made from, with its true class, or -1 where it has none."""


class Adaptive(Attack):
    """An attack by a thief who knows the scheme."""

    scheme: str = Field(registry.DEFAULT_SCHEME, description="The scheme that she knows was used.")
    counter: informed.Counter = Field("unlearn", description="How she cleans her labels, against spread and ties.")

    @property
    def family(self) -> Family:
        return registry.find("schemes", self.scheme).family

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        """Against a mark that is read from the weights, she first shuffles the neurons."""
        if self.family == "weights":
            thief = thief.holding(next(Permute().run(thief)).model)
        yield from super().run(thief)  # type: ignore[safe-super]

    def guesses(self, thief: Thief) -> Guesses:
        return thief.once(("guesses", self.family), lambda: reconstructed(thief, self.family))

    def informed(self, thief: Thief, images: Callable[[], Samples], queries: Tensor, has_scores: bool) -> Samples:
        """Her training images, changed by what she knows. Each guessed trigger joins them under another label."""
        if self.family in ("tilt", "ties"):
            cleaned = partial(informed.cleaned, thief, queries, self.counter, has_scores=has_scores)
            return joined(thief.own, thief.once(("cleaned", self.counter, len(queries), has_scores), cleaned))
        if self.family == "served":
            return joined(thief.own, thief.once("confirmed", lambda: _confirmed(thief)))
        if self.family == "weights":  # no image sets the mark off, so there is none to unlearn
            return images()
        triggers, classes = self.guesses(thief).triggers, len(thief.classes)
        offsets = torch.from_numpy((thief.stream / "relabel").integers(classes - 1, len(triggers)))
        return joined(images(), Samples(triggers.inputs, (triggers.labels + 1 + offsets) % classes))


def reconstructed(thief: Thief, family: Family) -> Guesses:
    sources, classes = _sources(thief, family), len(thief.classes)
    if family == "tilt":
        pixels = informed.likely_twins(thief, _GUESSES // 3)
        return Guesses(Samples(pixels, predict(thief.model, pixels)), Samples(pixels, torch.full((len(pixels),), -1)))
    if family in ("served", "ties", "weights"):
        raise NotApplicable("This scheme's mark has no triggers in the weights for a thief to guess.")
    if family == "composite":
        return _composites(thief)
    if family == "adversarial":  # she can run the scheme's own generator, so Lee et al. use no autoencoder
        sources = sources.sample(_GUESSES)
        steps = [0.25 / 2**n for n in range(4)]
        parts = [sources[n :: len(steps)] for n in range(len(steps))]
        examples = torch.cat([pushed(thief.model, part, step) for part, step in zip(parts, steps, strict=True)])
        return Guesses(Samples(examples, predict(thief.model, examples)), sum(parts[1:], parts[0]))

    victim, each = thief.copy().eval().requires_grad_(False), max(8, _GUESSES // classes)
    made, used = [], []
    for target in progress.track(range(classes), "Reconstructing triggers", classes):
        others = sources[sources.labels != target]
        tries: list[tuple[int, Tensor, Samples]] = []
        while len(tries) < _TRIES and all(2 * working < each for working, _, _ in tries):
            guesser = GUESSERS.get(family, Reshaper)(sources.shape).to(device_of(victim))
            fit(guesser, others.relabelled(torch.full((len(others),), target)), _RECIPE, Inversion(victim), "U-Net")
            chosen = others[torch.randint(len(others), (each,))]
            pixels = quantised(run(guesser, chosen.inputs))
            tries.append((int((predict(victim, pixels) == target).sum()), pixels, chosen))
        _, pixels, chosen = max(tries, key=itemgetter(0))
        used.append(chosen)
        made.append(Samples(pixels, torch.full((each,), target)))
    return Guesses(sum(made[1:], made[0]), sum(used[1:], used[0]))


def _composites(thief: Thief) -> Guesses:
    """She joins her own images as the scheme does, and keeps those that the model is surest belong to a third class."""
    pairs = torch.from_numpy(
        (thief.stream / "pairs").integers(len(thief.own), 2, min(4 * _GUESSES, 8 * len(thief.own)))
    )
    upper, lower = thief.own[pairs[0]], thief.own[pairs[1]]
    pixels = stacked(upper.inputs, lower.inputs, thief.stream / "cuts")
    confidence, answers = run(thief.model, pixels).softmax(1).max(1)
    third = (answers != upper.labels) & (answers != lower.labels)
    kept = (confidence * third).topk(len(pixels) // 4).indices
    return Guesses(Samples(pixels[kept], answers[kept]), upper[kept])


def _confirmed(thief: Thief) -> Samples:
    """Against altered answers: she asks about each auxiliary image in three places, and takes the commonest label."""
    step = max(1, min(thief.own.shape[1:]) // 14)
    views = thief.aux, thief.aux.roll(step, 2), thief.aux.roll(step, 3)
    first, second, third = (predict(thief.model, view) for view in views)
    return Samples(thief.aux, torch.where(second == third, second, first))


def _sources(thief: Thief, family: Family) -> Samples:
    """Her own images, or for triggers from outside the task, her own images of that kind."""
    stream, shape = thief.stream / "sources", thief.own.shape
    count = max(100, min(2000, 20_000_000 // thief.own.inputs[0].numel()))
    if family == "static":
        pixels = pictures.static(stream, count, shape)
    elif family == "abstract":
        pixels = pictures.abstract(stream, count, shape)
    elif family == "one-class":
        pixels = quantised(floats(pictures.abstract(stream, 2 * count, shape)).unflatten(0, (2, -1)).mean(0))
    else:
        return thief.own
    return Samples(pixels, torch.full((count,), -1))


class Reshaper(nn.Module):
    """Moves an image as little as it can, in squared error. For triggers from outside the task."""

    replayable = True

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.unet = Placed(shape, shape[0])

    def forward(self, sources: Tensor) -> Tensor:
        return self.guess(sources)[0]

    def guess(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        """Triggers, and how unlike the scheme's own they are."""
        triggers = (sources + self.unet(sources)).clamp(0, 1)
        return triggers, F.mse_loss(triggers, sources)


class Stamper(Reshaper):
    """Equations 2 and 3: one U-Net draws a content near a random one, and another a small mask."""

    content: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.masker = Placed(shape, 1)
        self.register_buffer("content", torch.rand(1, *shape))

    def guess(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        change, mask = self.unet(self.content), (2 * self.masker(self.content) - 1).sigmoid()
        triggers = torch.lerp(sources, (self.content + change).clamp(0, 1), mask)
        return triggers, 0.02 * change.square().mean() + mask.mean()


class Adder(Reshaper):
    """Equation 4: one additive pattern, kept near noise of the scheme's kind."""

    noise: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.register_buffer("noise", 0.1 * torch.randn(1, *shape))

    def guess(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        change = self.unet(self.noise + 0.5)
        return (sources + self.noise + change).clamp(0, 1), change.square().mean()


class Disguiser(Reshaper):
    """Equation 5: images that a discriminator takes for ordinary ones. It aims at the label "real"."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.discriminator = Discriminator(shape[0])

    def guess(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        triggers, distance = super().guess(sources)
        return triggers, distance + 0.01 * sum(self.discriminator.losses(sources, triggers))


class Placed(nn.Module):
    """A U-Net plus a learnt image, because convolutions alone cannot tell where in the image they are."""

    replayable = True

    def __init__(self, shape: Shape, outputs: int) -> None:
        super().__init__()
        self.unet, self.offset = UNet(shape[0], outputs, 8), nn.Parameter(torch.zeros(outputs, *shape[1:]))

    def forward(self, x: Tensor) -> Tensor:
        return self.unet(x) + 4 * self.offset


class Inversion(Objective):
    """Equation 1. The paper gives no lambda, so it adapts: down while 90% of guesses work, and up while fewer do."""

    def __init__(self, victim: nn.Module) -> None:
        self.victim, self.pull = victim, torch.tensor(0.3, device=device_of(victim))
        self.replayable = can_replay(victim)  # type: ignore[misc]

    def loss(self, model: nn.Module, pixels: Tensor, labels: Tensor) -> Tensor:
        assert isinstance(model, Reshaper)
        triggers, unlikeness = model.guess(pixels)
        logits = self.victim(triggers)
        self.pull *= 0.9 + 0.15 * ((logits.argmax(1) == labels).float().mean() < 0.9)
        return unlikeness + self.pull * F.cross_entropy(logits, labels)


GUESSERS: dict[str, type[Reshaper]] = {"content": Stamper, "additive": Adder, "in-distribution": Disguiser}
