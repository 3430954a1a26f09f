"""The forms in which a suspect may want clips, and how one that it was sent is kept and recognised again."""

import io
import wave
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, field_validator
from torch import Tensor

from netmark.core.errors import NetmarkError
from netmark.core.key import Key
from netmark.core.samples import floats
from netmark.modalities.audio import coding, sounds
from netmark.modalities.audio.details import MOST_DECLARED, USUAL_RATE, Rate, Sampling
from netmark.modalities.audio.extractor import Extractor
from netmark.models.base import Spec
from netmark.models.description import Description
from netmark.models.formats import weights
from netmark.models.libraries import explained
from netmark.verification.suspects.forms import Candidates, Dims, Form, Forms, Match, presuming, sides

Encoding = Literal["tensor", "wav", "flac"]
Axes = Literal["nct", "nt", "ntc"]
Scale = Literal["unit", "standardised", "pcm"]

_RARER_RATES = 8000, 22_050, 44_100, 48_000
_SCALES = {"unit": "in [-1, 1]", "standardised": "with mean 0 and deviation 1", "pcm": "of 16-bit integers"}
_EXTRACTED = {"input_values", "input_features"}
_TYPES = {"tensor(int64)": "i8", "tensor(int32)": "i4", "tensor(bool)": "?", "tensor(float16)": "f2"}
_ROUNDING = 2


class SoundForm(Form):
    media = "audio"
    decimals = 6

    encoding: Encoding = "tensor"
    axes: Axes = "nct"
    scale: Scale = "unit"
    rate: Rate | None = None
    """The suspect's, where it is not the key's."""
    samples: int | None = Field(None, ge=1, le=MOST_DECLARED)
    """The length that the suspect declares, where it is not the key's."""
    unpadded: bool = False
    """Whether a tensor ends with its longest clip. A file always ends with its own."""

    @property
    def takes_floats(self) -> bool:
        return False

    @property
    def wire(self) -> object:
        return super().wire, self.axes, self.scale == "pcm", self.rate, self.samples, self.unpadded

    def _conformed(self, inputs: Tensor, key: Key | None) -> Tensor:
        return coding.conformed(inputs, Sampling.of(key.details).rate if key else None, self.rate, self.samples)

    def tensor(self, inputs: Tensor, key: Key | None) -> Tensor:
        clips = self._conformed(inputs, key)
        clips = clips[..., : int(sounds.lengths(clips).max())] if self.unpadded else clips
        clips = clips if self.scale == "pcm" else floats(clips)
        if self.scale == "standardised":
            variance, mean = torch.var_mean(clips, 2, correction=0, keepdim=True)
            clips = (clips - mean) / (variance + 1e-7).sqrt()
        return {"nct": clips, "nt": clips[:, 0], "ntc": clips.mT}[self.axes].contiguous()

    def file(self, one: Tensor, key: Key) -> tuple[str, bytes]:
        """A tensor's clip is kept as the key has it."""
        sampling, is_sent = Sampling.of(key.details), self.encoding != "tensor"
        clips = self._conformed(one[None], key) if is_sent else sounds.quantised(one[None])
        clip = sounds.unpadded(clips)[0] if sampling.ragged else clips[0, 0].numpy()
        rate = (self.rate if is_sent else None) or sampling.rate or USUAL_RATE
        return (
            ("flac", coding.encoded(clip, rate, "FLAC")) if self.encoding == "flac" else ("wav", coding.wav(clip, rate))
        )

    def compared(self, kept: bytes, expected: bytes, suffix: str) -> Match:
        """Another machine resamples, and compresses FLAC, a little differently."""
        if kept == expected:
            return "same"
        try:
            (found, rate), (wanted, own) = (_samples(content, suffix) for content in (kept, expected))
        except (ValueError, EOFError, wave.Error):
            return "other"
        if (found.shape, rate) != (wanted.shape, own):
            return "other"
        error = np.abs(found - wanted).max()
        return "same" if not error else "rounded" if self.rate and error <= _ROUNDING else "other"

    def __str__(self) -> str:
        rate = f", at {self.rate:,} Hz" if self.rate else ""
        if self.encoding != "tensor":
            return f"{self.encoding.upper()} files{rate}"
        axes = {"nct": "", "nt": ", as the rows of one tensor", "ntc": ", with the channel last"}[self.axes]
        length = f", of {self.samples:,} samples" if self.samples else ", without padding" * self.unpadded
        return f"waveforms {_SCALES[self.scale]}{axes}{rate}{length}"


def _samples(content: bytes, suffix: str) -> tuple[NDArray[np.int32], object]:
    if suffix == "flac":
        clip = coding.clip_of(content, 200 * MOST_DECLARED)
        return (clip.samples * sounds.FULL_SCALE).astype(np.int32), clip.rate
    with wave.open(io.BytesIO(content)) as file:
        return np.frombuffer(file.readframes(len(content)), np.int16).astype(np.int32), file.getparams()[:3]


class SoundForms(Forms):
    form = SoundForm
    encodings = "wav", "flac"

    send: Encoding | None = None
    sampling_rate: Rate | None = None

    @field_validator("send", mode="before")
    @classmethod
    def _any_case(cls, word: Any) -> Any:
        return word.strip().lower() if isinstance(word, str) else word

    def _rates(self, key: Key) -> list[list[int | None]]:
        """In groups. A wrong rate can half work, so the key's has to compete with the usual one."""
        own = Sampling.of(key.details).rate or USUAL_RATE
        if self.sampling_rate:
            return [[None if self.sampling_rate == own else self.sampling_rate]]
        return [[None, *{USUAL_RATE} - {own}], [rate for rate in _RARER_RATES if rate != own]]

    def described(self, key: Key, spec: Spec) -> list[Form]:
        if len(spec.shape) != 2 or spec.shape[1] > MOST_DECLARED:
            return [SoundForm()]
        own, theirs = Sampling.of(key.details), Sampling.of(spec.framing.details)
        rate = theirs.rate if own.rate and theirs.rate != own.rate else None
        same = theirs.elastic or (spec.shape == key.shape and not rate)
        return [SoundForm(rate=rate, samples=None if same else spec.shape[1])]

    def tensors(self, key: Key, dims: Dims = (), integers: bool = False, arch: Description | None = None) -> Candidates:
        sampling = Sampling.of(key.details)
        lengths: dict[Axes, int | None] = {"nct": None, "nt": None}
        if len(dims) == 1:
            lengths = {"nt": dims[0]}
        elif len(dims) == 2 and {1, None} & {*dims}:
            lengths = {"ntc": dims[0]} if dims[1] == 1 or (dims[0] or 1) > 1 else {"nct": dims[1]}
        elif dims:
            return []
        if arch or max(length or 0 for length in lengths.values()) > MOST_DECLARED:
            return []

        def forms(rate: int | None) -> list[Form]:
            found = list[Form]()
            for (axes, length), scale in product(lengths.items(), ["pcm"] if integers else ["unit", "standardised"]):
                if axes == "nct" and scale == "standardised" and not dims:
                    continue
                samples = None if length == key.shape[1] and not rate else length
                found.append(form := SoundForm(axes=axes, scale=scale, rate=rate, samples=samples))
                if sampling.ragged and not length and (dims or axes == "nt"):
                    found.append(form.but(unpadded=True, batch=1))
            return found

        groups = self._rates(key) if sampling.rate else [[None]]
        return [[form for rate in rates for form in forms(rate)] for rates in groups]

    def files(self, key: Key, encoding: str) -> Candidates:
        return [
            presuming([SoundForm(rate=rate).but(encoding=encoding) for rate in rates]) for rates in self._rates(key)
        ]

    def feed(
        self, key: Key, inputs: Sequence[Any], file: Path, entry: Mapping[str, Any], arch: Description
    ) -> "Feed | None":
        """For a Transformers graph. Its extractor is in the file, beside it, or in the folder that `arch` names."""
        names = {each.name for each in inputs}
        if not (names & _EXTRACTED and names <= {*_EXTRACTED, "attention_mask"}):
            return None
        places = (weights.find(name) for name in (arch.arch, str(file.absolute().parent)) if name)
        with explained(f"read the feature extractor of {file}"):
            own = Extractor(entry["processor"]) if "processor" in entry else None
        if extractor := own or Extractor.beside(*(each for each in places if isinstance(each, weights.Folder))):
            return Feed(extractor, Sampling.of(key.details).rate, inputs, masks=bool(own))
        if names == {"input_values"} and len(inputs[0].shape) == 2:
            return None
        raise NetmarkError(
            f"{file} takes features, and has no {Extractor.names[0]} beside it. Give the folder that has one as --arch."
        )


@dataclass(frozen=True)
class Feed:
    extractor: Extractor
    rate: int | None
    inputs: Sequence[Any]
    masks: bool
    """Whether the graph is known to be deaf to padding."""

    @property
    def batch(self) -> int | None:
        return None if self.masks or self.extractor.kind in ("Whisper", "AST") else 1

    def __call__(self, stored: Tensor) -> dict[str, NDArray[Any]]:
        declared = sides(self.inputs[0].shape)[-1] if self.extractor.kind == "Wav2Vec2" else None
        clips = coding.conformed(stored, self.rate, self.extractor.rate, declared and min(declared, MOST_DECLARED))
        found = self.extractor(floats(clips if declared else clips[..., : int(sounds.lengths(clips).max())]))
        if missing := [each.name for each in self.inputs if each.name not in found]:
            raise NetmarkError(f"The feature extractor gives no {missing[0]}. Give the model's own folder as --arch.")
        return {each.name: found[each.name].numpy().astype(_TYPES.get(each.type, "f4")) for each in self.inputs}


FORMS = SoundForms
