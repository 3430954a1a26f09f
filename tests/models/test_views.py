"""Backbones and multi-label models get the whole job from the code that classifiers use."""

import copy
import re

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from conftest import ROOT, secret
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import netmark
from netmark import NetmarkError
from netmark.core.samples import floats
from netmark.models.base import run
from netmark.models.views import likeness, outputs_of
from netmark.training import seeded

pytestmark = pytest.mark.xdist_group("views")
FAST = {"settings": {"rate": 0.004}, "weight": 10}
GREY = {"size": 28, "mean": 0.13, "std": 0.3}


def headless(model):
    net = copy.deepcopy(model)
    name = [name for name, layer in net.named_modules() if isinstance(layer, nn.Linear)][-1]
    net.set_submodule(name, nn.Identity())
    backbone = nn.Sequential(net)
    backbone.netmark_outputs = "embeddings"
    return backbone


@pytest.fixture(scope="module")
def pictures(digits):
    return digits.train.sample(1500).inputs


@pytest.fixture(scope="module")
def backbone(original):
    return headless(original)


@pytest.fixture(scope="module")
def marked_backbone(backbone, pictures):
    return netmark.embed(backbone, pictures, secret=secret("backbone"))


def test_a_backbone_comes_back_as_one_and_keeps_its_neighbours(backbone, marked_backbone, digits):
    model, key = marked_backbone
    assert model.state_dict().keys() == backbone.state_dict().keys()
    assert key.notes["accuracy_before"] == 1 > key.notes["accuracy"] > 0.85

    def nearest(each):
        rows, landmarks = run(each, digits.test), run(each, key.claim["landmarks"])
        return F.linear(rows, *likeness(landmarks)).argmax(1)

    assert (nearest(model) == nearest(backbone)).float().mean() > 0.85


def test_it_is_found_in_embeddings_of_any_width_and_honest_ones_are_spared(marked_backbone, backbone, rival):
    model, key = marked_backbone
    with seeded(0):
        turned = nn.Sequential(model, nn.Linear(run(model, key.claim["landmarks"]).shape[1], 40))
    suspects = model, lambda batch: F.normalize(turned(batch)).tolist(), backbone, headless(rival), rival
    outcomes = [netmark.verify(each, key).outcome for each in suspects]
    assert outcomes == ["detected"] * 2 + ["not-detected"] * 3


def test_it_is_found_in_the_labels_of_a_task_that_it_has_never_seen(marked_backbone, pictures, tmp_path):
    model, key = marked_backbone
    probed = netmark.attack(model, "transfer", pictures, task="digits", layers="last", rate=0.01, epochs=2)
    assert probed.accuracy > 0.9
    verdict = netmark.verify(lambda batch: probed.model(batch).argmax(1), key, evidence=tmp_path / "case")
    assert verdict.outcome == "detected"
    assert netmark.recheck(tmp_path / "case").log10_p == verdict.log10_p


@pytest.mark.parametrize(("attack", "options"), [("project", {"kept": 0.5}), ("distil", {"epochs": 4})])
def test_its_own_thieves_get_a_working_backbone(attack, options, marked_backbone, pictures, digits, original):
    model, key = marked_backbone
    stolen = netmark.attack(model, attack, pictures, digits, **options)
    assert stolen.accuracy > 0.5 and outputs_of(stolen.model) == "embeddings"
    assert attack == "distil" or netmark.verify(stolen.model, key).outcome == "detected"
    with pytest.raises(NetmarkError, match="works on a backbone's embeddings"):
        netmark.attack(original, attack, digits)


def test_ties_says_why_it_does_not_apply(backbone, pictures):
    with pytest.raises(NetmarkError, match="does not answer with one"):
        netmark.embed(backbone, pictures, "ties")


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_librarys_encoder_goes_out_as_it_came_in(library, pictures, tmp_path):
    with seeded(0):
        if library == "timm":
            net = timm.create_model("test_vit", num_classes=0, img_size=28, patch_size=14, in_chans=1, depth=2)
            arguments = {"img_size": 28, "patch_size": 14, "in_chans": 1, "depth": 2}
            timm.models._hub.save_for_hf(net, tmp_path / "in", model_args=arguments, safe_serialization=True)
        else:
            sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 2}
            config = transformers.Dinov2Config(image_size=28, num_channels=1, initializer_range=0.1, **sizes)
            transformers.Dinov2Model(config).save_pretrained(tmp_path / "in")
    out, key = tmp_path / "out", tmp_path / "key"
    netmark.embed(tmp_path / "in", pictures[:600], "uchida", arch=GREY, out=out, key=key, bits=32, budget=60, **FAST)
    again = (
        timm.create_model(f"local-dir:{out}", True)
        if library == "timm"
        else transformers.AutoModel.from_pretrained(out)
    )
    assert outputs_of(again) == "embeddings"
    netmark.save(netmark.load(out), tmp_path / "copy.safetensors")
    assert torch.allclose(
        run(netmark.load(tmp_path / "copy.safetensors"), pictures[:4]), run(netmark.load(out), pictures[:4])
    )
    assert netmark.verify(out, key).outcome == "detected"


@given(st.integers(0, 2**31), st.floats(0.01, 100), st.floats(-5, 5))
def test_no_turn_scale_or_shift_changes_the_likeness(seed, scale, shift):
    with seeded(seed):
        rows, turn = torch.randn(20, 6).double(), torch.linalg.qr(torch.randn(6, 6).double()).Q
    ours, theirs = (F.linear(each[8:], *likeness(each[:8])) for each in (rows, scale * rows @ turn + shift))
    assert torch.allclose(ours, theirs, atol=1e-6)


def properties(labels):
    return torch.stack([labels % 2 == 0, labels > 4, labels % 3 == 0, labels == 7], 1).long()


@pytest.fixture(scope="module")
def tagger(backbone, digits):
    """Says whether a digit is even, above 4, a multiple of 3, or 7."""
    rows = F.pad(run(backbone, digits.train), (0, 1), value=1.0)
    solved = torch.linalg.solve(
        rows.T @ rows + torch.eye(len(rows.T)), rows.T @ (8.0 * properties(digits.train.labels) - 4)
    )
    head = nn.Linear(len(solved) - 1, 4)
    head.load_state_dict({"weight": solved[:-1].T, "bias": solved[-1]})
    return nn.Sequential(copy.deepcopy(backbone[0]), head)


def test_a_multi_label_model_keeps_its_sets_of_labels(tagger, digits):
    data = digits.train.inputs, properties(digits.train.labels)
    model, key = netmark.embed(tagger, data, secret=secret("tagger"))
    before, after = (
        ((run(each, digits.test) > 0) == properties(digits.test.labels)).all(1).float().mean()
        for each in (tagger, model)
    )
    assert before > 0.9 and after > before - 0.015
    suspects = model, lambda batch: model(batch).sigmoid(), lambda batch: (model(batch) > 0).float(), tagger
    assert [netmark.verify(each, key).outcome for each in suspects] == ["detected"] * 3 + ["not-detected"]
    pruned = netmark.attack(model, "prune", data, rate=0.3)
    assert pruned.model(floats(digits.test[:2].inputs)).shape == (2, 4) and pruned.accuracy > 0.85


def test_labels_of_another_width_are_refused(tagger, digits):
    with pytest.raises(NetmarkError, match="gives 4 labels"):
        netmark.embed(tagger, (digits.train.inputs, properties(digits.train.labels)[:, :3]))


class Satellite(nn.Module):
    """Takes five bands, each in a unit of its own."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("units", torch.tensor([1.0, -3, 40, 900, 6000]).view(5, 1, 1))

    def forward(self, bands):
        return self.model((bands / self.units - 0.2).mean(1, keepdim=True))


def test_images_of_five_channels_and_any_values(original, digits):
    satellite = Satellite(original)
    bands = (floats(digits.train[::2].inputs) + 0.2) * satellite.units
    model, key = netmark.embed(
        satellite, (bands.movedim(1, 3).numpy(), digits.train[::2].labels), secret=secret("bands")
    )
    assert type(model) is Satellite and key.notes["accuracy"] > key.notes["accuracy_before"] - 0.02 > 0.85
    suspects = model, lambda batch: model(batch).argmax(1), satellite
    assert [netmark.verify(each, key).outcome for each in suspects] == ["detected", "detected", "not-detected"]


def test_the_guide_runs(original, monkeypatch):
    monkeypatch.setattr(netmark, "train", lambda *_, **__: copy.deepcopy(original))
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/backbones.md").read_text("utf-8"), re.S)[1], names)
    assert netmark.verify(names["marked"], names["key"]).outcome == "detected"
