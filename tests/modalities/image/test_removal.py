"""The attacks beyond Lederer and Lee et al., each on a scheme that the literature says it weakens."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import netmark
from netmark.attacks import Thief
from netmark.attacks.common.chain import resolved
from netmark.attacks.common.suites import Line
from netmark.attacks.fine_tune import Anchor, Tuning
from netmark.core.errors import NotApplicable
from netmark.core.samples import Samples
from netmark.experiments.attack_data import AttackData, marked_target
from netmark.experiments.trial import scored
from netmark.modalities.image.attacks.common.inverting import Canvases, Patches
from netmark.modalities.image.attacks.reconstruct import Denoising
from netmark.modalities.image.guards import TRANSFORMS, Distortion, QueryModifier
from netmark.modalities.image.modality import MODALITY
from netmark.models.base import accuracy, features, predict, run, weighted_layers
from netmark.models.building import create
from netmark.models.guards import Vote
from netmark.schemes.common.keys import scheme_of
from netmark.training import Recipe, seeded
from netmark.training.adversarial import pushed
from netmark.verification.suspects import as_suspect

pytestmark = pytest.mark.slow


def on(scheme, *values):
    return pytest.param(scheme, *values, marks=pytest.mark.xdist_group(scheme))


@pytest.fixture(scope="module")
def target(marked, digits):
    attack_data = AttackData(digits, digits.train.sample(1500).inputs, 0.5, 0)
    return cache(lambda scheme: marked_target(marked(scheme)[0], attack_data, marked(scheme)[1]))


@pytest.fixture(scope="module")
def left(marked, target):
    """The least recall, or share of right bits, that an attack leaves for at most so many points."""

    def measure(scheme, attack, points=10, **options):
        key = marked(scheme)[1]
        stages = target(scheme).attacked(resolved(attack, options, scheme))
        return min(strength(output.model, key) for output, _, cost in stages if output.offered and cost <= points)

    return measure


def strength(model, key):
    recall = scheme_of(key).recall(as_suspect(model, key.classes), key)
    if recall is not None:
        return recall
    details = netmark.verify(model, key).details
    return details["hits"] / details["trials"]


def thief_of(model, digits):
    own = digits.test.sample(40)
    return Thief(model.eval(), own, own.inputs, digits.classes, False, 0)


@pytest.mark.parametrize(
    ("scheme", "transform"),
    [
        *(on("content", name) for name in ("jpeg", "resize", "shift", "crop", "flip", "blur", "mean", "median")),
        on("content", "noise"),
        *(on("noise", name) for name in ("quantise", "squeeze")),
    ],
)
def test_distorted_queries_miss_a_fine_pattern(left, scheme, transform):
    harder = {"noise": {"amount": 0.4}}.get(transform, {})
    assert left(scheme, "distort", 100, transform=transform, sweep=True, **harder) < 0.8


@pytest.mark.parametrize(
    ("scheme", "attack", "options", "most"),
    [
        on("abstract", "distort", {"transform": "crop", "amount": 0.8, "repair": 80}, 0.5),
        on("content", "reconstruct", {"steps": 200, "modified": 0.2}, 0.5),
        on("content", "neural-cleanse", {"steps": 150, "then": "prune", "points": 30}, 0.7),  # it does not train
        on("abstract", "ensemble", {}, 0.4),
        on("abstract", "quantise", {"bits": 1, "points": 60}, 0.7),
        on("uchida", "permute", {"points": 0.3}, 0.75),
        on("uchida", "shift-weights", {"noise": 0.25, "repair": 50}, 0.75),
        on("abstract", "regularise", {"decay": 2, "steps": 40, "repair": 60}, 0.4),
        on("abstract", "overwrite", {}, 0.9),
        on("abstract", "fine-tune", {"consolidation": 0.1, "sweep": True, "epochs": 1}, 0.5),
        on("abstract", "steal", {"answers": "scores", "temperature": 3, "relabel": True, "epochs": 6}, 0.4),
        on("abstract", "steal", {"views": 3, "epochs": 6}, 0.4),
        on("abstract", "steal", {"pretrain": 20, "epochs": 6}, 0.4),
    ],
)
def test_the_attack_weakens_the_mark(left, scheme, attack, options, most):
    assert left(scheme, attack, **options) < most


GENTLE = {"repair": 60, "repair_rate": 1e-3}
TUNING = {"rate": 1e-3, "epochs": 15, "with_aux": False}


@pytest.mark.parametrize(
    ("scheme", "attack", "options"),
    [
        # Unlearning alone aims at a patch, which `abstract` lacks. There it takes the cutting too.
        on("content", "neural-cleanse", GENTLE | {"steps": 150}),
        on("abstract", "neural-cleanse", GENTLE | {"steps": 40, "then": "launder"}),
        on("content", "neural-cleanse", GENTLE | {"steps": 150, "then": "launder"}),
        on("abstract", "dehydra", GENTLE | {"count": 200, "steps": 40}),
        on("abstract", "prune", GENTLE | {"by": "activation", "rate": 0.7}),
    ],
)
def test_the_attack_removes_more_than_its_training_alone(left, scheme, attack, options):
    assert left(scheme, attack, **options) < left(scheme, "prune", rate=1e-9, **GENTLE) - 0.1


def doubt(model, images):
    return float(1 - run(model, images.inputs).softmax(1).amax(1).mean())


def when_occluded(model, images):
    with seeded(0):
        return -float(cross_entropy(run(model, MODALITY.occluded(images.inputs / 255, 1)), images.labels))


def when_attacked(model, images):
    return accuracy(model, Samples(pushed(model, images, 0.15), images.labels))


def sparseness(model, images):
    return -float(features(model, images.inputs).abs().mean())


@pytest.mark.xdist_group("abstract")
@pytest.mark.parametrize(
    ("options", "measure"),
    [
        ({"smoothing": 0.3}, doubt),
        ({"label_noise": 0.3}, doubt),
        ({"occlusion": 1}, when_occluded),
        ({"adversarial": 0.15}, when_attacked),
        ({"feature_decay": 1}, sparseness),
    ],
)
def test_a_way_of_fine_tuning_does_its_own_work_and_weakens_the_mark(target, marked, options, measure):
    def tuned(**more):
        attack = resolved("fine-tune", {"rate": 0.01, "schedule": "ramp", "epochs": 25, "with_aux": False, **more})
        *_, (output, _, cost) = target("abstract").attacked(attack)
        assert cost < 10
        return output.model

    model, images = tuned(**options), target("abstract").attack_data.held_out
    assert measure(model, images) > measure(target("abstract").thief.once("tuned", tuned), images) + 0.05
    assert strength(model, marked("abstract")[1]) < 0.7


@pytest.mark.xdist_group("abstract")
def test_consolidation_holds_the_weights_that_matter(target):
    thief = target("abstract").thief

    def drift(weight):
        *_, (output, _, _) = target("abstract").attacked(resolved("fine-tune", TUNING | {"consolidation": weight}))
        return float(Anchor(thief, 1).penalty(output.model).detach())

    assert drift(10) < drift(0) / 3


@pytest.mark.xdist_group("abstract")
def test_fine_pruning_keeps_its_zeros_while_it_trains(original, digits):
    options = {"by": "activation", "rate": 0.5, "repair": 5}
    pruned = netmark.attack(original, "prune", digits, digits.train.inputs[:9], **options).model
    assert (weighted_layers(pruned)[2].weight == 0).all(0).float().mean() == 0.5
    assert not torch.equal(pruned.net[0].weight, original.net[0].weight)


def test_transfer_learning_starts_from_another_task_s_weights(digits, tmp_path):
    donor = create("lenet3", replace(digits, classes=("a", "b")))
    netmark.save(donor, tmp_path / "donor")
    thief = thief_of(create("lenet1", digits), digits)
    model = next(resolved("steal", {"start": str(tmp_path / "donor"), "epochs": 1}).run(thief)).model
    assert run(model, thief.aux).shape == (40, 10)
    assert torch.cosine_similarity(model.net[0].weight.flatten(), donor.net[0].weight.flatten(), 0) > 0.9


@pytest.mark.xdist_group("abstract")
def test_bent_triggers_pass_the_papers_rule_on_an_untouched_model_and_are_rejected(marked, target):
    record = scored(Line("", "false-claim", {"radius": 0.6}), marked("abstract")[1], target("abstract"), None)
    assert (record.result.marked.cost, record.wins) == (0, False)
    assert record.result.details["accuser_recall"] >= 0.8
    assert record.result.details["false_claim"] == "rejected"


@pytest.mark.xdist_group("abstract")
def test_a_searched_secret_buys_ten_bits_against_any_honest_model(target, original, rival):
    """This is the limit of a calibrated verdict. The key was made without either model."""
    output, _, _ = next(target("abstract").attacked(resolved("false-claim", {"forgery": "search"})))
    for model in original, rival:
        assert netmark.verify(model, output.claim).details["decoys_beaten"] == 999
        assert netmark.verify(model, output.claim, 1e-6).outcome != "detected"


@pytest.mark.xdist_group("dawn")
def test_accusing_a_served_model_is_not_counted_as_removing_its_mark(marked, target, monkeypatch):
    monkeypatch.setattr("netmark.attacks.common.own_models.recipe_for", lambda *_: Recipe().lasting(8))
    assert not scored(Line("", "false-claim", {"rounds": 1}), marked("dawn")[1], target("dawn"), None).wins


class Tokens(nn.Module):
    """A transformer whose tokens are an image's rows."""

    def __init__(self):
        super().__init__()
        self.block, self.head = nn.TransformerEncoderLayer(28, 2, 32, 0, batch_first=True), nn.Linear(28, 10)

    def forward(self, pixels):
        return self.head(self.block(pixels[:, 0]).mean(1))


class Templates(nn.Module):
    """Has no layer at all."""

    def __init__(self):
        super().__init__()
        self.templates = nn.Parameter(torch.randn(784, 10))

    def forward(self, pixels):
        return pixels.flatten(1) @ self.templates


QUICK = {"repair": 1, "repair_rate": 1e-3, "steps": 1, "count": 10, "epochs": 1, "bits": 4, "decay": 1, "noise": 1}
TRICKS = {"consolidation": 1, "adversarial": 0.1, "occlusion": 0.5, "label_noise": 0.1, "feature_decay": 0.1}


@pytest.mark.parametrize("build", [Tokens, Templates, None])
def test_each_attack_runs_on_any_module_or_says_why_not(build, digits):
    thief, refused = thief_of(build() if build else create("resnet10", digits), digits), set()
    attacks = {
        **{name: {} for name in ("quantise", "permute", "shift-weights", "regularise", "dehydra", "reconstruct")},
        "neural-cleanse": {"then": "launder"},
        "prune": {"by": "activation", "rate": 0.5},
        "fine-tune": TRICKS,
        "steal": {"pretrain": 1},
    }
    for name, options in attacks.items():
        quick = {option: value for option, value in QUICK.items() if hasattr(resolved(name, {}), option)}
        try:
            assert run(next(resolved(name, quick | options).run(thief)).model, thief.aux).isfinite().all()
        except NotApplicable:
            refused.add(name)
    needing_layers = {"quantise", "permute", "shift-weights", "neural-cleanse", "prune", "steal"}
    assert refused == (needing_layers if build is Templates else set())


def test_permuting_a_residual_network_moves_every_layer_and_no_answer(digits):
    thief = thief_of(create("resnet10", digits), digits)
    with seeded(0):
        model = next(resolved("permute", {}).run(thief)).model
    assert torch.allclose(run(model, thief.aux), run(thief.model, thief.aux), atol=1e-4)
    for new, old in zip(weighted_layers(model)[1:], weighted_layers(thief.model)[1:], strict=True):
        assert not torch.allclose(new.weight.mean(0), old.weight.mean(0), atol=1e-5)


@pytest.mark.xdist_group("content")
def test_inversion_finds_a_small_patch_for_the_marked_class(marked, target):
    thief, label = target("content").thief, int(marked("content")[1].extras["labels"][0])
    with seeded(0):
        patches = Patches(thief)
        patches.learn(thief.own, 128, 150)
    stamped = patches.stamped(thief.own.inputs / 255, torch.full((500,), label)).detach()
    assert (predict(thief.model, stamped) == label).float().mean() > 0.6
    assert patches.masks[label].sigmoid().mean() < 0.15


def test_losses_and_guards_stay_on_the_model_s_device_and_never_read_a_value(digits):
    """The meta device has no values and mixes with no other, which is what recording a step on a GPU asks."""
    thief = thief_of(create("resnet10", digits).to("meta"), digits)
    batch = Samples(torch.zeros(4, 1, 28, 28), torch.arange(4)).to("meta")
    pixels, labels, modifier = batch.inputs, batch.labels, QueryModifier(thief.model, 1, 28, 28, 4).to("meta")
    results = [
        Tuning(0.1, 0.1, 0.1, 0.1, None).loss(thief.model, pixels, labels),
        Denoising().loss(modifier.autoencoder, pixels, labels),
        *(inverter.to("meta")(pixels, labels) for inverter in (Patches(thief), Canvases(thief, 4))),
        *(Distortion(nn.Identity(), name, t.ladder[0])(pixels) for name, t in TRANSFORMS.items() if name != "jpeg"),
        Vote(modifier, 2)(pixels),
    ]
    assert all(result.is_meta for result in results)
