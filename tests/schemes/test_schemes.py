"""What every registered scheme must do. A scheme of another kind is held to that kind's form of each rule."""

import copy
import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from conftest import secret
from embedded import embedded, of
from scipy.stats import binom

import netmark
from netmark import Key
from netmark.core import registry
from netmark.core.errors import KeyRejected
from netmark.core.suspect import Suspect
from netmark.models.base import reinitialised, weights_of
from netmark.schemes.common.base import Challenge
from netmark.schemes.common.keys import scheme_of
from netmark.training import seeded
from netmark.verification.suspects import as_suspect

__all__ = ["embedded"]

pytestmark = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=of(name)) for name in registry.summaries("schemes")]
)

WHITE_BOX = {"uchida", "deepsigns-whitebox", "riga", "deepmarks"}
FINGERPRINT = "ipguard"  # the original is the model that it identifies, and its decoys are trained models
WIDER = "new-label"


def constant(pixels):
    return torch.full((len(pixels),), 3)


def at_random(pixels):
    return torch.randint(10, (len(pixels),))


def nearest_mean(digits):
    rows, labels = digits.train.inputs.flatten(1) / 255, digits.train.labels
    means = torch.stack([rows[labels == label].mean(0) for label in range(10)])
    return lambda inputs: torch.cdist(inputs.flatten(1), means).argmin(1)


class Remembering(Suspect):
    """Answers each batch of probes once, so that a new secret costs little."""

    def __init__(self, suspect):
        self.suspect, self.module, self.answers = suspect, suspect.module, {}

    def answer(self, inputs):
        if (asked := hash(inputs.numpy().tobytes())) not in self.answers:
            self.answers[asked] = self.suspect.labels(inputs)
        return self.answers[asked]


def test_the_mark_takes_and_costs_little(name, embedded, original, digits):
    model, key = embedded(name)
    verdict = netmark.verify(model, key)
    assert verdict.outcome == "detected"
    if name == FINGERPRINT:
        assert verdict.log10_p == pytest.approx(-math.log10(key.options["controls"] + 1))
        assert verdict.recall == verdict.control_recall >= 0.95
    else:
        assert verdict.log10_p <= (-6 if verdict.basis == "exact" else -3)
        assert verdict.recall is None or verdict.recall >= 0.95 > verdict.control_recall
    assert key.notes["accuracy"] == netmark.accuracy(model, digits) >= netmark.accuracy(original, digits) - 0.03


def test_the_marked_model_is_an_ordinary_one_with_no_key_material(name, embedded, original, tmp_path):
    model, key = embedded(name)
    shapes = {n: t.shape for n, t in original.state_dict().items()}
    if name == WIDER:
        shapes |= {n: (11, *shapes[n][1:]) for n in list(shapes)[-2:]}
    assert {n: t.shape for n, t in model.state_dict().items()} == shapes
    assert [type(module) for module in weights_of(model).modules()] == [type(module) for module in original.modules()]
    assert not any(module._forward_hooks or module.training for module in model.modules())
    netmark.save(model, tmp_path / "m")
    key.save(tmp_path / "k")
    served = scheme_of(key).served(netmark.load(tmp_path / "m"), key)
    content, verdict = (tmp_path / "m").read_bytes(), netmark.verify(served, Key.load(tmp_path / "k"))
    assert verdict == netmark.verify(model, key)
    assert key.secret not in content
    assert key.secret.hex().encode() not in content + verdict.model_dump_json().encode()


def test_top_labels_alone_suffice_unless_the_mark_is_in_the_weights(name, embedded):
    model, key = embedded(name)
    verdict = netmark.verify(lambda pixels: model(pixels).argmax(1).tolist(), key)
    assert verdict.outcome == ("inconclusive" if name in WHITE_BOX else "detected")


def test_no_honest_model_is_detected(name, embedded, original, rival):
    _, key = embedded(name)
    other_key = embedded("noise" if name == "abstract" else "abstract")[0]
    honest = [rival] if name == FINGERPRINT else [original, other_key, rival]
    if name in WHITE_BOX - {"deepsigns-whitebox"}:
        assert "lacks the layer" in netmark.verify(honest.pop(), key).message
    with seeded(0):
        assert {netmark.verify(model, key).outcome for model in honest} == {"not-detected"}
        assert {netmark.verify(odd, key).outcome for odd in (constant, at_random, reinitialised(rival))} == {
            "inconclusive"
        }


def test_over_many_keys_honest_models_are_accused_no_more_than_the_level_allows(
    name, embedded, original, rival, digits, monkeypatch
):
    """The scheme's own test, without the check on ordinary images that would stop the odd models first."""
    _, key = embedded(name)
    scheme, accused, trials = scheme_of(key), 0, 0
    if name == "spread":  # what it measures never depends on the secret, as its own tests show
        measure = cache(lambda suspect, real=scheme.stages: [*real(suspect, key, Challenge())])
        monkeypatch.setattr(type(scheme), "stages", lambda _, suspect, *terms: measure(suspect))
    with seeded(0):
        models = rival if name == FINGERPRINT else original, constant, at_random
        if (
            scheme.basis == "calibrated" and name != FINGERPRINT
        ):  # each secret has probes of its own, so a quick honest model answers them
            models = nearest_mean(digits), *models[1:]
        if name in WHITE_BOX:
            flat = copy.deepcopy(original)
            for tensor in flat.parameters():
                torch.nn.init.constant_(tensor, 0.01)
            models = original, flat, reinitialised(original)
        elif name == WIDER:  # an honest model that gives a class of its own to whatever looks odd
            models = models[0], lambda x: torch.full((len(x),), 10), at_random
        suspects = [Remembering(as_suspect(model, key.classes)) for model in models]
        for number in range(60):
            other = replace(key, secret=secret(number))
            if name == "dawn":  # another secret picks other cells, so it needs a record of its own
                served = scheme.served(original, other)
                served(torch.cat([key.claim["ordinary"].roll(step, 3) for step in range(-7, 8)]) / 255)
                other = served.evidence()
            other = scheme.sealed(other)
            for suspect in suspects:
                log10_p = scheme.test(suspect, other, 0.05).log10_p
                accused += log10_p < 0 if name == FINGERPRINT else log10_p <= -1.301
                trials += 1
    allowed = binom.ppf(0.995, trials, 0.05)
    assert accused <= allowed
    assert binom.cdf(allowed, trials, 0.15) < 0.03, "a scheme that accuses at three times its level must fail here"


def test_a_key_with_an_altered_claim_or_secret_is_rejected(name, embedded):
    model, key = embedded(name)
    forgeries = [replace(key, secret=bytes(32)), replace(key, claim={})]
    for part, tensor in key.claim.items():
        altered = tensor.clone()
        altered.view(-1)[0] += 1
        forgeries += [key.claiming(**{part: altered})] if tensor.numel() > 500 else []
    for forged in forgeries:
        with pytest.raises(KeyRejected):
            netmark.verify(model, forged)
