"""Suspects that decline some probes, or lack, add or merge classes."""

import itertools
import math
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import cache

import pytest
import torch
from conftest import FIXTURES, secret
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import netmark
from netmark.core import stats
from netmark.core.errors import Inconclusive
from netmark.core.suspect import Suspect, Tally
from netmark.schemes.common.keys import ordinary, scheme_of
from netmark.schemes.common.recipients import tracers, traces
from netmark.schemes.spreading import signs
from netmark.verification.suspects import as_suspect

pytestmark = pytest.mark.quick


STORED = FIXTURES / "format-1"
FAMILIES = "abstract", "exp-weighting", "deepsigns", "blackmarks", "mea", "content", "dawn", "ipguard", "spread"


@cache
def stored(name, release=STORED):
    key = netmark.Key.load(release / "marked" / name / "owner.key")
    return scheme_of(key).served(netmark.load(release / "marked" / name / "model.safetensors"), key), key


@cache
def honest():
    return netmark.load(STORED / "models" / "plain.safetensors")


def declining(model, refusal="unknown", one_in=5):
    """Which images it declines depends on nothing but the image."""
    return lambda x: [
        refusal if zlib.crc32(image.numpy().tobytes()) % one_in == 0 else label
        for image, label in zip(x, model(x).argmax(1).tolist(), strict=True)
    ]


def shifted(model):
    """With a class of its own before the key's."""
    return lambda x: torch.cat([torch.full((len(x), 1), -1e9), model(x)], 1)


CHANGES = {
    "declines": declining,
    "merges": lambda model: lambda x: ["aabbcdefgh"[label] for label in model(x).argmax(1)],
    "drops": lambda model: lambda x: model(x)[:, [1, 2, 3, 5, 6, 7, 8, 9]],
    "adds": shifted,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_changed_copy_is_detected_and_an_honest_model_is_not(name, change):
    model, key = stored(name)
    alpha = {"ipguard": None, "content": 0.05}.get(name, 1e-3)
    verdict = netmark.verify(CHANGES[change](model), key, alpha)
    gone = change == "drops" and set(key.extras.get("labels", torch.ones(1)).tolist()) <= {0, 4}  # its one target
    assert verdict.outcome == ("inconclusive" if gone else "detected"), verdict.message
    if name != "ipguard":  # that one is a fingerprint of the honest model
        assert netmark.verify(CHANGES[change](honest()), key, alpha).outcome != "detected"


@pytest.mark.parametrize("refusal", ["unknown", "", None, -1, "Not sure, sorry", 10, []])
def test_a_declined_probe_is_neither_a_hit_nor_a_miss(refusal, tmp_path):
    model, key = stored("abstract")
    suspect = declining(model, refusal)
    answered = sum(label != refusal for label in suspect(key.extras["triggers"] / 255))
    verdict = netmark.verify(suspect, key, evidence=tmp_path / "e")
    assert verdict.details["trials"] == answered < 24
    assert verdict.log10_p == netmark.recheck(tmp_path / "e").log10_p == pytest.approx(-answered)


@pytest.mark.parametrize("name", FAMILIES)
def test_too_few_answers_are_inconclusive(name):
    model, key = stored(name)
    known = {image.numpy().tobytes() for image in ordinary(key).inputs / 255}

    def wary(pixels):
        labels = model(pixels).argmax(1).tolist()
        return [label if x.numpy().tobytes() in known else None for x, label in zip(pixels, labels, strict=True)]

    verdict = netmark.verify(wary, key)
    assert (verdict.outcome, "say too little" in verdict.message) == ("inconclusive", True), verdict.message


@pytest.mark.parametrize("release", ["format-1", "release-0.3"])
def test_a_confidence_threshold_does_not_hide_spread_or_whose_copy_it_is(release):
    model, key = stored("spread", FIXTURES / release)

    def sure(pixels):
        best = model(pixels).softmax(1).max(1)
        return best.indices.where(best.values > 0.6, -1)

    whole, verdict = netmark.verify(model, key), netmark.verify(sure, key)
    assert (verdict.outcome, verdict.recipients) == ("detected", whole.recipients)


def test_a_recipient_is_traced_on_the_answers_given():
    model, key = stored("abstract")
    key = replace(key, recipients=("Ada", "Bo"))
    own = tracers(key, "Bo")
    taught = {(image / 255).numpy().tobytes(): label for image, label in zip(own.inputs, own.labels, strict=True)}

    def copy(pixels):
        rows = zip(pixels, model(pixels).argmax(1), strict=True)
        return torch.eye(10)[torch.stack([taught.get(image.numpy().tobytes(), label) for image, label in rows])]

    for change in CHANGES.values():
        assert netmark.verify(change(copy), key).recipients == ["Bo"]


@pytest.mark.parametrize("stuck", ["quota exceeded", 3])
@pytest.mark.parametrize("span", [(1500, math.inf), (1500, 3500)], ids=["for good", "for a while"])
def test_a_function_that_stops_working_is_inconclusive(stuck, span):
    _, key = stored("spread")
    numbers = itertools.count()

    def tiring(pixels):
        return [stuck if span[0] < next(numbers) < span[1] else label for label in honest()(pixels).argmax(1).tolist()]

    assert "stopped doing its task" in netmark.verify(tiring, key).message


class Cached(Suspect):
    """An honest model that declines, merges five classes and lacks one. It sees no image twice."""

    def __init__(self, key):
        merged = torch.tensor([0, 0, 0, 0, 0, 5, 6, 7, 8])
        self.model = as_suspect(declining(lambda x: torch.eye(9)[merged[honest()(x)[:, :9].argmax(1)]]), key.classes)
        self.groups, self.known = torch.tensor([*merged, -1, -1]), {}

    def answer(self, pixels):
        if (name := pixels.numpy().tobytes()) not in self.known:
            self.known[name] = self.model.labels(pixels)
        return self.known[name]


@pytest.mark.parametrize("name", [*(name for name in FAMILIES if name != "ipguard"), "recipient"])
def test_such_a_suspect_is_accused_no_more_than_the_level_allows(name):
    _, key = stored("abstract" if name == "recipient" else name)
    scheme, suspect, count = scheme_of(key), Cached(key), 60 if name in ("content", "recipient") else 200
    directions = scheme.measured(suspect, key)[0] if name == "spread" else None

    def log10_p(other):
        if name == "recipient":
            return traces(suspect, replace(other, recipients=("Ada",)))["Ada"]
        if name == "dawn":  # another secret alters other answers, so it needs a record of its own
            other = other.keeping(triggers=stored("deepsigns")[1].claim["images"])
        try:
            if directions:
                return signs.tested(directions, other, 0.5).log10_p
            return scheme.test(suspect, scheme.sealed(other), 0.05).log10_p
        except Inconclusive:
            return 1

    found = torch.tensor([log10_p(replace(key, secret=secret(number))) for number in range(count)])
    assert (found <= 0).sum() > count / 4
    for level in 0.3, 0.05:
        assert (10**found <= level + 1e-6).sum() <= binom.ppf(0.999, count, level)


def test_at_most_one_of_ipguard_s_fingerprints_can_lead():
    """The owner's is one of them at random, so this is its level."""
    _, key = stored("ipguard")
    scheme, prints = scheme_of(key), key.claim["prints"]
    for suspect in Cached(key), as_suspect(declining(honest(), one_in=3), key.classes):
        leads = 0
        for turn in range(len(prints)):
            with suppress(Inconclusive):
                leads += scheme.test(suspect, key.claiming(prints=prints.roll(turn, 0)), scheme.level).log10_p < 0
        assert leads <= 1
    assert leads == 1


@given(
    st.lists(st.integers(-1, 3), min_size=4, max_size=4),
    st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 3)), min_size=1, max_size=3),
    st.booleans(),
)
def test_the_tail_is_valid_over_every_draw_of_the_labels(groups, trials, excludes):
    suspect = as_suspect(print, tuple("abcd"))
    suspect.groups = torch.tensor([*groups, -1])
    answers, excluded = torch.tensor(trials).T
    choices = [[label for label in range(4) if not excludes or label != barred] for barred in excluded]
    found = []
    for labels in itertools.product(*choices):
        tally = Tally.of(suspect, answers, torch.tensor(labels))
        chances = tally.chances(suspect, 4, excluded if excludes else None)
        found.append(10 ** stats.poisson_binomial_tail(tally.score, chances.numpy()))
    assert all(sum(other <= p for other in found) / len(found) <= p + 1e-9 for p in found)
