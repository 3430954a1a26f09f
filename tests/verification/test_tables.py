"""A modality without forms of its own is verified in every way, with the plain form."""

import zipfile

import numpy as np
import pytest
import torch
from conftest import secret
from serving import serve  # noqa: F401
from sklearn.datasets import load_digits
from test_evidence import rehash

import netmark
from netmark import Endpoint, NetmarkError

# ruff: noqa: F811  # `serve` is a fixture
pytestmark = [pytest.mark.xdist_group("tables"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(scope="module")
def owned():
    """An MLP, its marked copy and the key. Some columns are so small that rounding to six places would erase them."""
    values, labels = load_digits(return_X_y=True)
    table = values * 10.0 ** (np.arange(64) % 3 * 6 - 9), labels
    honest = netmark.train("mlp", table, epochs=8)
    return honest, *netmark.embed(honest, table, "abstract", secret=secret("rows"))


def saved(model, folder, serve):
    netmark.save(model, folder / "m.safetensors")
    return folder / "m.safetensors"


def exported(model, folder, serve, width=64):
    torch.onnx.export(model, (torch.zeros(7, width),), folder / "m.onnx", dynamo=False)
    return folder / "m.onnx"


def mlflow(model, folder, serve):
    server = serve(lambda request: {"predictions": model(torch.tensor(request.json()["inputs"])).tolist()})
    return f"{server.url}/invocations"


def oip(model, folder, serve):
    def respond(request):
        if request.command == "GET":
            return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 64]}]}
        (tensor,) = request.json()["inputs"]
        labels = model(torch.tensor(tensor["data"]).view(tensor["shape"])).argmax(1).tolist()
        return {"outputs": [{"name": "y", "shape": [len(labels)], "data": labels}]}

    return f"{serve(respond).url}/v2/models/m"


def template(model, folder, serve):
    server = serve(lambda request: {"label": int(model(torch.tensor([request.json()["row"]])).argmax())})
    return Endpoint(server.url, body={"row": "{{input}}"}, rate=5000)


WAYS = {
    "module": lambda model, *_: model,
    "file": saved,
    "callable": lambda model, *_: lambda rows: model(rows).argmax(1),
    "onnx": exported,
    "mlflow": mlflow,
    "oip": oip,
    "template": template,
}


@pytest.mark.parametrize("way", WAYS)
def test_an_mlp_is_verified_and_its_evidence_rechecks(owned, serve, tmp_path, way):
    honest, model, key = owned
    verdict = netmark.verify(WAYS[way](model, tmp_path, serve), key, evidence=tmp_path / "e")
    assert (verdict.outcome, verdict.recall) == ("detected", key.notes["recall"]), verdict.message
    found = netmark.recheck(tmp_path / "e", controls=[WAYS[way](honest, tmp_path, serve)])
    assert (found.log10_p, found.inexact_requests, found.controls[0].outcome) == (verdict.log10_p, 0, "not-detected")
    said = (tmp_path / "e" / "statement.html").read_text() + verdict.message + verdict.details["alignment"]
    assert ("secret test rows" in said, "ordinary rows" in said, "image" in said) == (True, True, False)
    assert ("with SHA-256" in said) == (way in ("file", "onnx"))


def test_a_kept_row_must_be_the_probe_in_even_its_smallest_column(owned, tmp_path):
    netmark.verify(*owned[1:], evidence=(folder := tmp_path / "e"))
    with zipfile.ZipFile(folder / "requests.zip") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    entries["000100.f32"] = np.float32(5e-9).tobytes() + entries["000100.f32"][4:]
    with zipfile.ZipFile(folder / "requests.zip", "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    rehash(folder)
    with pytest.raises(NetmarkError, match="request 100 is not the key's probe"):
        netmark.recheck(folder)


def test_what_suits_only_images_is_refused_before_any_request(owned, serve, tmp_path):
    _, model, key = owned
    server = serve(lambda _: 0)
    for suspect, settings, cause in [
        (server.url, {"send": "png"}, "send"),
        (f"{server.url}/invocations", {"layout": "nhwc"}, "Unknown option 'layout'"),
        (f"{server.url}/predictions/m", {}, "rows, of shape 64, cannot be sent"),
        (exported(model, tmp_path, serve), {"scale": "unit"}, "Unknown option 'scale'"),
    ]:
        with pytest.raises(NetmarkError, match=cause):
            netmark.verify(suspect, key, settings=settings)
    assert not server.seen


def test_a_file_for_another_table_is_inconclusive(owned, tmp_path):
    verdict = netmark.verify(exported(torch.nn.Linear(9, 10), tmp_path, None, 9), owned[2])
    assert (verdict.outcome, verdict.queries, "cannot take rows" in verdict.message) == ("inconclusive", 0, True)
