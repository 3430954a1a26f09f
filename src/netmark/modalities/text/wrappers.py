"""Every kind of model that takes text."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from netmark.core.errors import NetmarkError, first_line
from netmark.core.samples import Data, numbered
from netmark.modalities.text.models import SequenceWrappers
from netmark.modalities.text.sentence_models import SentenceWrappers
from netmark.modalities.text.strings import SHAPE, decoded
from netmark.modalities.text.tfidf import Bags
from netmark.models.adapter import adapted, restored
from netmark.models.base import Classifier, Spec, run
from netmark.models.description import Description
from netmark.models.formats.peft_folders import Adapter
from netmark.models.formats.weights import Folder
from netmark.models.wrapping import Wrapped, Wrappers


class Reader(Wrapped):
    """Around a module of the user's, which takes a list of strings."""

    def forward(self, inputs: Tensor) -> Tensor:
        try:
            output = self.net(decoded(inputs))
        except (TypeError, AttributeError, KeyError) as error:
            raise NetmarkError(
                f"The model cannot take a list of strings ({first_line(error)}). Put its tokenizer into its forward."
            ) from error
        return getattr(output, "logits", output)

    def handed_back(self) -> Any:
        return self.net

    def as_onnx(self) -> Any:
        raise NetmarkError("A module that takes strings has no ONNX form. Export its network with torch.onnx.")


class TextWrappers(Wrappers):
    kinds: tuple[Wrappers, ...] = SentenceWrappers(), SequenceWrappers(), Bags()

    def adopted(self, model: object, given: Description) -> nn.Module | None:
        return self._first(lambda kind: kind.adopted(model, given))

    def opened(self, found: Path | Folder, given: Description) -> nn.Module | None:
        return self._first(lambda kind: kind.opened(found, given))

    def under(self, adapter: Adapter, given: Description) -> nn.Module | None:
        return SequenceWrappers().under(adapter, given)

    def created(self, description: Description, data: Data) -> Classifier | None:
        return self._first(lambda kind: kind.created(description, data))

    def built(self, spec: Spec, outputs: int | None) -> Classifier | None:
        return self._first(lambda kind: kind.built(spec, outputs))

    def fed(self, model: nn.Module, data: Data) -> nn.Module | None:
        spec = Spec(arch=f"{type(model).__name__}:strings", shape=SHAPE, classes=(), mean=(0.0,), std=(1.0,))
        reader = Reader(restored(model), spec).train(model.training)
        outputs = run(adapted(reader), data.train[:2].inputs)
        reader.spec = spec.model_copy(update={"classes": numbered(outputs.shape[-1])})
        return reader

    def around(self, net: nn.Module, spec: Spec) -> Classifier | None:
        return Reader(net, spec)

    def _first(self, attempt: Callable[[Wrappers], Any]) -> Any:
        return next((model for model in map(attempt, self.kinds) if model is not None), None)


WRAPPERS = TextWrappers()
