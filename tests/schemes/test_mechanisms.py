"""What sets each published scheme apart."""

import copy
from dataclasses import replace

import pytest
import torch
from conftest import secret
from embedded import of
from PIL import Image

import netmark
from netmark import Key, NetmarkError
from netmark.core import registry
from netmark.core.errors import Inconclusive
from netmark.core.samples import Samples, floats
from netmark.modalities.image.schemes.entangled import snnl
from netmark.models.base import accuracy, features, predict, run
from netmark.models.building import create
from netmark.schemes import Job
from netmark.schemes.common.keys import scheme_of
from netmark.schemes.exp_weighting import Weighted
from netmark.training import Recipe, seeded
from netmark.verification.suspects import as_suspect

pytestmark = pytest.mark.slow


@pytest.fixture
def drawn(original, digits):
    """A key with its triggers, and the job that would train it, with no training."""

    def draw(name, model=original, **options):
        scheme = registry.resolve("schemes", name, options)
        key = Key(name, scheme.model_dump(mode="json"), digits.classes, digits.shape, secret(0))
        job = Job(copy.deepcopy(model), digits, digits.train, Recipe().lasting(5), 1.0)
        return scheme.sealed(scheme.claim(job, key)), scheme.training(job, key)

    return draw


def holds(images, pixels):
    return (images.inputs.flatten(1) == pixels.flatten()).all(1).any()


@pytest.mark.parametrize("name", ["content", "noise", "unrelated", "mark"])
def test_both_labellings(name, drawn):
    key, _ = drawn(name, labelling="target", target=7, size=30)
    assert key.extras["labels"].tolist() == [7] * 30
    assert name == "unrelated" or 7 not in key.claim["classes"]
    key, _ = drawn(name, labelling="next")
    assert torch.equal(key.extras["labels"], (key.claim["classes"] + 1) % 10)
    assert len(key.extras["labels"].unique()) == 10


def test_a_trigger_set_may_be_larger_than_a_class(drawn):
    key, _ = drawn("content", size=1000)
    assert len(key.extras["labels"]) == 1000
    assert key.extras["labels"][0] not in key.claim["classes"]


def test_content_changes_only_the_place_of_its_word(drawn):
    key, _ = drawn("content", text="TEST")
    changed = (key.extras["triggers"] != key.claim["carriers"]).any(0)
    assert 30 < changed.sum() <= 7 * 17


@pytest.mark.parametrize("name", ["abstract", "unrelated"])
def test_the_owner_s_own_pictures(name, drawn, tmp_path):
    for shade in range(12):
        Image.new("RGB", (40, 30), (20 * shade,) * 3).save(tmp_path / f"{shade}.png")
    key, _ = drawn(name, images=str(tmp_path), size=12)
    assert key.claim["images" if name == "abstract" else "carriers"].unique().tolist() == list(range(0, 240, 20))
    with pytest.raises(NetmarkError, match="12 different images"):
        drawn(name, images=str(tmp_path), size=13)


def test_mark_has_no_fixed_point_and_verifies_on_unseen_images(drawn):
    key, job = drawn("mark")
    assert (key.extras["labels"] != key.claim["classes"]).all()
    assert (key.extras["triggers"] != key.claim["carriers"]).any(0).sum() <= 128
    assert not any(holds(job.samples, pixels) for pixels in key.claim["carriers"][:10])


def test_half_of_frontier_s_triggers_fool_the_unmarked_model(drawn, original):
    key, _ = drawn("frontier")
    assert (predict(original, key.extras["triggers"]) == key.extras["labels"]).sum() == 50


def test_exp_weighting_mislabels_images_and_removes_their_originals(drawn):
    key, job = drawn("exp-weighting")
    assert (key.extras["labels"] != key.claim["excluded"]).all()
    assert not any(holds(job.samples, pixels) for pixels in key.extras["triggers"][:10])


def test_exp_weighting_changes_the_forward_pass_and_is_folded_into_the_saved_weights(original, digits, tmp_path):
    model, pixels, weight = copy.deepcopy(original), digits.test.inputs[:8], original.net[0].weight
    with Weighted(digits.train, 8, temperature=2.0).attached(model):
        weighted = run(model, pixels)
    assert not torch.allclose(weighted, run(original, pixels), atol=0.1)
    netmark.save(model, tmp_path / "m")
    saved = netmark.load(tmp_path / "m")
    assert torch.allclose(run(saved, pixels), weighted, atol=1e-5)
    assert torch.allclose(saved.net[0].weight, weight * (2 * weight.abs()).exp() / (2 * weight.abs()).exp().max())


@of("null-embedding")
def test_null_embedding_keeps_its_extreme_values_and_says_when_a_suspect_cannot_take_them(marked):
    model, key = marked("null-embedding")
    assert (key.extras["triggers"].abs() == 2000).flatten(1).sum(1).tolist() == [36] * 100
    assert torch.equal(key.extras["labels"][::2], key.claim["classes"][::2])
    assert len(key.extras["labels"][1::2].unique()) == 1
    suspect = as_suspect(model, key.classes)
    suspect.takes_floats = False
    with pytest.raises(Inconclusive, match=r"outside \[0, 1\]"):
        scheme_of(key).test(suspect, key, 0.001)


@of("deepsigns")
def test_deepsigns_keeps_what_only_the_marked_model_knows_but_tests_the_whole_pool(marked):
    model, key = marked("deepsigns")
    verdict = netmark.verify(model, key)
    assert (verdict.recall, verdict.control_recall, verdict.details["trials"]) == (1, 0, 2000)


@of("encoder")
def test_the_encoder_hides_its_logo(marked, digits):
    _, key = marked("encoder")
    nearest = torch.cdist(floats(key.extras["triggers"]).flatten(1), floats(digits.train.inputs).flatten(1)).amin(1)
    assert nearest.mean() > 0
    assert nearest.mean() / 28 < 0.05, "root mean square change of a pixel"


@of("passport")
def test_only_the_right_passport_works(marked, rival, original, digits):
    model, key = marked("passport")
    scheme = scheme_of(key)
    with scheme.passports(model, key).inserted():
        assert accuracy(model, digits.test) > 0.9
    with seeded(0):
        wrong = replace(key, claim={n: torch.randn_like(t) if "passport" in n else t for n, t in key.claim.items()})
    with scheme.passports(model, wrong).inserted():
        assert accuracy(model, digits.test) < 0.5
    assert netmark.verify(model, key).details["signature_match"] == 1
    assert netmark.verify(original, key).details["signature_match"] < 0.9
    assert "needs the weights" in netmark.verify(lambda pixels: model(pixels), key).details["white_box"]


def test_a_passport_takes_the_place_of_a_batch_norm(drawn, digits):
    key, job = drawn("passport", model=create("resnet10", digits).eval())
    scheme, pixels = registry.resolve("schemes", "passport", {}), digits.test.inputs[:4]
    passports = scheme.passports(job.model, key)
    public = run(job.model, pixels)
    with passports.inserted():
        private = run(job.model, pixels)
        passports.norms[next(iter(passports.patches))].weight.data *= 5
        assert torch.equal(run(job.model, pixels), private)
    assert not torch.allclose(public, private)


@of("entangled")
def test_entanglement_rises_during_training(marked, original, digits):
    model, key = marked("entangled")
    loose, _ = netmark.embed(original, digits, "entangled", kappa=0, secret=key.secret)

    def entanglement(model):
        triggers = Samples(key.extras["triggers"], key.extras["labels"])
        targets = digits.test[digits.test.labels == triggers.labels[0]]
        return snnl(features(model, torch.cat([triggers.inputs[:50], targets.inputs[:50]])), 1000)

    assert entanglement(model) > max(entanglement(original), entanglement(loose))
