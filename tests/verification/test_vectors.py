"""Suspects that answer with embeddings."""

import base64
import io
import json
from types import SimpleNamespace
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, save
from serving import decoded, serve  # noqa: F401

from netmark import Endpoint
from netmark.core.errors import Inconclusive
from netmark.schemes.common.keys import ordinary
from netmark.verification.evidence.folder import RecordingOracle, ReplayOracle
from netmark.verification.suspects import opened
from netmark.verification.suspects.replies import answers_of
from netmark.verification.suspects.vectors import chosen

# ruff: noqa: F811  # `serve` is a fixture
pytestmark = pytest.mark.xdist_group("abstract")


@pytest.fixture
def key(marked):
    return marked("abstract")[1]


def vectors_from(suspect, key):
    """Of five inputs, once the record has given the same again."""
    inputs, archive, replies = ordinary(key).inputs[:5], io.BytesIO(), io.BytesIO()
    with opened(suspect, key) as oracle, ZipFile(archive, "w") as requests:
        recording = RecordingOracle(oracle, key, requests, replies)
        recording.wants_vectors, form = True, oracle.candidates[0][0]
        live = [answer.vector for reply in recording.ask(inputs, form) for answer in reply.answers]
    record = SimpleNamespace(
        suspect="", names=None, candidates=[], format=2, rounds=recording.rounds, endpoint=oracle.remote
    )
    replay = ReplayOracle(record, key, ZipFile(archive), io.BytesIO(replies.getvalue()))
    replay.wants_vectors = True
    np.testing.assert_equal([answer.vector for reply in replay.ask(inputs, form) for answer in reply.answers], live)
    return live


def column_means(key):
    """The embedding of a model whose tokens are an image's lines."""
    return (ordinary(key).inputs[:5, 0] / 255).mean(1).numpy()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, 0].mean(1),
        lambda x: x[:, 0],
        lambda x: x[:, 0].mean(1).tolist(),
        lambda x: [{"embedding": row} for row in x[:, 0].mean(1).tolist()],
        lambda x: {"last_hidden_state": 2 * x[:, 0], "pooler_output": x[:, 0].mean(1)},
    ],
)
def test_a_function_gives_its_rows(key, function):
    np.testing.assert_allclose(vectors_from(function, key), column_means(key), atol=1e-6)


@pytest.mark.parametrize("function", [lambda x: x.flatten(1).argmax(1), lambda x: x.flatten(1).topk(3)])
def test_labels_have_no_vector(key, function):
    assert vectors_from(function, key) == [None] * 5


def test_an_onnx_file_gives_the_mean_of_its_tokens(key, tmp_path):
    nodes = [
        helper.make_node("Constant", [], ["axes"], value_ints=[1]),
        helper.make_node("Squeeze", ["x", "axes"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, 1, 28, 28])
    graph = helper.make_graph(nodes, "g", [x], [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), tmp_path / "m.onnx")
    np.testing.assert_allclose(vectors_from(tmp_path / "m.onnx", key), column_means(key), atol=1e-6)


def test_padding_is_left_out_of_the_mean():
    tokens, mask = np.arange(12.0).reshape(2, 3, 2), np.array([[1, 1, 0], [1, 0, 0]])
    assert chosen({"last_hidden_state": tokens}, 2, mask).tolist() == [[1, 2], [6, 7]]


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_an_embeddings_api_may_answer_in_any_order(serve, key, encoding):
    def respond(request):
        sent = request.json()
        assert (sent["model"], sent["encoding_format"]) == ("small", encoding)
        pictures = [base64.b64decode(url.removeprefix("data:image/png;base64,")) for url in sent["input"]]
        rows = torch.cat([*map(decoded, pictures)])[:, 0].mean(1).numpy()
        rows = rows.tolist() if encoding == "float" else [base64.b64encode(row.tobytes()).decode() for row in rows]
        return {"object": "list", "data": [{"index": n, "embedding": row} for n, row in enumerate(rows)][::-1]}

    endpoint = Endpoint(serve(respond).url + "/v1/embeddings", model="small", fields={"encoding_format": encoding})
    np.testing.assert_allclose(vectors_from(endpoint, key), column_means(key), atol=1e-6)


@pytest.mark.parametrize(
    ("reply", "vectors"),
    [
        ([[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        ([[[1, 2], [3, 4]]], [[2, 3]]),
        ([[[[1, 2], [3, 4]]], [[[5, 6]]]], [[2, 3], [5, 6]]),
        ({"model": "m", "embeddings": [[1, 2], [3, 4]]}, [[1, 2], [3, 4]]),
        ({"outputs": {"last_hidden_state": [[[0, 0]]], "pooler_output": [[1, 2]]}}, [[1, 2]]),
        ({"outputs": [{"name": "y", "shape": [1, 2, 2], "data": [1.0, 2.0, 3.0, 4.0]}]}, [[2, 3]]),
        ({"predictions": [{"classes": 1, "probabilities": [0.25, 0.75]}]}, [[0.25, 0.75]]),
        ({"classes": [7, 2], "scores": [0.75, 0.25]}, [None]),
        ({"classes": [7, 2]}, [None]),
        ([{"label": "a", "score": 0.75}, {"label": "b", "score": 0.25}], [None]),
        ({"predictions": [3, 4]}, [None, None]),
    ],
)
def test_replies_of_many_shapes(reply, vectors):
    answers = answers_of(json.dumps(reply), len(vectors), vectors=True)
    assert [None if answer.vector is None else answer.vector.tolist() for answer in answers] == vectors


@pytest.mark.parametrize("places", [[0, 0], [1, 2], [0]])
def test_an_embedding_is_never_given_to_the_wrong_input(places):
    with pytest.raises(Inconclusive, match="no embedding for each input"):
        answers_of(json.dumps({"data": [{"index": place, "embedding": [1, 2]} for place in places]}), 2)
