"""Marking must not harm a model in ways that its own training images cannot show."""

import copy

import pytest
import torch
import torch.nn.functional as F
from conftest import secret
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import netmark
from netmark import NetmarkError
from netmark.core.samples import Data, Samples, floats, numbered
from netmark.models.base import accuracy, predict
from netmark.schemes.common.fidelity import Fidelity, calibration
from netmark.training import Objective, Recipe, fit, seeded


def network(classes):
    convolutions = nn.Conv2d(1, 8, 4, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(256, 96), nn.ReLU(), nn.Linear(96, classes))


@pytest.fixture(scope="module")
def by_heart(digits):
    """A model, the 500 images that it knows by heart, and the other 4,500."""
    images = (digits.train + digits.test).sample(5000)
    with seeded(0):
        return fit(network(10), images[:500], Recipe(smoothing=0.1, min_steps=250)), images[:500], images[500:]


@pytest.mark.parametrize("scheme", ["spread", "abstract"])
def test_a_model_that_knows_every_image_keeps_its_accuracy_on_new_ones(by_heart, scheme):
    model, known, new = by_heart
    assert accuracy(model, known) == 1
    marked, key = netmark.embed(model, (known.inputs, known.labels), scheme, secret=secret(0))
    assert accuracy(marked, new) > accuracy(model, new) - 0.015
    assert key.notes["varied"]
    assert key.notes["accuracy_before"] == pytest.approx(accuracy(model, new), abs=0.1)
    assert key.notes["accuracy_before"] < 0.98


def test_harm_that_memorised_images_hide_is_refused(by_heart):
    model, known, new = by_heart
    harmed = []

    def careless(model, mark):
        """Learns the triggers and every known image, and that nearly all else is a zero."""

        class Overfitting(Objective):
            def loss(self, model, pixels, labels):
                moved = pixels.roll(torch.randint(1, 4, (2,)).mul(2 * torch.randint(2, (2,)) - 1).tolist(), (2, 3))
                triggers, wanted = mark.mark.extra(pixels, labels)
                logits = model(torch.cat([pixels, triggers, moved]))
                return F.cross_entropy(logits, torch.cat([labels, wanted, torch.zeros_like(labels)]))

        harmed.append(fit(model, known, Recipe(batch=32).lasting(500), Overfitting()))

    with pytest.raises(NetmarkError, match="past the budget of 3"):
        netmark.embed(model, (known.inputs, known.labels), "abstract", loop=careless, secret=secret(0), size=30)
    assert accuracy(harmed[0], known) > 0.98
    assert accuracy(harmed[0], new) < accuracy(model, new) - 0.05


def test_test_images_count_as_they_are_only_if_the_model_does_not_know_them(by_heart):
    model, known, new = by_heart
    assert not Fidelity.of(model, Data(known, new, numbered(10))).is_varied
    assert Fidelity.of(model, Data(known[:400], known[400:], numbered(10))).is_varied


def test_a_bias_towards_a_rare_class_survives(digits):
    class Weighted(Objective):
        def loss(self, model, pixels, labels):
            return F.cross_entropy(model(pixels), labels, torch.tensor([1.0, 200.0]))

    rare = digits.train.labels == 8
    kept = ~rare | (rare.cumsum(0) <= 100)
    images, unseen = digits.train.relabelled(rare.long())[kept], digits.train[~kept]
    with seeded(0):
        model = fit(network(2), images, Recipe(optimiser="adam", rate=3e-3, epochs=6), Weighted())
    marked, key = netmark.embed(model, (images.inputs, images.labels), "abstract", secret=secret(0), size=40)
    before, after = (float(predict(each, unseen).float().mean()) for each in (model, marked))
    assert before > 0.85
    assert after > before - 0.05
    assert key.notes["worst_class_loss"] < 6


def test_a_class_that_is_lost_is_named_although_accuracy_holds(original, digits):
    kept = (digits.test.labels != 4) | ((digits.test.labels == 4).cumsum(0) <= 5)
    data = Data(digits.train, digits.test[kept], tuple("abcdefghij"))
    blind = copy.deepcopy(original)
    with torch.no_grad():
        blind.net[-1].bias[4] -= 100
    fidelity = Fidelity.of(original, data)
    cost = fidelity.cost(blind)
    assert cost.accuracy > cost.accuracy_before - 0.01
    assert cost.worst_class == 4
    assert "the class 'e'" in cost.excess(3, data.classes)
    assert not fidelity.cost(original).excess(0.01, data.classes)


@given(st.lists(st.integers(0, 12), min_size=5, max_size=60))
def test_our_own_split_leaves_every_class_in_training(labels):
    images = Samples(torch.zeros(len(labels), 1, 2, 2, dtype=torch.uint8), torch.tensor(labels))
    data = Data.holding_out(images, numbered(13))
    assert set(data.train.labels.tolist()) == set(labels)
    assert len(data.test)
    assert not data.has_test


def test_one_photo_for_each_class_is_enough():
    with seeded(0):
        pixels = F.interpolate(torch.randint(256, (40, 1, 5, 5), dtype=torch.uint8), (28, 28), mode="bilinear")
        images = Samples(pixels, torch.arange(40))
        model = fit(network(40), images, Recipe(min_steps=150, shift=2))
    marked, key = netmark.embed(model, (pixels, images.labels), "abstract", secret=secret(0), size=30)
    assert netmark.verify(marked, key).outcome == "detected"
    assert torch.equal(marked(floats(pixels)).argmax(1), images.labels)


def test_a_few_exploding_logits_do_not_decide_the_calibration():
    with seeded(0):
        logits = 3 * torch.randn(2000, 10)
        labels = logits.softmax(1).multinomial(1)[:, 0]
        wild = torch.cat([2000 * torch.randn(10, 10), logits[10:]])
    assert 0.6 < calibration(wild, labels) <= calibration(logits, labels) < 1.2
