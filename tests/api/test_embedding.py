import copy

import pytest
import torch
from conftest import secret
from torch import nn

import netmark
from netmark import NetmarkError
from netmark.core.samples import floats
from netmark.models import formats
from netmark.models.base import weighted_layers, weights_of
from netmark.training import Recipe, fit, seeded


class Homemade(nn.Module):
    """With habits that break careless libraries: `.view`, an in-place ReLU, batch norm, a layer that never runs."""

    def __init__(self):
        super().__init__()
        self.unused, self.conv, self.norm = nn.Linear(3, 3), nn.Conv2d(1, 8, 5, 3), nn.BatchNorm2d(8)
        self.hidden, self.out = nn.Linear(512, 96), nn.Linear(96, 10)

    def forward(self, x):
        return self.out(self.hidden(self.norm(self.conv(x)).relu_().view(len(x), -1)).relu())


@pytest.fixture(scope="module")
def homemade(digits):
    with seeded(0):
        return fit(Homemade(), digits.train, Recipe(epochs=6)).requires_grad_(False)


USUAL = "spread", "ties", "abstract", "content", "uchida"
SCHEMES = [
    pytest.param(row["name"], marks=[pytest.mark.slow] * (row["name"] not in USUAL)) for row in netmark.list("schemes")
]


@pytest.mark.parametrize("name", SCHEMES)
def test_any_module_is_marked_and_left_unchanged(name, homemade, rival, digits):
    before = copy.deepcopy(homemade.state_dict())
    pair = floats(digits.train.inputs).numpy(), digits.train.labels.numpy()
    options = {"controls": 3, "control_epochs": 6} if name == "ipguard" else {}  # each control is a whole training
    model, key = netmark.embed(homemade, pair, name, secret=secret(name), budget=5, **options)
    assert type(weights_of(model)) is Homemade
    assert not any(tensor.requires_grad for tensor in model.parameters())
    assert all(torch.equal(tensor, before[part]) for part, tensor in homemade.state_dict().items())
    honest = rival if name == "ipguard" else homemade  # a fingerprint identifies the model as it was
    assert (netmark.verify(model, key).outcome, netmark.verify(honest, key).outcome) == ("detected", "not-detected")


@pytest.mark.parametrize(("name", "trains_first"), [("content", False), ("frontier", True)])
def test_from_scratch(name, trains_first, digits):
    model, key = netmark.embed(None, digits, name, arch="lenet3", secret=secret(1), settings={"batch": 64})
    assert netmark.verify(model, key).recall >= 0.99
    assert key.notes["accuracy"] > 0.95
    assert ("accuracy_before" in key.notes) == trains_first


def test_a_mark_that_does_not_take_saves_nothing(original, digits, tmp_path):
    with pytest.raises(NetmarkError, match=r"did not take.*more epochs"):
        netmark.embed(original, digits, "abstract", epochs=0.05, out=tmp_path / "m", key=tmp_path / "k")
    assert not list(tmp_path.iterdir())


def test_a_loss_past_the_budget_saves_nothing(original, digits, tmp_path):
    def forgetful(model, mark):
        """Takes the mark, and forgets one class."""
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(60):
            batch = digits.train.sample(32)
            mark.loss(model, floats(batch.inputs), batch.labels).backward()
            optimiser.step()
            optimiser.zero_grad()
        weighted_layers(model)[-1].bias.data[0] -= 100

    paths = {"out": tmp_path / "m", "key": tmp_path / "k"}
    with pytest.raises(NetmarkError, match=r"past the budget of 0\.1"):
        netmark.embed(original, digits, "uchida", budget=0.1, loop=forgetful, secret=secret(0), **paths)
    assert not list(tmp_path.iterdir())


def test_the_key_is_on_disk_before_the_model_appears(original, digits, tmp_path, monkeypatch):
    def killed(model, path):
        raise KeyboardInterrupt

    monkeypatch.setattr(formats, "save", killed)
    with pytest.raises(KeyboardInterrupt):
        netmark.embed(original, digits, "uchida", epochs=3, out=tmp_path / "m", key=tmp_path / "k")
    assert netmark.Key.load(tmp_path / "k").scheme == "uchida"


def test_an_untrained_model_is_refused(digits):
    with seeded(0), pytest.raises(NetmarkError, match="near chance"):
        netmark.embed(Homemade(), digits)
