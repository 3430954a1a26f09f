"""Accuse a model that she has never touched, with a key forged on models of her own. It removes nothing.

`bend` is the attack of Liu et al. (2024): triggers that are transferable adversarial examples. `search` fixes the
images first, and tries secrets until one happens to ask for the answers that any competent model gives.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from netmark.attacks.common.base import Attack, AttackOutput, Thief
from netmark.attacks.common.claims import own_key
from netmark.attacks.common.own_models import honest
from netmark.core import price, progress
from netmark.core.key import Key
from netmark.core.records import Details
from netmark.core.samples import Samples
from netmark.modalities.image.pictures import augmented
from netmark.modalities.image.schemes.frontier import Frontier
from netmark.models.base import run
from netmark.schemes.abstract import Abstract
from netmark.schemes.common.decoys import FIELDS
from netmark.training.adversarial import pushed

_SIZE = 100


class FalseClaim(Attack):
    name = "false-claim"
    paper = "https://arxiv.org/abs/2304.06607"
    modality = "image"
    kind = "claim"

    forgery: Literal["bend", "search"] = Field("bend", description="Bend images to a key, or search for a lucky key.")
    radius: float = Field(0.5, gt=0, le=1, description="How far a pixel may bend, with pixels in [0, 1].")
    rounds: int = Field(40, ge=1, le=10_000, description="Steps of bending.")
    tries: int = Field(20_000, ge=1, le=10**9, description="The most secrets to try.")

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        accuser = thief.holding(Jury([honest(thief, number) for number in range(2)]).eval())
        key, tried = (self._bent(accuser), 1) if self.forgery == "bend" else self._searched(accuser)
        # Her key is a cheap one. The same search with a real key takes this long.
        details: Details = {
            "secrets_tried": tried,
            "seconds_at_full_cost": tried * price.seconds_per_try(price.FULL_COST),
        }
        yield AttackOutput(thief.model, claim=key, details=details, accused=True)

    def _bent(self, accuser: Thief) -> Key:
        """She bends images towards their second-likeliest class, and keeps those that fool her models best."""
        scheme, own = Abstract(), accuser.own
        others = run(accuser.model, own.inputs).log_softmax(1).scatter(1, own.labels[:, None], -torch.inf).max(1)
        leaning = Samples(own.inputs, others.indices)[others.values.argsort(descending=True)[: 3 * _SIZE]]
        bent = Samples(self._pushed(accuser, leaning), leaning.labels)
        doubt = F.cross_entropy(run(accuser.model, bent.inputs), bent.labels, reduction="none")
        best = bent[doubt.argsort()[:_SIZE]]
        return own_key(accuser, scheme).claiming(images=best.inputs).keeping(triggers=best.inputs, labels=best.labels)

    def _pushed(self, accuser: Thief, images: Samples) -> Tensor:
        """Images moved towards their labels, within the radius."""
        low, high = ((images.inputs.long() + sign * round(255 * self.radius)).clamp(0, 255).byte() for sign in (-1, 1))
        pixels, jostled = images.inputs, nn.Sequential(Jostle(), accuser.model)
        for _ in range(self.rounds):
            pixels = pushed(jostled, Samples(pixels, images.labels), -max(self.radius / 8, 1 / 255)).clamp(low, high)
        return pixels

    def _searched(self, accuser: Thief) -> tuple[Key, int]:
        """A `frontier` key whose pool is unmistakable images of one class, with a fifth of them under another.

        Any competent model misses exactly that fifth, so she knows the outcome of the verifier's race beforehand.
        """
        scheme, places = Frontier(size=_SIZE), torch.arange(4 * _SIZE)
        truth = int(accuser.own.labels.mode().values)
        members = self._pushed(accuser, accuser.own[accuser.own.labels == truth][:10])
        classes = torch.where(places % 5 == 0, (truth + 1) % len(accuser.classes), truth)
        pool = members[places % len(members)]
        claim = own_key(accuser, scheme).claiming(pool=pool, classes=classes, fooling=torch.tensor([2 * _SIZE]))
        for tried in progress.track(range(1, self.tries + 1), "Trying secrets", self.tries):
            key = replace(claim, secret=(accuser.stream / "search" / tried).seed)
            misses = (int((scheme.entrant(key, number).labels != truth).sum()) for number in range(FIELDS[-1]))
            hers = next(misses)
            if all(decoy > hers for decoy in misses):
                break
        return scheme.sealed(key), tried


class Jury(nn.ModuleList):
    """What fools several models at once is likelier to fool one that she has not seen."""

    def forward(self, pixels: Tensor) -> Tensor:
        # Cooler logits keep the gradient pointing at the label once it has won, and not away from a runner-up.
        return torch.stack([model(pixels) for model in self]).mean(0) / 4


class Jostle(nn.Module):
    """Nor should a trigger depend on the exact place of each pixel."""

    def forward(self, pixels: Tensor) -> Tensor:
        return F.avg_pool2d(augmented(pixels, 1, flip=False), 3, 1, 1)
