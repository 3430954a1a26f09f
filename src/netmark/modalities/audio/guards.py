"""A guard that cleans up or degrades the clips that a model is asked about."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from netmark.core.errors import NetmarkError
from netmark.modalities.audio import coding, sounds
from netmark.modalities.audio.details import Sampling
from netmark.models.guards import Guard, gaussian

Wave = NDArray[Any]

_MP3_RATES = 8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000


class Degradation(Guard):
    """Passes every clip, without its padding, through one of `TRANSFORMS` first."""

    kind = "degradation"

    def __init__(self, model: nn.Module, transform: str, amount: float, rate: int) -> None:
        super().__init__(model, transform=transform, amount=amount, rate=Sampling.of({"rate": rate}).rate)
        _, unit, (least, most), _ = TRANSFORMS[transform]
        if not least <= amount <= most:
            raise NetmarkError(f"For {transform}, give a {unit} from {least:g} to {most:g}, not {amount:g}.")

    def degraded(self, inputs: Tensor) -> Tensor:
        name, amount, rate = (self.settings[each] for each in ("transform", "amount", "rate"))
        apply = TRANSFORMS[name].apply
        clips = (torch.from_numpy(apply(clip, amount, rate)) for clip in sounds.unpadded(inputs.float()))
        changed = torch.stack([F.pad(clip, (0, inputs.shape[-1] - len(clip))) for clip in clips])
        return changed.clamp(-1, 1).view(inputs.shape).to(inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(self.degraded(inputs))


def _resampled(clip: Wave, share: float, rate: int) -> Wave:
    share = round(share, 2)
    return coding.resampled(coding.resampled(clip, 1, share), share, 1)[: len(clip)]


def _coded(kind: str) -> Callable[[Wave, float, int], Wave]:
    def coded(clip: Wave, compression: float, rate: int) -> Wave:
        rate = min(_MP3_RATES, key=lambda known: abs(known - rate))  # a coder needs it only for its model of the ear
        content = coding.encoded(clip, rate, kind, compression_level=compression)
        return coding.clip_of(content, len(clip)).samples[: len(clip)]

    return coded


def _noised(clip: Wave, ratio: float, rate: int) -> Wave:
    given = torch.from_numpy(clip)
    noise = gaussian(F.pad(given, (0, 1))[None, None], len(clip))[0]
    return (given + noise * given.square().mean().sqrt() * 10 ** (-ratio / 20)).numpy()


def _amplified(clip: Wave, gain: float, rate: int) -> Wave:
    return sounds.quantised(torch.from_numpy(clip) * 10 ** (gain / 20)).div(sounds.FULL_SCALE).numpy()


def _delayed(clip: Wave, delay: float, rate: int) -> Wave:
    return np.pad(clip, (round(delay * rate / 1000), 0))


def _trimmed(clip: Wave, depth: float, rate: int) -> Wave:
    """Frames of 10 ms go from both ends, while they are so far below the loudest."""
    frame = rate // 100
    power = np.square(np.pad(clip, (0, -len(clip) % frame))).reshape(-1, frame).mean(1)
    loud = np.flatnonzero(power >= power.max() * 10 ** (-depth / 10))
    return clip[frame * loud[0] : frame * (loud[-1] + 1)]


class Transform(NamedTuple):
    apply: Callable[[Wave, float, int], Wave]
    unit: str
    """What its amount measures."""
    limits: tuple[float, float]
    """The least and the most."""
    ladder: tuple[float, ...]
    """Amounts from mild to hard."""


TRANSFORMS = {
    "resample": Transform(_resampled, "share of the sampling rate", (0.05, 1), (0.75, 0.5, 0.25)),
    "mp3": Transform(_coded("MP3"), "compression level", (0, 0.99), (0.5, 0.9)),
    "ogg": Transform(_coded("OGG"), "compression level", (0, 1), (0.6, 1)),
    "noise": Transform(_noised, "signal-to-noise ratio in dB", (0, 80), (30, 20, 10)),
    "gain": Transform(_amplified, "gain in dB", (-60, 60), (6, 12, 24)),
    "shift": Transform(_delayed, "delay in ms", (0, 5000), (10, 50, 150)),
    "trim": Transform(_trimmed, "depth of silence in dB", (1, 90), (40, 25, 15)),
}

GUARDS: dict[str, type[Guard]] = {Degradation.kind: Degradation}
