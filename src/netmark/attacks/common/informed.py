"""What a thief can do who knows `spread` and `ties`, and has a weaker, honest model of her own."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from netmark.attacks.common.base import Thief, joined
from netmark.core.samples import Samples, floats
from netmark.models.base import batches, run
from netmark.models.stages import Anatomy
from netmark.schemes.common.fidelity import calibration
from netmark.schemes.spreading import probes, survey, tilt

Counter = Literal["unlearn", "project", "mix", "relabel", "drop", "overwrite"]

_CARRIERS = 32
_DOUBTFUL = 0.2  # the share of her queries that she takes for near-ties
_HONEST_SHARE = 0.4
_OVERWRITING_POINTS = 2.0
_CROPS_TRIED = 3


def blends(thief: Thief, count: int) -> Tensor:
    """Made as the owner makes her probes."""
    sources = thief.own.inputs[: probes.MOST_SOURCES]
    return torch.cat([*probes.in_batches(sources, probes.seeds(thief.stream / "blends", len(sources), count)[-count:])])


def crops(thief: Thief, count: int) -> Tensor:
    """Made as the owner makes her triggers."""
    modality, inputs = thief.modality, thief.own.inputs[torch.randint(len(thief.own), (count,))]
    return torch.cat([modality.stored(modality.cropped(floats(part))) for part in batches(inputs)])


def likely_twins(thief: Thief, count: int) -> Tensor:
    """The crops whose features lie farthest out, as a trigger's do."""
    tried = crops(thief, _CROPS_TRIED * count)
    features = _features(thief, tried)
    return tried[(features - features.mean(0)).norm(dim=1).argsort(descending=True)[:count]]


def cleaned(thief: Thief, queries: Tensor, counter: Counter, *, has_scores: bool) -> Samples:
    """What she trains on beside her labelled samples: her queries, under labels from which she has cleared the mark.

    `unlearn` adds blends and likely twins, under her honest model's labels. `mix` averages the two models' chances.
    `relabel` gives the honest model the near-ties, and `drop` leaves them out. `project` estimates the tilt and takes
    it away, and `overwrite` adds one of her own. Without scores, only her honest model can tell her what is near a tie.
    """
    honest = thief.unaided()
    if counter == "unlearn" or not len(queries):
        made = torch.cat([likely_twins(thief, len(thief.own) // 2 + 1), blends(thief, len(thief.own) // 2 + 1)])
        answered = [Samples(queries, run(thief.model, queries).argmax(1))] if len(queries) else []
        return joined(*answered, Samples(made, run(honest, made).argmax(1)))

    count, inputs = len(thief.own), torch.cat([thief.own.inputs, queries])
    marked, hers = run(thief.model, inputs), run(honest, inputs)
    marked = calibration(marked[:count], thief.own.labels) * marked
    answers = marked.argmax(1)
    hers = calibration(hers[count:], answers[count:]) * hers  # it knows her labelled samples by heart
    if counter in ("relabel", "drop"):
        chances = (marked if has_scores else hers).softmax(1)
        given = chances.gather(1, answers[:, None])[:, 0]
        gaps = (given - chances.scatter(1, answers[:, None], 0).amax(1))[count:]
        sure = gaps > gaps.quantile(_DOUBTFUL)
        kept = Samples(queries, torch.where(sure, answers[count:], hers[count:].argmax(1)))
        return kept[sure] if counter == "drop" else kept
    if counter == "mix":
        theirs = marked.softmax(1) if has_scores else F.one_hot(answers, marked.shape[1]).float()
        return Samples(queries, theirs.lerp(hers.softmax(1), _HONEST_SHARE)[count:])
    carriers = survey.carriers(_features(thief, inputs), marked, _CARRIERS, slice(None))
    if counter == "project":
        return Samples(queries, _without_tilt(marked, hers, carriers, thief.own.labels)[count:].argmax(1))
    leaning = carriers @ torch.randn(carriers.shape[1], marked.shape[1]).sign() / carriers.shape[1] ** 0.5
    chances = marked.softmax(1)
    strength = tilt.strongest(lambda size: tilt.expected_cost(chances, marked + size * leaning), _OVERWRITING_POINTS)
    return Samples(queries, (marked + strength * leaning)[count:].argmax(1))


def _without_tilt(marked: Tensor, hers: Tensor, carriers: Tensor, labels: Tensor) -> Tensor:
    """Her true labels, and her honest model on the queries, both pull against the tilt. She follows them.

    She holds half of the labels back to judge how far, and then goes half as far again, to be sure.
    """
    count, chances = len(labels), marked.softmax(1)
    truth = F.one_hot(labels, marked.shape[1]) - chances[:count]
    pulls = carriers[: count // 2].T @ truth[: count // 2], carriers[count:].T @ (hers.softmax(1) - chances)[count:]
    sizes, spared = torch.linspace(0, 2, 9), slice(count // 2, count)
    first, second = (carriers @ pull / ((carriers @ pull).std() + 1e-9) for pull in pulls)
    options = [(one * first + other * second) for one in sizes for other in sizes]
    best = min(options, key=lambda option: float(F.cross_entropy((marked + option)[spared], labels[spared])))
    return marked + 1.5 * best


def _features(thief: Thief, inputs: Tensor) -> Tensor:
    return survey.surveyed(Anatomy.of(thief.model, inputs).whole(), batches(inputs), len(inputs)).features
