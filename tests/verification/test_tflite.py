"""Suspects in TFLite files, which are written here from the format's schema."""

import zipfile

import flatbuffers
import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from conftest import secret
from torch import nn

import netmark
from netmark import NetmarkError
from netmark.training import seeded
from netmark.verification.suspects import opened

pytestmark = pytest.mark.xdist_group("tflite")

OPERATORS = schema.BuiltinOperator


@pytest.fixture(scope="module")
def owned(digits):
    with seeded(0):
        honest = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
        optimiser = torch.optim.Adam(honest.parameters(), 3e-3)
        for rows in torch.randint(len(digits.train), (200, 64)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(honest(digits.train.inputs[rows] / 255), digits.train.labels[rows]).backward()
            optimiser.step()
    return honest, *netmark.embed(honest, digits, "abstract", secret=secret("tflite"))


def made(kind, **fields):
    vars(table := kind()).update(fields)
    return table


def write(model, path, batch=1, quantised=False, order=slice(None)):
    """It takes NHWC in [-1, 1]. Quantised, its input and output are int8."""
    first, first_bias, second, second_bias = (each.detach().numpy() for each in model.parameters())
    tensors, buffers, codes, operators = [], [schema.BufferT()], [], []

    def tensor(shape, scale=None, values=None):
        fields = {"name": f"t{len(tensors)}", "shape": [*map(abs, shape)], "shapeSignature": [*shape]}
        if scale:
            steps = made(schema.QuantizationParametersT, scale=[scale], zeroPoint=[-1])
            fields |= {"type": schema.TensorType.INT8, "quantization": steps}
        if values is not None:
            fields["buffer"] = len(buffers)
            buffers.append(made(schema.BufferT, data=np.frombuffer(values.astype("<f4").tobytes(), np.uint8)))
        tensors.append(made(schema.TensorT, **fields))
        return len(tensors) - 1

    def step(code, source, target, *weights):
        codes.append(made(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=code))
        inputs = [source, *(tensor(each.shape, values=each) for each in weights)]
        operators.append(made(schema.OperatorT, opcodeIndex=len(codes) - 1, inputs=inputs, outputs=[target]))
        return target

    x = tensor([batch, 28, 28, 1], quantised and 1 / 127)
    x = step(OPERATORS.DEQUANTIZE, x, tensor([batch, 28, 28, 1])) if quantised else x
    x = step(OPERATORS.FULLY_CONNECTED, x, tensor([batch, 64]), first / 2, first_bias + first.sum(1) / 2)
    x = step(OPERATORS.RELU, x, tensor([batch, 64]))
    x = step(OPERATORS.FULLY_CONNECTED, x, tensor([batch, 10]), second[order], second_bias[order])
    x = step(OPERATORS.QUANTIZE, x, tensor([batch, 10], 0.3)) if quantised else x
    graph = made(schema.SubGraphT, tensors=tensors, inputs=[0], outputs=[x], operators=operators)
    builder = flatbuffers.Builder()
    whole = made(schema.ModelT, version=3, operatorCodes=codes, subgraphs=[graph], buffers=buffers)
    builder.Finish(whole.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


@pytest.mark.parametrize(("batch", "quantised"), [(1, False), (-1, False), (1, True)])
def test_a_marked_file_is_detected_and_its_parent_is_not(owned, tmp_path, batch, quantised):
    honest, model, key = owned
    verdict = netmark.verify(write(model, tmp_path / "m.TFLite", batch, quantised), key, evidence=tmp_path / "e")
    assert (verdict.outcome, "NHWC tensors in [-1, 1]" in verdict.details["alignment"]) == ("detected", True)
    assert netmark.recheck(tmp_path / "e").log10_p == verdict.log10_p
    assert netmark.verify(write(honest, tmp_path / "h.tflite", batch, quantised), key).outcome == "not-detected"


def test_no_scale_is_tried_that_a_quantised_input_would_clip(owned, tmp_path):
    with opened(write(owned[1], tmp_path / "m.tflite", quantised=True), owned[2]) as oracle:
        assert {form.scale for group in oracle.candidates for form in group} == {"unit", "signed"}


def test_the_labels_that_are_packed_with_it_name_its_outputs(owned, tmp_path):
    path = write(owned[1], tmp_path / "m.tflite", order=slice(None, None, -1))
    assert "were matched" in netmark.verify(path, owned[2]).details["alignment"]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "\r\n".join("9876543210") + "\r\n")
    assert "labels match the key's" in netmark.verify(path, owned[2]).details["alignment"]


def test_a_file_that_is_cut_short_gets_one_clear_message(owned, tmp_path):
    path = write(owned[1], tmp_path / "m.tflite")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(NetmarkError, match="is damaged, is not TFLite"):
        netmark.verify(path, owned[2])
