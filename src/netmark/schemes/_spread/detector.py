"""Measuring a suspect's tilt from its top labels. Nothing here ever sees the key's signs or the marked model."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from netmark.schemes._spread.carriers import Bands, Carriers, score_rows
from netmark.schemes._spread.probes import Probes

LOOKS = ("natural",), ("natural", "collage"), ("far",), ("natural", "collage", "far")
"""A thief can spoil one kind of probe, so the test takes the best of these combinations, and pays for each."""

_SHARPNESS = 0.03, 0.1, 0.2, 0.4, 0.7, 1.0, 1.5, 2.5, 4.0
_RANDOM_SHARES = 0.002, 0.02, 0.1, 0.3, 0.6, 0.9


def direction(carriers: Carriers, probes: Probes, answers: Tensor) -> Tensor:
    """The unit vector, over carriers, along which the answers depart from the reference's. Zero if they do not."""
    expected, earnest = _expectation(probes.logits.float(), answers)
    components = carriers.components(probes.pixels)
    components = components - components.mean(0)
    surplus = earnest * (F.one_hot(answers, expected.shape[1]) - expected)
    gradient = (surplus.T @ components).flatten() @ carriers.mixer
    rows = torch.cat(
        [score_rows(p, h) @ carriers.mixer for p, h in zip(expected.split(256), components.split(256), strict=True)]
    )
    information = rows.T @ rows
    caution = 0.2 if expected.shape[1] == 2 else 2.0  # with two classes the rows give the information exactly
    ridge = (caution * information.diag().mean() + 1e-9) * torch.eye(len(information))
    return unit(torch.linalg.solve(information + ridge, gradient))


def looks(found: Mapping[str, Tensor], bands: Bands) -> dict[str, Tensor]:
    """A unit vector over all the carriers for each look, from the directions that each kind of probe gave."""
    vectors = {}
    for look in (look for look in LOOKS if found.keys() >= set(look)):
        near, far = bands.split(vector := torch.zeros(bands.count, dtype=torch.float64))
        for kind in look:
            (far if kind == "far" else near).add_(found[kind])
        vectors["+".join(look)] = unit(vector)
    return vectors


def unit(vector: Tensor) -> Tensor:
    return F.normalize(vector.double().nan_to_num(0, 0, 0), dim=0)


def _expectation(logits: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    """The reference's probabilities, fitted to the suspect, and the chance that each answer is not a random one.

    The suspect is taken to follow the reference with a sharpness and class biases of its own, except on a share of
    queries that a filter answers at random.
    """
    classes, given = logits.shape[1], answers[:, None]
    sharpness, shares = torch.tensor(_SHARPNESS), torch.tensor(_RANDOM_SHARES)
    bias = torch.zeros(classes)
    for _ in range(3):
        followed = torch.cat([(scale * logits + bias).softmax(1).gather(1, given) for scale in sharpness], 1)
        fits = torch.lerp(followed[..., None], torch.tensor(1 / classes), shares).log().sum(0)
        row, column = divmod(int(fits.argmax()), len(shares))
        for _ in range(3):
            expected = (sharpness[row] * logits + bias).softmax(1)
            likely = (1 - shares[column]) * expected.gather(1, given)
            earnest = likely / (likely + shares[column] / classes)
            counts = torch.zeros(classes).index_add_(0, answers, earnest[:, 0])
            bias += ((counts + 1) / ((earnest * expected).sum(0) + 1)).log()
    return expected, earnest
