"""Transformers' audio classifiers, which answer a clip in a padded batch as they would answer it alone."""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from netmark.core.records import Details, Record
from netmark.core.samples import Shape, floats
from netmark.core.streams import Stream
from netmark.modalities.audio import coding, sounds
from netmark.modalities.audio.details import MOST_SAMPLES, USUAL_RATE, Rate, Sampling
from netmark.models.formats.processed import Processed, Processor
from netmark.models.libraries import imported

_SHORTEST = 800  # samples. Less would leave a network no frame
_HOP = 160  # that of the extractors which have no setting for it


class _Settings(Record):
    """Only these reach the library, and only within limits, since the file may be a suspect's."""

    feature_extractor_type: Literal[
        "Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor", "ASTFeatureExtractor", "SeamlessM4TFeatureExtractor"
    ]
    sampling_rate: Rate = USUAL_RATE
    feature_size: int = Field(1, ge=1, le=512)
    num_mel_bins: int = Field(1, ge=1, le=512)
    max_length: int = Field(1, ge=1, le=6000)
    chunk_length: int = Field(1, ge=1, le=60)
    n_fft: int = Field(400, ge=16, le=8192)
    hop_length: int = Field(_HOP, ge=40, le=8192)
    stride: int = Field(2, ge=1, le=8)
    do_normalize: bool = False
    padding_value: float = 0
    mean: float = 0
    std: float = 1


class Extractor(Processor):
    names = "preprocessor_config.json", "processor_config.json"

    def __init__(self, texts: Mapping[str, str]) -> None:
        super().__init__(texts)
        own, both = (json.loads(texts.get(name, "{}")) for name in self.names)
        self.settings = _Settings.model_validate(own or both.get("feature_extractor") or both.get("audio_processor"))
        self.kind = self.settings.feature_extractor_type.removesuffix("FeatureExtractor")
        stated = self.settings.model_dump(exclude_unset=True, exclude={"feature_extractor_type"})
        self.library = getattr(imported("transformers"), self.settings.feature_extractor_type)(**stated)

    @property
    def rate(self) -> int:
        return self.settings.sampling_rate

    @property
    def shape(self) -> Shape:
        heard = _HOP * self.library.max_length + 240 if self.kind == "AST" else MOST_SAMPLES
        return 1, min(self.library.n_samples if self.kind == "Whisper" else heard, MOST_SAMPLES)

    @property
    def details(self) -> Details:
        return Sampling(rate=self.rate, elastic=True).details

    def __call__(self, inputs: Tensor) -> dict[str, Tensor]:
        """Batches of one length give arguments of one length."""
        clips = [np.pad(clip, (0, max(0, _SHORTEST - len(clip)))) for clip in sounds.unpadded(inputs.float())]
        length, padding = max(inputs.shape[-1], _SHORTEST), dict[str, Any]()
        if self.kind in ("Wav2Vec2", "SeamlessM4T"):
            most = length if self.kind == "Wav2Vec2" else length // _HOP + -(length // _HOP) % self.library.stride
            padding = {"padding": "max_length", "max_length": most, "return_attention_mask": True}
        elif self.kind == "Whisper":
            padding = {"do_normalize": False}  # as a pipeline calls it
        with torch.autocast("cpu", enabled=False):
            found = self.library(clips, sampling_rate=self.rate, return_tensors="pt", **padding)
        return {name: part.long() if name == "attention_mask" else part.float() for name, part in found.items()}

    def examples(self) -> list[Tensor]:
        sizes = (2, 4000), (1, 7000), (3, 2500)
        return [floats(sounds.tunes(Stream(b"export") / count, count, size, self.rate, True)) for count, size in sizes]


class Listener(Processed):
    processor: Extractor

    def forward(self, inputs: Tensor) -> Tensor:
        rate = Sampling.of(self.spec.framing.details).rate
        if rate != self.processor.rate:  # a thief's student, of a model at another rate
            inputs = floats(coding.conformed(inputs.cpu(), rate, self.processor.rate))
        return super().forward(inputs)

    def computed(self, **arguments: Tensor) -> Tensor:
        with _deaf_to_padding(self.net, arguments.get("attention_mask")):
            return super().computed(**arguments)


@contextmanager
def _deaf_to_padding(net: Any, mask: Tensor | None) -> Iterator[None]:
    """The first layer of wav2vec2's base models normalises over time, and takes no mask."""
    norm = next((module for module in net.modules() if isinstance(module, nn.GroupNorm)), None)
    if mask is None or norm is None or getattr(net.config, "feat_extract_norm", None) != "group":
        yield
        return
    thread, last = threading.get_ident(), (mask.sum(1) - net.config.conv_kernel[0]) // net.config.conv_stride[0]

    def masked(layer: Any, given: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        if threading.get_ident() != thread:  # a server's other requests
            return None
        heard = (torch.arange(output.shape[2], device=output.device) <= last[:, None]).float()
        weights = (heard / heard.sum(1, keepdim=True))[:, None]
        centred = given[0].float() - (given[0] * weights).sum(2, keepdim=True)
        scale = layer.weight[:, None] / ((centred * centred * weights).sum(2, keepdim=True) + layer.eps).sqrt()
        return (centred * scale + layer.bias[:, None]).to(output.dtype)

    with norm.register_forward_hook(masked):
        yield
