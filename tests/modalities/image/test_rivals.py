"""What sets each of the newer black-box schemes apart."""

import copy
import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import secret
from embedded import embedded, of, unlabelled
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import netmark
from netmark import NetmarkError
from netmark.core import registry
from netmark.core.errors import KeyRejected
from netmark.core.samples import Data, Samples, floats, numbered
from netmark.core.stats import choice_tail
from netmark.core.streams import Stream
from netmark.experiments.attack_data import AttackData, Target
from netmark.modalities.image.attacks.common.reconstruction import reconstructed
from netmark.modalities.image.schemes.app import clean_statistics
from netmark.modalities.image.schemes.mea import stacked
from netmark.models.base import predict, run
from netmark.models.building import create
from netmark.schemes import Job
from netmark.schemes.common.keys import blank_key, scheme_of
from netmark.training import Recipe, seeded
from netmark.training.adversarial import pushed
from netmark.verification.suspects import as_suspect

pytestmark = pytest.mark.slow

__all__ = ["embedded"]


@given(st.lists(st.lists(st.integers(0, 6), min_size=3, max_size=3), min_size=1, max_size=5), st.integers(0, 30))
def test_the_tail_of_choices_is_what_counting_them_all_gives(rows, total):
    sums = [sum(picks) for picks in itertools.product(*rows)]
    total = min(total, max(sums))
    assert choice_tail(np.array(rows), total) == pytest.approx(math.log10(np.mean(np.array(sums) >= total)), abs=1e-9)


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self.steps.append((str(function), getattr(result, "shape", None)))
        return result


@pytest.mark.parametrize(
    "name",
    ["app", "mea", "margin", "entangled", "mark", "blackmarks", "uchida", "deepsigns-whitebox", "riga", "deepmarks"],
)
def test_a_replayable_step_is_always_the_same_and_never_leaves_the_device(name, digits, monkeypatch):
    monkeypatch.setattr("netmark.modalities.image.schemes.common.patterns.FIELDS", (20,))
    monkeypatch.setattr("netmark.modalities.image.schemes.mea._FRESH", 100)
    convert = torch.as_tensor  # which would move an index to the default device
    monkeypatch.setattr(torch, "as_tensor", lambda value: value if torch.is_tensor(value) else convert(value))
    options = {"size": 20} if "size" in registry.find("schemes", name).model_fields else {}
    scheme, traces = registry.resolve("schemes", name, options | ({"joint_steps": 1} if name == "riga" else {})), []

    def loop(model, objective):
        assert objective.replayable
        for start in 0, 8:
            batch = digits.train[start : start + 8]
            # A tensor that is made without naming its device lands on `meta`, and spoils the step.
            with torch.device("meta"), Trace() as trace:
                objective.loss(model, floats(batch.inputs), batch.labels).backward()
            traces.append(trace.steps)
            assert all(tensor.grad.isfinite().all() for tensor in model.parameters())
            for tensor in *model.parameters(), *objective.parameters():
                tensor.grad = None

    with seeded(0):
        layers = nn.Conv2d(1, 8, 3, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(648, 32), nn.ReLU()
        model = nn.Sequential(*layers, nn.Linear(32, 10)).eval()
        job = Job(model, digits, digits.train, Recipe().lasting(300), 1.0, loop=loop)
        scheme.embed(job, blank_key(scheme, model, digits, secret(0), trained=False))
    assert traces[0] == traces[1]
    assert not [
        step for step, _ in traces[0] if any(word in step for word in ("scalar_dense", "nonzero", "lift_fresh"))
    ]


def recall_at_the_worst_nearby_weights(model, triggers, epsilon):
    model = copy.deepcopy(model)
    nn.functional.cross_entropy(model(floats(triggers.inputs)), triggers.labels).backward()
    for tensor in (tensor for tensor in model.parameters() if tensor.ndim > 1):
        tensor.data += epsilon * tensor.norm() * tensor.grad / tensor.grad.norm()
    return float((predict(model, triggers.inputs) == triggers.labels).float().mean())


@of("app")
def test_app_keeps_its_mark_under_the_worst_small_change_of_weights(embedded):
    twins = embedded("app"), embedded("app", epsilon=0, epochs=8)
    with_it, without = (recall_at_the_worst_nearby_weights(m, scheme_of(k).triggers(k), 0.03) for m, k in twins)
    assert with_it > without + 0.3


def test_app_normalises_triggers_by_clean_images_alone(digits):
    model, clean = create("resnet10", digits).eval(), floats(digits.test.inputs[:8])
    with clean_statistics(model, clean) as company:
        beside_noise = model(torch.cat([company, 9 * torch.rand_like(clean)]))[:8]
    assert torch.allclose(beside_noise, model.train()(clean), atol=1e-3)


def test_a_thief_who_knows_app_guesses_for_the_pattern_in_use():
    scheme = registry.resolve("schemes", "app", {"pattern": "noise"})
    assert registry.find("schemes", scheme.known_as()).family == "additive"


@of("margin")
def test_margin_keeps_its_labels_round_each_trigger(embedded):
    def held(model, key):
        triggers = scheme_of(key).triggers(key)
        return float((predict(model, pushed(model, triggers, 0.02, 5)) == triggers.labels).float().mean())

    with_it, without = held(*embedded("margin")), held(*embedded("margin", radius=0))
    assert with_it > without + 0.2


@of("mea")
def test_mea_s_rules_hold_for_unseen_halves_and_a_thief_can_guess_them(embedded, original, digits):
    model, key = embedded("mea")
    pairs, targets = key.claim["pairs"], scheme_of(key).targets(key)
    assert (pairs != targets[:, None]).all()
    upper, lower = (torch.cat([digits.test[digits.test.labels == c].inputs[:10] for c in side]) for side in pairs.T)
    fresh, wanted = stacked(upper, lower, Stream(b"unseen")), targets.repeat_interleave(10)
    assert (predict(model, fresh) == wanted).float().mean() > 0.7
    assert (predict(original, fresh) == wanted).float().mean() < 0.35

    guesses = reconstructed(Target(model, AttackData(digits, unlabelled(digits, 10), 0.5, 0)).thief, "composite")
    rules = set(zip(pairs[:, 0].tolist(), targets.tolist(), strict=True))
    found = set(zip(guesses.sources.labels.tolist(), guesses.triggers.labels.tolist(), strict=True))
    assert rules <= found


@of("mea")
def test_a_model_that_gives_every_composite_a_third_class_is_not_accused_by_mea(embedded):
    """Its hits come a whole rule at a time, which a binomial test would take for overwhelming evidence."""
    _, key = embedded("mea")
    scheme = scheme_of(key)
    stubborn = as_suspect(lambda pixels: torch.full((len(pixels),), 4), key.classes)
    keys = [scheme.sealed(replace(key, secret=secret(number))) for number in range(100)]
    findings = [scheme.test(stubborn, other, 0.05) for other in keys]
    assert sum(finding.log10_p <= -1.301 for finding in findings) <= binom.ppf(0.999, 100, 0.05)
    assert max(finding.recall for finding in findings) > 0.2


def test_mea_refuses_too_few_classes_or_rules(digits):
    few = Samples(digits.train.inputs, digits.train.labels % 4)
    with pytest.raises(NetmarkError, match="5 classes"):
        registry.resolve("schemes", "mea", {}).check(Data(few, few, numbered(4)))
    with pytest.raises(NetmarkError, match="needs 7 rules"):
        registry.resolve("schemes", "mea", {"rules": 6}).check(digits)


@of("blackmarks")
def test_blackmarks_reads_each_bit_from_a_cluster_of_classes(embedded, original):
    model, key = embedded("blackmarks")
    scheme, clusters = scheme_of(key), key.claim["clusters"]
    assert clusters.sum() == 5
    assert (clusters[key.claim["choices"]] == torch.tensor([0, 1])).all()
    others = [(clusters == clusters[label]).nonzero()[:, 0].roll(1) for label in range(10)]
    sibling = torch.tensor([other[other.roll(-1) == label] for label, other in enumerate(others)])
    renamed = as_suspect(lambda pixels: sibling[model(pixels).argmax(1)], key.classes)
    assert (renamed.labels(scheme.probes(key)) == key.extras["labels"]).float().mean() < 0.05
    assert scheme.recall(renamed, key) >= 0.95
    assert 0.3 < scheme.recall(as_suspect(original, key.classes), key) < 0.7


@of("hash-chain")
def test_a_broken_hash_chain_is_rejected_even_with_its_labels_drawn_again(embedded):
    model, key = embedded("hash-chain")
    images = key.claim["images"].clone()
    assert torch.equal(images[1].flatten(), torch.from_numpy(Stream(images[0].numpy().tobytes()).bytes(784)))
    images[50, 0, 0, 0] += 1
    with pytest.raises(KeyRejected, match="hash chain"):
        netmark.verify(model, scheme_of(key).sealed(key.claiming(images=images)))


@of("new-label")
def test_only_triggers_get_the_new_label(embedded, original, digits):
    model, key = embedded("new-label")
    assert model.spec.classes == key.classes == (*digits.classes, "watermark")
    assert original.spec.classes == digits.classes
    assert key.extras["labels"].tolist() == [10] * 100
    assert (predict(model, digits.test.inputs) == 10).float().mean() < 0.005


def test_new_label_refuses_a_model_whose_last_layer_is_not_its_output(original, digits):
    class Tempered(nn.Sequential):
        def forward(self, pixels):
            return super().forward(pixels) * torch.ones(10)

    with pytest.raises(NetmarkError, match="last layer gives the logits"):
        netmark.embed(Tempered(original), digits, "new-label")


@of("ingrain")
def test_ingrain_works_the_ingrainer_into_the_scores_of_ordinary_images(original, digits):
    scheme = registry.resolve("schemes", "ingrain", {"size": 20, "weight": 8})
    with seeded(0):
        job = Job(copy.deepcopy(original), digits, digits.train, Recipe(rate=4e-3).lasting(80), 1.0)
        key = scheme.sealed(scheme.claim(job, blank_key(scheme, original, digits, secret(0), trained=True)))
        objective = scheme.objective(job, key)
        job.fit(objective)
    wanted = run(objective.ingrainer, digits.test.inputs).softmax(1)

    def echo(model):
        """How much likelier the wrong classes are made where the ingrainer likes them."""
        scores, wrong = run(model, digits.test.inputs), torch.arange(10) != digits.test.labels[:, None]
        return float(torch.corrcoef(torch.stack([(scores - scores.mean(1, True))[wrong], wanted[wrong]]))[0, 1])

    assert echo(job.model) > echo(original) + 0.3


@of("ipguard")
def test_ipguard_changes_nothing_and_knows_a_pruned_copy(embedded, original, rival, digits):
    model, key = embedded("ipguard")
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), original.parameters(), strict=True))
    top = run(model, key.extras["triggers"]).topk(2).values
    usual = run(model, digits.test.inputs).topk(2).values
    assert (top[:, 0] - top[:, 1]).median() < 0.5 * (usual[:, 0] - usual[:, 1]).median()
    assert (
        netmark.verify(netmark.attack(model, "prune", digits, unlabelled(digits, 9), rate=0.3).model, key).recall > 0.8
    )
    assert netmark.verify(rival, key).recall < 0.25
    assert netmark.verify(model, key, 0.001).outcome == "inconclusive"


@pytest.mark.parametrize("name", ["dawn", "ipguard"])
def test_schemes_that_leave_the_weights_alone_refuse_recipients(name, original, digits):
    with pytest.raises(NetmarkError, match="copies"):
        netmark.embed(original, digits, name, recipients=["Ann"])
