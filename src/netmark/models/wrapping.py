"""Models that take their inputs in another form than a float tensor, or that another library reads and writes."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from netmark.core import files
from netmark.core.modality import modalities, modality_of
from netmark.core.records import Details
from netmark.core.samples import Data, Samples, Shape
from netmark.models.adapter import adapted, restored
from netmark.models.base import Classifier, Framing, Spec
from netmark.models.description import Description
from netmark.models.views import shipped

if TYPE_CHECKING:
    from netmark.models.formats.weights import Folder


class Wrapped(Classifier):
    """A classifier whose `forward` turns its modality's floats into what the model inside takes.

    Its `spec` and state dict must be enough for `Wrappers.built` to make it again. That is how studies keep it, and how
    it is saved behind a thief's filter.
    """

    replayable = False
    learns_by_itself: ClassVar[bool] = False
    """Whether `learn` trains it, since it has no gradients."""

    def __init__(self, net: nn.Module, spec: Spec) -> None:
        nn.Module.__init__(self)
        self.net, self.spec = net, spec

    @property
    def suffix(self) -> str | None:
        """Of its own library's file, or '' for a folder. With None it is saved as a netmark file."""
        return None

    def check_target(self, path: files.PathLike) -> None:
        """Refuse a path that `save` would fail on."""
        files.check_target(path)

    def save(self, path: files.PathLike) -> None:
        """Atomically, in its own library's format. Only called if it has a `suffix`."""
        raise NotImplementedError

    def handed_back(self) -> Any:
        """What the user gets."""
        return self

    def as_onnx(self) -> Any:
        """An ONNX model that was checked against it. With None, its `forward` is exported."""
        return None

    def learn(self, samples: Samples) -> None:
        """Start afresh on these samples."""
        raise NotImplementedError


class Wrappers:
    """A modality's ways to get a model. Each returns None, and quickly, for a model that is not of its kind."""

    def adopted(self, model: object, given: Description) -> nn.Module | None:
        """From an object in Python."""
        return None

    def opened(self, found: "Path | Folder", given: Description) -> nn.Module | None:
        """From a file or folder, without running any code from it."""
        return None

    def fed(self, model: nn.Module, data: Data) -> nn.Module | None:
        """From a module of the user's own, which says nothing of itself, once its data are known."""
        return None

    def expected(self, model: nn.Module | Description) -> tuple[Shape, Framing] | None:
        """What an architecture, or a module of the user's own, says of its inputs, so that files are made to fit."""
        return None

    def around(self, net: nn.Module, spec: Spec) -> Classifier | None:
        """What `fed` made, from the user's own network and the spec in its file."""
        return None

    def reading(self, model: nn.Module, details: Details) -> nn.Module | None:
        """The model, made to take inputs that are stored under these details, if it would otherwise misread them."""
        return None

    def created(self, description: Description, data: Data) -> Classifier | None:
        """With an untrained head, from an architecture that the user typed. It may download pretrained weights."""
        return None

    def built(self, spec: Spec, outputs: int | None) -> Classifier | None:
        """Untrained. The spec may come from a suspect's file, so this never downloads or imports by its word."""
        return None


def wrappers_of(modality: Any) -> Wrappers:
    return modality.wrappers or Wrappers()


def first(attempt: Callable[[Wrappers], nn.Module | None]) -> nn.Module | None:
    """Of all modalities, the first that takes the model."""
    found: Iterator[nn.Module | None] = (attempt(wrappers_of(each)) for each in modalities())
    return next((model for model in found if model is not None), None)


def expected(model: nn.Module | Description) -> tuple[Shape, Framing] | tuple[None, None]:
    return next(filter(None, (wrappers_of(each).expected(model) for each in modalities())), (None, None))


def reading(model: nn.Module, shape: Shape, details: Details) -> nn.Module:
    found = wrappers_of(modality_of(shape)).reading(model, details)
    return model if found is None else adapted(found)


def handed_back(model: nn.Module) -> Any:
    inner = model if (own := shipped(model)) is model else restored(own)
    return inner.handed_back() if isinstance(inner, Wrapped) else inner
