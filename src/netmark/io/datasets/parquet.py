"""Parquet files in the Hugging Face layout."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from netmark.errors import NetmarkError
from netmark.io.datasets.source import (
    IMAGE_FIELDS,
    LABEL_FIELDS,
    SPLITS,
    TEST_SPLITS,
    TRAIN_SPLITS,
    Picture,
    Source,
    Split,
    check_size,
    listed,
    reading,
    split_in,
    visible,
)

_REMEDY = "Download or export it again, with one column of picture files and one of labels."


def read_parquet(path: Path) -> Source | None:
    """One file, or the shards in a folder. None if there are none."""
    splits = _splits(path) if path.is_dir() else {"train": [path]}
    if not splits:
        return None
    shards = next((splits[name] for name in (*TRAIN_SPLITS, "") if name in splits), None)
    if not shards:
        raise NetmarkError(f"{path} has no Parquet file named train. Add one, or give the path of a single file.")
    train, classes = _read(shards, [])
    tests = (_read(splits[name], classes)[0] for name in TEST_SPLITS if name in splits)
    return Source(train, next((test for test in tests if test.labels is not None), None), classes)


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
    size = 0
    for shard in shards:
        with reading(shard, _REMEDY), pq.ParquetFile(shard) as file:
            size += sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            check_size(size, shard.parent)
            schema = file.schema_arrow
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            image = _column(schema.names, features, IMAGE_FIELDS, "Image")
            label = _column(schema.names, features, LABEL_FIELDS, "ClassLabel")
            if image is None:
                raise NetmarkError(f"{shard} has no column of images among {listed(schema.names)}. Name it 'image'.")
            table = file.read([image, label] if label else [image])
            for row, cell in enumerate(table[image].to_pylist()):
                content = cell["bytes"] if isinstance(cell, dict) else cell
                if not isinstance(content, bytes):
                    raise NetmarkError(f"Row {row} of {shard} holds no picture file's bytes in '{image}'. {_REMEDY}")
                pictures.append(Picture(f"{shard.name} row {row}", content))
            labels += table[label].to_pylist() if label else []
            names = [str(name) for name in features.get(label, {}).get("names", ())]
            if names and classes and names != classes:
                raise NetmarkError(f"{shard} numbers its classes unlike the other files. Export them all together.")
            classes = classes or names
    labelled = any(label not in (-1, None) for label in labels)
    return Split(pictures, np.array(labels, dtype=object) if labelled else None), classes


def _column(names: list[str], features: dict[str, Any], fields: tuple[str, ...], kind: str) -> str | None:
    """The column with a usual name, or else the only one that the metadata declares to be of this kind."""
    usual = [name for field in fields for name in names if name.lower() == field]
    declared = [name for name in names if isinstance(features.get(name), dict) and features[name].get("_type") == kind]
    return usual[0] if usual else declared[0] if len(declared) == 1 else None
