import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import secret
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binom
from sklearn.metrics import roc_auc_score
from torch import nn
from typer.testing import CliRunner

import netmark
from netmark import NetmarkError
from netmark.attacks.common.informed import cleaned
from netmark.cli import app
from netmark.core import progress
from netmark.core.modality import MOVES, modality_of
from netmark.core.samples import Data, Samples, floats, numbered
from netmark.core.streams import Stream
from netmark.experiments.attack_data import AttackData, Target
from netmark.modalities.image import pictures
from netmark.modalities.image.pictures import quantised
from netmark.models.base import accuracy, predict, run
from netmark.schemes.common.base import MOST_QUERIES, Challenge
from netmark.schemes.common.keys import scheme_of
from netmark.schemes.spreading import marking, sequential, tilt, twins
from netmark.schemes.spreading.plan import Plan
from netmark.schemes.spreading.probes import Probes, unpacked
from netmark.training import Recipe, fit, seeded
from netmark.training.tuning import varied_copies
from netmark.verification.suspects import as_suspect

shares_the_marked_model = pytest.mark.xdist_group("spread")


@pytest.fixture
def plan(monkeypatch):
    """Fixes the work, which `time` would make depend on the machine."""

    def fix(steps=250, sources=1000, blends=3000):
        def within(passes, stage, samples, classes):
            return Plan(min(samples, sources), blends, 2 * sources, steps, 2000)

        monkeypatch.setattr(Plan, "within", within)

    fix()
    return fix


class Recorder:
    def __init__(self, model):
        self.model, self.seen = model, []

    def __call__(self, pixels):
        if 0 <= pixels.min() <= pixels.max() <= 1:  # the rest is the search, with ordinary images on other scales
            self.seen.append(quantised(pixels))
        return self.model(pixels)


def rows(pixels):
    return {image.numpy().tobytes() for image in pixels}


def measured(model, key):
    return [*scheme_of(key).stages(as_suspect(model, key.classes), key, Challenge())]


@shares_the_marked_model
def test_the_measurement_never_depends_on_the_secret(marked):
    """The one condition under which the bound holds."""
    model, key = marked("spread")
    other = scheme_of(key).sealed(replace(key, secret=secret(1)))
    for ours, theirs in zip(measured(model, key), measured(model, other), strict=True):
        assert ours.directions.keys() == {"labels", "scores"} and torch.equal(ours.points, theirs.points)
        for look, direction in ours.directions.items():
            assert torch.equal(direction, theirs.directions[look]) and direction.norm() == pytest.approx(1)
    assert netmark.verify(model, other).outcome == "not-detected"


@shares_the_marked_model
def test_p_values_are_no_smaller_than_chance_allows_wherever_the_test_stops(marked, original):
    model, key = marked("spread")
    keys = [replace(key, secret=secret(number)) for number in range(100)]
    for stages in measured(original, key), measured(model, key):
        assert sum(stage.share for stage in stages) == pytest.approx(1)
        found = [sequential.decided(stages, each, 0.5) for each in keys]
        for level in (0.5, 0.05):
            most = binom.ppf(0.999, len(keys), level)
            assert sum(10**each.log10_p <= level for each in found) <= most
            alone = [twins.tail(stages[-1].points, twins.Twins.of(key).picks(each)) for each in keys]
            assert level / 5 * len(keys) <= sum(10**p <= level for p in alone) <= most


@shares_the_marked_model
def test_it_asks_more_only_while_the_evidence_is_unsettled(marked, original, digits):
    model, key = marked("spread")
    stolen = netmark.attack(model, "steal", digits, answers="scores", arch="lenet3").model
    intact, copied, honest = (netmark.verify(each, key) for each in (model, stolen, original))
    assert (intact.outcome, copied.outcome, honest.outcome) == ("detected", "detected", "not-detected")
    assert intact.queries < 700 and intact.details["forgery"]["log2_tries"] > 36
    assert intact.queries <= copied.queries <= MOST_QUERIES
    assert honest.queries < 17_000 < len(Probes.of(key))


@shares_the_marked_model
def test_scores_are_used_where_the_suspect_gives_them(marked):
    model, key = marked("spread")
    with_scores, labels_only = (netmark.verify(each, key) for each in (model, lambda pixels: model(pixels).argmax(1)))
    assert with_scores.details["looks"]["scores"] > 6
    assert labels_only.details["looks"].keys() == {"labels"}


@shares_the_marked_model
@pytest.mark.parametrize(
    ("attack", "options"),
    [
        ("distort", {}),
        ("distort", {"transform": "resize"}),
        ("fine-tune", {"fresh_head": True, "with_aux": False, "rate": 0.003}),
        ("divert", {"false_alarms": 0.05}),
    ],
)
def test_copies_inherit_the_mark(marked, digits, attack, options, tmp_path):
    model, key = marked("spread")
    result = netmark.attack(model, attack, digits, out=tmp_path / "m", **options)
    inputs = floats(Probes.of(key).inputs(slice(-200, None)))
    assert not torch.equal(result.model(inputs), model(inputs))
    verdict = netmark.verify(tmp_path / "m", key)
    assert (verdict.outcome, verdict.basis) == ("detected", "exact")


def with_another_task(model, digits):
    """Tells five made-up groups of digits apart, under names of its own."""
    model = copy.deepcopy(model)
    model.net[-1] = nn.Linear(84, 5)
    model.spec = model.spec.model_copy(update={"classes": tuple("vwxyz")})
    groups = torch.tensor([2, 0, 3, 1, 4, 1, 2, 0, 3, 4])
    return fit(model, digits.test.relabelled(groups[digits.test.labels]), Recipe(optimiser="adam", rate=1e-3, epochs=6))


@shares_the_marked_model
def test_twins_find_a_backbone_that_does_another_task(marked, original, digits, tmp_path):
    model, key = marked("spread")
    with seeded(0):
        stolen, honest = (with_another_task(each, digits) for each in (model, original))
    assert [netmark.verify(each, key, 1e-3).outcome for each in (stolen, honest)] == ["detected", "not-detected"]

    def alien(backbone):
        """A head that was never trained, with names that the key does not know."""
        return lambda pixels: [f"kind {kind}" for kind in kinds(backbone, pixels).tolist()]

    def kinds(backbone, pixels):
        features = backbone.net[:-1]((pixels - backbone.mean) / backbone.std)
        return (F.normalize(features - features.mean(1, True)) @ turn).argmax(1)

    with seeded(0):
        turn = torch.randn(84, 40)
    verdict = netmark.verify(alien(model), key, evidence=tmp_path / "e")
    assert verdict.outcome == netmark.recheck(tmp_path / "e").outcome == "detected"
    assert netmark.verify(alien(original), key).outcome == "not-detected"


@shares_the_marked_model
def test_a_suspect_with_other_classes_goes_to_the_twins_unless_it_is_merely_fed_wrongly(marked, rival):
    _, key = marked("spread")
    verdict = netmark.verify(lambda pixels: [f"ink {int(40 * image.mean()) % 3}" for image in pixels], key)
    assert (verdict.outcome, "only the twins" in verdict.message) == ("not-detected", True)

    def finer(pixels):
        """Its labels can be matched to the key's on ordinary digits, and it has others for what it doubts."""
        top = rival(pixels).softmax(1).max(1)
        return [f"{'sure' if sure > 0.75 else 'odd'} {index}" for sure, index in zip(*top, strict=True)]

    assert netmark.verify(finer, key).outcome == "not-detected"
    blind = copy.deepcopy(rival)
    blind.register_forward_pre_hook(lambda _, given: given[0].flip(2).transpose(2, 3).roll(9, 2))
    assert netmark.verify(blind, key).outcome == "inconclusive"


@shares_the_marked_model
def test_junk_is_rejected_as_well_as_before(marked, original, digits):
    model, key = marked("spread")
    for junk in (make(Stream(b"junk"), 500, key.shape) for make in (pictures.static, pictures.abstract)):
        inputs, is_real = torch.cat([junk, digits.test.inputs]), [0] * len(junk) + [1] * len(digits.test)
        before, after = (roc_auc_score(is_real, run(each, inputs).softmax(1).amax(1)) for each in (original, model))
        assert after > before - 0.03


@shares_the_marked_model
def test_each_informed_counter_undoes_a_part_of_the_tilt(marked, original, digits):
    """On the queries whose answers the mark changed, she gets the unmarked answer back, or trains on none."""
    model, _ = marked("spread")
    queries = varied_copies(digits.train).inputs
    thief, unmarked = Target(model, AttackData(digits, queries, 0.5, 0)).thief, predict(original, queries)
    changed = predict(model, queries) != unmarked
    with seeded(0):
        for counter in "project", "mix", "relabel":
            labels = cleaned(thief, queries, counter, has_scores=True).labels
            assert ((labels.argmax(1) if labels.ndim == 2 else labels) == unmarked)[changed].float().mean() > 0.15
        kept = cleaned(thief, queries, "drop", has_scores=True).inputs
    assert len(kept) == pytest.approx(0.8 * len(queries), abs=2)
    assert len(rows(kept) & rows(queries[changed])) < 0.5 * changed.sum()


@shares_the_marked_model
def test_unaltered_probes_are_images_of_the_data(marked, digits):
    model, key = marked("spread")
    suspect = Recorder(model)
    assert netmark.verify(suspect, key, unaltered=True).outcome == "detected"
    assert rows(torch.cat(suspect.seen)) <= rows(digits.train.inputs)


@shares_the_marked_model
def test_a_judge_can_supply_the_images_and_the_challenge(marked, original, rival, digits):
    model, key = marked("spread")
    terms = {"images": (digits.test.inputs, digits.test.labels), "reference": rival, "alpha": 1e-3}
    first, second = Recorder(model), Recorder(model)
    assert netmark.verify(first, key, challenge="one", **terms).outcome == "detected"
    assert netmark.verify(second, key, challenge="two", **terms).outcome == "detected"
    assert netmark.verify(original, key, challenge="one", **terms).outcome == "not-detected"
    ordinary = rows(key.claim["ordinary"])
    assert not (rows(torch.cat(first.seen)[-100:]) - ordinary - rows(digits.test.inputs)) & rows(torch.cat(second.seen))
    assert not (rows(torch.cat(first.seen)) - ordinary) & rows(key.claim["sources"])
    with pytest.raises(NetmarkError, match="signs of this key's mark"):
        netmark.verify(original, key, **terms | {"reference": model})
    with pytest.raises(NetmarkError, match="needs both"):
        netmark.verify(model, key, challenge="one")


def test_a_flat_folder_without_labels_serves(original, digits, tmp_path, plan):
    (folder := tmp_path / "photos").mkdir()
    for number, image in enumerate(digits.train.sample(600).inputs):
        Image.fromarray(image[0].numpy()).save(folder / f"{number}.png")
    netmark.save(original, tmp_path / "m")
    given = [str(tmp_path / "m"), "--data", str(folder), "--out", str(tmp_path / "o"), "--key", str(tmp_path / "k")]
    refused = CliRunner().invoke(app, ["embed", *given, "--scheme", "abstract"])
    assert (refused.exit_code, "have no labels" in refused.stderr) == (2, True)
    result = CliRunner().invoke(app, ["embed", *given])
    assert (result.exit_code, "agreement with the unmarked model" in result.stdout) == (0, True), result.stderr
    assert netmark.verify(tmp_path / "o", tmp_path / "k").outcome == "detected"
    assert netmark.accuracy(tmp_path / "o", digits) > netmark.accuracy(original, digits) - 0.01


def test_unlabelled_images_must_reach_the_model_s_classes(original, digits):
    with pytest.raises(NetmarkError, match=r"only . of its 10 classes"):
        netmark.embed(original, digits.train[digits.train.labels == 1].inputs[:80])
    with pytest.raises(NetmarkError, match="too few"):
        netmark.embed(original, digits.train.inputs[:20])


def test_with_little_time_only_the_head_changes_and_it_says_so_first(original, digits, monkeypatch):
    notes = []
    monkeypatch.setattr(progress, "note", notes.append)
    model, key = netmark.embed(original, digits, time="0.001s", secret=secret(0))
    changed = [name for name, old in original.state_dict().items() if not torch.equal(old, model.state_dict()[name])]
    assert changed == [*original.state_dict()][-2:]
    assert any("a new head or another task will remove the mark" in note for note in notes)
    assert netmark.verify(model, key).outcome == "detected"
    with pytest.raises(NetmarkError, match="time with its unit"):
        netmark.embed(original, digits, time="5")


def test_training_that_costs_too_much_is_done_again_more_gently(original, digits, plan, monkeypatch):
    rates, real = [], marking.fit
    monkeypatch.setattr(marking, "fit", lambda *given: rates.append(given[2].rate) or real(*given))
    model, key = netmark.embed(original, digits, settings={"rate": 0.08}, secret=secret(0))
    assert rates[0] == 0.08 > rates[-1]
    assert accuracy(model, digits.test) > accuracy(original, digits.test) - 0.012
    assert netmark.verify(model, key).outcome == "detected"


def test_the_strength_follows_the_budget():
    with seeded(0):
        logits, leaning = 3 * torch.randn(20_000, 10), torch.randn(20_000, 10)
        labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    for points in (1, 5):
        strength = tilt.strongest(lambda size: tilt.expected_cost(logits.softmax(1), logits + size * leaning), points)
        before, after = ((each.argmax(1) == labels).float().mean() for each in (logits, logits + strength * leaning))
        assert 100 * (before - after) == pytest.approx(points, abs=0.6)


def test_a_key_for_large_images_stays_small_and_keeps_its_probes(digits, plan, tmp_path):
    plan(steps=0, sources=150, blends=500)
    part = digits.train.sample(300)
    large = F.interpolate(part.inputs, 224, mode="bilinear").expand(-1, 3, -1, -1).contiguous()
    with seeded(0):
        network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 196, 64), nn.ReLU(), nn.Linear(64, 10))
        fit(network, Samples(F.interpolate(large, 14), part.labels), Recipe(min_steps=100))
    model, key = netmark.embed(nn.Sequential(nn.Upsample(14), network), (large, part.labels), budget=3)
    key.save(tmp_path / "k")
    assert len(unpacked(key, "sources")) == 150 and (tmp_path / "k").stat().st_size < 12e6 < 150 * 3 * 224**2
    assert netmark.verify(model, tmp_path / "k").outcome == "detected"
    with pytest.raises(NetmarkError, match="rejected"):
        netmark.verify(model, scheme_of(key).sealed(key.claiming(sources=key.claim["sources"][3:5000])))


@given(st.integers(0, MOVES - 1), st.integers(0, 256), st.sampled_from([(1, 5, 9), (3, 48, 60), (2, 100, 100)]))
def test_moves_and_blends_invent_no_value(move, share, shape):
    first, second = (pictures.static(Stream(b"a") / name, 2, shape) for name in "12")
    modality, both = modality_of(shape), torch.tensor([move, 0])
    moved = modality.moved(first, both)
    assert torch.equal(moved[1], first[1]) and torch.equal(moved[0], first[0]) == (move == 0)
    assert np.isin(moved[0], first[0]).all()
    blended = modality.blended(first, second, torch.tensor([share, 256]))
    assert torch.equal(blended[1], first[1])
    assert (blended[0] - torch.lerp(second[0].float(), first[0].float(), share / 256)).abs().max() <= 0.501


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, 48, 7, 7), nn.Parameter(0.1 * torch.randn(16, 48))
        self.block, self.head = nn.TransformerEncoderLayer(48, 2, 64, 0, batch_first=True), nn.Linear(48, 10)

    def forward(self, x):
        return self.head(self.block(self.patches(x).flatten(2).mT + self.places).mean(1))


class Cosine(nn.Module):
    """No closed form fits its head."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Flatten(), nn.Linear(784, 96), nn.ReLU()), nn.Linear(96, 10)

    def forward(self, x):
        return 8 * F.normalize(self.head(self.body(x)))


def two_classes(digits):
    train, test = (Samples(part.inputs, part.labels % 2) for part in (digits.train, digits.test))
    data = Data(train, test, numbered(2))
    return netmark.train("lenet3", data, epochs=6), data


def hundred_classes(digits):
    """Two-digit numbers, on a canvas that is not square."""

    def pairs(part, count):
        left, right = (part[torch.randint(len(part), (count,))] for _ in range(2))
        return Samples(torch.cat([left.inputs, right.inputs], 3)[..., ::2, ::2], 10 * left.labels + right.labels)

    data = Data(pairs(digits.train, 10_000), pairs(digits.test, 1000), numbered(100))
    return netmark.train("lenet5", data), data


def transformer(digits):
    return fit(Transformer(), digits.train, Recipe(epochs=8)), digits


def cosine(digits):
    return fit(Cosine(), digits.train, Recipe(epochs=8)), digits


def frozen_backbone(digits):
    model = netmark.train("lenet3", digits, epochs=4).requires_grad_(False)
    model.net[-1].requires_grad_()
    return model, digits


@pytest.mark.parametrize("make", [two_classes, hundred_classes, transformer, cosine, frozen_backbone])
def test_other_shapes_need_no_tuning(make, digits, plan):
    with seeded(0):
        model, data = make(digits)
    copies, key = netmark.embed(model, data, recipients=["Ada", "Bo"], secret=secret(0))
    assert (netmark.verify(copies["Bo"], key).recipients, netmark.verify(model, key).outcome) == (
        ["Bo"],
        "not-detected",
    )
    assert accuracy(copies["Bo"], data.test) > accuracy(model, data.test) - 0.02
