"""Changing clips, and making them up.

A stored clip is 16-bit, starts at its first sample, and ends at its last that is not 0. What a key replays uses whole
numbers only.
"""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from netmark.core.streams import Stream

FULL_SCALE = 32768

_DELAYS, _SPEEDS = (0, 4, 1, 2, 3, -2, -1, 6, 9), (0, 2, 4, 6, 8, -8, -6, -4, -2)
"""In steps. Twins learn the second and the last of each, and outlast a shift only if those delays are long."""
_UNIT, _LONGEST_STEP = 128, 128  # a step is this share of the speed, or of the clip up to so many samples
_BANDS, _SPANS, _FRAME = 8, 8, 256
_COLOURS, _DECIBELS = 32, 24
_PERIOD = 2**16


def quantised(inputs: Tensor) -> Tensor:
    if inputs.dtype == torch.int16:
        return inputs
    return (inputs.float() * FULL_SCALE).round_().clamp_(-FULL_SCALE, FULL_SCALE - 1).short()


def lengths(inputs: Tensor) -> Tensor:
    """Of each clip without its padding. Silence throughout is no padding."""
    return inputs.shape[-1] - (inputs.flatten(1) != 0).byte().flip(1).argmax(1)


def unpadded(inputs: Tensor) -> list[NDArray[np.generic]]:
    rows = inputs.detach().cpu().flatten(1)
    return [row[:length] for row, length in zip(rows.numpy(), lengths(rows).tolist(), strict=True)]


def padded(clips: list[NDArray[np.int16]], length: int) -> Tensor:
    """Cut or filled with zeros. A clip that ends in silence gets the least sample there is, and so keeps its length."""
    stored = np.zeros((len(clips), 1, length), np.int16)
    for row, clip in zip(stored[:, 0], clips, strict=True):
        end = min(length, len(clip))
        row[:end] = clip[:end]
        row[end - 1] = row[end - 1] or 1
    return torch.from_numpy(stored)


def moved(inputs: Tensor, moves: Tensor) -> Tensor:
    """A little earlier or later, and slower or faster. A clip that fills its shape still does."""
    length, result = inputs.shape[-1], inputs.cpu().numpy().copy()
    step = min(length // _UNIT, _LONGEST_STEP)
    for row, own, move in zip(result[:, 0], lengths(inputs).tolist(), moves.tolist(), strict=True):
        if not move:
            continue
        pace, lag = divmod(move, len(_DELAYS))
        delay, speed = max(step * _DELAYS[lag], -(own // 8)), _UNIT + _SPEEDS[pace]
        end = length if own == length else min(length, (own + delay) * _UNIT // speed + 1)
        places, shares = (part[:end] for part in _places(length, speed))
        silence, mirrored = np.zeros(max(delay, 0), np.int32), np.resize(row[:own][::-1], own // 8 + 4 * step + 4)
        clip = np.concatenate([silence, row[max(-delay, 0) : own], mirrored])
        first = clip.take(places)
        row[:end], row[end:] = first + ((clip[1:].take(places) - first) * shares + _UNIT // 2) // _UNIT, 0
    return torch.from_numpy(result)


@lru_cache(4 * len(_SPEEDS))
def _places(length: int, speed: int) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    places, shares = np.divmod(np.arange(length) * speed, _UNIT)
    return places, shares.astype(np.int32)


def blended(first: Tensor, second: Tensor, shares: Tensor) -> Tensor:
    """Both at once. The second is first brought to the other's level, or the louder would always win."""
    first, second, weights = first.int(), second.int(), shares.int().view(-1, 1, 1)
    own, other = (part.abs().amax(2, keepdim=True).clamp(min=1) for part in (first, second))
    mixed = first.mul_(128 * weights).add_(second.mul_(128 * (256 - weights) * own // other))
    return mixed.add_(2**14).bitwise_right_shift_(15).clamp_(-FULL_SCALE, FULL_SCALE - 1).short()


def played(inputs: Tensor, speed: Tensor, start: Tensor, share: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """From `start` on, which is a share of each clip, to that `share` of it. With the mask of what is not padding."""
    rows, length = inputs.flatten(1), inputs.shape[-1]
    last = (lengths(rows)[:, None] - 1).clamp(min=1).float()
    places = torch.addcmul(start * last, torch.arange(length, device=rows.device).float(), speed)
    inside = (places <= share * last) | (last == length - 1)
    places = places.abs_().sub_(last).abs_().neg_().add_(last).clamp_(min=0)  # mirrored at both ends
    whole = places.long()
    later = F.pad(rows[:, 1:], (0, 1))
    return torch.lerp(rows.gather(1, whole), later.gather(1, whole), places.frac_()), inside


def varied(inputs: Tensor, strength: Tensor | float = 1.0, cut: float = 0.0) -> Tensor:
    """Another speed, start, tone, level and hiss. Up to the share `cut` goes from each end."""
    count, length, device = len(inputs), inputs.shape[-1], inputs.device
    speed, start, tone, gain, hiss = strength * (2 * torch.rand(5, count, 1, device=device) - 1)
    early, late = cut * torch.rand(2, count, 1, device=device)
    rows, inside = played(inputs.float(), (0.1 * speed).exp(), 0.06 * start + early, 1 - late)
    rows = torch.addcmul(rows, F.pad(rows[:, :-1], (1, 0)), 0.8 * tone.tanh())
    peak = rows.abs().amax(1, keepdim=True).clamp(min=1e-9)
    wanted = (inputs.flatten(1).abs().amax(1, keepdim=True) * (0.5 * gain).exp()).clamp(max=0.99)
    noise = torch.randn(2 * length, device=device).unfold(0, length, 1)[torch.randint(length, (count,), device=device)]
    rows = rows.mul_(wanted / peak).addcmul_(noise, 0.012 * wanted * hiss.clamp(min=0))
    return rows.mul_(inside).clamp_(-1, 1)[:, None]


def coloured(inputs: Tensor) -> Tensor:
    """As through a poor loudspeaker: each band is louder or softer at random, and the peak stays."""
    spectra = torch.fft.rfft(inputs)
    gains = F.interpolate(2 * torch.rand(len(inputs), 1, _COLOURS).to(inputs) - 1, spectra.shape[2], mode="linear")
    rows = torch.fft.irfft(spectra * 10 ** (gains * _DECIBELS / 20), inputs.shape[2]) * (inputs != 0)
    return rows * inputs.abs().amax(2, keepdim=True) / rows.abs().amax(2, keepdim=True).clamp(min=1e-9)


def sketch(inputs: Tensor) -> Tensor:
    """The loudness of a few bands in a few spans of time, against the loudest. What is 30 dB below that is lost."""
    frames = F.pad(inputs.flatten(1).float(), (0, -inputs.shape[-1] % _FRAME)).unflatten(1, (-1, _FRAME))
    power = torch.fft.rfft(frames * torch.hann_window(_FRAME, device=inputs.device))[..., 1:].abs().square()
    edges = 0, 6, 12, 20, 30, 44, 64, 92, 128
    bands = torch.stack([power[..., edges[band] : edges[band + 1]].sum(2) for band in range(_BANDS)], 1)
    cells = F.adaptive_avg_pool1d(bands, _SPANS).flatten(1)
    return (cells / cells.amax(1, keepdim=True).clamp(min=1e-20) + 1e-3).log10()


def tunes(stream: Stream, count: int, length: int, rate: int, ragged: bool) -> Tensor:
    """A few gliding notes, each with overtones and breath of its own."""
    clips = []
    for number in range(count):
        own = stream / number
        notes = 1 + (own / "notes").integer(4)
        each = (length - ragged * (own / "length").integer(2 * length // 3)) // notes
        clip = np.concatenate([_note(own / note, each + (note == 0) * notes, rate) for note in range(notes)])
        clips.append(clip.astype(np.int16))
    return padded(clips, length)


def _note(stream: Stream, length: int, rate: int) -> NDArray[np.int64]:
    pitch, glide, level, breath, attack, *overtones = stream.integers(256, 13).tolist()
    times = np.arange(length)
    step = min((90 + pitch * pitch // 128) * _PERIOD // rate, _PERIOD // 4)
    phase = np.cumsum(step + step * (glide - 128) * times // (400 * length))
    heard = [(order, weight**3 + 1) for order, weight in enumerate(overtones, 1) if 3 * order * step < _PERIOD]
    tone = sum(weight * _sine(order * phase) for order, weight in heard) // sum(weight for _, weight in heard)
    peak = length * (16 + attack // 2) // 256 + 1
    envelope = np.minimum(256 * times // peak, 256 * (length - times) // (length - peak + 1))
    return (tone + (stream / "breath").noise(breath**3 // 4096 + 64, length)) * envelope * (64 + level) // 2**17


def _sine(phase: NDArray[np.int64]) -> NDArray[np.int64]:
    """Two parabolas, of height 2^14."""
    centred = phase % _PERIOD - _PERIOD // 2
    return centred * (_PERIOD // 2 - np.abs(centred)) // 2**14


def hiss(stream: Stream, count: int, length: int) -> Tensor:
    return torch.from_numpy(stream.noise(2000, count, 1, length)).short()
