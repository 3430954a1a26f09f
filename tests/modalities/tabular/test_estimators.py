"""Estimators and boosters go in and come out as themselves, on a table with text, categories and gaps."""

import copy
import json
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
import xgboost
from conftest import secret
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from starlette.testclient import TestClient
from torch import nn

import netmark
from netmark import NetmarkError
from netmark.core.errors import NotApplicable
from netmark.models.wrapping import reading
from netmark.schemes.tiebreaking.server import application

pytestmark = pytest.mark.xdist_group("estimators")

NAMES = np.array(["zero", "one", "two", "three", "four"])


@pytest.fixture(scope="module")
def ink():
    """Five of UCI's digits by 18 of their blocks, of which one is told in words and one has gaps."""
    values, labels = load_digits(n_class=5, return_X_y=True)
    frame = pd.DataFrame(values[:, 10:62:3].astype(int), columns=[f"block {n}" for n in range(18)])
    frame["block 3"] = np.array([" none", "some", "much"])[frame["block 3"] // 6]
    frame["block 6"] = (frame["block 6"] / 10).where(np.arange(len(frame)) % 9 > 0)
    return frame, NAMES[labels]


def pipeline(seed=0):
    encoder = OneHotEncoder(handle_unknown="ignore"), ["block 3"]
    numbers = SimpleImputer(), [f"block {n}" for n in range(18) if n != 3]
    return make_pipeline(make_column_transformer(encoder, numbers), RandomForestClassifier(20, random_state=seed))


@pytest.fixture(scope="module")
def forest(ink):
    return pipeline().fit(*ink)


@pytest.fixture(scope="module")
def marked(forest, ink, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("forest"), pickle.dumps(forest)
    ink[0].assign(digit=ink[1]).iloc[:, ::-1].to_csv(folder / "ink.csv")
    paths = {"out": folder / "m.skops", "key": folder / "k"}
    model, key = netmark.embed(forest, folder / "ink.csv", budget=3, secret=secret("forest"), **paths)
    assert pickle.dumps(forest) == before
    return model, key, folder


def outcome(suspect, key):
    return netmark.verify(suspect, key).outcome


def test_a_pipeline_comes_out_as_itself_and_is_verified_in_every_way(marked, forest, ink):
    model, key, folder = marked
    assert (type(model), model[-1].get_params()) == (type(forest), forest[-1].get_params())
    assert model[0].transformers_[0][1].categories_[0].tolist() == [" none", "much", "some"]
    netmark.export(folder / "m.skops", folder / "m.onnx")
    netmark.save(model, folder / "m.safetensors")
    suspects = (
        model,
        model.predict,
        model.predict_proba,
        *(folder / f"m.{end}" for end in ("skops", "onnx", "safetensors")),
    )
    assert [outcome(each, folder / "k") for each in suspects] == ["detected"] * 6
    assert [outcome(each, key) for each in (forest, pipeline(1).fit(*ink))] == ["not-detected"] * 2


def test_its_evidence_rechecks(marked, forest):
    model, key, folder = marked
    verdict = netmark.verify(model.predict, key, evidence=folder / "evidence")
    found = netmark.recheck(folder / "evidence", controls=[forest])
    assert (found.log10_p, found.controls[0].outcome) == (verdict.log10_p, "not-detected")


def test_every_probe_is_a_row_that_the_table_could_hold(marked, forest, ink):
    asked = []
    netmark.verify(lambda rows: asked.append(rows) or forest.predict(rows), marked[1])
    probes, table = pd.concat(asked), ink[0]
    assert len(probes) > 5000 and probes.dtypes.equals(table.dtypes)
    assert all(probes[name].isin(table[name]).all() for name in table)


def test_the_cost_is_measured_on_rows_that_neither_clone_saw_and_all_rows_are_kept(marked, forest, ink):
    model, key, _ = marked
    assert forest.score(*ink) == 1 > key.notes["accuracy_before"] > 0.9
    assert model[-1].estimators_[0].tree_.weighted_n_node_samples[0] > len(ink[0]) and model.score(*ink) > 0.995


def test_each_recipient_is_traced(forest, ink, tmp_path):
    copies, key = netmark.embed(
        forest, ink, recipients=["Ann", "Bo"], out=tmp_path / "out", key=tmp_path / "k", budget=3
    )
    assert [netmark.verify(copies[name].predict, key).recipients for name in copies] == [["Ann"], ["Bo"]]


def test_random_labels_work_on_trees_and_gradients_are_refused(forest, ink):
    model, key = netmark.embed(forest, ink, "abstract", size=30)
    assert (outcome(model, key), outcome(forest, key)) == ("detected", "not-detected")
    for scheme in "exp-weighting", "uchida":
        with pytest.raises(NotApplicable):
            netmark.embed(forest, ink, scheme)
    for attack in "prune", "fine-tune", "steal+fine-tune":
        with pytest.raises(NotApplicable, match="has none"):
            netmark.attack(forest, attack, ink)
    with pytest.raises(NetmarkError, match="with their labels"):
        netmark.embed(forest, ink[0])


def test_a_part_of_the_training_rows_is_refused(forest, ink):
    with pytest.raises(NetmarkError, match="fitted on about 901 rows"):
        netmark.embed(forest, (ink[0][:400], ink[1][:400]))


@pytest.mark.parametrize(("how", "amount"), [("round", 0.5), ("clip", 0.05), ("outliers", 0.05)])
def test_the_mark_survives_each_clean_up_and_the_guarded_model_is_saved(marked, ink, how, amount):
    _, key, folder = marked
    found = netmark.attack(folder / "m.skops", "clean-rows", ink, how=how, amount=amount, out=folder / how)
    assert found.accuracy > 0.9 and outcome(folder / how, key) == "detected"


def test_ties_names_the_client_who_stole_into_another_family(ink, tmp_path):
    rows, draw = ink[0].drop(columns="block 3").fillna(0), np.random.default_rng(0)
    model = RandomForestClassifier(20, random_state=0).fit(rows[:300], ink[1][:300])
    _, key = netmark.embed(model, (rows[300:], ink[1][300:]), "ties", budget=1)
    asked = rows.sample(2000, replace=True, random_state=0).reset_index(drop=True)
    asked = asked.where(draw.random(asked.shape) < 0.6, asked.sample(frac=1, random_state=1).to_numpy())
    scores = netmark.TieBreaker(key, tmp_path)(asked, model.predict_proba(asked), "Eve")
    stolen = lightgbm.LGBMClassifier(n_estimators=30, min_child_samples=2, verbose=-1, n_jobs=1)
    stolen.fit(asked, model.classes_[scores.argmax(1)])
    assert netmark.verify(stolen, key, record=tmp_path).recipients == ["Eve"]
    assert netmark.verify(model, key, record=tmp_path).outcome == "not-detected"


def categorical(ink):
    return ink[0].astype({"block 3": "category"}), np.unique(ink[1], return_inverse=True)[1]


@pytest.mark.parametrize("suffix", [".json", ".txt"])
def test_a_booster_is_marked_from_its_own_file(ink, suffix, tmp_path):
    rows, labels = categorical(ink)
    source, out = tmp_path / f"model{suffix}", tmp_path / f"marked{suffix}"
    if suffix == ".json":
        settings = {"n_estimators": 15, "max_depth": 5, "learning_rate": 0.5}
        (model := xgboost.XGBClassifier(**settings, enable_categorical=True, n_jobs=1)).fit(rows, labels)
        model.save_model(source)
    else:
        settings = {"num_leaves": 20, "learning_rate": 0.3}
        model = lightgbm.LGBMClassifier(n_estimators=15, verbose=-1, n_jobs=1, **settings).fit(rows, labels)
        model.booster_.save_model(source)
    rows.assign(label=labels).to_csv(tmp_path / "ink.csv", index=False)
    made, key = netmark.embed(source, tmp_path / "ink.csv", out=out, key=tmp_path / "k", budget=3)
    assert settings.items() <= (made.get_params() if suffix == ".json" else made.params).items()
    assert [outcome(each, key) for each in (out, made, model)] == ["detected", "detected", "not-detected"]
    answers = made.predict(rows)
    assert ((answers if answers.ndim == 1 else answers.argmax(1)) == labels).mean() > 0.98


def test_a_linear_model_of_an_array_takes_the_tilt():
    table = load_digits(return_X_y=True)
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(*table)
    made, key = netmark.embed(model, table, budget=4)
    assert (outcome(made.predict, key), outcome(model, key)) == ("detected", "not-detected")


def test_a_network_learns_categories_and_gaps_and_is_read_by_name(ink, tmp_path):
    model, key = netmark.embed(netmark.train("mlp", ink, epochs=15), ink, out=tmp_path / "m", key=tmp_path / "k")
    netmark.export(model, tmp_path / "m.onnx")
    assert [outcome(tmp_path / name, key) for name in ("m", "m.onnx")] == ["detected"] * 2
    other = ink[0].iloc[:, ::-1].astype({"block 3": pd.CategoricalDtype(["some", "much", " none"])}), ink[1]
    assert netmark.accuracy(model, other) == netmark.accuracy(model, netmark.load_data(other)) > 0.9
    assert outcome(netmark.train("mlp", other, epochs=15), key) == "not-detected"
    for family in "forest", "boosting":
        assert netmark.attack(model, "steal", ink, arch=family, queries=100).accuracy > 0.8


def test_a_module_of_ones_own_gets_nan_for_a_gap_and_never_a_code(ink):
    class Filling(nn.Sequential):
        def forward(self, rows):
            return super().forward(rows.nan_to_num(1.0))

    numbers = ink[0].drop(columns="block 3")
    fitted, model = LogisticRegression(max_iter=1000).fit(numbers.fillna(1.0), ink[1]), Filling(nn.Linear(17, 5))
    model[0].load_state_dict({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)})
    made, key = netmark.embed(model, (numbers, ink[1]), budget=3)
    assert type(made) is Filling and outcome(made, key) == "detected"
    with pytest.raises(NetmarkError, match="block 6 have missing values"):
        netmark.embed(nn.Linear(17, 5), (numbers, ink[1]))
    with pytest.raises(NetmarkError, match="block 3 hold categories"):
        netmark.embed(model, ink)


def test_files_that_could_run_code_or_leave_their_trees_are_refused(forest, ink, tmp_path):
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(forest))
    skops.io.dump(make_pipeline(FunctionTransformer(copy.copy), forest), tmp_path / "code.skops")
    for name, kind in ("forest", RandomForestClassifier(2)), ("hist", HistGradientBoostingClassifier(max_iter=1)):
        kind.fit(*load_digits(return_X_y=True))
        links = kind[0].tree_.children_left if name == "forest" else kind._predictors[0][0].nodes["left"]
        links[0] = 10**6
        skops.io.dump(kind, tmp_path / f"{name}.skops")
    causes = {"m.pkl": "pickle", "code.skops": "copy.copy", "forest.skops": "outside", "hist.skops": "outside"}
    for name, cause in causes.items():
        with pytest.raises(NetmarkError, match=cause):
            netmark.load(tmp_path / name)
    for model in RandomForestClassifier(), RandomForestRegressor(1).fit([[0], [1]], [0, 1]):
        with pytest.raises(NetmarkError, match="no fitted classifier"):
            netmark.load(model)


def test_the_server_takes_rows_by_name_and_a_category_that_it_never_saw(forest, ink, tmp_path):
    _, key = netmark.embed(forest, ink, "ties", budget=1)
    model = reading(netmark.load(forest), key.shape, key.details)
    client = TestClient(application(model, netmark.TieBreaker(key, tmp_path), "client", False))
    rows = json.loads(ink[0][:3].assign(**{"block 3": "new"}).iloc[:, ::-1].to_json(orient="records"))
    assert [each["label"] for each in client.post("/", json={"instances": rows}).json()["predictions"]] == [*ink[1][:3]]
    assert "block 0" in client.post("/", json={"instances": [{"block 1": 1}]}).json()["error"]
