"""The Open Inference Protocol as Triton speaks it. The mock is written from its documentation, and is as strict."""

import base64
import json
import math

import numpy as np
import pytest
import torch
from serving import Answer, decoded, serve  # noqa: F401

import netmark
from netmark import Endpoint

# ruff: noqa: F811  # `serve` is a fixture
pytestmark = pytest.mark.xdist_group("abstract")

LENGTH = "Inference-Header-Content-Length"


def unpacked(raw, datatype):
    if datatype == "BYTES":
        size = int.from_bytes(raw[:4], "little")
        return [raw[4 : 4 + size], *unpacked(raw[4 + size :], datatype)] if raw else []
    return torch.frombuffer(bytearray(raw), dtype={"FP16": torch.half, "BF16": torch.bfloat16}[datatype]).tolist()


def triton(datatype, shape, output, logits_of):
    """`output` is the declared type and shape."""

    def respond(request):
        if request.command == "GET":
            outputs = [{"name": "y", "datatype": output[0], "shape": output[1]}]
            return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape}], "outputs": outputs}
        cut = int(request.headers.get(LENGTH, len(request.body)))
        sent, raw = json.loads(request.body[:cut]), request.body[cut:]
        (tensor,) = sent["inputs"]
        assert (tensor["name"], tensor["datatype"]) == ("x", datatype)
        assert all(side in (-1, given) for side, given in zip(shape, tensor["shape"], strict=True))
        assert tensor["parameters"]["binary_data_size"] == len(raw) if raw else datatype not in ("FP16", "BF16")
        data = unpacked(raw, datatype) if raw else tensor["data"]
        assert len(data) == math.prod(tensor["shape"])
        logits = logits_of(data).detach()
        told = {"name": "y", "datatype": output[0], "shape": [*logits.view(output[1]).shape]}
        if not sent.get("parameters", {}).get("binary_data_output"):
            assert output[0] != "FP16"
            return {"outputs": [told | {"data": logits.flatten().tolist()}]}
        raw = logits.numpy().astype(np.float16).tobytes()
        header = json.dumps({"outputs": [told | {"parameters": {"binary_data_size": len(raw)}}]}).encode()
        return Answer(header + raw, 200, [(LENGTH, len(header))])

    return respond


def grey(data):
    return torch.tensor(data).view(-1, 1, 28, 28)


@pytest.mark.parametrize(
    ("datatype", "shape", "output", "pixels"),
    [
        ("FP32", [3, 28, 28], ("FP32", [10]), lambda data: torch.tensor(data).view(1, 3, 28, 28).mean(1, True)),
        ("FP32", [28, 28, 1], ("FP32", [1, 10]), grey),
        ("FP32", [784], ("FP32", [10]), grey),
        ("FP32", [3, 28, 28], ("FP32", [3, 10]), grey),
        ("FP16", [-1, 1, 28, 28], ("FP16", [-1, 10]), grey),
        ("BF16", [-1, 1, 28, 28], ("FP32", [-1, 10]), grey),
        (
            "BYTES",
            [-1, 1],
            ("FP32", [-1, 10]),
            lambda data: torch.cat([decoded(base64.b64decode(x, None, True)) for x in data]),
        ),
        ("BYTES", [-1, 1], ("FP32", [-1, 10]), lambda data: torch.cat([*map(decoded, data)])),
        ("UINT8", [-1, -1], ("FP32", [-1, 10]), lambda data: decoded(bytes(data))),
    ],
    ids=["unbatched", "unbatched-nhwc", "flat", "threes", "fp16", "bf16", "base64", "raw-bytes", "dali"],
)
def test_each_declared_input_is_fed_as_it_wants(serve, marked, tmp_path, datatype, shape, output, pixels):
    model, key = marked("abstract")
    server = serve(triton(datatype, shape, output, lambda data: model(pixels(data))))
    fields = {"scale": "unit", "channels": "rgb"} if "F" in datatype else {}
    verdict = netmark.verify(Endpoint(f"{server.url}/v2/models/m", rate=5000, **fields), key, evidence=tmp_path / "e")
    assert (verdict.outcome, verdict.recall) == ("detected", 1), verdict.message
    assert netmark.recheck(tmp_path / "e").log10_p == verdict.log10_p


def test_a_binary_reply_that_is_cut_short_is_never_read(serve, marked):
    model, key = marked("abstract")
    whole = triton("FP16", [-1, 1, 28, 28], ("FP16", [-1, 10]), lambda data: model(grey(data)))
    server = serve(lambda r: whole(r) if r.command == "GET" else (answer := whole(r))._replace(body=answer.body[:-64]))
    verdict = netmark.verify(f"{server.url}/v2/models/m", key)
    assert (verdict.outcome, "binary tensors" in verdict.message) == ("inconclusive", True)
