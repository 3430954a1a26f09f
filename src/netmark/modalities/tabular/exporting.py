"""An estimator as ONNX, by skl2onnx."""

import json
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netmark.core.errors import NetmarkError, first_line
from netmark.modalities.tabular import trees
from netmark.modalities.tabular.estimators import Estimator
from netmark.modalities.tabular.forms import as_input
from netmark.modalities.tabular.schema import Column, Schema
from netmark.models.formats.onnx import session_of
from netmark.models.libraries import imported

_TRIALS, _AGREEMENT = 200, 0.97


def graph_of(model: Estimator) -> Any:
    """It takes one tensor of floats; or, if a step chooses columns by name, one input for each. It gives scores."""
    fitted, skl2onnx = model.handed_back(), imported("skl2onnx", "tables")
    parts, kinds = [*trees.parts(fitted)], imported("skl2onnx.common.data_types")
    if any(type(part).__module__.startswith(("xgboost", "lightgbm")) for part in parts):
        raise NetmarkError("netmark does not convert XGBoost or LightGBM. Use onnxmltools, whose files `verify` takes.")
    by_column = model.own.names and (model.own.has_codes or any(hasattr(part, "transformers_") for part in parts))
    dtypes = [*map(_dtype, model.own.columns)]
    types = {"O": kinds.StringTensorType, "i8": kinds.Int64TensorType, "f4": kinds.FloatTensorType}
    inputs = [(name, types[dtype]([None, 1])) for name, dtype in zip(model.own.names, dtypes, strict=False)]
    inputs = inputs if by_column else [("inputs", types["f4"]([None, len(dtypes)]))]
    try:
        with warnings.catch_warnings(action="ignore"):
            last = fitted.steps[-1][1] if hasattr(fitted, "steps") else fitted
            graph = skl2onnx.convert_sklearn(fitted, "netmark", inputs, options={id(last): {"zipmap": False}})
        entry = {"classes": model.spec.classes, **({} if by_column else model.own.details)}
        imported("onnx").helper.set_model_props(graph, {"netmark": json.dumps(entry)})
        _compare(graph, Estimator.of(fitted, model.library), dtypes, bool(by_column))
    except Exception as error:  # the converter and the runtime share no base class
        raise NetmarkError(
            f"skl2onnx cannot convert this {type(fitted).__name__} ({first_line(error)}). Nothing was written."
        ) from None
    return graph


def _dtype(column: Column) -> str:
    if not column.is_coded:
        return "f4"
    return "O" if any(isinstance(value, str) for value in column.categories) else "i8"


def _trials(schema: Schema) -> Tensor:
    """The model says nothing of its numbers' sizes, so they are drawn at many."""
    draw = torch.Generator().manual_seed(0)
    rows = torch.randn(_TRIALS, len(schema.columns), generator=draw).abs() * torch.logspace(-1, 3, _TRIALS)[:, None]
    for place, column in enumerate(schema.columns):
        if column.categories:
            rows[:, place] = torch.randint(len(column.categories), (_TRIALS,), generator=draw)
    return rows


def _compare(graph: Any, model: Estimator, dtypes: list[str], by_column: bool) -> None:
    """A few answers may differ, since ONNX holds thresholds in float32."""
    session, rows = session_of(graph.SerializeToString()), _trials(model.own)
    columns = zip(model.own.columns, rows.numpy().T, dtypes, strict=True)
    parts = [as_input(*each)[:, None] for each in columns] if by_column else [rows.numpy()]
    labels = session.run(None, {each.name: part for each, part in zip(session.get_inputs(), parts, strict=True)})[0]
    if np.mean(np.ravel(labels) == model.library.classes(model.handed_back())[model(rows).argmax(1)]) < _AGREEMENT:
        raise ValueError("the exported graph gives other answers")
