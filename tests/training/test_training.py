import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import netmark
from netmark.core.errors import Diverged
from netmark.core.samples import Data, Samples, floats, numbered
from netmark.modalities.image.pictures import augmented
from netmark.models.base import accuracy, reinitialised, run
from netmark.training import Recipe, epochs, fit, seeded, tuning_recipe

pytestmark = pytest.mark.quick


def linear():
    with seeded(0):
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("adam", lambda weights: torch.optim.AdamW(weights, 0.01, weight_decay=0.1)),
        ("sgd", lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, weight_decay=0.1)),
    ],
)
def test_the_loop_equals_plain_torch(digits, name, reference):
    batch = digits.train.sample(64)
    recipe = Recipe(optimiser=name, rate=0.01, weight_decay=0.1, schedule="constant", epochs=5, mixed_precision=False)
    ours, theirs = fit(linear(), batch, recipe), linear()
    optimiser = reference(theirs.parameters())
    for _ in range(5):
        optimiser.zero_grad()
        F.cross_entropy(theirs(floats(batch.inputs)), batch.labels).backward()
        optimiser.step()
    assert torch.allclose(ours[1].weight, theirs[1].weight, atol=1e-4)


def test_the_default_recipe_learns_digits(original, digits):
    assert netmark.accuracy(original, digits) > 0.96


def test_a_seed_repeats_a_run_and_leaves_the_caller_s_randomness_alone(digits):
    state = torch.get_rng_state()
    first, again, other = (netmark.train("lenet1", digits, epochs=0.3, seed=seed).net[0].weight for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_early_stopping_ends_the_run_and_restores_the_best_weights(digits):
    noise = Samples(digits.train.sample(300).inputs, torch.arange(300) % 10)
    model, validation = linear(), noise.sample(300)[:30]
    with seeded(0):
        losses = [
            F.cross_entropy(run(model, validation.inputs), validation.labels)
            for _ in epochs(model, noise, Recipe(optimiser="adam", epochs=200, patience=3, schedule="constant"))
        ]
    assert len(losses) < 50
    assert F.cross_entropy(run(model, validation.inputs), validation.labels) == min(losses)


def test_divergence_is_an_error(original, digits):
    with pytest.raises(Diverged, match="Lower the learning rate"):
        fit(copy.deepcopy(original), digits.train, Recipe(optimiser="sgd", rate=1e12, epochs=1))


def test_a_fragile_model_gets_a_gentler_rate(original, digits):
    fragile = copy.deepcopy(original)
    with torch.no_grad():  # the same function, with one layer's weights a hundred times smaller
        for tensor in fragile.net[7].parameters():
            tensor /= 100
        fragile.net[9].weight *= 100
    with seeded(0):
        assert tuning_recipe(fragile, digits.train).rate < tuning_recipe(original, digits.train).rate


def test_reinitialising_forgets_everything(original, digits):
    fresh = reinitialised(original)
    assert accuracy(fresh, digits.test) < 0.3
    assert not any(torch.equal(a, b) for a, b in zip(fresh.parameters(), original.parameters(), strict=True))


@given(st.integers(1, 3), st.integers(7, 12), st.integers(7, 12), st.integers(0, 3))
def test_augmentation_moves_a_dot_by_at_most_the_shift(channels, height, width, shift):
    pixels = torch.zeros(64, channels, height, width)
    pixels[:, :, 3, 3] = 1
    with seeded(0):
        dots = augmented(pixels, shift, flip=False)[:, 0].nonzero()
    assert dots[:, 0].tolist() == list(range(64))
    assert (dots[:, 1:] - 3).abs().max() == shift


@given(st.integers(20, 200), st.floats(0.1, 0.9))
def test_the_thief_never_holds_an_image_that_accuracy_is_measured_on(count, share):
    images = Samples(torch.arange(count, dtype=torch.uint8).view(-1, 1, 1, 1), torch.arange(count) % 2)
    own, held = Data(images, images, numbered(2)).thief_split(share)
    assert len(own) == round(share * count)
    assert len(held) > 0
    assert not set(own.inputs.flatten().tolist()) & set(held.inputs.flatten().tolist())


def test_a_strided_convolution_of_a_narrow_input_learns_as_in_float32():
    with seeded(0):
        net = torch.nn.Sequential(torch.nn.Conv2d(32, 64, 3, 2, 1), torch.nn.Flatten(), torch.nn.Linear(256, 2))
        samples = Samples(torch.randn(32, 32, 8, 1), torch.arange(32) % 2)
    recipes = (Recipe(optimiser="sgd", rate=0.1, batch=32, mixed_precision=mixed).lasting(4) for mixed in (True, False))
    ours, exact = (fit(copy.deepcopy(net), samples, recipe)[0].weight - net[0].weight for recipe in recipes)
    assert (ours - exact).norm() < 0.05 * exact.norm()
