"""From whatever the user gives to checked images."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from netmark.core import progress
from netmark.core.catalogue import known_as, local_copy
from netmark.core.errors import NetmarkError, unknown
from netmark.core.files import PathLike, visible
from netmark.core.modality import DataLike
from netmark.core.records import Details
from netmark.core.samples import Data, Samples, Shape, Stored, describe
from netmark.core.sources import reading
from netmark.modalities.image.catalogue import DATASETS
from netmark.modalities.image.data.archives import IDX_NAME, read_cifar, read_idx, read_npz
from netmark.modalities.image.data.arrays import as_array, read_object, to_pixels
from netmark.modalities.image.data.folders import read_folder
from netmark.modalities.image.data.listing import read_listing
from netmark.modalities.image.data.parquet import read_parquet
from netmark.modalities.image.data.source import RawData, Split, check_size, to_indices
from netmark.modalities.image.pictures import Images, conformed
from netmark.models.base import Framing


def load_images(source: DataLike, shape: Shape | None, framing: Framing | None) -> Data:
    """Labelled images, split into train and test.

    `shape` is the model's input. Image folders, and other pictures of mixed sizes or modes, are decoded to it
    as `framing` says, or else squashed. Everything else keeps its own size, which the caller has to check. Grey images
    of the right size get the three channels of a colour model.
    """
    if isinstance(source, Data):
        return _coloured(source, shape)
    found, name = _read(source)
    splits = [found.train, found.test] if found.test and found.test.labels is not None else [found.train]
    _require_images(splits, name)
    refuse_same_files(splits, name)
    labels, classes = to_indices(splits, found.classes)
    train, *test = map(Images, _pixels(splits, shape, framing or Framing(), found.resizable), labels)
    data = Data(train, test[0], classes, name) if test else Data.holding_out(train, classes, name)
    if not len(data.test):
        raise NetmarkError(f"{len(train)} images are too few to hold out a fifth for testing. Give at least 5.")
    if data.test.shape != data.shape:
        raise NetmarkError(
            f"The training images are {describe(data.shape)}, but the test images are {describe(data.test.shape)}. "
            "Give both splits the same shape."
        )
    note_copies(data)
    mirrors = data.shape[0] == 3 and found.mirrors and "gtsrb" not in name.lower()
    return _coloured(replace(data, mirrors=mirrors, details=framing.details if framing else {}), shape)


def load_pixels(source: DataLike, shape: Shape, details: Details) -> Tensor:
    """All the training images, labelled or not, as uint8 NCHW squashed into `shape`. None is held out."""
    if isinstance(source, Data):
        return conformed(source.train.inputs, shape)
    found, name = _read(source)
    train = Split([*found.strays, *found.train.images], None) if found.strays else found.train
    _require_images([train], name)
    check_size(len(train.images) * prod(shape), f"{len(train.images):,} pictures of {describe(shape)}")
    pixels = _pixels([train], shape, Framing(details=details), resizable=True)[0]
    return conformed(pixels.read() if isinstance(pixels, Stored) else pixels, shape)


def load_unlabelled(source: DataLike, shape: Shape | None, framing: Framing | None) -> Samples:
    """Decoded as `load_images` would."""
    found, _ = _read(source)
    (pixels,) = _pixels([found.train], shape, framing or Framing(), found.resizable)
    return _in_colour(Images(pixels, torch.zeros(pixels.shape[0], dtype=torch.int64)), shape)


def _in_colour(images: Samples, shape: Shape | None) -> Samples:
    if images.shape[0] != 1 or shape != (3, *images.shape[1:]):
        return images
    check_size(3 * len(images) * prod(images.shape), f"{len(images):,} grey images in colour")
    return Images(images.inputs.repeat(1, 3, 1, 1), images.labels)


def _coloured(data: Data, shape: Shape | None) -> Data:
    train, test = (_in_colour(part, shape) for part in (data.train, data.test))
    return data if train is data.train else replace(data, train=train, test=test)


def _read(source: object) -> tuple[RawData, str]:
    return read_path_or_name(source) if isinstance(source, str | os.PathLike) else (read_object(source), "data")


def _require_images(splits: list[Split], name: str) -> None:
    for kind, split in zip(("training", "test"), splits, strict=False):
        if not (len(split.images) if isinstance(split.images, list) else split.images.ndim and split.images.size):
            raise NetmarkError(f"There are no {kind} images in {name}. Give data that has some.")


def _pixels(splits: list[Split], shape: Shape | None, framing: Framing, resizable: bool) -> list[Tensor | Stored]:
    if not isinstance(splits[0].images, list):
        return [*to_pixels([as_array(split.images) for split in splits], shape, framing.details)]
    from netmark.modalities.image.data.pictures import decode

    pixels = decode([picture for split in splits for picture in split.images], shape, framing, resizable)
    ends = accumulate((len(split.images) for split in splits), initial=0)
    return [pixels[start:end] for start, end in pairwise(ends)]


_DIGITS = Path(__file__).with_name("digits.npz")
_TABLES = ".csv", ".tsv", ".txt"
_REMEDY = "Give an .npz, CSV or Parquet file, a folder of pictures, IDX or Parquet files, or a data set's name."


def read_path_or_name(given: PathLike) -> tuple[RawData, str]:
    """The data and what to call it. A path that holds data wins over a name that is spelled the same."""
    if not str(given):
        raise NetmarkError(f"The data path is empty. {_REMEDY}")
    with reading(given, "Check the path and its permissions."):
        path = Path(given).expanduser()
        if path.exists() and (found := _read_path(path)):
            return found, path.resolve().name if path.name in ("", "..") else path.name
        if name := known_as(str(given)):
            copy = local_copy(name)
            if not copy and not DATASETS[name].repo:
                return read_npz(_DIGITS), name
            path = copy or download(name)
            if found := _read_path(path):
                return found, name
        if path.exists():
            raise NetmarkError(f"Found no images in {path}. {_REMEDY} Unpack any archive first.")
    if str(given) == path.stem:
        raise NetmarkError(f"{unknown('data set', path.stem, DATASETS)} No file or folder has that name either.")
    raise NetmarkError(f"{path} does not exist. {_REMEDY}")


def _read_path(path: Path) -> RawData | None:
    if not path.is_dir():
        readers = {".npz": read_npz, ".parquet": read_parquet} | dict.fromkeys(_TABLES, read_listing)
        reader = readers.get(path.suffix.lower())
        return reader(path) if reader else read_idx(path) if IDX_NAME.fullmatch(path.name) else None
    folders = [entry for entry in visible(path) if entry.is_dir()]
    inner = folders if len(folders) == 1 else []  # an unpacked archive, or torchvision's root
    for folder in (path, *inner):
        if found := read_idx(folder) or read_idx(folder / "raw") or read_cifar(folder):
            return found
    # Either kind of folder may hold strays of the other: a table of metadata, or a sample picture.
    pictures = read_folder(path)
    if pictures and pictures.train.labels is not None:
        return pictures
    return read_parquet(path) or pictures


def download(name: str) -> Path:
    """The data set's folder in the Hugging Face cache, fetched if need be."""
    from huggingface_hub import snapshot_download

    entry = DATASETS[name]
    remedy = f"Go online, give the path of a copy, or put one in $NETMARK_DATA/{name}. 'digits' needs no download."
    with reading(f"{name} from Hugging Face ({entry.repo})", remedy):
        return Path(snapshot_download(entry.repo, repo_type="dataset", allow_patterns=list(entry.files)))


def refuse_same_files(splits: Sequence[Split], name: str) -> None:
    """Links count as the files that they lead to."""
    if len(splits) < 2 or not (test := _files(splits[1])):
        return
    # Resolving every path would take longer than decoding, and one file's inode nearly always settles the matter.
    train, first = _files(splits[0]), _inode(test[0])
    if first in map(_inode, train) and set(map(Path.resolve, test)) <= set(map(Path.resolve, train)):
        raise NetmarkError(
            f"The test pictures of {name} are the same files as its training pictures, so no accuracy could be "
            "trusted. Give other test pictures, or none: a fifth of the rest is then held out."
        )


def note_copies(data: Data) -> None:
    train = set(_hashes(data.train))
    if copies := sum(image in train for image in _hashes(data.test)):
        progress.note(
            f"{copies:,} of the {len(data.test):,} test images of {data.name} are copies of training images. "
            "Accuracy on them is overstated."
        )


def _files(split: Split) -> list[Path]:
    pictures = split.images if isinstance(split.images, list) else []
    return [picture.content for picture in pictures if isinstance(picture.content, Path)]


def _inode(path: Path) -> int | None:
    with suppress(OSError):  # decoding names the unreadable ones
        return path.stat().st_ino
    return None


def _hashes(images: Samples) -> list[int]:
    return [hash(image.tobytes()) for batch in images.batches(64) for image in batch.numpy()]
