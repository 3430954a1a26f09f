"""Telling sound from other data, quickly, where no model says what it takes."""

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from netmark.core import sheets
from netmark.core.files import is_hidden
from netmark.core.sources import Kind
from netmark.modalities.audio.coding import has_rate
from netmark.modalities.audio.details import FEWEST_SAMPLES, LEAST_RATE

SUFFIXES = (
    *(".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au"),
    *(".m4a", ".aac", ".wma"),  # soundfile cannot read these, but clips must not be skipped as strays
)
CLIPS = Kind("clip", SUFFIXES, ("audio", "audios", "wav", "wavs", "flac", "mp3", "clips", "recordings", "data"))
PATHS = "path", "filepath", "audiopath", "audiofilepath", "filename", "file", "fname", "audio", "wav", "clip", "id"

_FILES, _ROWS = 300, 16
_WIDER_THAN_TABLES, _WIDE = 4096, 1000


def is_sound(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        if sheet := sheets.peek(source, PATHS):
            return bool(clip_columns(sheet))
        return _holds_clips(Path(source).expanduser()) if str(source) else False
    if isinstance(source, Dataset):
        return _are_clips(_first_of(source))
    return _are_clips(source[0] if isinstance(source, tuple) and len(source) == 2 else source)


def clip_columns(sheet: sheets.Sheet) -> list[str]:
    return [name for name, cells in sheet.columns.items() if 2 * sum(map(_names_a_clip, cells)) > len(cells)]


def _names_a_clip(cell: object) -> bool:
    """Hugging Face's Parquet files hold a file's name beside its bytes."""
    if isinstance(cell, Mapping):
        return _names_a_clip(cell.get("path")) or (cell.get("bytes") or b"")[:4] in (b"fLaC", b"OggS")
    return isinstance(cell, str | Path) and str(cell).strip().lower().endswith(SUFFIXES)


def _holds_clips(folder: Path) -> bool:
    """Transcripts and the like may lie beside them."""
    names = (name for _, _, names in os.walk(folder, followlinks=True) for name in names if not is_hidden(name))
    seen = [name.lower().endswith(SUFFIXES) for name in islice(names, _FILES)]
    return 5 * sum(seen) > len(seen)


def _first_of(dataset: Any) -> list[Any]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return []
    try:
        items = [dataset[index] for index in range(min(2, len(dataset)))]
    except Exception:  # the user's own code: whichever modality reads it will say what is wrong
        return []
    return [item[0] for item in items if isinstance(item, tuple | list) and item]


def _are_clips(inputs: Any) -> bool:
    if not isinstance(inputs, Sequence | np.ndarray | Tensor) or not getattr(inputs, "ndim", 1) or not len(inputs):
        return False
    first = inputs[0]
    if has_rate(first):
        return isinstance(first[1], Real) and float(first[1]) >= LEAST_RATE and not isinstance(first[0], str)
    if _names_a_clip(first) or (isinstance(first, Mapping) and "array" in first):
        return True
    if not isinstance(first, list | np.ndarray | Tensor):
        return False
    try:
        rows = [np.asarray(row.detach().cpu() if isinstance(row, Tensor) else row) for row in inputs[:_ROWS]]
    except (ValueError, TypeError):
        return False
    if not all(row.dtype.kind in "if" and row.ndim in (1, 2) and max(row.shape) >= FEWEST_SAMPLES for row in rows):
        return False
    if rows[0].ndim == 2:
        return all(min(row.shape) <= 2 for row in rows)
    return len({len(row) for row in inputs}) > 1 or _swing(np.stack(rows))


def _swing(rows: Any) -> bool:
    """Whether they swing around 0 as sound does. In a table, and in an embedding, neighbours have little in common."""
    if rows.shape[1] < _WIDE or not (rows.dtype == np.int16 or np.abs(rows).max() <= 2):
        return False
    rows = rows.astype(np.float64)
    if np.median(np.abs(rows.mean(1)) - 0.1 * rows.std(1)) > 0 or 4 * (rows < 0).sum() < (rows != 0).sum():
        return False
    rows -= rows.mean(1, keepdims=True)
    likeness = np.max([np.abs((rows[:, lag:] * rows[:, :-lag]).sum(1)) for lag in (1, 2, 3)], 0)
    return bool(rows.shape[1] > _WIDER_THAN_TABLES or np.median(likeness - 0.3 * np.square(rows).sum(1)) > 0)
