import copy

import numpy as np
import pytest
import torch
from conftest import secret
from torch import nn

import netmark
from netmark.attacks import Divert, Thief
from netmark.attacks.common import informed
from netmark.attacks.common.suites import SUITES, Line, suited
from netmark.attacks.fine_tune import usual_rate
from netmark.core import registry
from netmark.core.samples import Samples, floats
from netmark.experiments.attack_data import AttackData, Target
from netmark.experiments.trial import attack_of, scored
from netmark.modalities.image.attacks.common.reconstruction import reconstructed
from netmark.models.base import predict, weighted_layers
from netmark.training import Recipe, fit, seeded


def of(scheme):
    return pytest.mark.xdist_group(scheme)


@pytest.fixture(scope="module")
def attack_data(digits):
    """A thief with 500 labelled digits, and 1,500 more to query with."""
    return AttackData(digits, digits.train.sample(1500).inputs, 0.5, 0)


@pytest.fixture(scope="module")
def audited(marked, attack_data):
    targets = {}

    def run(scheme, attack, **options):
        model, key = marked(scheme)
        target = targets.setdefault(scheme, Target(model, attack_data))
        return scored(Line(attack, attack, options), key, target, None, escalate=False)

    return run


def same(first, second):
    return all(
        torch.equal(a, b) for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


@of("abstract")
@pytest.mark.parametrize(
    "name", [line.attack for line in suited((Line(name, name, {}) for name in registry.summaries("attacks")), "image")]
)
def test_no_attack_depends_on_the_key_or_changes_the_model(name, marked, digits, monkeypatch):
    """The harness is given the model's key and then another, and verifies with it between the attack's stages."""
    model, key = marked("abstract")
    other = registry.resolve("schemes", "abstract", {}).sealed(netmark.Key(**{**fields(key), "secret": secret(9)}))
    monkeypatch.setattr("netmark.modalities.image.attacks.common.reconstruction._RECIPE", Recipe(batch=8).lasting(2))
    monkeypatch.setattr("netmark.attacks.common.own_models.recipe_for", lambda *_: Recipe().lasting(8))
    monkeypatch.setattr("netmark.schemes.abstract.Abstract.steps", 2)
    monkeypatch.setattr("netmark.modalities.image.schemes.unrelated.Unrelated.steps", 2)
    monkeypatch.setattr("netmark.experiments.attack_data.alone", lambda thief, _: thief.model)
    before, outputs, small = copy.deepcopy(model), [], AttackData(digits, digits.train.inputs[:100], 0.3, 0)

    class Recording(Target):
        def findings(self, output):
            outputs[-1].append(copy.deepcopy(output.model))
            return super().findings(output)

    quick = {"epochs": 2, "step": 0.4, "rounds": 3, "repair": 2, "steps": 2, "count": 10}
    options = {
        option: value for option, value in quick.items() if option in registry.find("attacks", name).model_fields
    }
    for used in (key, other):
        outputs.append([])
        scored(Line(name, name, options), used, target := Recording(model, small), None, escalate=False)
    assert outputs[0]
    assert all(same(first, second) for first, second in zip(*outputs, strict=True))
    if strength := (attack := attack_of(Line(name, name, options), "abstract")).strength:
        level = 3 if strength.whole else 0.0123
        stages = [output for output, _, _ in target.attacked(attack.at(level)) if output.offered]
        assert [output.level or output.at for output in stages] == [level]
    assert same(model, before)


def fields(key):
    return {name: getattr(key, name) for name in ("scheme", "options", "classes", "shape", "claim", "extras")}


@pytest.mark.parametrize("scope", ["global", "layer"])
def test_prune_zeroes_the_share_asked_for_and_spares_biases(original, digits, scope):
    pruned = netmark.attack(original, "prune", digits, digits.train.inputs[:9], rate=0.6, scope=scope).model
    weights = torch.cat([layer.weight.flatten() for layer in weighted_layers(pruned)])
    assert (weights == 0).float().mean() == pytest.approx(0.6, abs=0.001)
    assert torch.equal(pruned.net[0].bias, original.net[0].bias)


def test_prune_keeps_the_highest_plausible_rate(original, digits):
    result = netmark.attack(original, "prune", digits, digits.train.inputs[:9])
    costs = {row["pruning_rate"]: 100 * (result.accuracy_before - row["accuracy"]) for row in result.details["curve"]}
    assert list(costs) == [n / 10 for n in range(1, 10)]
    assert result.details["pruning_rate"] == max(rate for rate, cost in costs.items() if cost <= 3.5) < 0.9


@pytest.mark.parametrize("fresh_head", [False, True])
def test_fine_tuning_the_last_layer_leaves_the_rest(original, digits, fresh_head):
    options = {
        "layers": "last",
        "fresh_head": fresh_head,
        "with_aux": False,
        "optimiser": "sgd",
        "rate": 1e-6,
        "epochs": 1,
    }
    tuned = netmark.attack(original, "fine-tune", digits, digits.train.inputs[:9], **options).model
    assert same(tuned.net[:-1], original.net[:-1])
    assert torch.allclose(tuned.net[-1].weight, original.net[-1].weight, atol=1e-3) != fresh_head


@of("abstract")
def test_a_small_rate_leaves_a_trigger_set_and_a_large_one_erases_it(audited):
    assert audited("abstract", "fine-tune", optimiser="sgd", rate=1e-4, epochs=2).result.marked.verdict.recall == 1
    assert audited("abstract", "fine-tune", epochs=20).result.marked.verdict.recall < 0.5


@of("abstract")
@pytest.mark.parametrize("options", [{}, {"answers": "scores", "arch": "lenet3", "queries": 1000, "own": False}])
def test_stealing_copies_the_task_but_not_a_trigger_set(audited, options):
    record = audited("abstract", "steal", **options)
    assert (record.wins_by_points, record.wins_by_recall) == (True, True)
    assert record.result.details["queries"] == options.get("queries", 1500)


@of("abstract")
def test_an_attack_that_wrecks_the_model_is_no_win(audited):
    record = audited("abstract", "prune", rate=0.995)
    assert (record.status, record.wins) == ("too-costly", False)
    assert not record.wins_by_recall


@of("content")
@pytest.mark.parametrize("family", ["content", "additive", "in-distribution", "adversarial", "static"])
@pytest.mark.slow
def test_guessed_triggers_set_off_their_class(marked, attack_data, family):
    model, _ = marked("content")
    with seeded(0):
        guesses = reconstructed(Target(model, attack_data).thief, family)
    answers = predict(model, guesses.triggers.inputs)
    assert (answers == guesses.triggers.labels).float().mean() > 0.3
    assert (answers != guesses.sources.labels).float().mean() > 0.2


@pytest.mark.parametrize(
    ("scheme", "attack", "options"),
    [
        pytest.param("abstract", "prune", {}, marks=of("abstract")),
        pytest.param("frontier", "fine-tune", {"rate": 2e-3, "epochs": 4}, marks=of("frontier")),
        pytest.param("frontier", "steal", {}, marks=of("frontier")),
    ],
)
@pytest.mark.slow
def test_knowing_the_scheme_removes_more_than_the_plain_attack(audited, scheme, attack, options):
    def recall(name):
        curve = audited(scheme, name, **options).curve
        return min(point.marked.verdict.recall for point in curve if point.marked.within(5) or name.endswith("steal"))

    assert recall(f"adaptive-{attack}") < recall(attack)


@of("abstract")
def test_the_query_filter_hides_the_mark_and_is_saved_like_any_model(audited, marked, digits, tmp_path):
    details = audited("abstract", "evade", false_alarms=0.02).result.details
    assert details["detection_accuracy"] > 0.95
    assert details["false_alarms"] < 0.05
    model, key = marked("abstract")
    result = netmark.attack(model, "evade", digits, digits.train.inputs[:9], out=tmp_path / "m")
    assert netmark.verify(tmp_path / "m", key) == netmark.verify(result.model, key)
    assert netmark.verify(tmp_path / "m", key).outcome == "not-detected"


@of("abstract")
def test_a_pirate_s_mark_is_in_her_model_only(audited):
    details = audited("abstract", "piracy").result.details
    assert details["thief_recall"] > 0.9
    assert details["forged_claim_on_original"] == "not-detected"


@of("abstract")
def test_a_forged_key_fits_the_model_and_is_rejected(audited):
    details = audited("abstract", "ambiguity").result.details
    assert (details["thief_recall"] > 0.9, details["forged_claim"]) == (True, "rejected")


@of("abstract")
def test_an_attack_that_cannot_apply_says_why_and_is_not_survived(marked, digits, attack_data):
    with seeded(0):
        model = fit(nn.Sequential(nn.Conv2d(1, 10, 28), nn.Flatten()), digits.train, Recipe(epochs=1))
    record = scored(Line("x", "adaptive-prune", {}), marked("abstract")[1], Target(model, attack_data), None)
    assert (record.status, record.not_applicable) == ("not-applicable", "The model has no fully connected layer.")


def test_an_adaptive_thief_is_told_the_scheme_s_name_only():
    attacks = [attack_of(line, "noise") for line in SUITES["lee"].lines]
    assert len(attacks) == 9
    assert [attack.scheme for attack in attacks if attack.name.startswith("adaptive")] == ["noise"] * 3


def test_large_weights_behind_batch_norm_do_not_blunt_fine_tuning():
    images = Samples(torch.zeros(4, 3, 8, 8, dtype=torch.uint8), torch.arange(4) % 2)
    model = nn.Sequential(nn.Conv2d(3, 64, 8), nn.BatchNorm2d(64), nn.Flatten())
    thief = Thief(model, images, images.inputs, ("a", "b"), False, 0)
    before = usual_rate(thief)
    model[0].weight.data *= 10
    assert usual_rate(thief) == pytest.approx(10 * before, rel=0.1)


def test_transfer_keeps_the_rate_that_serves_her_task_best_and_saves_a_model_for_it(original, digits, tmp_path):
    parity = digits.train.inputs[:1000], digits.train.labels[:1000] % 2
    np.savez(tmp_path / "task.npz", images=parity[0][:, 0].numpy(), labels=parity[1].numpy())
    terms = {"task": str(tmp_path / "task.npz"), "out": tmp_path / "m"}
    result = netmark.attack(original, "transfer", digits, digits.train.inputs[:9], layers="last", **terms)
    assert result.accuracy == max(stage["accuracy"] for stage in result.details["curve"]) > 0.9
    saved = netmark.load(tmp_path / "m")
    assert saved.spec.classes == ("0", "1") and torch.equal(saved.net[0].weight, original.net[0].weight)


def test_divert_passes_blends_to_her_own_model_and_keeps_most_ordinary_queries(original, digits, attack_data):
    thief = Target(original, attack_data).thief
    with seeded(0):
        guard = next(Divert(false_alarms=0.1).run(thief)).model
        made = floats(informed.blends(thief, 300))
    flagged = guard.flags(made)
    assert flagged.float().mean() > 0.6 and guard.flags(floats(attack_data.held_out.inputs)).float().mean() < 0.2
    assert torch.allclose(guard(made)[flagged], thief.unaided()(made[flagged]), atol=1e-4)
