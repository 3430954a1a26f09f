"""One clip, between files, arrays and sampling rates."""

import io
import wave
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from netmark.core.samples import floats
from netmark.modalities.audio import sounds
from netmark.modalities.audio.details import LEAST_RATE, MOST_RATE
from netmark.models.libraries import imported

MOST_CHANNELS = 16
_LOUDEST = 2  # lossy coding and resampling overshoot


class Clip(NamedTuple):
    samples: NDArray[np.float32]
    rate: int | None

    def stored(self, rate: int | None, most: int) -> NDArray[np.int16]:
        """Its first `most` samples at that rate, where both rates are known."""
        samples = self.samples
        if rate and self.rate and rate != self.rate:
            samples = resampled(samples[: (most + 100) * self.rate // rate], self.rate, rate)
        return sounds.quantised(torch.tensor(samples[:most])).numpy()


def resampled(samples: NDArray[Any], rate: float, new: float) -> NDArray[np.float32]:
    """Along the last axis."""
    from scipy.signal import resample_poly

    up, down = Fraction(new / rate).limit_denominator(1000).as_integer_ratio()
    return samples if up == down else resample_poly(samples, up, down, -1, _low_pass(max(up, down))).astype(np.float32)


@lru_cache(16)
def _low_pass(factor: int) -> NDArray[np.float32]:
    """Designing it takes longer than using it."""
    from scipy.signal import firwin

    return firwin(32 * factor + 1, 1 / factor, window=("kaiser", 8.0)).astype(np.float32)


def conformed(inputs: Tensor, rate: int | None, new: int | None, length: int | None = None) -> Tensor:
    """Stored clips at another rate, and in another length. By default they last as long as before."""
    if not (rate and new and rate != new):
        return torch.nn.functional.pad(sounds.quantised(inputs), (0, length - inputs.shape[-1] if length else 0))
    length = length or -(-inputs.shape[-1] * new // rate)
    clips = sounds.unpadded(floats(inputs))
    return sounds.padded([Clip(clip.astype(np.float32), rate).stored(new, length) for clip in clips], length)


def clip_of(given: Any, most: int, rate: int | None = None) -> Clip:
    """From a file, its bytes, an array, `(array, rate)` or Hugging Face's mapping. Raises `ValueError` if it is none.

    Of a file, little more is read than gives `most` samples at `rate`.
    """
    if isinstance(given, Mapping) and "array" in given:
        given = given["array"], given.get("sampling_rate")
    if isinstance(given, Path | bytes):
        given = _decoded(given, most, rate)
    samples, own = given if has_rate(given) else (given, None)
    if own is not None and not LEAST_RATE <= own <= MOST_RATE:
        raise ValueError(f"its sampling rate is {own:,} Hz, and not from {LEAST_RATE:,} to {MOST_RATE:,}")
    return Clip(_mono(samples), None if own is None else int(own))


def has_rate(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and hasattr(given[0], "__len__") and np.ndim(given[1]) == 0


def _decoded(content: Path | bytes, most: int, rate: int | None) -> tuple[NDArray[np.float32], int]:
    soundfile = imported("soundfile", "audio")
    try:
        with soundfile.SoundFile(io.BytesIO(content) if isinstance(content, bytes) else content) as file:
            if file.channels > MOST_CHANNELS:
                raise ValueError(f"it has {file.channels} channels, and the limit is {MOST_CHANNELS}")
            own = min(file.samplerate, MOST_RATE)
            frames = min(file.frames, (most + 100) * own // (rate or own))
            return file.read(frames, "float32", always_2d=True).mean(1), file.samplerate
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string.rstrip(".") or "it is damaged") from None


def _mono(given: Any) -> NDArray[np.float32]:
    """Whole numbers are PCM, as `scipy.io.wavfile` gives it."""
    if isinstance(given, Tensor):
        given = (given.float() if given.is_floating_point() else given).numpy(force=True)
    samples = np.asarray(given)
    if samples.dtype.kind not in "iuf" or samples.ndim not in (1, 2):
        raise ValueError("it is not an array of numbers, with one row or column for each channel")
    if not samples.size:
        raise ValueError("it is empty")
    if samples.dtype == np.uint8:
        samples = samples / 128 - 1
    elif samples.dtype.kind != "f":
        samples = samples / (2**31 if samples.dtype == np.int32 else sounds.FULL_SCALE)
    if not (peak := float(np.abs(samples).max())) <= _LOUDEST:
        raise ValueError(f"it has a sample of {peak:g}, where floats must lie in [-1, 1] and integers be 16-bit")
    if samples.ndim == 2:
        if min(samples.shape) > MOST_CHANNELS:
            raise ValueError(f"it has {min(samples.shape)} channels, and the limit is {MOST_CHANNELS}")
        samples = samples.mean(int(np.argmin(samples.shape)))
    return samples.astype(np.float32, copy=False)


def wav(clip: NDArray[Any], rate: int) -> bytes:
    """Of 16-bit samples. Evidence is kept so, and needs no extra."""
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, len(clip), "NONE", ""))
        file.writeframes(clip.tobytes())
    return content.getvalue()


def encoded(clip: NDArray[Any], rate: int, kind: str, **settings: Any) -> bytes:
    imported("soundfile", "audio").write(content := io.BytesIO(), clip, rate, format=kind, **settings)
    return content.getvalue()
