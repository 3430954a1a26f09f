"""Reading tables, and making new rows from them."""

import hashlib

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import netmark
from netmark import NetmarkError
from netmark.core.errors import KeyRejected
from netmark.core.key import Key
from netmark.modalities.tabular.modality import MODALITY
from netmark.models.pairing import load_pair

pytestmark = pytest.mark.quick


def pets(seed=0, count=40):
    draw = np.random.default_rng(seed)
    columns = {
        "mass": (draw.random(count) * 3000).round(2),
        "age": draw.integers(0, 20, count),
        "tail": np.where(draw.random(count) < 0.2, np.nan, draw.integers(0, 90, count) / 10),
        "coat": draw.choice(["long, wavy", "short", "?", None], count),
        "tame": draw.random(count) < 0.5,
    }
    return pd.DataFrame(columns).assign(label=np.resize(["cat", "dog"], count))


SAVERS = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "b.csv": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", index=False, na_rep="NA", encoding="utf-16"),
    "c.tsv": lambda frame, path: frame.assign(mass=frame.mass.map("{:,.2f}".format)).to_csv(path, sep="\t"),
    "d.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "f.jsonl": lambda frame, path: frame.astype({"mass": str}).to_json(path, orient="records", lines=True),
    "e.parquet": lambda frame, path: frame.set_index(frame.index * 3 % 41).to_parquet(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_reads_as_its_data_frame_does(name, tmp_path):
    SAVERS[name](pets(), tmp_path / name)
    found, clean = netmark.load_data(tmp_path / name), netmark.load_data(pets())
    assert (found.train.digest, found.details, found.classes) == (clean.train.digest, clean.details, ("cat", "dog"))


@pytest.mark.parametrize("seed", range(5))
def test_rows_go_out_as_they_came_in(seed):
    frame = pets(seed).drop(columns="label").assign(size=pd.Categorical(np.resize([9, 2], 40), [9, 5, 2], True))
    data = netmark.load_data((frame, np.arange(40) % 2))
    rows = MODALITY.internal(frame, data.shape, data.details)
    assert rows.isfinite().all()
    pd.testing.assert_frame_equal(MODALITY.external(rows, data.details), frame)
    records = frame.iloc[:, ::-1].astype(object).where(frame.notna(), None).to_dict("records")
    for given in records, [[row[name] for name in frame] for row in records]:
        assert torch.equal(MODALITY.internal(given, data.shape, data.details), rows)


def test_columns_are_matched_to_the_models_by_name(tmp_path):
    frame = pets()
    model = LogisticRegression().fit(frame[["age", "mass"]], frame.label)
    frame.rename(columns={"mass": "Mass ", "label": "species"})[["species", "Mass ", "age"]].to_csv(tmp_path / "t.csv")
    assert load_pair(model, tmp_path / "t.csv")[1].train.digest == load_pair(model, frame)[1].train.digest
    with pytest.raises(NetmarkError, match="lacks the model's columns age"):
        load_pair(model, frame.drop(columns="age"))


@pytest.mark.parametrize(
    ("cell", "cause"), [("1,234", "Line 2 .*decimal mark"), ("inf", "Line 2 .*under 1e30"), ("7 kg", "holds numbers")]
)
def test_a_doubtful_number_is_named(cell, cause, tmp_path):
    lines = ["a;b;label", f"{cell};1;x", *(f"{n};{n % 3};{'xy'[n % 2]}" for n in range(20))]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    with pytest.raises(NetmarkError, match=cause):
        netmark.load_data(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("header", "row", "is_table"),
    [
        ("id,age,mass,coat,label", "{0},{0}1,{0}.5,short,a", True),
        ("name,age,mass,coat,class", "Mr A. Smith the {0}th,{0}1,{0}.5,short,a", True),
        ("x,y2,label", "{0},{0}.5,a", True),
        ("text,stars,votes,year,label", "fine {0},3,{0},1999,a", False),
        ("body,label", "where is my card number {0},a", False),
        ("photo,age,mass,label", "{0}.jpg,{0},3,a", False),
        ("clip,label", "{0}.wav,a", False),
        ("id,cat,dog,fox", "{0},0,1,0", False),
    ],
)
def test_a_table_is_told_from_sentences_and_lists_of_files(header, row, is_table, tmp_path):
    (tmp_path / "t.csv").write_text("\n".join([header, *map(row.format, range(20))]))
    assert MODALITY.recognises(tmp_path / "t.csv") == is_table


def test_new_rows_take_whole_values_and_blends_are_the_same_on_any_machine():
    first = (torch.arange(1600.0).view(200, 8) * 37 % 101) / 8
    second = -1 - first
    blends = MODALITY.blended(first, second, torch.full((200,), 64))
    assert ((blends == first) | (blends == second)).all() and 0.2 < (blends == first).float().mean() < 0.3
    assert hashlib.sha256(blends.numpy().tobytes()).hexdigest()[:12] == "4bd95901f2e9"
    assert torch.equal(MODALITY.blended(first, second, torch.full((200,), 256)), first)
    for changed in MODALITY.varied(first), MODALITY.cropped(first):
        assert all(map(torch.all, map(torch.isin, changed.T, first.T))) and (changed != first).float().mean() > 0.5


def test_a_key_that_does_not_describe_its_columns_still_averages_its_blends():
    key, rows = Key("spread", {}, ("a", "b"), (2,)), torch.tensor([[0.0, 4.0]])
    assert key.modality.blended(rows, 3 * rows, torch.tensor([128])).tolist() == [[0, 8]]
    assert key.describing({"columns": [{}, {}]}).modality is MODALITY


@pytest.mark.parametrize("columns", [[{}], [{"name": "a"}, {"name": "a"}], [{"kind": "code"}, {}], "ab"])
def test_a_key_with_unsound_columns_is_rejected(columns):
    with pytest.raises(KeyRejected):
        Key("spread", {}, ("a", "b"), (2,)).describing({"columns": columns}).check()
