"""How `spread` spends its time. The unit of work is one input's forward pass in float32."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from netmark.models.base import batch_size, device_of, run
from netmark.models.stages import Anatomy, Stage
from netmark.schemes.spreading.probes import MOST_PROBES, MOST_SOURCES

BATCH = 48
TRIGGERS_IN_A_BATCH = 16
FOUND = 1e-12
"""In a recipe, for a learning rate that is yet to be found from the model."""

_LEAST_PASSES, _PASSES_IN_AN_EPOCH = 9000, 2.2
_FLOPS = {"cpu": (2e12, 1.5e14), "cuda": (2e14, 2e15)}
"""The least and the most work that is done by default: about ten seconds and ten minutes of two cores."""
_VERIFYING = 1300  # passes, before and after saving
_MIXED = 0.5  # the cost of a pass in bfloat16
_FLOPS_PER_WEIGHT = 1500  # what an optimiser's step costs, in which memory is the limit
_SURVEY = 0.36  # of the work that the checks leave
_USUAL_BLENDS, _MOST_REHEARSED = 12_000, 6000
_FEWEST_STEPS, _MOST_STEPS = 40, 1500
_MOST_LOGITS = 50_000_000


class Plan(NamedTuple):
    sources: int
    blends: int
    rehearsed: int
    """Varied inputs of the owner's that are no probes, on which the model keeps its answers."""
    steps: int
    """Of training the last stage. With none, only the head changes."""
    checked: int
    """Inputs on which the cost is measured."""

    @property
    def triggers(self) -> int:
        """As many as these steps can teach well."""
        return min(max(self.steps // 8, 48), 128)

    @classmethod
    def within(cls, passes: float, stage: Stage, samples: int, classes: int) -> "Plan":
        checked = int(min(max(passes / 11, 500), 5000))
        work = max(passes - _VERIFYING - (2 + _MIXED) * checked, 600) / _MIXED
        weights = sum(map(Tensor.numel, stage.weights))
        step = 3 * stage.share * (BATCH + TRIGGERS_IN_A_BATCH) + 1 + _FLOPS_PER_WEIGHT * weights / stage.anatomy.flops
        steps = min(int((1 - _SURVEY) * work / step), _MOST_STEPS)
        steps = steps if steps >= _FEWEST_STEPS else 0
        seen = int(min((work - steps * step) / (1 + stage.share * bool(steps)), max(_MOST_LOGITS / classes, 1200)))
        sources, rehearsed = min(samples, MOST_SOURCES, seen // 4), min(seen // 4, _MOST_REHEARSED)
        blends = seen - sources - rehearsed  # past the usual number they add little, unless they come nearly free
        blends = min(blends, max(_USUAL_BLENDS, blends // 30), MOST_PROBES - sources)
        return cls(sources, blends, rehearsed, steps, checked)


def usual_passes(anatomy: Anatomy, samples: int) -> float:
    """An epoch of fine-tuning, or 9,000 passes on little data, within what suits the device."""
    least, most = _FLOPS[device_of(anatomy.model).type]
    return min(max(_LEAST_PASSES, _PASSES_IN_AN_EPOCH * samples, least / anatomy.work), most / anatomy.work)


def backbone_steps(stage: Stage) -> int:
    """Nothing of a backbone can be fitted afterwards, so it takes longer to learn its twins and keep the rest."""
    most = _FLOPS[device_of(stage.anatomy.model).type][1]
    affordable = most / (3 * _MIXED * stage.share * (BATCH + TRIGGERS_IN_A_BATCH) * stage.anatomy.work)
    return int(min(max(affordable, 100), 250))


def passes_in(seconds: float, anatomy: Anatomy, is_mixed: bool) -> float:
    """Measured. Rounded down to a coarse ladder, so that a job that is resumed usually makes the same plan."""
    examples = anatomy.examples
    inputs = examples[torch.arange(batch_size(examples) * (8 if examples.is_cuda else 1)) % len(examples)]
    run(anatomy.model, inputs)
    start = time.perf_counter()
    run(anatomy.model, inputs)
    passes = seconds * len(inputs) / (time.perf_counter() - start) * (1 if is_mixed else 0.6)
    return 1.25 ** math.floor(math.log(passes, 1.25))
