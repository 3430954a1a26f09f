"""The GPU path. These tests skip without one."""

import copy

import pytest
import torch
from conftest import secret

import netmark
from netmark.attacks.common.suites import SUITES, suited
from netmark.core import registry
from netmark.core.samples import floats
from netmark.experiments.attack_data import AttackData, Target
from netmark.experiments.trial import scored
from netmark.training import Objective, Recipe, fit, seeded

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on_gpu(model):
    return copy.deepcopy(model).cuda()


@pytest.mark.parametrize("optimiser", ["sgd", "adam", "muon"])
def test_a_recorded_step_trains_as_a_plain_one_does(optimiser, original, digits):
    class Plain(Objective):
        pass

    recipe = Recipe(optimiser=optimiser, rate=1e-3, epochs=1, weight_decay=0.01, mixed_precision=False)
    moves = []
    for objective in Objective(), Plain():
        with seeded(0):
            model = fit(on_gpu(original), digits.train, recipe, objective).cpu()
        moves.append(
            torch.cat([(a - b).flatten() for a, b in zip(model.parameters(), original.parameters(), strict=True)])
        )
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[1].norm()


@pytest.mark.parametrize("scheme", registry.summaries("schemes"))
def test_a_key_made_on_the_gpu_verifies_on_the_cpu(scheme, original, rival, digits):
    model, key = netmark.embed(on_gpu(original), digits, scheme, secret=secret(scheme))
    assert model(floats(digits.test.inputs[:2]).cuda()).is_cuda
    assert netmark.verify(model.cpu(), key).outcome == "detected"
    assert netmark.verify(on_gpu(rival), key).outcome != "detected"


@pytest.mark.parametrize("scheme", ["spread", "abstract", "deepmarks"])
def test_copies_are_traced(scheme, original, digits, tmp_path):
    netmark.embed(on_gpu(original), digits, scheme, recipients=["a", "b"], out=tmp_path / "c", key=tmp_path / "k")
    assert netmark.verify(tmp_path / "c/b", tmp_path / "k").recipients == ["b"]


def test_a_key_made_on_the_cpu_verifies_on_the_gpu(marked):
    model, key = marked("spread")
    assert netmark.verify(on_gpu(model), key).details["z"] == pytest.approx(
        netmark.verify(model, key).details["z"], 0.05
    )


@pytest.fixture(scope="module")
def target(original, digits):
    model, key = netmark.embed(on_gpu(original), digits, "content")
    return key, Target(model, AttackData(digits, None, 0.5, 0))


@pytest.mark.parametrize("line", suited(SUITES["full"].lines, "image"), ids=lambda line: line.label)
def test_every_attack_runs(line, target):
    record = scored(line, *target, None)
    assert record.not_applicable is None
    assert max(point.marked.accuracy for point in record.curve) > (
        0.3 if line.label == "distort, flip" else 0.5
    )  # digits have a left and a right
