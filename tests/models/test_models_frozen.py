"""The mark lies in what the owner ships: her trainable weights, or her PEFT adapter."""

import copy

import peft
import pytest
import timm
import torch
import transformers
from conftest import secret
from foreign import NAMES, changed, edit, resnet, same, timm_folder, transformers_folder, vit
from torch import nn

import netmark
from netmark import NetmarkError
from netmark.models.freezing import trainable, unfrozen
from netmark.training import Recipe, fit, seeded


@pytest.fixture(scope="module")
def base(digits):
    with seeded(0):
        stem = nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 256), nn.BatchNorm1d(256), nn.ReLU()
        net = nn.Sequential(*stem, nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
        return fit(net, digits.train, Recipe(epochs=5, mixed_precision=False))


def moved(before, after):
    old = before.state_dict()
    return {name.split(".")[0] for name, tensor in after.state_dict().items() if not torch.equal(tensor, old[name])}


@pytest.mark.parametrize(
    ("scheme", "dtype", "options"),
    [("abstract", torch.float64, {}), ("deepmarks", torch.float32, {"groups": 16, "bits": 32})],
)
def test_only_trainable_weights_change_in_a_recipient_s_copy(scheme, dtype, options, base, digits):
    model = copy.deepcopy(base).to(dtype)
    model[2].weight.data += 1e-12  # which float32 cannot hold
    model[:5].requires_grad_(False)
    copies, key = netmark.embed(model, digits, scheme, recipients=["ann"], secret=secret(0), budget=10, **options)
    assert moved(model, copies["ann"]) == {"5", "7"}
    assert [t.requires_grad for t in copies["ann"].parameters()] == [t.requires_grad for t in model.parameters()]
    assert netmark.verify(copies["ann"], key).recipients == ["ann"]


@pytest.mark.parametrize(("scheme", "options"), [("new-label", {}), ("deepmarks", {"layer": -1})])
def test_a_scheme_that_must_write_to_a_frozen_layer_refuses(scheme, options, base, digits):
    model = copy.deepcopy(base)
    model[7].requires_grad_(False)
    with pytest.raises(NetmarkError, match="is frozen here"):
        netmark.embed(model, digits, scheme, **options)


def test_any_other_change_to_a_frozen_weight_is_caught(base):
    model = copy.deepcopy(base)
    model[7].requires_grad_(False)
    with pytest.raises(NetmarkError, match="frozen weights"), unfrozen(model):
        model[7].weight.mul_(1.001)


def lora(net, targets, head=None, **settings):
    config = peft.LoraConfig(target_modules=targets, modules_to_save=head and [head], **settings)
    model = peft.get_peft_model(copy.deepcopy(net), config)
    changed(nn.ParameterList(trainable(model)))
    return model.eval()


def test_peft_loads_the_marked_adapter_onto_the_original_base(base, digits, tmp_path):
    with seeded(0):
        lora(base, ["2", "5"], r=16, lora_alpha=16).save_pretrained(tmp_path / "plain")
    model = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "plain")  # all frozen, for inference
    paths = {"out": tmp_path / "marked", "key": tmp_path / "k"}
    marked, key = netmark.embed(model, digits, "abstract", secret=secret(0), budget=10, **paths)
    assert type(marked) is peft.PeftModel
    shipped = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "marked")
    assert [netmark.verify(each, key).outcome for each in (shipped, model)] == ["detected", "not-detected"]
    assert netmark.verify(tmp_path / "marked", key, arch=base).outcome == "detected"


def test_an_attack_on_an_adapter_s_base_is_saved_with_it(base, digits, tmp_path):
    pruned = netmark.attack(lora(base, ["5"]), "prune", digits, out=tmp_path / "pruned", rate=0.5).model
    saved = netmark.load(tmp_path / "pruned", arch=base)
    assert (saved[2].weight == 0).float().mean() > 0.2 and torch.equal(saved[5].weight, pruned[5].weight)


@pytest.mark.parametrize("kind", ["same head", "new head", "no head", "convolutions"])
def test_a_folder_on_a_transformers_base(kind, tmp_path):
    stored = resnet() if kind == "convolutions" else vit().vit if kind == "no head" else vit()
    transformers_folder(tmp_path / "base", stored)
    labels = {} if kind == "same head" else {"num_labels": 5, "ignore_mismatched_sizes": True}
    net = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base", **labels)
    targets = ["convolution"] if kind == "convolutions" else r".*(query|q_proj)"
    theirs, pixels = lora(net, targets, "classifier"), torch.rand(2, 3, 32, 32)
    theirs.save_pretrained(tmp_path / "adapter")
    for source in tmp_path / "adapter", theirs:
        model = netmark.load(source)
        assert same(model(pixels), theirs(2 * pixels - 1).logits)
        assert model.spec.classes == (NAMES if kind == "same head" else tuple("01234"))
        changed(nn.ParameterList(trainable(model)))
        netmark.save(model, tmp_path / "copy")
        shipped = peft.PeftModel.from_pretrained(copy.deepcopy(net), tmp_path / "copy")
        assert same(shipped(2 * pixels - 1).logits, model(pixels))
        assert same(netmark.load(tmp_path / "copy")(pixels), model(pixels))


def test_a_folder_on_a_timm_base(tmp_path):
    net = timm_folder(tmp_path / "base", mean=[0] * 3, std=[1] * 3)
    net.reset_classifier(4)
    theirs, pixels = lora(net, ["conv2"], "fc"), torch.rand(2, 3, 48, 48)
    theirs.save_pretrained(tmp_path / "adapter")
    with pytest.raises(NetmarkError, match="Correct base_model_name_or_path"):
        netmark.load(tmp_path / "adapter")
    named = {"base_model_name_or_path": str(tmp_path / "base")}
    edit(tmp_path / "adapter/adapter_config.json", lambda config: config.update(named))
    assert same(netmark.load(tmp_path / "adapter")(pixels), theirs(pixels))
    assert netmark.load(lora(timm.create_model("test_resnet"), ["conv2"])).spec.shape == (3, 160, 160)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "sets megatron_config"),
        ({"peft_type": "XLORA"}, "sets peft_type"),
        ({"init_lora_weights": "corda"}, "sets init_lora_weights"),
        ({"target_modules": ["2", "5"]}, "2 missing"),
        ({"r": 10**9}, "limit"),
    ],
)
def test_an_adapter_s_settings_are_checked(fields, cause, base, tmp_path):
    lora(base, ["2"]).save_pretrained(tmp_path)
    edit(tmp_path / "adapter_config.json", lambda config: config.update(fields))
    with pytest.raises(NetmarkError, match=cause):
        netmark.load(tmp_path, arch=base)
