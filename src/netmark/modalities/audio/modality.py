"""Sound: stored as 16-bit mono clips of one length, and fed to a model as floats in [-1, 1]."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from netmark.core.errors import KeyRejected, NetmarkError, first_line
from netmark.core.key import Key
from netmark.core.modality import DataLike, Modality
from netmark.core.records import Details
from netmark.core.samples import Data, Samples, Shape, floats
from netmark.core.streams import Stream
from netmark.modalities.audio import coding, packing, recognition, sounds
from netmark.modalities.audio.details import FEWEST_SAMPLES, MOST_SAMPLES, USUAL_RATE, Sampling
from netmark.models.base import Framing, Spec, batches
from netmark.training import seeded

_MOST_VALUES = 200_000_000
_KEY_BYTES, _PACKED_BYTES, _ORDINARY = 22_500_000, 9_000_000, 60
"""For all the clips in a key; of that, for those that are packed; and the fewest that are kept as they are."""
_SPEEDS = 1.0, 1.0, 1.4, 0.7


class Sound(Modality):
    name = "audio"
    noun = "clips"
    rank = 2
    stored_type = torch.int16
    default_scheme = "spread"
    stand_in_words = "equal parts of made-up tunes, altered copies and blends of her own clips"
    contract = "waveforms in [-1, 1]"

    def fits(self, shape: Shape) -> bool:
        return len(shape) == 2 and shape[0] == 1 < shape[1]

    def takes(self, spec: Spec, shape: Shape) -> bool:
        return spec.shape == shape or (self.fits(spec.shape) and Sampling.of(spec.framing.details).elastic)

    def recognises(self, source: object) -> bool:
        return recognition.is_sound(source)

    def load(self, source: DataLike, shape: Shape | None, framing: Framing | None) -> Data:
        from netmark.modalities.audio.data import load  # verifying reads no data

        return load(source, shape, framing.details if framing else {})

    def load_unlabelled(self, source: DataLike, shape: Shape | None, framing: Framing | None) -> Data:
        from netmark.modalities.audio.data import load_unlabelled

        return load_unlabelled(source, shape, framing.details if framing else {})

    def load_inputs(self, source: DataLike, shape: Shape, details: Details) -> Tensor:
        return self.load_unlabelled(source, shape, Framing(details=details)).train.inputs

    def stored(self, inputs: Tensor) -> Tensor:
        return sounds.quantised(inputs)

    def external(self, inputs: Tensor, details: Details) -> Any:
        """NumPy waveforms: a list, without their padding, if the data's differ in length. Other tensors stay."""
        if inputs.ndim != 3:
            return inputs
        return sounds.unpadded(inputs) if Sampling.of(details).ragged else inputs[:, 0].numpy(force=True)

    def internal(self, given: Any, shape: Shape, details: Details) -> Tensor:
        rate = Sampling.of(details).rate
        return sounds.padded([coding.clip_of(one, shape[1], rate).stored(rate, shape[1]) for one in given], shape[1])

    def received(self, content: bytes, shape: Shape, framing: Framing) -> Tensor:
        try:
            return self.internal([content], shape, framing.details)
        except ValueError as error:
            cause = first_line(error).rstrip(".")
            raise NetmarkError(f"Cannot read the clip: {cause}. Send a WAV, FLAC, MP3 or OGG file.") from None

    def normalisation(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros(1), torch.ones(1)

    def varied(self, inputs: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        return sounds.varied(inputs, strength)

    def augmented(self, inputs: Tensor, shift: int, flip: bool) -> Tensor:
        """A shift of 2 is the usual variation."""
        return sounds.varied(inputs, min(shift / 2, 3)) if shift else inputs

    def extent(self, shape: Shape) -> int:
        return 32

    def cropped(self, inputs: Tensor) -> Tensor:
        """A colour of its own marks a clip however it is shifted or trimmed."""
        return sounds.coloured(sounds.varied(inputs, 2.5, cut=0.3))

    def moved(self, inputs: Tensor, moves: Tensor) -> Tensor:
        return sounds.moved(inputs, moves)

    def blended(self, first: Tensor, second: Tensor, shares: Tensor) -> Tensor:
        return sounds.blended(first, second, shares)

    def made_up(self, stream: Stream, count: int, key: Key) -> Tensor:
        sampling = Sampling.of(key.details)
        return sounds.tunes(stream, count, key.shape[1], sampling.rate or USUAL_RATE, sampling.ragged)

    def noise(self, stream: Stream, count: int, key: Key) -> Tensor:
        return sounds.hiss(stream, count, key.shape[1])

    def stand_in(self, own: Samples) -> Tensor:
        length, parts = own.shape[1], []
        count, ragged = (
            max(1, min(4 * len(own), _MOST_VALUES // 3 // length)),
            sounds.lengths(own.inputs).min() < length,
        )
        with seeded(0):
            for number, first in enumerate(batches(own[torch.randint(len(own), (count,))])):
                second, shares = own.take(torch.randint(len(own), (len(first),))), torch.randint(257, (len(first),))
                tunes = sounds.tunes(Stream(b"stand-in") / number, len(first), length, USUAL_RATE, bool(ragged))
                parts += [tunes, self.stored(self.varied(floats(first), 2.0)), self.blended(first, second, shares)]
        return torch.cat(parts)

    def pretext(self, inputs: Tensor, classes: int) -> Samples:
        """Telling whether each clip is as it was, backwards, faster or slower."""
        labels, parts = torch.arange(len(inputs)) % min(classes, len(_SPEEDS)), []
        for part, kinds in zip(split := [*batches(inputs)], labels.split([*map(len, split)]), strict=True):
            backwards = (kinds == 1)[:, None]
            rows, inside = sounds.played(floats(part), torch.tensor(_SPEEDS)[kinds, None], backwards * -1.0)
            inside &= ~backwards | (torch.arange(part.shape[2]) < sounds.lengths(part)[:, None])
            parts.append(self.stored(rows * inside)[:, None])
        return Samples(torch.cat(parts), labels)

    def packed(self, inputs: Tensor, room: int) -> Tensor:
        """Long clips leave less room, beside the ordinary ones."""
        room = min(room, room * (_KEY_BYTES - _ORDINARY * inputs[0].nbytes) // _PACKED_BYTES)
        return inputs if inputs.nbytes <= room else packing.packed(inputs, room)

    def unpacked(self, packed: Tensor, shape: Shape, most: int) -> Tensor:
        return packing.unpacked(packed, shape, most)

    def sketch(self, inputs: Tensor) -> Tensor:
        return sounds.sketch(inputs)

    def check_key(self, key: Key) -> None:
        try:
            Sampling.of(key.details)
        except NetmarkError:
            raise KeyRejected.because("its sampling rate is not one that `embed` takes") from None
        if not FEWEST_SAMPLES <= key.shape[1] <= MOST_SAMPLES:
            raise KeyRejected.because("its clips have a length that `embed` never gives them")

    @property
    def forms(self) -> object:
        return import_module("netmark.modalities.audio.forms").FORMS  # training needs none

    @property
    def wrappers(self) -> object:
        return import_module("netmark.modalities.audio.wrappers").WRAPPERS

    @property
    def guards(self) -> Mapping[str, type[nn.Module]]:
        return import_module("netmark.modalities.audio.guards").GUARDS


MODALITY = Sound()
