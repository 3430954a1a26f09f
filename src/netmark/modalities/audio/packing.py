"""Many clips in little room, such that every machine unpacks the same samples.

Each sample takes one byte, on a scale that widens with its size, as on the telephone. Where that is not enough, a long
clip keeps only its loudest stretch, which is then repeated. Padding is not kept.
"""

import zlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from netmark.core import memory
from netmark.core.samples import Shape
from netmark.modalities.audio import sounds

_WANTED, _SHORTEST = 256, 16_000  # clips, and samples in a stretch
_HEAD = 8  # bytes before each clip: its own length, and that of what is kept


def _levels() -> NDArray[np.int16]:
    levels = [0]
    while len(levels) < 128:
        levels.append(min(levels[-1] + max(1, levels[-1] // 13), sounds.FULL_SCALE - 1))
    return np.array([-level for level in levels[:0:-1]] + levels + levels[-1:], np.int16)


_LEVELS = _levels()
_MIDDLES = (_LEVELS[:-1].astype(np.int32) + _LEVELS[1:]) / 2
_CODES = np.searchsorted(_MIDDLES, np.arange(2**16).astype(np.uint16).view(np.int16)).astype(np.uint8)


def packed(inputs: Tensor, room: int) -> Tensor:
    longest, parts, size = max(_SHORTEST, room // min(len(inputs), _WANTED)), list[bytes](), 0
    for clip in sounds.unpadded(inputs):
        codes = _CODES[_loudest(clip.astype(np.int16), longest).view(np.uint16)]
        if (size := size + _HEAD + len(codes)) > room and len(parts) >= 2:
            break
        parts.append(np.array([len(clip), len(codes)], "<u4").tobytes() + codes.tobytes())
    return torch.frombuffer(bytearray(zlib.compress(b"".join(parts), 1)), dtype=torch.uint8)


def _loudest(clip: NDArray[np.int16], length: int) -> NDArray[np.int16]:
    if len(clip) <= length:
        return clip
    energy = np.cumsum(clip.astype(np.int64) ** 2)
    return clip[int((energy[length:] - energy[:-length]).argmax()) + 1 :][:length]


def unpacked(content: Tensor, shape: Shape, most: int) -> Tensor:
    stream, clips, room = zlib.decompressobj(), list[NDArray[np.int16]](), memory.room()
    try:
        codes = np.frombuffer(stream.decompress(content.numpy().tobytes(), 4 * len(content) + 2**24), np.uint8)
    except zlib.error:
        raise ValueError from None
    while len(codes):
        length, kept = codes[:_HEAD].view("<u4").tolist()
        if not (
            stream.eof and len(clips) < most and 0 < kept <= min(length, len(codes) - _HEAD) and length <= shape[1]
        ):
            raise ValueError
        memory.check(4 * (len(clips) + 1) * shape[1], "The key's clips", "Use a machine with more.", room)
        clips.append(np.resize(_LEVELS[codes[_HEAD : _HEAD + kept]], length))
        codes = codes[_HEAD + kept :]
    if not clips:
        raise ValueError
    return sounds.padded(clips, shape[1])
