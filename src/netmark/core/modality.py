"""A kind of input. Generic code knows inputs only as tensors, and asks their modality for everything else.

A modality is the package `netmark.modalities.NAME`, whose module `modality` holds an instance called `MODALITY`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, dtype, nn
from torch.utils.data import Dataset

from netmark.core import memory, registry
from netmark.core.errors import NetmarkError, NotApplicable
from netmark.core.files import PathLike
from netmark.core.options import Method
from netmark.core.records import Details
from netmark.core.samples import Data, Samples, Shape, describe, floats
from netmark.core.streams import Stream

if TYPE_CHECKING:
    from netmark.core.key import Key
    from netmark.models.base import Framing, Spec

DataLike: TypeAlias = Data | PathLike | Dataset[Any] | tuple[Any, Any] | NDArray[Any] | Tensor | list[Any]
"""A bare array, tensor or list has no labels, which suits only `load_inputs` and schemes that need none."""

MOVES = 81
SLIGHT_MOVES: tuple[int, ...] = 0, 1, 9, 8, 72, 10
"""What `Modality.moved` takes: any number under `MOVES`, of which these are the least."""


class Modality(ABC):
    """Inputs are *stored* as an API takes them, in `stored_type`. `floats` makes of them what a model takes.

    What their shape does not say, such as a sampling rate or a table's columns, are their *details*. Data, a model's
    framing and a key all carry those.
    """

    name: ClassVar[str]
    noun: ClassVar[str]
    """What messages call its inputs, in the plural."""
    rank: ClassVar[int]
    """How many axes one input has."""
    stored_type: ClassVar[dtype]
    default_scheme: ClassVar[str]
    stand_in_words: ClassVar[str]
    """What `stand_in` is made of."""
    contract: ClassVar[str]
    """What a model of the user's own must take."""

    is_ragged: ClassVar[bool] = False
    """Whether a network's activations differ in length from batch to batch."""
    carries_twins: ClassVar[bool] = True
    """False where a network cannot learn `spread`'s twins within a budget."""

    def fits(self, shape: Shape) -> bool:
        """Whether one input of this shape is of this kind. No two modalities fit one shape."""
        return len(shape) == self.rank

    def takes(self, spec: "Spec", shape: Shape) -> bool:
        """Whether a model so described takes inputs of this shape."""
        return spec.shape == shape

    def recognises(self, source: object) -> bool:
        """Whether data is of this kind, where no model says so. What no modality recognises goes to the default."""
        return False

    @abstractmethod
    def load(self, source: DataLike, shape: Shape | None, framing: "Framing | None") -> Data:
        """Labelled data, made to fit a model's `shape` where that can be done."""

    @abstractmethod
    def load_inputs(self, source: DataLike, shape: Shape, details: Details) -> Tensor:
        """All the stored training inputs of a source, labelled or not."""

    def load_unlabelled(self, source: DataLike, shape: Shape | None, framing: "Framing | None") -> Data:
        """For a source on which `load` raised `Unlabelled`: `Data.without_labels`."""
        raise NetmarkError(f"These {self.noun} have no labels. Give labelled ones.")

    @abstractmethod
    def stored(self, inputs: Tensor) -> Tensor:
        """The inverse of `floats`."""

    def external(self, inputs: Tensor, details: Details) -> Any:
        """Floats as a function of the user's takes them."""
        return inputs

    def called(self, function: Callable[[Any], Any], inputs: Tensor, details: Details) -> Any:
        """What a function of the user's answers."""
        return function(self.external(inputs, details))

    def internal(self, given: Any, shape: Shape, details: Details) -> Tensor:
        """Stored inputs from a batch as users hold it, or as JSON does. Raises `ValueError` if it is no such batch."""
        values = given.detach().cpu() if isinstance(given, Tensor) else torch.as_tensor(np.asarray(given))
        if values.shape[1:] != shape or not values.isfinite().all():
            raise ValueError(f"they must be arrays of finite numbers, of shape {describe(shape)}")
        return self.stored(floats(values).float())

    @abstractmethod
    def normalisation(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation along the first axis of an input, for a network that is trained from scratch."""

    @abstractmethod
    def varied(self, inputs: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        """Floats, each changed at random by its own `strength`, which is a number or has the shape (N, 1).

        At 1 an input keeps its class, and is about as new to a model that knows it by heart as an unseen one is.
        """

    @abstractmethod
    def made_up(self, stream: Stream, count: int, key: "Key") -> Tensor:
        """Stored inputs of no class. They depend on the stream and the claim alone, and are the same on any machine."""

    @abstractmethod
    def stand_in(self, own: Samples) -> Tensor:
        """Stored inputs for a thief who was given no auxiliary data, made from her own."""

    def noise(self, stream: Stream, count: int, key: "Key") -> Tensor:
        """As `made_up`, with as little structure as can be."""
        return self.made_up(stream, count, key)

    def moved(self, inputs: Tensor, moves: Tensor) -> Tensor:
        """Stored inputs, changed in a way that keeps their class and is the same anywhere. 0 changes nothing."""
        return inputs

    def blended(self, first: Tensor, second: Tensor, shares: Tensor) -> Tensor:
        """Stored inputs that take so many 256ths from the first, and are the same on any machine."""
        weights = shares.view(-1, *[1] * self.rank)
        return (weights * first + (256 - weights) * second) / 256

    def renewed(self, samples: Samples, others: Samples) -> Samples:
        """For samples that a model knows by heart, what must come before `varied` to make them as hard as new ones."""
        return samples

    def of_key(self, key: "Key") -> "Modality":
        """Another, where the inputs that a key replays were made otherwise when it was."""
        return self

    def partners(self, sources: Tensor, first: Tensor, drawn: Tensor) -> Tensor:
        """Which source to blend with each of the `first`, given one that was `drawn` uniformly. A key keeps these."""
        return drawn

    def cropped(self, inputs: Tensor) -> Tensor:
        """Floats changed at random, so far that a model can tell them from the data, and a filter cannot."""
        return self.varied(inputs, 3.0)

    def packed(self, inputs: Tensor, room: int) -> Tensor:
        """The first of these stored inputs that fit in so many bytes of a key: as they are, or as bytes in one row."""
        return inputs[: max(2, room // inputs[0].nbytes)]

    def unpacked(self, packed: Tensor, shape: Shape, most: int) -> Tensor:
        """From such bytes. Raises `ValueError` unless they hold up to `most` inputs of this shape."""
        raise ValueError

    def sketch(self, inputs: Tensor) -> Tensor:
        """A short row of numbers for each float input, which slight noise hardly changes."""
        return inputs.flatten(1)

    def received(self, content: bytes, shape: Shape, framing: "Framing") -> Tensor:
        """A batch of one stored input, from a file that a client sent."""
        raise NetmarkError(f"Send {self.noun} as JSON, in the field `instances`.")

    def augmented(self, inputs: Tensor, shift: int, flip: bool) -> Tensor:
        """Floats under a recipe's `shift` and `flip`."""
        return inputs

    def extent(self, shape: Shape) -> int:
        """The length along which an input can be shifted."""
        return 0

    def fine_tuning_rate(self, shape: Shape) -> float:
        """The rate at which a thief first tries Adam."""
        return 1e-3

    def clipped(self, inputs: Tensor) -> Tensor:
        """Floats brought back into their range, after an adversarial step."""
        raise NotApplicable(f"Adversarial steps need inputs of a fixed range, and {self.noun} have none.")

    def occluded(self, inputs: Tensor, share: float) -> Tensor:
        """Floats with up to that share hidden behind noise."""
        raise NotApplicable(f"Occlusion is not defined for {self.noun}.")

    def pretext(self, inputs: Tensor, classes: int) -> Samples:
        """A task of at most so many classes that needs no labels."""
        raise NotApplicable(f"There is no pretraining task for {self.noun}.")

    def preprocessing(self, spec: "Spec") -> dict[str, Tensor]:
        """What a key keeps of the owner's preprocessing, so that a verifier can try it on a suspect."""
        return {}

    def check_key(self, key: "Key") -> None:  # noqa: B027
        """Reject a key in which that is unsound."""

    def better_preprocessing(self, model: nn.Module, data: Data) -> str:
        """In words, a preprocessing under which the model is far better than under its own; or ''."""
        return ""

    def thumbnails(self, inputs: Tensor) -> list[bytes]:
        """PNG files for a report, if inputs can be shown."""
        return []

    @property
    def forms(self) -> Any:
        """The ways in which a suspect may want its inputs. None where it takes them only as they are."""
        return None

    @property
    def wrappers(self) -> Any:
        """Its `models.wrapping.Wrappers`, if it has models that do not take floats as they are."""
        return None

    @property
    def guards(self) -> Mapping[str, type[nn.Module]]:
        """What its own attacks can put in front of a model, by the name that a model's file records."""
        return {}

    def require(self, method: Method) -> None:
        if method.modality not in (None, self.name):
            needed = _named(method.modality or "").noun
            raise NotApplicable(f"{method.name} works on {needed}, and this model takes {self.noun}. Choose another.")


def modalities() -> Iterator[Modality]:
    """The default comes first. Each is imported only when it is reached."""
    return map(_named, registry.modalities())


def modality_of(shape: tuple[int, ...]) -> Modality:
    """For one input of this shape."""
    return _fitting(tuple(shape)) or _refuse(shape)


@memory.explained("read the data")
def load_data(source: DataLike, shape: Shape | None = None, framing: "Framing | None" = None) -> Data:
    """Read labelled data, and split it into train and test.

    Args:
        source: A path, a data set's name, an `(inputs, labels)` pair or a torch `Dataset`.
        shape: The shape of a model's input. Files that can be decoded to it are. Other data keeps its own shape.
        framing: How such a file is resized and cropped. By default it is squashed to fit.

    Returns:
        The data. Where the source has no test set, a fifth of each class serves as one.

    Raises:
        NetmarkError: If the source cannot be read, or is ambiguous.

    Examples:
        >>> data = netmark.load_data("digits")
        >>> len(data.train), len(data.test), data.shape
        (4000, 1000, (1, 28, 28))
    """
    return _of_source(source, shape).load(source, shape, framing)


@memory.explained("read the data")
def load_unlabelled(source: DataLike, shape: Shape | None, framing: "Framing | None") -> Data:
    return _of_source(source, shape).load_unlabelled(source, shape, framing)


def _of_source(source: DataLike, shape: Shape | None) -> Modality:
    if known := (source.shape if isinstance(source, Data) else shape):
        return modality_of(known)
    default, *others = modalities()
    return next((each for each in others if each.recognises(source)), default)


@memory.explained("read the data")
def load_inputs(source: DataLike, shape: Shape, details: Details | None = None) -> Tensor:
    return modality_of(shape).load_inputs(source, shape, details or {})


@cache
def _named(name: str) -> Modality:
    return import_module(f"netmark.modalities.{name}.modality").MODALITY


@lru_cache(256)
def _fitting(shape: Shape) -> Modality | None:
    return next((each for each in modalities() if each.fits(shape)), None)


def _refuse(shape: tuple[int, ...]) -> Modality:
    kinds = " or ".join(each.noun for each in modalities())
    raise NetmarkError(f"Inputs of shape {describe(shape)} are not {kinds}. Give data of one of those kinds.")
