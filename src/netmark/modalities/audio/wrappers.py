"""How models of sound are made and fed: Transformers' classifiers, the built-in networks, and the user's own."""

import pkgutil
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from netmark.core.catalogue import PRETRAINED
from netmark.core.errors import NetmarkError
from netmark.core.records import Details
from netmark.core.samples import Data, Shape, floats, numbered
from netmark.core.streams import Stream
from netmark.modalities.audio import sounds
from netmark.modalities.audio.catalogue import ARCHS
from netmark.modalities.audio.details import LEAST_RATE, MOST_SAMPLES, USUAL_RATE, Sampling
from netmark.modalities.audio.extractor import Extractor, Listener
from netmark.models.adapter import restored
from netmark.models.base import Classifier, Framing, Spec, count_classes, spec_of
from netmark.models.description import Description
from netmark.models.formats import folders, onnx, weights
from netmark.models.formats.assembly import origin_of
from netmark.models.formats.processed import ProcessedWrappers
from netmark.models.libraries import explained, transformers_classifiers
from netmark.models.wrapping import Wrapped

_OWN = "waveforms"
"""In place of an architecture's name, for a class of the user's."""


class Fed(Wrapped):
    """A module of the user's, with what its data showed: their rate, and whether it wants a channel axis."""

    def __init__(self, net: nn.Module, spec: Spec) -> None:
        super().__init__(net, spec)
        self.training = net.training
        if origin := origin_of(net):
            self.netmark_origin = origin

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(1)
        return self.net(rows if self.spec.arguments.get("flat") else rows[:, None])

    def handed_back(self) -> Any:
        return restored(self.net)

    def as_onnx(self) -> Any:
        """It takes what the module does."""
        sampling, batches = Sampling.of(self.spec.framing.details), []
        for count in 2, 1, 3:
            length = (count + 2) * (sampling.rate or USUAL_RATE) // 4 if sampling.elastic else self.spec.shape[1]
            clips = floats(sounds.tunes(Stream(b"export") / count, count, length, USUAL_RATE, False))
            batches.append({"inputs": clips[:, 0] if self.spec.arguments.get("flat") else clips})
        return onnx.graph_of(self, batches)


class SoundWrappers(ProcessedWrappers):
    head = "AUDIO_CLASSIFICATION"
    processor = Extractor
    model = Listener

    def expected(self, model: nn.Module | Description) -> tuple[Shape, Framing] | None:
        if isinstance(model, Description):
            return self._for_training(model.arch)
        rate = getattr(model, "sampling_rate", None) or getattr(model, "sample_rate", None)
        if not isinstance(rate, int) or rate < LEAST_RATE:
            return None
        length = getattr(model, "clip_samples", None)
        details = Sampling.of({"rate": rate, "elastic": length is None}).details
        return (1, int(length or MOST_SAMPLES)), Framing(details=details)

    def _for_training(self, arch: str) -> tuple[Shape, Framing] | None:
        if arch in ARCHS:
            return (1, MOST_SAMPLES), Framing(details=Sampling(elastic=True).details)
        name = arch.removeprefix(PRETRAINED)
        if name == arch or "/" not in name or not isinstance(found := weights.find(name), weights.Folder):
            return None
        config = found.json(folders.CONFIG)
        if "model_type" not in config or config["model_type"] not in transformers_classifiers(self.head):
            return None
        extractor = Extractor.beside(found)
        return (extractor.shape, Framing(details=extractor.details)) if extractor else None

    def created(self, description: Description, data: Data) -> Classifier | None:
        if (model := super().created(description, data)) is not None:
            sampling = Sampling(rate=Sampling.of(data.details).rate or USUAL_RATE, elastic=True)
            shape = max(data.shape, model.spec.shape)
            model.spec = model.spec.model_copy(update={"shape": shape, "framing": Framing(details=sampling.details)})
        return model

    def built(self, spec: Spec, outputs: int | None) -> Classifier | None:
        if spec.arch not in ARCHS:
            return super().built(spec, outputs)
        if spec.arguments:
            raise NetmarkError(f"{spec.arch} takes no arguments. Remove them.")
        rate, builder = Sampling.of(spec.framing.details).rate, pkgutil.resolve_name(ARCHS[spec.arch].builder)
        with explained(f"build {spec.arch}"):
            net = builder(spec.shape, outputs or len(spec.classes), rate or USUAL_RATE)
        return Classifier(net, spec, channels_last=False)

    def adopted(self, model: Any, given: Description) -> nn.Module | None:
        if (adopted := super().adopted(model, given)) is not None:
            return adopted
        if not isinstance(model, nn.Module) or spec_of(model) or not (stated := self.expected(model)):
            return None
        shape, sampling = stated[0], Sampling.of(stated[1].details)
        length = min(shape[1], sampling.rate or USUAL_RATE) if sampling.elastic else shape[1]
        with suppress(NetmarkError):  # its data may yet show the length that it needs
            return _fed(model, sounds.hiss(Stream(b"trial"), 2, length), shape, sampling.details, given.classes)
        return None

    def fed(self, model: nn.Module, data: Data) -> nn.Module | None:
        return _fed(model, data.train[:2].inputs, data.shape, data.details)

    def around(self, net: nn.Module, spec: Spec) -> Classifier | None:
        return Fed(net, spec) if spec.arch == _OWN else None


def _fed(model: nn.Module, trial: Tensor, shape: Shape, details: Details, classes: tuple[str, ...] = ()) -> Fed:
    fields = {"arch": _OWN, "shape": shape, "mean": (0.0,), "std": (1.0,), "framing": Framing(details=details)}
    failures = []
    for flat in False, True:
        spec = Spec(classes=classes, arguments={"flat": flat}, **fields)
        try:
            count = count_classes(Fed(model, spec), trial)
        except (ValueError, IndexError) as error:
            failures.append(str(error).partition(" Give the model")[0])
        else:
            return Fed(model, spec.model_copy(update={"classes": classes or numbered(count)}))
    raise NetmarkError(
        f"{failures[0]} Nor does it take them without the channel axis. If it takes spectrograms, put its front end "
        "before it, in nn.Sequential. If it needs one length, state that, as in model.sampling_rate = 16000 and "
        "model.clip_samples = 16000."
    )


WRAPPERS = SoundWrappers()
