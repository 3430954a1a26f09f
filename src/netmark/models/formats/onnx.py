"""Writing a model as ONNX."""

import copy
import io
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.core import files, progress
from netmark.core.errors import NetmarkError, first_line
from netmark.models.adapter import answering
from netmark.models.base import spec_of, weights_of
from netmark.models.building import is_own
from netmark.models.description import undescribed
from netmark.models.formats import ArchLike, ModelLike, as_given
from netmark.models.libraries import imported
from netmark.models.views import shipped
from netmark.models.wrapping import Wrapped

_Axes = dict[str, dict[int, str]]
"""For each input, the names of its free axes."""

_MOST_BYTES = 2**31
_TOLERANCE = 1e-3
"""Of the largest logit, or of 1 if that is more."""


def export(model: ModelLike, out: files.PathLike, arch: ArchLike | None = None) -> None:
    """Write a model as one ONNX file, with its normalisation and class names.

    The file takes float batches of any size: images as `pixels` (NCHW in [0, 1]), and anything else as `inputs`. Its
    output `logits` is the model's own, so it holds probabilities, or one value for each input, if the model's does.
    The metadata entry `netmark` holds the class names.

    Args:
        model: A module, or anything that `load` takes.
        out: The file to write. Its name ends in `.onnx`.
        arch: The architecture of a bare checkpoint, as for `load`.

    Returns:
        Nothing.

    Raises:
        NetmarkError: If the `onnx` extra is not installed, the model's input is not described, its weights exceed
            2 GiB, or ONNX Runtime does not agree with it. Nothing is then written.

    Examples:
        >>> netmark.export(marked, "marked.onnx")
        >>> netmark.verify("marked.onnx", key).outcome
        'detected'
    """
    if files.check_target(out).suffix.lower() != ".onnx":
        raise NetmarkError(f"The name of an ONNX file ends in .onnx, and {out} does not. Change it.")
    files.check_apart(out, model=model)
    imported("onnx"), imported("onnxruntime", "onnx")
    module = answering(copy.deepcopy(shipped(weights_of(as_given(model, arch)))).cpu().eval())
    if (spec := spec_of(module)) is None:
        raise undescribed(arch if isinstance(arch, str) and is_own(arch) else "")
    if sum(tensor.nbytes for tensor in module.state_dict().values()) >= _MOST_BYTES:
        raise NetmarkError("The model's weights exceed 2 GiB, the most that one ONNX file holds. Use a smaller model.")
    progress.note("Exporting to ONNX")
    if (graph := module.as_onnx() if isinstance(module, Wrapped) else None) is None:
        name, (channels, *sides) = "pixels" if len(spec.shape) == 3 else "inputs", spec.shape
        coarse = torch.rand(6, channels, *[7] * len(sides), generator=torch.Generator().manual_seed(0))
        smooth = F.interpolate(coarse, sides, mode="bilinear" if sides[1:] else "linear") if sides else coarse
        graph = graph_of(module, [{name: part} for part in smooth.split([2, 1, 3])])
    files.write(out, graph.SerializeToString())


def graph_of(module: nn.Module, batches: list[dict[str, Tensor]], metadata: Mapping[str, Any] | None = None) -> Any:
    """Exported on the first batch of arguments, and checked on the others. The axes that differ among them are free."""
    (example, *trials), spec = batches, spec_of(module)
    free = {
        name: {
            axis: "length" if axis else "batch"
            for axis, side in enumerate(part.shape)
            if any(trial[name].shape[axis] != side for trial in trials)
        }
        for name, part in example.items()
    }
    entry = {"classes": spec.classes if spec else (), **(metadata or {})}
    # Tracing takes a fraction of the time, but can fix the batch size or lack an operator.
    for exporter in (_traced, _captured):
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                module(*example.values())  # an adapter that finds nothing to do stays out of the graph
                graph = exporter(module, (*example.values(),), free)
                imported("onnx").helper.set_model_props(graph, {"netmark": json.dumps(entry)})
                _compare(graph.SerializeToString(), module, trials)
        except Exception as error:  # the exporters and the runtime share no base class
            cause = first_line(error)
        else:
            return graph
    raise NetmarkError(
        f"The model cannot be exported to ONNX ({cause}). Nothing was written. "
        "Its forward pass must use only tensor operations, with no branch on their values."
    )


def _traced(module: nn.Module, example: tuple[Tensor, ...], free: _Axes) -> Any:
    buffer: Any = io.BytesIO()
    names: dict[str, Any] = {"input_names": [*free], "output_names": ["logits"]}
    torch.onnx.export(module, example, buffer, dynamic_axes=free | {"logits": {0: "batch"}}, dynamo=False, **names)
    return imported("onnx").load_from_string(buffer.getvalue())


class _Outermost(nn.Module):
    """torch 2.11 needs the outermost `forward` to be a plain method."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, False

    def forward(self, arguments: tuple[Tensor, ...]) -> Tensor:
        return self.module(*arguments)


def _captured(module: nn.Module, example: tuple[Tensor, ...], free: _Axes) -> Any:
    names: dict[str, Any] = {"input_names": [*free], "output_names": ["logits"], "dynamic_shapes": ((*free.values(),),)}
    program: Any = torch.onnx.export(_Outermost(module), (example,), verbose=False, **names)
    graph = program.model_proto
    for node in graph.graph.node:  # these hold stack traces, with the owner's paths and source lines
        del node.metadata_props[:]
    return graph


def session_of(model: Path | bytes) -> Any:
    runtime = imported("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _compare(content: bytes, module: nn.Module, batches: list[dict[str, Tensor]]) -> None:
    session = session_of(content)
    for batch in batches:
        feed = {each.name: batch[each.name].numpy() for each in session.get_inputs()}
        ours, theirs = module(*batch.values()), torch.from_numpy(session.run(["logits"], feed)[0])
        if ours.shape != theirs.shape or not (ours - theirs).abs().max() <= _TOLERANCE * ours.abs().max().clamp(min=1):
            raise ValueError("the exported graph gives other answers")
