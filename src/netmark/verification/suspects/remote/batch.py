"""The inputs of one request, in each of the shapes that protocols are written in."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from netmark.core.key import Key
from netmark.verification.suspects.forms import Form

Kind = Literal["files", "strings", "columns", "numbers"]


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    form: Form
    key: Key

    def __len__(self) -> int:
        return len(self.inputs)

    @cached_property
    def kind(self) -> Kind:
        if self.form.encoding != "tensor":
            return "files"
        return "columns" if self.columns else "numbers" if self.array.dtype.kind in "biuf" else "strings"

    @cached_property
    def array(self) -> NDArray[Any]:
        """Numbers, or one string for each input: its text, or its file in base64."""
        if self.form.encoding != "tensor":
            return np.array([base64.b64encode(content).decode() for _, content in self.files], object)
        array = self.form.array(self.inputs, self.key)
        if array.dtype.kind not in "biuf":
            return array.reshape(len(array)) if array.size == len(array) else array
        if cells := self._table[1]:  # only a category that is text goes by its place in the list
            pairs = zip(cells, array.T, strict=True)
            return np.array([own if str in map(type, column) else column for column, own in pairs], np.float64).T
        places = self.form.decimals
        return array.astype(np.float64).round(places) if places and array.dtype.kind == "f" else array

    @cached_property
    def values(self) -> list[Any]:
        """As a model that takes one tensor wants them."""
        return self.array.tolist()

    @cached_property
    def _table(self) -> tuple[list[str], list[list[Any]]]:
        """Its columns' names and cells, where it is more than numbers. Categories are spelt out, and a gap is None."""
        if self.inputs.ndim != 2:
            return [], []
        table = self.key.modality.external(self.form.tensor(self.inputs, self.key), self.key.details)
        if isinstance(table, Tensor):
            return [], []
        names = [*map(str, getattr(table, "columns", ()))]
        columns = [column for _, column in table.items()] if names else table.T
        return names, [[cell if cell == cell else None for cell in column.tolist()] for column in columns]

    @property
    def columns(self) -> dict[str, list[Any]]:
        """Of a table with named columns."""
        return dict(zip(*self._table, strict=False))

    @property
    def rows(self) -> list[Any]:
        """As the table spells them."""
        return [*map(list, zip(*self._table[1], strict=True))] or self.values

    @property
    def lists(self) -> list[list[Any]]:
        """The rows and, where those may differ from them, the values."""
        return [self.rows, self.values] if self._table[1] else [self.values]

    @property
    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self._table[0], row, strict=True)) for row in self.rows]

    @cached_property
    def files(self) -> list[tuple[str, bytes]]:
        return [self.form.file(one, self.key) for one in self.inputs]

    @property
    def media_type(self) -> str:
        return f"{self.form.media}/{self.form.encoding}"

    @property
    def upload(self) -> tuple[str, bytes, str]:
        """The first file's name, content and type."""
        return f"{self.form.media}.{self.files[0][0]}", self.files[0][1], self.media_type

    @property
    def inline(self) -> list[Any]:
        """The values, with each file as a data URL."""
        return (
            [f"data:{self.media_type};base64,{text}" for text in self.values] if self.kind == "files" else self.values
        )
