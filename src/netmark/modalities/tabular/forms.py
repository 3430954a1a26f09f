"""How rows reach a suspect: with NaN for a gap, and for an ONNX file also column by column."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from netmark.core.errors import NetmarkError, first_line
from netmark.core.key import Key
from netmark.modalities.tabular.schema import Column, Schema, gaps_as_nan
from netmark.models.description import Description
from netmark.verification.suspects.forms import Candidates, Dims, Form, Forms

_TYPES = {"float": "f4", "double": "f8", "int32": "i4", "int64": "i8", "bool": "?", "string": "O"}


def input_name(heading: str) -> str:
    """What skl2onnx makes of a column's name."""
    return re.sub(r"^(?=\d)|[^\w+]", "_", heading)


def as_input(column: Column, stored: NDArray[np.float32], dtype: str) -> NDArray[Any]:
    """A gap among strings is the empty string, as skl2onnx's imputer expects."""
    cells = column.cells(stored)
    if dtype == "O":
        return np.array(["" if cell != cell else str(cell) for cell in cells.tolist()], object)
    numbers = cells.astype(np.float64)
    return (numbers if np.dtype(dtype).kind == "f" else np.nan_to_num(numbers)).astype(dtype)


class RowForm(Form):
    def tensor(self, inputs: Tensor, key: Key | None) -> Tensor:
        return gaps_as_nan(inputs)

    def __str__(self) -> str:
        return "rows"


class RowForms(Forms):
    form = RowForm

    def tensors(self, key: Key, dims: Dims = (), integers: bool = False, arch: Description | None = None) -> Candidates:
        return [[RowForm()] for _ in super().tensors(key, dims, integers, arch)]

    def feed(
        self, key: Key, inputs: Sequence[Any], file: Path, entry: Mapping[str, Any], arch: Description
    ) -> Callable[[Tensor], dict[str, NDArray[Any]]] | None:
        """For an input to each column, for categories that are numbers, or for a file that lists its own columns."""
        schema = Schema.of(key.details, key.shape[0])
        places = {name: n for n, heading in enumerate(schema.names) for name in (input_name(heading), heading)}
        dtypes = [_TYPES.get(each.type.removeprefix("tensor(").removesuffix(")")) for each in inputs]
        if None in dtypes:
            return None
        if all(each.name in places and each.shape[1:] in ([], [1]) for each in inputs):
            wanted = [[places[each.name]] for each in inputs]
        elif len(inputs) > 1:
            return None
        elif isinstance(columns := entry.get("columns"), list):
            own = Schema.of({"columns": columns}, len(columns))
            own.sources_in(schema)
            return lambda rows: {inputs[0].name: gaps_as_nan(own.recoded(rows, schema)).numpy()}
        elif schema.has_codes or dtypes[0] not in ("f4", "f8"):
            wanted = [[*range(len(schema.columns))]]
        else:
            return None

        def fed(rows: Tensor) -> dict[str, NDArray[Any]]:
            found = {}
            for each, dtype, chosen in zip(inputs, dtypes, wanted, strict=True):
                parts = [_column(schema.columns[n], rows[:, n].numpy(), dtype or "", len(chosen) > 1) for n in chosen]
                found[each.name] = np.stack(parts, 1) if len(each.shape) > 1 else parts[0]
            return found

        try:
            fed(key.claim["ordinary"])
        except ValueError as error:
            raise NetmarkError(f"{file} does not take the key's columns ({first_line(error)}). Check it.") from None
        return fed


def _column(column: Column, stored: NDArray[np.float32], dtype: str, in_one_tensor: bool) -> NDArray[Any]:
    """A tensor of numbers takes text by its place in the list, as the boosters' converters expect."""
    is_text = any(isinstance(value, str) for value in column.categories)
    return as_input(Column() if is_text and in_one_tensor and dtype != "O" else column, stored, dtype)
