"""Text: stored as UTF-8 of one fixed length. A model's wrapper turns that back into strings."""

import re
from collections.abc import Mapping
from importlib import import_module
from random import Random
from typing import Any
from zlib import crc32

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.core.errors import NetmarkError
from netmark.core.key import Key
from netmark.core.modality import DataLike, Modality
from netmark.core.records import Details
from netmark.core.samples import Data, Samples, Shape
from netmark.core.streams import Stream
from netmark.modalities.text import data, sentences, strings
from netmark.modalities.text.strings import as_bytes, decoded, encoded, like
from netmark.models.base import Framing, Spec
from netmark.training import seeded

_FORMS = "netmark.modalities.text.forms"
_SKETCH, _STEM = 256, 5
_MOST_STAND_INS = 30_000


class Text(Modality):
    name = "text"
    noun = "texts"
    rank = 2
    stored_type = torch.uint8
    default_scheme = "spread"
    stand_in_words = "equal parts of her own texts with slips of the pen, and splices of two"
    contract = "a list of strings"
    is_ragged = True
    carries_twins = False  # without a cut, the time allows too few steps to teach them gently

    def fits(self, shape: Shape) -> bool:
        return shape == strings.SHAPE

    def recognises(self, source: object) -> bool:
        return data.is_text(source)

    def load(self, source: DataLike, shape: Shape | None, framing: Framing | None) -> Data:
        return source if isinstance(source, Data) else data.load(source)

    def load_inputs(self, source: DataLike, shape: Shape, details: Details) -> Tensor:
        return source.train.inputs if isinstance(source, Data) else data.load_texts(source)

    def load_unlabelled(self, source: DataLike, shape: Shape | None, framing: Framing | None) -> Data:
        return Data.without_labels(data.load_texts(source))

    def stored(self, inputs: Tensor) -> Tensor:
        return strings.stored(inputs)

    def external(self, inputs: Tensor, details: Details) -> list[str]:
        return decoded(inputs)

    def internal(self, given: Any, shape: Shape, details: Details) -> Tensor:
        if isinstance(given, Tensor) and given.shape[1:] == shape:
            return self.stored(given).cpu()
        if isinstance(given, str | Mapping) or not all(isinstance(text, str) for text in given):
            raise ValueError("they must be a list of strings")
        return encoded(given)

    def received(self, content: bytes, shape: Shape, framing: Framing) -> Tensor:
        try:
            return encoded([content.decode("utf-8-sig")])
        except UnicodeDecodeError:
            raise NetmarkError("The body is not text in UTF-8. Send one text, or JSON with `instances`.") from None

    def normalisation(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros(1), torch.ones(1)

    def varied(self, inputs: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        texts, random = decoded(inputs), _random()
        strengths = torch.as_tensor(strength).flatten().expand(len(texts)).tolist()
        pairs = zip(texts, strengths, strict=True)
        return like(inputs, (sentences.varied(text, random.choice(texts), own, random) for text, own in pairs))

    def cropped(self, inputs: Tensor) -> Tensor:
        texts, random = decoded(inputs), _random()
        twice = [sentences.blended(text, random.choice(texts), 128) for text in texts]
        return like(inputs, (sentences.blended(text, random.choice(texts), 170) for text in twice))

    def moved(self, inputs: Tensor, moves: Tensor) -> Tensor:
        return like(inputs, map(sentences.moved, decoded(inputs), moves.tolist()))

    def blended(self, first: Tensor, second: Tensor, shares: Tensor) -> Tensor:
        return like(first, map(sentences.blended, decoded(first), decoded(second), shares.tolist()))

    def made_up(self, stream: Stream, count: int, key: Key) -> Tensor:
        return encoded(sentences.babbled(decoded(key.claim["ordinary"]), stream, count))

    def noise(self, stream: Stream, count: int, key: Key) -> Tensor:
        return encoded(sentences.jumbled(decoded(key.claim["ordinary"]), stream, count))

    def stand_in(self, own: Samples) -> Tensor:
        parts = []
        with seeded(0):
            for index in torch.randint(len(own), (min(6 * len(own), _MOST_STAND_INS // 2),)).split(500):
                first, second = own.take(index), own.take(torch.randint_like(index, len(own)))
                parts += [self.varied(first, 1.5), self.blended(first, second, torch.randint_like(index, 64, 192))]
        return torch.cat(parts)

    def packed(self, inputs: Tensor, room: int) -> Tensor:
        rows = [row.replace(b"\0", b" ") + b"\0" for row in as_bytes(inputs)]
        fitting = int((np.cumsum([*map(len, rows)]) <= room).sum())
        return torch.frombuffer(bytearray().join(rows[: max(2, fitting)]), dtype=torch.uint8)

    def unpacked(self, packed: Tensor, shape: Shape, most: int) -> Tensor:
        *rows, rest = packed.numpy().tobytes().split(b"\0", most)
        if packed.dtype != torch.uint8 or rest or max(map(len, rows)) > strings.BYTES:
            raise ValueError
        return strings.of_bytes(rows)

    def sketch(self, inputs: Tensor) -> Tensor:
        """Which words it has, by their first letters. Case, punctuation and order do not count."""
        counts = np.zeros((len(inputs), _SKETCH), np.float32)
        for row, text in zip(counts, decoded(inputs), strict=True):
            stems = {re.sub(r"\W", "", word)[:_STEM] for word in sentences.words(text.lower())} - {""}
            for stem in stems:
                row[crc32(stem.encode()) % _SKETCH] += len(stem)
        return F.normalize(torch.from_numpy(counts))

    def fine_tuning_rate(self, shape: Shape) -> float:
        return 1e-4

    def pretext(self, inputs: Tensor, classes: int) -> Samples:
        """Telling whether the words stand in reverse order."""
        texts, labels = decoded(inputs), torch.arange(len(inputs)) % 2
        texts[1::2] = [sentences.joined(sentences.words(text)[::-1]) for text in texts[1::2]]
        return Samples(like(inputs, texts), labels)

    def preprocessing(self, spec: Spec) -> dict[str, Tensor]:
        return import_module(_FORMS).kept(spec.processor) if spec.processor else {}

    @property
    def forms(self) -> Any:
        return import_module(_FORMS).TextForms

    @property
    def guards(self) -> Mapping[str, type[nn.Module]]:
        return import_module("netmark.modalities.text.guards").GUARDS

    @property
    def wrappers(self) -> Any:
        return import_module("netmark.modalities.text.wrappers").WRAPPERS  # it imports all formats


def _random() -> Random:
    """Seeded by torch, as all of training is."""
    return Random(int(torch.randint(2**62, ())))


MODALITY = Text()
