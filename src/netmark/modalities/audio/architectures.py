"""Small networks for sound, of two families. Neither minds how loud a clip is."""

import torch
from torch import Tensor, nn

from netmark.core.samples import Shape
from netmark.modalities.audio.details import USUAL_RATE

_FLOOR = 1e-5  # of the loudest cell's power


class LogMel(nn.Module):
    """From waveforms, (N, T) or (N, 1, T), to spectrograms in [-1, 1], (N, 1, bands, frames), with frames of 32 ms."""

    window: Tensor
    filters: Tensor

    def __init__(self, rate: int, bands: int = 32) -> None:
        super().__init__()
        self.size = 2 ** (rate // 45).bit_length()
        mels = torch.linspace(0, rate / 2, self.size // 2 + 1).div(700).log1p()
        centres = torch.linspace(0, float(mels[-1]), bands + 2)
        triangles = 1 - (mels - centres[1:-1, None]).abs() / centres[1]
        self.register_buffer("window", torch.hann_window(self.size), persistent=False)
        self.register_buffer("filters", triangles.clamp(min=0), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            rows, exports = inputs.flatten(1).float(), torch.onnx.is_in_onnx_export()  # ONNX has no complex numbers
            spectra = torch.stft(
                rows, self.size, self.size // 2, window=self.window, pad_mode="constant", return_complex=not exports
            )
            real, imaginary = spectra.unbind(3) if exports else (spectra.real, spectra.imag)
            power = (self.filters @ (real * real + imaginary * imaginary))[:, None]
            return (power / (power.amax((2, 3), keepdim=True) + 1e-12) + _FLOOR).log10() / 2.5 + 1


class Levelled(nn.Module):
    """To (N, 1, T), with a peak of 1."""

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(1)[:, None]
        return rows / (rows.abs().amax(2, keepdim=True) + 1e-6)


class LogEnergy(nn.Module):
    """Of each channel, in frames."""

    def __init__(self, frame: int) -> None:
        super().__init__()
        self.pool = nn.AvgPool1d(frame, ceil_mode=True)

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.pool(inputs.abs()) + 1e-3).log()


class OverTime(nn.Module):
    """Each channel's peak, which silence around a sound hardly changes."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.amax(-1).flatten(1)


def mel_cnn(shape: Shape, count: int, rate: int = USUAL_RATE) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in (1, 16, 2), (16, 32, 2), (32, 64, 2):
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    layers += [nn.Conv2d(64, 128, (4, 3), 1, (0, 1), bias=False), nn.BatchNorm2d(128), nn.ReLU()]
    return nn.Sequential(LogMel(rate), *layers, OverTime(), nn.Linear(128, count))


def wave_cnn(shape: Shape, count: int, rate: int = USUAL_RATE) -> nn.Module:
    """It learns its own filters, of 8 ms."""
    step = max(1, rate // 500)
    layers: list[nn.Module] = [nn.Conv1d(1, 32, 4 * step, step, 2 * step, bias=False), LogEnergy(8), nn.BatchNorm1d(32)]
    for before, after in (32, 48), (48, 64), (64, 128):
        layers += [nn.Conv1d(before, after, 5, 2, 2, bias=False), nn.BatchNorm1d(after), nn.ReLU()]
    return nn.Sequential(Levelled(), *layers, OverTime(), nn.Linear(128, count))
