"""What every registered scheme must do."""

from dataclasses import replace

import pytest
import torch
from conftest import secret
from scipy.stats import binom

import netmark
from netmark import Key, registry
from netmark.errors import KeyRejected
from netmark.model import reinitialised
from netmark.schemes._verdicts import scheme_of
from netmark.suspects import as_suspect
from netmark.training import seeded

pytestmark = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in registry.summaries("schemes")]
)


def constant(pixels):
    return torch.full((len(pixels),), 3)


def at_random(pixels):
    return torch.randint(10, (len(pixels),))


def test_the_mark_takes_and_costs_little(name, marked, original, digits):
    model, key = marked(name)
    verdict = netmark.verify(model, key)
    assert verdict.outcome == "detected"
    assert verdict.log10_p <= (-6 if verdict.basis == "exact" else -3)
    assert verdict.recall is None or verdict.recall >= 0.95 > verdict.control_recall
    assert key.notes["accuracy"] == netmark.accuracy(model, digits) >= netmark.accuracy(original, digits) - 0.03


def test_the_marked_model_is_an_ordinary_one_with_no_key_material(name, marked, original, tmp_path):
    model, key = marked(name)
    assert [(n, t.shape) for n, t in sorted(model.state_dict().items())] == [
        (n, t.shape) for n, t in sorted(original.state_dict().items())
    ]
    assert [type(module) for module in model.modules()] == [type(module) for module in original.modules()]
    assert not any(module._forward_hooks or module.training for module in model.modules())
    netmark.save(model, tmp_path / "m")
    key.save(tmp_path / "k")
    content, verdict = (tmp_path / "m").read_bytes(), netmark.verify(tmp_path / "m", Key.load(tmp_path / "k"))
    assert verdict == netmark.verify(model, key)
    assert key.secret not in content
    assert key.secret.hex().encode() not in content + verdict.model_dump_json().encode()


def test_top_labels_alone_suffice(name, marked):
    model, key = marked(name)
    assert netmark.verify(lambda pixels: model(pixels).argmax(1).tolist(), key).outcome == "detected"


def test_no_honest_model_is_detected(name, marked, original, rival):
    _, key = marked(name)
    other_key = marked("noise" if name == "abstract" else "abstract")[0]
    with seeded(0):
        assert {netmark.verify(model, key).outcome for model in (original, rival, other_key)} == {"not-detected"}
        assert {netmark.verify(odd, key).outcome for odd in (constant, at_random, reinitialised(rival))} == {
            "inconclusive"
        }


def test_over_many_keys_honest_models_are_accused_no_more_than_the_level_allows(name, marked, original):
    """The scheme's own test, without the check on ordinary images that would stop the odd models first."""
    _, key = marked(name)
    scheme, accused, trials = scheme_of(key), 0, 0
    with seeded(0):
        for number in range(12):
            other = scheme.sealed(replace(key, secret=secret(number)))
            for model in (original, constant, at_random):
                accused += scheme.test(as_suspect(model, key.classes), other, 0.05).log10_p <= -1.301
                trials += 1
    assert accused <= binom.ppf(0.995, trials, 0.05)


def test_a_key_with_an_altered_claim_or_secret_is_rejected(name, marked):
    model, key = marked(name)
    part = next(name for name, tensor in key.claim.items() if tensor.numel() > 500)
    altered = key.claim[part].clone()
    altered.view(-1)[0] += 1
    for forged in (key.claiming(**{part: altered}), replace(key, secret=bytes(32)), replace(key, claim={})):
        with pytest.raises(KeyRejected):
            netmark.verify(model, forged)
