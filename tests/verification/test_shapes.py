"""Texts, tables and sounds behind HTTP. Each mock is written from its server's documentation."""

import csv
import io
import json
import wave
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import secret
from serving import serve  # noqa: F401
from sklearn.datasets import load_digits

import netmark
from netmark import Endpoint, NetmarkError
from netmark.core.samples import floats
from netmark.schemes.tiebreaking.server import _instances

# ruff: noqa: F811  # `serve` is a fixture
pytestmark = pytest.mark.xdist_group("shapes")

SAGEMAKER = {"protocol": "sagemaker", "region": "eu-west-1"}
VERTEX = "/v1/projects/p/locations/l/endpoints/1:predict"


@pytest.fixture
def detected(serve, tmp_path, monkeypatch):
    """The requests that showed the mark, once their evidence has rechecked."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN":
        monkeypatch.setenv(name, "dummy-credential")

    def check(owned, respond, path, fields):
        labels, key = owned
        server = serve(lambda request: respond(labels, request))
        verdict = netmark.verify(Endpoint(server.url + path, rate=5000, **fields), key, evidence=tmp_path / "e")
        assert (verdict.outcome, verdict.recall) == ("detected", key.notes["recall"]), verdict.message
        assert netmark.recheck(tmp_path / "e").log10_p == verdict.log10_p
        return [body for _, _, body, _ in server.seen if body]

    return check


def owning(arch, data, **settings):
    """From inputs as users hold them to the marked model's labels, and its key."""
    honest = netmark.train(arch, data, **settings)
    model, key = netmark.embed(honest, data, "abstract", secret=secret(arch), size=30, budget=10)

    def labels(given):
        stored = key.modality.internal(given, key.shape, key.details)
        return [key.classes[index] for index in model(floats(stored)).argmax(1).tolist()]

    return labels, key


def answered(labels):
    return {"outputs": [{"name": "label", "datatype": "BYTES", "shape": [len(labels), 1], "data": labels}]}


def declaring(*inputs):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape} for name, datatype, shape in inputs]}


# Text


@pytest.fixture(scope="module")
def texts():
    """Lines of three of Python's own modules."""
    sources = {module.__name__: Path(module.__file__).read_text("utf-8") for module in (csv, wave, json.decoder)}
    lines = {line.strip(): name for name, text in sources.items() for line in text.splitlines() if len(line) > 30}
    return owning("tfidf", ([*lines], [*lines.values()]))


def strings(given):
    assert isinstance(given, list) and {*map(type, given)} == {str}
    return given


def hugging_face(labels, request):
    return [
        [{"label": "none", "score": 0.1}, {"label": top, "score": 0.9}]
        for top in labels(strings(request.json()["inputs"]))
    ]


def hugging_face_flattening(labels, request):
    """It answers a batch with one list of all the top labels, which looks like one input's ranking."""
    given = request.json()["inputs"]
    return [[{"label": top, "score": 0.9} for top in labels([given] if isinstance(given, str) else given)]]


def mlflow_text_column(labels, request):
    return {"predictions": labels(pd.DataFrame(**request.json()["dataframe_split"])["review"].tolist())}


def oip_strings(labels, request):
    if request.command == "GET":
        return declaring(("TEXT", "BYTES", [-1, 1]))
    (tensor,) = request.json()["inputs"]
    assert (tensor["name"], tensor["shape"]) == ("TEXT", [len(tensor["data"]), 1])
    return answered(labels(strings(tensor["data"])))


def in_instances(labels, request):
    return {"predictions": labels(strings(request.json()["instances"]))}


def keras_strings(labels, request):
    return {"predictions": labels([text for (text,) in request.json()["instances"]])}


@pytest.mark.parametrize(
    ("respond", "path", "fields", "batched"),
    [
        (hugging_face, "/", {"protocol": "hugging-face"}, True),
        (hugging_face_flattening, "/", {"protocol": "hugging-face"}, False),
        (lambda labels, r: {"predictions": labels(strings(r.json()["inputs"]))}, "/invocations", {}, True),
        (mlflow_text_column, "/invocations", {"input": "review"}, True),
        (oip_strings, "/v2/models/m", {}, True),
        (in_instances, "/v1/models/m:predict", {}, True),
        (keras_strings, "/v1/models/m:predict", {}, True),
        (in_instances, "/", SAGEMAKER, True),
        (lambda labels, r: {labels([r.body.decode()])[0]: 0.9}, "/predictions/m", {}, False),
        (lambda labels, r: labels([r.form()["q"].decode()]), "/", {"field": "q"}, False),
        (lambda labels, r: labels([r.json()["q"]]), "/", {"body": {"q": "{{text}}"}}, False),
    ],
)
def test_texts_go_as_strings(texts, detected, respond, path, fields, batched):
    requests = detected(texts, respond, path, fields)
    assert (len(requests) < 10) == batched
    assert max(map(len, requests)) < 5000  # nothing is padded


def test_a_server_that_takes_tokens_is_sent_nothing(texts, serve):
    server = serve(lambda _: declaring(("input_ids", "INT64", [-1, -1])))
    with pytest.raises(NetmarkError, match=r"texts.* cannot be sent"):
        netmark.verify(f"{server.url}/v2/models/m", texts[1])
    assert len(server.seen) == 1


# Tables


@pytest.fixture(scope="module")
def table():
    """UCI's digits, with a category, a column with gaps, and one of tenths."""
    values, labels = load_digits(return_X_y=True)
    frame = pd.DataFrame(values[:, 18:46].astype(int)).add_prefix("ink ")
    frame["ink 0"] = np.where(frame["ink 0"] > 7, "dark", "pale")
    frame["ink 1"] = frame["ink 1"].where(frame.index % 3 > 0)
    frame["ink 2"] /= 10
    return owning("mlp", (frame, labels), epochs=8)


def strictly(request):
    """JSON has no NaN."""
    return json.loads(request.body, parse_constant=lambda word: 1 / 0)


def mlflow_frame(labels, request):
    sent = strictly(request)["dataframe_split"]
    assert all(
        row[0] in ("dark", "pale") and row[2] == round(row[2], 1) and type(row[3]) is int for row in sent["data"]
    )
    return {"predictions": labels(pd.DataFrame(**sent))}


def oip_columns(labels, request):
    types = ["BYTES", "FP32", "FP64", *["INT64"] * 25]
    if request.command == "GET":
        return declaring(*[(f"ink {n}", datatype, [-1]) for n, datatype in enumerate(types)][::-1])
    tensors = strictly(request)["inputs"]
    assert [(each["datatype"], len(each["shape"])) for each in tensors] == [(each, 1) for each in types[::-1]]
    return answered(labels(pd.DataFrame({each["name"]: each["data"] for each in tensors})))


def sagemaker_csv(labels, request):
    assert request.headers["Content-Type"] == "text/csv"
    frame = pd.read_csv(io.BytesIO(request.body), header=None).add_prefix("ink ")
    return {"predictions": [{"score": 0.9, "predicted_label": top} for top in labels(frame)]}


def vertex_automl(labels, request):
    rows = request.json()["instances"]
    assert all(cell is None or isinstance(cell, str) for row in rows for cell in row.values())
    frame = pd.DataFrame(rows).astype({f"ink {n}": float for n in range(1, 28)})
    return {"predictions": [{"classes": ["none", top], "scores": [0.1, 0.9]} for top in labels(frame)]}


@pytest.mark.parametrize(
    ("respond", "path", "fields"),
    [
        (mlflow_frame, "/invocations", {}),
        (oip_columns, "/v2/models/m", {}),
        (lambda labels, r: {"predictions": labels(pd.DataFrame(r.json()["instances"]))}, "/v1/models/m:predict", {}),
        (sagemaker_csv, "/", SAGEMAKER),
        (vertex_automl, VERTEX, {}),
        (lambda labels, r: labels(pd.DataFrame(strictly(r)["rows"])), "/", {"body": {"rows": "{{records}}"}}),
    ],
)
def test_rows_go_with_their_names_categories_and_gaps(table, detected, respond, path, fields):
    requests = b"".join(detected(table, respond, path, fields))
    assert (b"null" in requests or b",," in requests, b"pale" in requests) == (True, True)


@pytest.mark.parametrize("kind", ["texts", "table"])
def test_netmarks_own_server_reads_what_is_sent(request, detected, kind):
    owned = request.getfixturevalue(kind)

    def respond(labels, request):
        return {"predictions": [{"label": top} for top in labels(_instances(request.body, owned[1]))]}

    assert len(detected(owned, respond, "/", {"protocol": "netmark"})) < 10


# Sound


@pytest.fixture(scope="module")
def sounds():
    """Three chords in noise."""
    random, labels = np.random.default_rng(0), np.arange(240) % 3
    phases = np.arange(4000) * (0.2 + 0.3 * labels[:, None]) + random.uniform(0, 7, (240, 1))
    clips = 0.3 * np.sin(phases) + 0.05 * random.standard_normal(phases.shape)
    return owning("mel-cnn", (torch.tensor(clips[:, None]).float(), labels), epochs=5)


@pytest.mark.parametrize(("path", "fields"), [("/", {"protocol": "hugging-face"}), ("/predictions/m", {})])
def test_sound_goes_as_a_file(sounds, detected, path, fields):
    def respond(labels, request):
        assert request.headers["Content-Type"] == "audio/wav"
        return [{"label": labels([request.body])[0], "score": 0.9}]

    assert all(body.startswith(b"RIFF") for body in detected(sounds, respond, path, fields))
