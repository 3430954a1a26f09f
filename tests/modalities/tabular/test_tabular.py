"""The seam: a second modality gets the whole job from generic code."""

import re

import numpy as np
import pytest
import torch
from conftest import ROOT, secret
from sklearn.datasets import load_digits
from torch import nn

import netmark
from netmark import NetmarkError
from netmark.core import registry
from netmark.core.samples import Samples
from netmark.core.task import Task
from netmark.models.base import accuracy
from netmark.training import Recipe, fit, seeded

pytestmark = pytest.mark.xdist_group("tabular")


def generic(kind):
    methods = (registry.find(kind, name) for name in registry.summaries(kind))
    return [method.name for method in methods if method.modality is None and method.outputs is None]


@pytest.fixture(scope="module")
def table():
    """UCI's counts of ink in 64 blocks, with each column in a unit of its own."""
    values, labels = load_digits(return_X_y=True)
    return (values - 3) * 10.0 ** (np.arange(64) % 5 - 2), labels


@pytest.fixture(scope="module")
def mlp(table):
    return netmark.train("mlp", table, epochs=8)


@pytest.fixture(scope="module")
def marked_mlp(mlp, table):
    return netmark.embed(mlp, table, "abstract", secret=secret("table"))


def test_an_mlp_is_marked_attacked_audited_and_verified(mlp, marked_mlp, table, tmp_path):
    model, key = marked_mlp
    assert key.notes["accuracy"] > key.notes["accuracy_before"] - 0.02 > 0.9
    netmark.save(model, tmp_path / "marked")
    key.save(tmp_path / "key")
    pruned = netmark.attack(tmp_path / "marked", "prune", table, rate=0.3).model
    suspects = tmp_path / "marked", pruned, lambda rows: model(rows).argmax(1), mlp
    assert [netmark.verify(each, tmp_path / "key").outcome for each in suspects] == ["detected"] * 3 + ["not-detected"]
    audit = netmark.audit(model, key, table, control=mlp, out=tmp_path / "audit")
    assert all(record.result for record in audit.attacks)
    assert audit.control.verdict.outcome == "not-detected"
    text = re.sub(r"<(style|svg).*?</\1>|<[^>]*>", "", (tmp_path / "audit" / "report.html").read_text(), flags=re.S)
    assert not re.findall("image|pixel|picture", text)


def test_probes_stay_inside_the_schema(marked_mlp, table):
    probes = marked_mlp[1].extras["triggers"]
    assert torch.isin(probes, torch.tensor(table[0]).float()).all()
    assert len(probes.unique(dim=0)) == len(probes)


@pytest.mark.parametrize("scheme", generic("schemes"))
def test_every_generic_scheme_marks_it(scheme, mlp, table):
    lighter = {"deepsigns": {"size": 20}, "exp-weighting": {"size": 20, "epochs": 40}, "riga": {"joint_steps": 15}}
    options = {"epochs": 12} | lighter.get(scheme, {})
    model, key = netmark.embed(mlp, table, scheme, secret=secret(scheme), budget=5, **options)
    assert (netmark.verify(model, key).outcome, netmark.verify(mlp, key).outcome) == ("detected", "not-detected")


@pytest.mark.parametrize("attack", generic("attacks"))
def test_every_generic_attack_leaves_a_working_model(attack, marked_mlp, table):
    fields = registry.find("attacks", attack).model_fields
    options = {"scheme": "abstract", "mark": "abstract", "epochs": 3, "repair": 20, "marks": 1, "steps": 20}
    result = netmark.attack(marked_mlp[0], attack, table, **{name: options[name] for name in options.keys() & fields})
    assert result.accuracy > 0.6


def test_methods_for_images_say_why_they_do_not_apply(mlp, table, digits):
    with pytest.raises(NetmarkError, match="content works on images, and this model takes rows"):
        netmark.embed(mlp, table, "content")
    with pytest.raises(NetmarkError, match="works on images"):
        netmark.attack(mlp, "prune+distort", table)
    with pytest.raises(NetmarkError, match="mlp does not take images"):
        netmark.train("mlp", digits)
    with pytest.raises(NetmarkError, match="lenet5 does not take rows"):
        netmark.train("lenet5", table)


def test_another_task_trains_and_scores_through_the_same_loop(table):
    class Regression(Task):
        def loss(self, outputs, labels, smoothing=0.0, reduction="mean"):
            return nn.functional.mse_loss(outputs[:, 0], labels, reduction=reduction)

        def distillation(self, outputs, teacher):
            return self.loss(outputs, teacher[:, 0], reduction="none")

        def answers(self, outputs):
            return outputs[:, 0]

        def same(self, answers, others):
            return (answers - others).abs() < 0.1

    rows = torch.tensor(table[0][:, 2::5] / 16).float()
    samples = Samples(rows, rows.mean(1) + rows[:, 2])
    with seeded(0):
        model = nn.Linear(rows.shape[1], 1)
        model.netmark_task = Regression()
        assert (
            accuracy(model, samples) < 0.5 < 0.95 < accuracy(fit(model, samples, Recipe(rate=0.05, epochs=20)), samples)
        )


def test_generic_code_never_mentions_pixels():
    packages = "core", "training", "schemes", "attacks", "verification", "experiments", "report"
    files = [file for name in packages for file in (ROOT / "src/netmark" / name).rglob("*.py")]
    assert len(files) > 50
    assert [file.name for file in files if re.search("pixel|nchw", file.read_text(), re.I)] == []


def pets(folder, line=lambda number, text: text, header="width,mass,label"):
    lines = [line(number, f"{number}.5,{900 + number},{['café', 'dog'][number % 2]}") for number in range(20)]
    (folder / "pets.csv").write_text("\n".join([header, *lines]), "utf-8")
    return netmark.load_data(folder / "pets.csv")


@pytest.mark.parametrize(
    "form",
    [
        {"line": lambda number, text: f"{number},{text}", "header": ",width,mass,label"},
        {"line": lambda _, text: text + ",", "header": "width,mass,label,"},
        {"line": lambda number, text: text if number else text.replace("é", "e\u0301")},
    ],
)
def test_row_numbers_trailing_separators_and_split_accents_change_nothing(tmp_path, form):
    found, clean = pets(tmp_path, **form), pets(tmp_path)
    assert (found.classes, found.train.digest) == (("café", "dog"), clean.train.digest)


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ("1.5 cm,900,dog", "Line 2 .*1.5 cm"),
        ("900,dog", "Line 2 .*2 cells"),
        ("1,900,DOG", "'DOG' on line 2 and 'dog'"),
    ],
)
def test_a_fault_in_the_first_row_is_named(tmp_path, first, cause):
    with pytest.raises(NetmarkError, match=cause):
        pets(tmp_path, lambda number, text: text if number else first)
