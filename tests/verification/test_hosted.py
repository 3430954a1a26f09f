"""Hosted services. Mocks on 127.0.0.1, written from each vendor's documentation or client, stand in for them."""

import base64
import hashlib
import hmac
import json
import logging
import re

import pytest
from serving import Answer, decoded, serve, top  # noqa: F401

import netmark
from netmark import Endpoint, NetmarkError

# ruff: noqa: F811  # `serve` is a fixture
pytestmark = pytest.mark.xdist_group("abstract")

TOKEN, SECRET = "dummy-t0ken", "dummy-secret-t0ken"


@pytest.fixture(autouse=True)
def dummy_credentials(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "DUMMYKEYID")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
    monkeypatch.setenv("API", TOKEN)


@pytest.fixture
def model(marked):
    return marked("abstract")[0]


@pytest.fixture
def verify(marked, tmp_path):
    def verified(url, **fields):
        endpoint = Endpoint(url, **{"rate": 5000, "retries": 0} | fields)
        verdict = netmark.verify(endpoint, marked("abstract")[1], evidence=tmp_path / "e")
        assert netmark.recheck(tmp_path / "e").message == verdict.message
        assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"t0ken" in path.read_bytes()]
        return verdict

    return verified


def ranking(model, picture):
    scores, indices = model(decoded(picture))[0].softmax(0).topk(3)
    return [*zip(map(str, indices.tolist()), scores.tolist(), strict=True)][::-1]


def is_signed(request):
    """Signature Version 4."""
    scope = r"\d{8}/eu-west-1/sagemaker/aws4_request"
    pattern = f"AWS4-HMAC-SHA256 Credential=DUMMYKEYID/({scope}), SignedHeaders=(.+), Signature=(.+)"
    scope, names, signature = re.fullmatch(pattern, request.headers["Authorization"]).groups()
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    canonical = "\n".join(["POST", request.path, "", headers, names, hashlib.sha256(request.body).hexdigest()])
    text = ["AWS4-HMAC-SHA256", request.headers["X-Amz-Date"], scope, hashlib.sha256(canonical.encode()).hexdigest()]
    digest = f"AWS4{SECRET}".encode()
    for part in *scope.split("/"), "\n".join(text):
        digest = hmac.digest(digest, part.encode(), "sha256")
    return digest.hex() == signature and {"host", "x-amz-security-token"} <= {*names.split(";")}


def sagemaker(model, request):
    if not is_signed(request):
        return Answer({"message": "The signature does not match."}, 403)
    if (request.headers["Content-Type"], request.headers["Accept"]) != ("application/x-image", "application/json"):
        return Answer({"ErrorCode": "CLIENT_ERROR_FROM_MODEL", "OriginalStatusCode": 415}, 424)
    return model(decoded(request.body))[0].softmax(0).tolist()


def vertex(model, request):
    assert request.headers["Authorization"] == f"Bearer {TOKEN}"
    (instance,) = request.json()["instances"]
    names, scores = zip(*ranking(model, base64.b64decode(instance["content"])), strict=True)
    found = {"ids": ["81", "82", "83"], "displayNames": names, "confidences": scores}
    return {"predictions": [found], "deployedModelId": "5", "modelDisplayName": "digits"}


def custom_vision(model, request):
    assert (request.headers["Prediction-Key"], request.headers["Authorization"]) == (TOKEN, None)
    found = ranking(model, request.form()["imageData"])
    return {
        "id": "1",
        "predictions": [{"probability": score, "tagId": "a-b", "tagName": name} for name, score in found],
    }


def roboflow(model, request):
    assert request.path.endswith(f"?api_key={TOKEN}")
    assert request.headers["Content-Type"] == "application/x-www-form-urlencoded"
    found = [{"class": name, "confidence": score} for name, score in ranking(model, base64.b64decode(request.body))]
    return {"time": 0.1, "image": {"width": 28}, "predictions": found, "top": found[-1]["class"], "confidence": 0.9}


def roboflow_multi_label(model, request):
    found = {name: {"confidence": score} for name, score in ranking(model, base64.b64decode(request.body))}
    return {"time": 0.1, "predictions": found, "predicted_classes": []}


def container(model, request):
    assert request.headers["Content-Type"] == "image/jpeg"
    return top(model, decoded(request.body))


def mlflow_pictures(model, request):
    return {"predictions": [top(model, decoded(base64.b64decode(text))) for text in request.json()["inputs"]]}


@pytest.mark.parametrize(
    ("respond", "path", "fields"),
    [
        (sagemaker, "/endpoints/digits/invocations", {"protocol": "SageMaker", "region": "eu-west-1"}),
        (vertex, "/v1/projects/p/locations/europe-west4/endpoints/7:predict", {"token_env": "API"}),
        (custom_vision, "/customvision/v3.0/Prediction/p/classify/iterations/i/image/nostore", {"token_env": "API"}),
        (roboflow, "/digits/2?api_key=${API}", {"protocol": "roboflow"}),
        (roboflow_multi_label, "/digits/2", {"protocol": "roboflow"}),
        (container, "/invocations", {"send": "jpeg"}),
        (mlflow_pictures, "/invocations", {"send": "jpeg"}),
    ],
)
def test_each_service_shows_the_mark(serve, model, verify, caplog, respond, path, fields):
    caplog.set_level(logging.DEBUG, "botocore")
    server = serve(lambda request: respond(model, request))
    verdict = verify(server.url + path, **fields)
    assert (verdict.outcome, "t0ken" in caplog.text) == ("detected", False), verdict.message
    assert len(server.seen) == verdict.queries + (respond in (sagemaker, mlflow_pictures))  # one body was refused


@pytest.mark.parametrize(
    ("url", "protocol", "region"),
    [
        ("https://runtime.sagemaker.us-east-1.amazonaws.com/endpoints/m/invocations", "sagemaker", "us-east-1"),
        ("https://runtime.sagemaker.cn-north-1.amazonaws.com.cn/endpoints/m/invocations", "sagemaker", "cn-north-1"),
        ("https://runtime.sagemaker.us-east-1.amazonaws.com.h.example/endpoints/m/invocations", "mlflow", None),
        ("https://h.example/x.runtime.sagemaker.us-east-1.amazonaws.com/invocations", "mlflow", None),
        ("https://classify.roboflow.com/m/1", "roboflow", None),
        ("https://api.replicate.com/v1/predictions", "replicate", None),
        ("https://h.example/gradio_api/call/predict", "gradio", None),
        ("https://h.example/v1/embeddings", "openai", None),
        ("https://h.example/v2/models/embeddings", "oip", None),
    ],
)
def test_the_url_tells_the_service(url, protocol, region):
    assert (Endpoint(url).spoken, Endpoint(url).signing_region) == (protocol, region)  # nothing is sent


def test_sagemaker_takes_credentials_from_the_environment_alone(serve, model, verify, monkeypatch):
    server = serve(lambda request: sagemaker(model, request))
    with pytest.raises(NetmarkError, match="region="):
        verify(server.url, protocol="sagemaker")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(NetmarkError, match="needs the environment variable AWS_SECRET_ACCESS_KEY"):
        verify(server.url, protocol="sagemaker", region="eu-west-1")
    assert not server.seen
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    assert "AWS_ACCESS_KEY_ID" in verify(server.url, protocol="sagemaker", region="eu-west-1").message


def replicate(model, elsewhere="", name="p{}", end="succeeded"):
    """Every tenth prediction is not ready at once."""
    pictures = {}

    def respond(request):
        assert request.headers["Authorization"] == f"Bearer {TOKEN}"
        if request.command == "POST":
            sent, job = request.json(), name.format(len(pictures))
            assert (sent["version"], request.headers["Prefer"]) == ("5c7d", "wait=30")
            pictures[job] = base64.b64decode(sent["input"]["image"].removeprefix("data:image/png;base64,"))
            if len(pictures) % 10 == 1:
                return Answer({"id": job, "status": "starting", "output": None, "urls": {"get": elsewhere}}, 201)
        else:
            job = request.path.removeprefix("/v1/predictions/")
        return {"id": job, "status": end, "error": None, "output": dict(ranking(model, pictures[job]))}

    return respond


REPLICATE = {"protocol": "replicate", "model": "5c7d", "token_env": "API"}


def test_replicate_is_polled_on_its_own_host_whatever_the_reply_says(serve, model, verify):
    other = serve(lambda _: 0)
    server = serve(replicate(model, f"{other.url}/v1/predictions/p"))
    verdict = verify(f"{server.url}/v1/predictions", budget=169, **REPLICATE)
    assert (verdict.recall, len(server.seen), other.seen) == (1, 169 + 17, [])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"name": "../account"}, "no usable id"), ({"end": "failed"}, "'failed'"), ({"end": "processing"}, "patience")],
)
def test_a_prediction_that_does_not_succeed_is_never_a_miss(serve, model, verify, changes, cause):
    server = serve(replicate(model, **changes))
    verdict = verify(f"{server.url}/v1/predictions", patience=0.2, **REPLICATE)
    assert (verdict.outcome, cause in verdict.message) == ("inconclusive", True)


@pytest.mark.parametrize("end", ["complete", "error"])
def test_gradio_gets_an_upload_and_answers_in_events(serve, model, verify, end):
    uploads = []

    def respond(request):
        if request.path == "/gradio_api/upload":
            uploads.append(request.form()["files"])
            return [f"/cache/{len(uploads) - 1}"]
        if request.path == "/gradio_api/call/predict":
            (file,) = request.json()["data"]
            assert file["meta"] == {"_type": "gradio.FileData"}
            return {"event_id": file["path"].removeprefix("/cache/")}
        found = ranking(model, uploads[int(request.path.removeprefix("/gradio_api/call/predict/"))])
        label = {"label": found[-1][0], "confidences": [{"label": name, "confidence": score} for name, score in found]}
        return f"event: heartbeat\ndata: null\n\nevent: {end}\ndata: {json.dumps([label])}\n\n".encode()

    verdict = verify(f"{serve(respond).url}/gradio_api/call/predict")
    assert verdict.recall == 1 if end == "complete" else "reported an error" in verdict.message
