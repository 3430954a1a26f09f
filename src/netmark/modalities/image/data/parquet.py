"""Parquet files in the Hugging Face layout."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from netmark.core import memory
from netmark.core.errors import NetmarkError, listed
from netmark.core.files import visible
from netmark.core.sources import SPLITS, TEST_SPLITS, TRAIN_SPLITS, reading, split_in
from netmark.modalities.image.data.source import IMAGE_FIELDS, LABEL_FIELDS, Picture, RawData, Split, check_size

_REMEDY = "Download or export it again, with one column of picture files and one of labels."
_ROW_BYTES = 300  # what Python needs for a row, beside its picture


def read_parquet(path: Path) -> RawData | None:
    """One file, or the shards in a folder. None if there are none."""
    splits = _splits(path) if path.is_dir() else {"train": [path]}
    if not splits:
        return None
    shards = next((splits[name] for name in (*TRAIN_SPLITS, "") if name in splits), None)
    if not shards:
        raise NetmarkError(f"{path} has no Parquet file named train. Add one, or give the path of a single file.")
    train, classes = _read(shards, [])
    tests = (_read(splits[name], classes)[0] for name in TEST_SPLITS if name in splits)
    return RawData(train, next((test for test in tests if test.labels is not None), None), classes)


def _splits(root: Path) -> dict[str, list[Path]]:
    """The shallowest shards by split, which is named by a shard's folder or in its own name."""
    level = [root]
    for _ in range(3):
        entries = [entry for folder in level for entry in visible(folder)]
        if shards := [entry for entry in entries if entry.suffix.lower() == ".parquet" and entry.is_file()]:
            break
        level = [entry for entry in entries if entry.is_dir()]
    splits: dict[str, list[Path]] = {}
    configs = set()
    for shard in shards:
        in_folder = shard.parent != root and shard.parent.name.lower() in SPLITS
        splits.setdefault(split_in(shard.parent.name if in_folder else shard.stem), []).append(shard)
        configs.add(shard.parents[in_folder].name)
    if len(configs) > 1:
        raise NetmarkError(f"{root} holds several Parquet data sets ({listed(sorted(configs))}). Give one's folder.")
    return splits


def _read(shards: list[Path], classes: list[str]) -> tuple[Split, list[str]]:
    """One split and its class names, which must agree with any `classes` that earlier files gave."""
    import pyarrow.parquet as pq

    pictures: list[Picture] = []
    labels: list[Any] = []
    budget = _Budget(shards)
    for shard in shards:
        with reading(shard, _REMEDY), pq.ParquetFile(shard) as file:
            schema = file.schema_arrow
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            image = _column(schema.names, features, IMAGE_FIELDS, "Image")
            label = _column(schema.names, features, LABEL_FIELDS, "ClassLabel")
            if image is None:
                raise NetmarkError(f"{shard} has no column of images among {listed(schema.names)}. Name it 'image'.")
            cells = []
            for batch in budget.batches(file, [image, label] if label else [image]):
                cells += batch[image].to_pylist()
                labels += batch[label].to_pylist() if label else []
            for row, cell in enumerate(cells):
                content = cell["bytes"] if isinstance(cell, dict) else cell
                if not isinstance(content, bytes):
                    raise NetmarkError(f"Row {row} of {shard} holds no picture file's bytes in '{image}'. {_REMEDY}")
                pictures.append(Picture(f"{shard.name} row {row}", content))
            names = [str(name) for name in features.get(label, {}).get("names", ())]
            if names and classes and names != classes:
                raise NetmarkError(f"{shard} numbers its classes unlike the other files. Export them all together.")
            classes = classes or names
    labelled = any(label not in (-1, None) for label in labels)
    return Split(pictures, np.array(labels, dtype=object) if labelled else None), classes


class _Budget:
    """Parquet stores a repeated value once, so a split can unpack to far more than the size that it states."""

    def __init__(self, shards: list[Path]) -> None:
        import pyarrow.parquet as pq

        groups: list[Any] = []
        for shard in shards:
            with reading(shard, _REMEDY):
                metadata = pq.read_metadata(shard)
                groups += map(metadata.row_group, range(metadata.num_row_groups))
        self.what, self.room = shards[0].parent if shards[1:] else shards[0], memory.room()
        self.rows, self.rows_read, self.taken = sum(group.num_rows for group in groups), 0, 0
        self.stated = sum(group.total_byte_size for group in groups) + _ROW_BYTES * self.rows
        check_size(self.stated, self.what, self.room)
        # No row is larger than its group, so a batch of this many takes a small part of the room.
        largest = max([1, *(group.total_byte_size for group in groups)])
        self.step = max(1, min(1024, self.room // 8 // largest))

    def batches(self, file: Any, columns: list[str]) -> Iterator[Any]:
        for batch in file.iter_batches(self.step, columns=columns, use_threads=False):
            self.rows_read, self.taken = self.rows_read + len(batch), self.taken + batch.nbytes
            if self.taken > self.stated:
                check_size(self.taken * max(self.rows, self.rows_read) // self.rows_read, self.what, self.room)
            yield batch


def _column(names: list[str], features: dict[str, Any], fields: tuple[str, ...], kind: str) -> str | None:
    """The column with a usual name, or else the only one that the metadata declares to be of this kind."""
    usual = [name for field in fields for name in names if name.lower() == field]
    declared = [name for name in names if isinstance(features.get(name), dict) and features[name].get("_type") == kind]
    return usual[0] if usual else declared[0] if len(declared) == 1 else None
