"""Tiny models of other libraries, saved by those libraries."""

import json
from pathlib import Path

import sklearn.datasets
import timm
import torch
import transformers
from timm.models._hub import save_for_hf

NAMES = ("zebra", "äpfel", "10")
PHOTOS = sorted(Path(sklearn.datasets.__file__).parent.glob("images/*.jpg"))
TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def timm_folder(folder, names=NAMES, classes=3, **settings):
    net = timm.create_model("test_resnet", num_classes=classes).eval()
    save_for_hf(net, folder, model_config={"label_names": names}, safe_serialization=True)
    edit(folder / "config.json", lambda config: config["pretrained_cfg"].update({"input_size": [3, 48, 48]} | settings))
    return net


def vit(names=NAMES):
    labels = {"id2label": dict(enumerate(names))} if names else {"num_labels": 3}
    config = transformers.ViTConfig(image_size=32, patch_size=8, **TINY_VIT, **labels)
    return transformers.ViTForImageClassification(config).eval()


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    return transformers.ResNetForImageClassification(config).eval()


def transformers_folder(folder, net=None, processor=None, **saving):
    net = vit() if net is None else net
    net.save_pretrained(folder, **saving)
    (processor or transformers.ViTImageProcessor(size={"height": 32, "width": 32})).save_pretrained(folder)
    return net


def edit(file, change):
    fields = json.loads(file.read_text())
    change(fields)
    file.write_text(json.dumps(fields))


def changed(model):
    """Stands for marking: every weight moves."""
    with torch.no_grad():
        for tensor in model.parameters():
            tensor += 0.02 * torch.randn_like(tensor)
    return model


def same(ours, theirs):
    return torch.allclose(ours, theirs, atol=1e-4, rtol=1e-3)
