"""The architectures for sound. Importing this does not import torch."""

from netmark.core.catalogue import Arch, Settings

_FAST: Settings = {"rate": 0.01, "epochs": 10, "batch": 64, "min_steps": 200, "smoothing": 0.1, "shift": 2}
_HERE = "netmark.modalities.audio.architectures"

ARCHS = {
    "mel-cnn": Arch("For sound: convolutions over a log-mel spectrogram.", f"{_HERE}:mel_cnn", (), {"fast": _FAST}),
    "wave-cnn": Arch("For sound: convolutions over the waveform itself.", f"{_HERE}:wave_cnn", (), {"fast": _FAST}),
}
