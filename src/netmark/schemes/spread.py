"""A faint secret tilt of the whole decision function, which copies inherit. The default.

Whoever imitates the model imitates the tilt, and verification adds up its small traces. docs/spread.md has the method,
the proof of the bound, and what defeats it.
"""

import copy
import math
from collections.abc import Mapping
from typing import get_args

import torch
from pydantic import Field
from torch import Tensor

from netmark import stats
from netmark.data import Data
from netmark.errors import KeyRejected, NotApplicable
from netmark.key import Key
from netmark.model import device_of
from netmark.schemes._base import Challenge, Finding, Job, Scheme
from netmark.schemes._spread import probes
from netmark.schemes._spread.carriers import MOST_CLASSES, Carriers
from netmark.schemes._spread.detector import direction, unit
from netmark.schemes._spread.probes import Made, Probes
from netmark.schemes._spread.survey import Reference
from netmark.schemes._spread.teacher import Tilting, strength_for
from netmark.streams import Stream
from netmark.suspects import Suspect

COUNTS = {"natural": 2000, "collage": 1400, "far": 1500}
LOOKS = ("natural",), ("natural", "collage"), ("far",), ("natural", "collage", "far")
"""A thief can spoil one kind of probe, so the test takes the best of these combinations, and pays for each."""

_TEACHER_SHARE = 0.7  # of the budget; imperfect distillation takes the rest
_STORED_VALUES = 50_000_000


class Spread(Scheme):
    name = "spread"
    family = "tilt"
    needs_trained = True
    budget = 0.5
    steps = 600
    effort = 1.0
    fastest = 7e-3

    carriers: int = Field(256, ge=64, le=2048, description="The most secret signs to use.")
    far: float = Field(20, ge=0, le=100, description="The tilt, in logits, on images far from the data.")

    def check(self, data: Data) -> None:
        if len(data.classes) > MOST_CLASSES:
            raise NotApplicable(f"spread takes at most {MOST_CLASSES} classes. Choose another scheme.")

    def embed(self, job: Job, key: Key) -> Key:
        test, device = job.data.test.sample(5000), device_of(job.model)
        unmarked = Reference.calibrated(copy.deepcopy(job.model).eval(), test)
        pool = job.images.sample(40_000, key.stream / "pool")
        hard, logits = unmarked.unsure(pool, max(COUNTS["natural"], len(pool) // 8))
        carriers = Carriers.fit(hard.pixels, logits, self.carriers, job.data.mirrors)
        key = self.sealed(key.claiming(**carriers._asdict(), **_plan(unmarked, hard.pixels, logits, key.stream)))
        if not stats.reaches(self.strictest(key), self.level**2):
            raise NotApplicable(
                f"These images leave room for only {len(key.extras['signs'])} carriers, too few for a verdict. "
                "Give more or larger images, or choose another scheme."
            )

        signs = key.extras["signs"]
        near = strength_for(
            _TEACHER_SHARE * job.budget, unmarked.logits(test.pixels), carriers.tilt(test.pixels, signs)
        )
        job.images = job.images + hard[torch.randint(len(hard), (len(job.images) // 4,))]
        if len(key.classes) == 2 and job.recipe.min_steps:  # one logit's worth of tilt in each image is slow to learn
            job.recipe = job.recipe.but(min_steps=max(job.recipe.min_steps, 1500))
        for share in 1, 0.6, 0.3:  # the cost is only expected, so a run that overspends starts again more gently
            job.model.load_state_dict(unmarked.model.state_dict())
            job.fit(Tilting(*unmarked, carriers.to(device), signs.to(device), share * near, share * self.far))
            if not job.overspent(unmarked.model):
                break
            job.recipe = job.recipe.but(rate=job.recipe.rate / 2)
        return key

    def signs(self, key: Key) -> Tensor:
        return torch.from_numpy((key.bound / "signs").signs(key.claim["mixer"].shape[1])).float()

    def sealed(self, key: Key) -> Key:
        return key.keeping(signs=self.signs(key))

    def authenticate(self, key: Key) -> None:
        if not torch.equal(key.extras["signs"], self.signs(key)):
            raise KeyRejected.because("its signs are not the ones that its secret gives")

    def strictest(self, key: Key) -> float:
        return stats.hoeffding_tail(len(key.extras["signs"]) ** 0.5) + math.log10(len(LOOKS))

    def probes(self, key: Key) -> Tensor:
        return torch.cat([_probes(key.claim, kind).pixels for kind in COUNTS])

    def test(self, suspect: Suspect, key: Key, alpha: float) -> Finding:
        return self.challenged(suspect, key, alpha, Challenge())

    def challenged(self, suspect: Suspect, key: Key, alpha: float, challenge: Challenge) -> Finding:
        return self.finding(self.directions(suspect, key, challenge), self.signs(key))

    def directions(self, suspect: Suspect, key: Key, challenge: Challenge) -> dict[str, Tensor]:
        """The suspect's tilt under each look. It depends on the claim, and never on the signs."""
        plan = key.claim
        if challenge.images and challenge.reference:
            stream = Stream(b"challenge") / challenge.text
            reference = Reference.calibrated(challenge.reference, challenge.images.sample(5000))
            hard, logits = reference.unsure(challenge.images.sample(40_000, stream), COUNTS["natural"])
            plan = _plan(reference, hard.pixels, logits, stream)
        found = {}
        for kind in ["natural"] if challenge.unaltered else COUNTS:
            asked = _probes(plan, kind)
            found[kind] = direction(Carriers.of(key.claim), asked, suspect.labels(asked.pixels))
        looks = [look for look in LOOKS if found.keys() >= set(look)]
        return {"+".join(look): unit(torch.stack([found[kind] for kind in look]).sum(0)) for look in looks}

    def finding(self, directions: Mapping[str, Tensor], signs: Tensor) -> Finding:
        scores = {look: float(vector @ signs.double()) for look, vector in directions.items()}
        log10_p = min(0.0, stats.hoeffding_tail(max(scores.values())) + math.log10(len(scores)))
        return Finding(log10_p, details={"z": max(scores.values()), "looks": {**scores}})


def _plan(reference: Reference, hard: Tensor, logits: Tensor, stream: Stream) -> dict[str, Tensor]:
    """What to ask and what to expect. Made images are kept as their seeds, so that a key stays small."""
    count = min(COUNTS["natural"], _STORED_VALUES // hard[0].numel())
    plan = {"natural": hard[:count], "natural_logits": logits[:count].half()}
    for kind in get_args(Made):
        plan[kind], expected = reference.unsure_seeds(kind, plan["natural"], stream, COUNTS[kind])
        plan[f"{kind}_logits"] = expected.half()
    return plan


def _probes(plan: Mapping[str, Tensor], kind: str) -> Probes:
    pixels = plan[kind] if kind == "natural" else probes.made(kind, plan["natural"], plan[kind])  # type: ignore[arg-type]
    return Probes(pixels, plan[f"{kind}_logits"])
