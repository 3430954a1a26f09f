import pytest
import timm
import torch
import transformers
from torch import nn

from netmark.models import building
from netmark.models.adapter import adapted
from netmark.models.stages import Anatomy
from netmark.training import seeded

SHAPE = 3, 32, 32
VIT = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 64, "patch_size": 8}


class Skipping(nn.Module):
    """The input also goes around every layer, so that no cut is sound."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(), nn.Conv2d(3, 3, 3, padding=1))
        self.head = nn.Linear(3072, 5)

    def forward(self, x):
        return self.head((self.body(x) + x).view(len(x), -1))


NETWORKS = {
    "lenet5": lambda: building.network("lenet5", SHAPE, 5, {}),
    "resnet10": lambda: building.network("resnet10", SHAPE, 5, {}),
    "mobilenet": lambda: timm.create_model("mobilenetv3_small_050", num_classes=5),
    "timm vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, depth=4, num_classes=5),
    "transformers vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, num_labels=5, **VIT)
    ),
}


def anatomy(make):
    with seeded(0):
        model, inputs = adapted(make()), torch.rand(9, *SHAPE)
        for _ in range(30):  # gives batch norm its statistics
            model(inputs)
        return Anatomy.of(model.eval(), inputs), inputs


@pytest.mark.parametrize("name", NETWORKS)
def test_a_stage_on_cached_activations_is_the_network_even_after_it_changes(name):
    found, inputs = anatomy(NETWORKS[name])
    stage = found.last_stage(0.3)
    assert stage.cut is not None and 0.03 < stage.share < 0.6
    with torch.no_grad():
        before, _, activations = stage.entering(inputs)
        for weight in stage.weights:
            weight += 0.02 * torch.randn_like(weight)
        after = stage.resumed(activations)[0]
        assert not torch.allclose(after, before, atol=1e-3)
        assert torch.allclose(after, found.model(inputs), atol=1e-4, rtol=1e-3)


def test_a_network_that_cannot_be_cut_is_taken_whole():
    found, _ = anatomy(Skipping)
    assert found.last_stage(0.3).cut is None


@pytest.mark.parametrize("outputs", [1, 4])
def test_a_head_changes_by_exactly_what_is_added(outputs):
    found, inputs = anatomy(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 8), nn.Linear(8, outputs)))
    with torch.no_grad():
        before, features = found.seeing(inputs)
        found.linear_head().add(change := torch.randn(9, max(2, outputs)))
        gain = found.model(inputs) - before - features @ change[:-1] - change[-1]
    assert gain.std(1).max() < 1e-4


def test_a_head_with_more_after_it_or_frozen_has_no_closed_form():
    assert anatomy(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 5), nn.Tanh()))[0].linear_head() is None
    layers = nn.Flatten(), nn.Linear(3072, 8), nn.Linear(8, 5).requires_grad_(False)
    assert anatomy(lambda: nn.Sequential(*layers))[0].linear_head() is None
