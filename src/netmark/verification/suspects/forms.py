"""The forms in which inputs can be handed to a suspect.

These two classes are the plain case, a float tensor as it is, which every modality has for free. One whose suspects
may want something else subclasses both, and returns its `Forms` class from `Modality.forms`.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import Tensor

from netmark.core.key import Key
from netmark.core.modality import Modality
from netmark.core.options import Options
from netmark.core.records import Record
from netmark.core.samples import Samples, floats
from netmark.models.base import Spec
from netmark.models.description import Description

Dims = Sequence[int | None]
"""The shape that a model declares for one input. None is a side of any length."""
Match = Literal["same", "rounded", "other"]


class Form(Record):
    """One way to send inputs. Evidence stores its fields, whose defaults are what every local model takes."""

    media: ClassVar[str] = "application"
    """The first half of an upload's media type. The encoding is the second."""
    decimals: ClassVar[int | None] = None
    """How many places a request's text needs, if not all."""

    encoding: str = "tensor"
    batch: PositiveInt | None = None
    """Inputs in one request."""
    presumed: bool = False
    """Whether there is reason to expect this form, so that another must do clearly better to replace it."""

    @property
    def takes_floats(self) -> bool:
        return True

    @property
    def wire(self) -> object:
        """All that a suspect could refuse it for, beside the values."""
        return self.encoding, self.batch

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def tensor(self, inputs: Tensor, key: Key | None) -> Tensor:
        """A batch for a function or a module."""
        return floats(inputs)

    def array(self, inputs: Tensor, key: Key | None) -> NDArray[np.generic]:
        """A batch for an ONNX file or a server."""
        return self.tensor(inputs, key).numpy()

    def file(self, one: Tensor, key: Key) -> tuple[str, bytes]:
        """The suffix and content of one input, as it is uploaded and as evidence keeps it."""
        return "f32", one.numpy().astype("<f4").tobytes()

    def compared(self, kept: bytes, expected: bytes, suffix: str) -> Match:
        """Whether a file in evidence is the one that `file` makes on this machine."""
        return "same" if kept == expected else "other"

    @property
    def order(self) -> dict[str, str]:
        """The fields that only rearrange an input. Forms that differ in nothing else are *twins*."""
        return {}

    def twins(self, key: Key) -> list["Form"]:
        """This form in each order that the key's inputs allow, its own first."""
        return [self]

    def handicap(self, inputs: Tensor) -> float:
        """The share of the usual lead that it needs over its twin. Infinite if these inputs cannot tell them apart."""
        return 1

    def __str__(self) -> str:
        return "tensors of floats"


Candidates = list[list[Form]]
"""Forms to try, in groups. The best of the first group that works at all is used."""


class Forms(Options):
    """The forms that are left open by what the user said. Its fields are options of `Endpoint` and of an ONNX file."""

    form: ClassVar[type[Form]] = Form
    encodings: ClassVar[tuple[str, ...]] = ()
    """The kinds of file that a server may take, the likeliest first."""
    remote: ClassVar[set[str]] = {"send"}
    """The fields that mean nothing for an ONNX file."""

    send: str | None = Field(None, pattern="^tensor$")

    def harder(self, samples: Samples, twins: bool) -> Samples:
        """Variants, the same on any machine, that part two forms which do equally well on the samples themselves."""
        return samples[:0]

    def tensors(self, key: Key, dims: Dims = (), integers: bool = False, arch: Description | None = None) -> Candidates:
        """For a suspect that may declare its `dims` or a type of `integers`, or whose preprocessing `arch` states."""
        fits = len(dims) == len(key.shape) and all(dims[axis] in (None, own) for axis, own in enumerate(key.shape))
        return [[Form()]] if (fits or not dims) and not (integers or arch) else []

    def described(self, key: Key, spec: Spec) -> list[Form]:
        """For a model that records its preprocessing, but not the order that it expects."""
        return self.form().twins(key)

    def feed(
        self, key: Key, inputs: Sequence[Any], file: Path, entry: Mapping[str, Any], arch: Description
    ) -> Callable[[Tensor], dict[str, NDArray[Any]]] | None:
        """From stored inputs to an ONNX graph's `inputs`, if those are not one tensor. `entry` is netmark's own."""
        return None

    def files(self, key: Key, encoding: str) -> Candidates:
        """For a server that takes one of the `encodings`."""
        return []


def forms_of(modality: Modality) -> type[Forms]:
    return modality.forms or Forms


def sides(declared: Sequence[object]) -> Dims:
    return [side if type(side) is int and side > 0 else None for side in declared]


def presuming(group: Sequence[Form]) -> list[Form]:
    return [form if place else form.but(presumed=True) for place, form in enumerate(group)]
