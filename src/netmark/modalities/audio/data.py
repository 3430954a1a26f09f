"""From whatever the user gives to stored clips of one rate and length."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from netmark.core import folders, memory, progress, sheets
from netmark.core.errors import NetmarkError, Unlabelled, listed
from netmark.core.files import visible
from netmark.core.listing import Finder, Row, located
from netmark.core.modality import DataLike
from netmark.core.records import Details
from netmark.core.samples import Data, Samples, Shape
from netmark.core.sources import indexed, reading
from netmark.modalities.audio import coding, sounds
from netmark.modalities.audio.details import FEWEST_SAMPLES, MOST_SAMPLES, USUAL_RATE, Sampling
from netmark.modalities.audio.recognition import CLIPS, PATHS, clip_columns

_LABELS = *sheets.LABELS, "category", "classname", "labelname", "classid", "intent"
_COVERED, _GRAIN = 0.99, 2000  # the share of clips that are kept whole, and what their length is rounded up to
_SURVEYED = 200
_REMEDY = "Give a folder of WAV, FLAC, MP3 or OGG files, a list of them, or a pair of waveforms and labels."
_FEWER = "Use fewer or shorter clips."


class Part(NamedTuple):
    clips: Sequence[Any]
    """Not decoded yet. See `coding.clip_of`."""
    labels: NDArray[Any] | None


class Source(NamedTuple):
    name: str
    train: Part
    test: Part | None = None
    classes: Sequence[str] = ()
    strays: Sequence[Path] = ()


def load(given: DataLike, shape: Shape | None, details: Details) -> Data:
    if isinstance(given, Data):
        return _conformed(given, shape, Sampling.of(details))
    source = _read(given)
    if source.train.labels is None:
        raise Unlabelled(
            "The clips have no labels. Sort them into subfolders for at least 2 classes, give a CSV file with the "
            "columns path and label, or give (waveforms, labels)."
        )
    parts = [(part.clips, part.labels) for part in (source.train, source.test) if part and part.labels is not None]
    labels, classes = indexed([(len(clips), labels) for clips, labels in parts], source.classes, "clip")
    stored, sampling = decoded([clip for clips, _ in parts for clip in clips], shape, Sampling.of(details))
    train, *test = map(Samples, stored.split([*map(len, labels)]), labels)
    data = Data(train, test[0], classes, source.name) if test else Data.holding_out(train, classes, source.name)
    if not len(data.test):
        raise NetmarkError(f"{len(train)} clips are too few to hold out a fifth for testing. Give at least 5.")
    return replace(data, details=sampling.details)


def load_unlabelled(given: DataLike, shape: Shape | None, details: Details) -> Data:
    """All the training clips, whether or not they have labels."""
    if isinstance(given, Data):
        return _conformed(given, shape, Sampling.of(details))
    source = _read(given)
    stored, sampling = decoded([*source.strays, *source.train.clips], shape, Sampling.of(details))
    return Data.without_labels(stored, sampling.details)


def decoded(clips: Sequence[Any], shape: Shape | None, wanted: Sampling) -> tuple[Tensor, Sampling]:
    """What no model settles follows from the clips: their commonest rate, and a length that holds nearly all."""
    most, rate = shape[1] if shape else MOST_SAMPLES, wanted.rate or _commonest_rate(clips)
    if most > MOST_SAMPLES:
        raise NetmarkError(f"The model takes {most:,} samples, and the limit is {MOST_SAMPLES:,}. Use a shorter one.")
    if rate and wanted.elastic and not wanted.rate:  # a network that is yet to be trained
        rate = min(rate, USUAL_RATE)
    kept, size, room = [], 0, memory.room()
    for place in progress.track(range(len(clips)), "Reading clips", len(clips)):
        kept.append(_clip(clips, place, most + 1, rate).stored(rate, most + 1))
        memory.check(size := size + 2 * kept[-1].nbytes, "The clips", _FEWER, room)
    lengths = np.array([*map(len, kept)])
    length = most if shape and not wanted.elastic else min(most, _holding(lengths))
    if length < FEWEST_SAMPLES:
        raise NetmarkError(f"The clips have {length} samples, and need at least {FEWEST_SAMPLES}. Give longer ones.")
    memory.check(2 * length * len(kept), f"{len(kept):,} clips of {length:,} samples", _FEWER)
    if cut := int((lengths > length).sum()):
        progress.note(f"{cut:,} of the {len(kept):,} clips are cut after their first {length:,} samples")
    return sounds.padded(kept, length), Sampling(rate=rate, ragged=bool(lengths.min() < length))


def _holding(lengths: NDArray[np.int64]) -> int:
    usual = int(np.quantile(lengths, _COVERED, method="higher"))
    return usual if 2 * (lengths == usual).sum() > len(lengths) else usual + -usual % _GRAIN


def _commonest_rate(clips: Sequence[Any]) -> int | None:
    places = range(0, len(clips), len(clips) // _SURVEYED + 1)
    counts = Counter(filter(None, (_clip(clips, place, 1, None).rate for place in places)))
    return max(counts, key=lambda rate: (counts[rate], rate), default=None)


def _clip(clips: Sequence[Any], place: int, most: int, rate: int | None) -> coding.Clip:
    clip = Path(given).expanduser() if isinstance(given := clips[place], str | os.PathLike) else given
    remedy = "Save it as WAV, FLAC, MP3 or OGG, or remove it." if isinstance(clip, Path | bytes) else "Correct it."
    with reading(clip if isinstance(clip, Path) else f"clip {place}", remedy):
        if isinstance(clip, Path):
            clip.open("rb").close()  # for the system's own reason, which libsndfile hides
        return coding.clip_of(clip, most, rate)


def _conformed(data: Data, shape: Shape | None, wanted: Sampling) -> Data:
    own = Sampling.of(data.details)
    rate = wanted.rate or own.rate
    length = natural = -(-data.shape[1] * rate // own.rate) if rate and own.rate else data.shape[1]
    if shape:
        length = min(natural, shape[1]) if wanted.elastic else shape[1]
    if (rate, length) == (own.rate, data.shape[1]):
        return data
    memory.check(4 * length * (len(data.train) + len(data.test)), "The clips", _FEWER)
    train, test = (
        Samples(coding.conformed(part.inputs, own.rate, rate, length), part.labels) for part in (data.train, data.test)
    )
    return replace(
        data, train=train, test=test, details=Sampling(rate=rate, ragged=own.ragged or length > natural).details
    )


def _read(given: Any) -> Source:
    source = _read_path(given) if isinstance(given, str | os.PathLike) else _read_object(given)
    if not len(source.train.clips):
        raise NetmarkError(f"There are no clips in {source.name}. {_REMEDY}")
    return source


def _read_path(given: str | os.PathLike[str]) -> Source:
    if file := sheets.file_of(given):
        return _read_list(file)
    with reading(given, "Check the path and its permissions."):
        path = Path(given).expanduser()
        if not (str(given) and path.exists()):
            raise NetmarkError(f"'{given}' does not exist. {_REMEDY}")
        if not (found := path.is_dir() and folders.read(path, CLIPS)):
            raise NetmarkError(f"Found no clips in {path}. {_REMEDY} Unpack any archive first.")
        lists = [file for file in visible(path) if file.stem.lower() == "metadata" and sheets.file_of(file)]
    if lists:  # as Hugging Face lays out a folder
        source = _read_list(lists[0])._replace(name=path.resolve().name)
        if source.train.labels is not None:
            return source
    return Source(path.resolve().name, Part(*found.train), Part(*found.test) if found.test else None, (), found.strays)


def _read_list(file: Path) -> Source:
    sheet = sheets.read(file, (*PATHS, *_LABELS[len(sheets.LABELS) :]))
    among = clip_columns(sheet)
    named = sheet.without(*sheet.columns.keys() - among) if among else sheet
    if not (column := among[0] if len(among) == 1 else named.find(PATHS, "path")):
        raise NetmarkError(f"{file} needs one column of sound files, such as yes/1.wav. Head it 'path'.")
    split, tested = sheet.split()
    if not split and (heading := sheet.find(["split"], "split")):
        raise NetmarkError(
            f"{file} has the splits {listed(sorted(set(sheet.texts(heading))))}. Write train, val or test in each row."
        )
    label = _label_column(sheet.without(column, split))
    labels, tested = sheet.labels(label), tested or [False] * len(sheet)
    cells = sheet.columns[column]
    if isinstance(cells[0], Mapping) and cells[0].get("bytes"):
        clips = [cell.get("bytes") if isinstance(cell, Mapping) else cell for cell in cells]
    else:
        names = [str(cell.get("path") if isinstance(cell, Mapping) else cell or "").strip() for cell in cells]
        splits = ("test" if held else "train" for held in tested)
        found = located([*map(Row, sheet.lines, names, labels or [""] * len(sheet), splits)], Finder(file, CLIPS))
        clips, tested = [*found], [row.split == "test" for row in found.values()]
        labels = labels and [row.label for row in found.values()]

    def part(held: bool) -> Part:
        places = [place for place, each in enumerate(tested) if each == held]
        return Part([clips[place] for place in places], np.array(labels)[places] if labels else None)

    return Source(file.name, part(False), part(True) if any(tested) else None, sheet.classes.get(label or "", ()))


def _label_column(rest: sheets.Sheet) -> str | None:
    """By its heading, or else the only one that repeats itself."""
    if named := rest.find(_LABELS):
        return named
    repeating = [name for name in rest.columns if 1 < len(set(rest.texts(name))) <= len(rest) // 2]
    if len(repeating) > 1:
        raise NetmarkError(f"In {rest.name}, {listed(repeating)} could each be the label. Head one of them 'label'.")
    return next(iter(repeating), None)


def _read_object(given: Any) -> Source:
    with reading(f"the {type(given).__name__}", "Each item needs one waveform and one label."):
        if isinstance(given, Dataset):
            items = [*given] if isinstance(given, IterableDataset) else [given[at] for at in range(len(given))]  # type: ignore[arg-type]
            if not all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
                raise TypeError("its items are not (waveform, label) pairs")
            given = [item[0] for item in items], [item[1] for item in items]
        clips, labels = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        if isinstance(clips, str | Mapping) or not hasattr(clips, "__len__"):
            raise NetmarkError(f"Cannot use a {type(clips).__name__} as sound. {_REMEDY}")
        if labels is not None:
            labels = [each.tolist() if isinstance(each, Tensor) else each for each in labels]
            labels = np.array(labels, object if any(isinstance(each, str) for each in labels) else None)
        return Source("data", Part([*clips], labels))
