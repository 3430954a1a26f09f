"""Arrays, Datasets, single-file formats and names."""

import gzip
import io
import json
import struct
import subprocess
import sys
import zipfile
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from netmark.core.catalogue import known_as
from netmark.core.errors import NetmarkError
from netmark.core.modality import load_data, load_inputs
from netmark.core.samples import Data, Samples
from netmark.modalities.image.catalogue import DATASETS

quick = settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
GREY = (1, 28, 28)


@cache
def sample():
    """Thirty digits as NHW, and their labels."""
    images = load_data("digits").train.balanced(30)
    return images.inputs[:, 0].numpy(), images.labels.numpy()


@pytest.fixture
def x():
    return sample()[0].copy()


@pytest.fixture
def y():
    return sample()[1].copy()


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / ".cache"))
    monkeypatch.delenv("NETMARK_DATA", raising=False)
    monkeypatch.chdir(tmp_path)


def holds(images, x, y):
    return np.array_equal(images.inputs, x[:, None] if x.ndim == 3 else x) and np.array_equal(images.labels, y)


def is_split(data, x, y):
    """Whether the first twenty images are the training set and the rest the test set."""
    return holds(data.train, x[:20], y[:20]) and holds(data.test, x[20:], y[20:])


def is_held_out(data, x, y):
    whole = Samples(torch.tensor(x[:, None] if x.ndim == 3 else x), torch.tensor(y))
    expected = Data.holding_out(whole, data.classes)
    return all(holds(a, b.inputs, b.labels) for a, b in [(data.train, expected.train), (data.test, expected.test)])


def refused(source, message):
    with pytest.raises(NetmarkError, match=message):
        load_data(source)


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_idx(folder, x, y, prefix="", test="t10k", suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in [("train", slice(20)), (test, slice(20, None))]:
        for kind, array in [("images-idx3", x), ("labels-idx1", y)]:
            content = gzip.compress(idx(array[rows])) if suffix else idx(array[rows])
            (folder / f"{prefix}{split}-{kind}-ubyte{suffix}").write_bytes(content)


def png(array):
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


def write_parquet(path, x, y, names=tuple("abcdefghij"), image="image", label="label", **others):
    features = {image: {"_type": "Image"}, label: {"_type": "ClassLabel", "names": names}}
    table = pa.table({**others, image: list(map(png, x)), label: y})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)


def test_digits_are_upright_balanced_and_split():
    data = load_data("Digits")
    assert (data.name, data.shape, data.mirrors, len(data.train)) == ("digits", GREY, False, 4000)
    assert data.test.labels.bincount().tolist() == [100] * 10
    ones = data.train.inputs[data.train.labels == 1].float().mean((0, 1))
    assert ones[:, 14].sum() > 2 * ones[14].sum()
    assert load_data(data) is data
    assert len(load_inputs("digits", GREY)) == 5000
    assert load_inputs(data, (3, 8, 6)).shape == (4000, 3, 8, 6)


@quick
@given(
    pixels=arrays(np.uint8, st.tuples(st.just(6), st.sampled_from([1, 3]), st.integers(1, 5), st.integers(1, 5))),
    axes=st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1)]),
    convert=st.sampled_from([np.uint8, np.int64, np.float32, lambda x: x / 255, lambda x: np.float16(x / 255)]),
    wrap=st.sampled_from([np.asarray, torch.tensor, list]),
    spell=st.sampled_from([list, np.float32, lambda y: y[:, None], lambda y: np.eye(3)[y], lambda y: y.astype(str)]),
)
def test_any_spelling_of_a_pair_round_trips(pixels, axes, convert, wrap, spell):
    assume(pixels.shape[1:] != (3, 3, 3))  # nothing tells its two layouts apart
    pixels[0, 0, 0, 0] = 255  # whole-number floats that never pass 1 are fractions
    labels = np.arange(6) % 3
    data = load_data((wrap(convert(pixels.transpose(axes))), spell(labels)), pixels.shape[1:])
    assert is_held_out(data, pixels, labels)
    assert (data.classes, data.mirrors) == (("0", "1", "2"), pixels.shape[1] == 3)


def test_arrays_keep_their_shape_and_names_become_classes(x, y):
    data = load_data((x, ["odd" if label % 2 else "even" for label in y]), (3, 32, 32))
    assert data.classes == ("even", "odd")
    assert is_held_out(data, x, y % 2)
    assert is_held_out(load_data((torch.tensor(x / 255, requires_grad=True), list(torch.tensor(y)))), x, y)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x[:0], y[:0]), "no training images"),
        (lambda x, y: (x[:4], y[:4]), "too few"),
        (lambda x, y: (x, y * 0 + 3), "at least 2 classes"),
        (lambda x, y: (x, y[1:]), "30 images but 29 labels"),
        (lambda x, y: (x, y - 1), "A label is -1"),
        (lambda x, y: (x, y / 2), "A label is 0.5"),
        (lambda x, y: (x, y * 10**9), "limit is 100,000"),
        (lambda x, y: (x, np.where(y, y, np.nan)), "NaN"),
        (lambda x, y: (x, [None, *y[1:]]), "missing"),
        (lambda x, y: (x, np.array([np.nan, *"ab" * 14, "a"], object)), "missing"),
        (lambda x, y: (x, [np.nan, *"ab" * 14, "a"]), "missing"),
        (lambda x, y: (x, np.ones((30, 4))), "not one-hot"),
        (lambda x, y: (np.where(x, x, np.nan), y), "NaN"),
        (lambda x, y: ((x / 255 - 0.13) / 0.3, y), "without normalisation"),
        (lambda x, y: (x / 100, y), "without normalisation"),
        (lambda x, y: (x.astype(int) * 257, y), "0 to 65535"),
        (lambda x, y: (x.reshape(30, 1, 1, 1, -1), y), r"\(30, 1, 1, 1, 784\)"),
        (lambda x, y: (x[:, :, :3], y), "NHWC"),
        (lambda x, y: ([x[0, 1:], *x[1:]], y), "27x28 and 28x28"),
        (lambda x, y: (x.astype(str), y), "values of type"),
        (lambda x, y: x, "no labels"),
        (lambda x, y: DataLoader(x), r"\.dataset"),
        (lambda x, y: Items([{"image": image} for image in x]), "one image"),
        (lambda x, y: "", "empty"),
        (lambda x, y: "cifar11", "Did you mean 'cifar10'"),
        (lambda x, y: "data/mnist.npz", "does not exist"),
        (lambda x, y: ".", "Found no images"),
    ],
)
def test_bad_input_is_explained(x, y, spoil, message):
    refused(spoil(x, y), message)


class Items(Dataset):
    classes = tuple("abcdefghij")

    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Streamed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize("convert", [Image.fromarray, np.asarray, lambda image: torch.tensor(image)[None] / 255])
def test_torch_datasets(x, y, convert):
    items = [(convert(image), label) for image, label in zip(x, y, strict=True)]
    for dataset in Items(items), Subset(Items(items), range(30)), Streamed(items):
        data = load_data(dataset, (3, 32, 32))
        assert is_held_out(data, x, y)
        assert data.classes[1] == ("1" if isinstance(dataset, Streamed) else "b")
    assert np.array_equal(load_inputs(Items(map(convert, x)), GREY)[:, 0], x)


def test_tensor_dataset_and_bare_tensor(x, y):
    assert is_held_out(load_data(TensorDataset(torch.tensor(x), torch.tensor(y))), x, y)
    assert np.array_equal(load_inputs(torch.tensor(x), (3, 28, 28)), np.stack([x] * 3, 1))


def test_an_endless_dataset_stops_at_the_limit(x, monkeypatch):
    monkeypatch.setattr("netmark.core.memory.MOST_BYTES", 10**5)
    refused(Streamed(iter(lambda: (x[0], 1), None)), "limit")


@pytest.mark.parametrize(
    "keys",
    ["x_train y_train x_test y_test", "train_images train_labels val_images val_labels", "trainX trainY testX testY"],
)
def test_npz_with_splits(x, y, keys, tmp_path):
    np.savez("set.npz", **dict(zip(keys.split(), [x[:20], y[:20], x[20:], y[20:]], strict=True)))
    data = load_data(tmp_path / "set.npz")
    assert is_split(data, x, y)
    assert data.name == "set.npz"


def test_npz_without_splits_or_labels(x, y):
    np.savez_compressed("named.npz", X=x, Y=y, x_test=x, class_names=np.array(list("abcdefghij"), "S"))
    data = load_data("named.npz")
    assert is_held_out(data, x, y)
    assert data.classes == tuple("abcdefghij")
    np.savez("bare.npz", x)
    assert np.array_equal(load_inputs("bare.npz", GREY)[:, 0], x)
    refused("bare.npz", "no labels")


def test_bad_npz(x, y, tmp_path, monkeypatch):
    for content, message in [
        ({"x": x, "y": y.astype(object)}, "pickled objects are never loaded"),
        ({"a": x, "b": y}, "holds a, b"),
        ({"x": x, "y": y, "classes": ["a", "b"]}, "2 class names"),
        ({"x": x, "y": y, "x_test": x[:, 1:], "y_test": y}, "test images are 1x27x28"),
        ({"x": x, "y": y, "x_test": x, "y_test": y.astype(str)}, "one kind"),
    ]:
        np.savez("bad.npz", **content)
        refused("bad.npz", message)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "bad.npz").read_bytes()[:-100])
    refused("cut.npz", "Cannot read cut.npz")
    with zipfile.ZipFile("other.npz", "w") as archive:
        archive.writestr("x", "not an array")
    refused("other.npz", "images")
    monkeypatch.setattr("netmark.core.memory.MOST_BYTES", 1000)
    refused("bad.npz", "limit")


@pytest.mark.parametrize(("inside", "suffix"), [("", ""), ("", ".gz"), ("raw", ""), ("MNIST/raw", ".gz")])
def test_idx(x, y, tmp_path, inside, suffix):
    write_idx(tmp_path / "set" / inside, x, y, suffix=suffix)
    assert is_split(load_data("set"), x, y)


def test_emnist_is_turned_upright_and_prefers_digits(x, y, tmp_path):
    write_idx(tmp_path, x.swapaxes(1, 2), y + 1, "emnist-letters-", "test")
    write_idx(tmp_path, x.swapaxes(1, 2), y + 2, "emnist-balanced-", "test")
    refused(tmp_path, "several IDX")
    write_idx(tmp_path, x.swapaxes(1, 2), y, "emnist-digits-", "test")
    assert is_split(load_data(tmp_path), x, y)
    assert is_split(load_data("emnist-letters-train-images-idx3-ubyte"), x, y + 1)


def test_bad_idx(x, y, tmp_path):
    write_idx(tmp_path, x, y)
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    refused(tmp_path, "no IDX file of test labels")
    for content, message in [(idx(x)[:-1], "promises"), (idx(y), "not an IDX"), (idx(x)[:4] + b"\xff" * 12, "limit")]:
        (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
        refused(tmp_path, message)


SIDES = st.sampled_from([0, 1, 2, 3, 6, 2**16, 2**32 - 1])


@settings(quick, max_examples=100)
@given(sides=st.tuples(SIDES, SIDES, SIDES), labels=st.binary(max_size=6), packed=st.booleans(), cut=st.integers(0, 1))
def test_any_idx_header_gives_its_images_or_our_error(tmp_path, sides, labels, packed, cut):
    count, height, width = sides
    pixels = bytes(min(count * height * width, 999))[cut:]
    (folder := tmp_path / str(packed)).mkdir(exist_ok=True)
    for name, content in [
        ("images-idx3", struct.pack(">4I", 0x803, *sides) + pixels),
        ("labels-idx1", struct.pack(">2I", 0x801, count) + labels.ljust(min(count, 9), b"\1")[:count]),
    ]:
        (folder / f"train-{name}-ubyte{'.gz' * packed}").write_bytes(gzip.compress(content) if packed else content)
    try:
        assert load_inputs(folder, GREY).shape == (count, *GREY)
        data = load_data(folder)
    except NetmarkError as error:
        assert "\n" not in str(error)
    else:
        whole = data.train if len(data.train.labels.unique()) == count else data.train + data.test
        assert (len(whole), data.shape, cut) == (count, (1, height, width), 0)


@quick
@given(suffix=st.sampled_from(["", ".gz"]), which=st.integers(0, 3), at=st.integers(0, 24), junk=st.binary(max_size=6))
def test_damaged_idx_gives_only_our_error(x, y, tmp_path, suffix, which, at, junk):
    folder = tmp_path / f"set{suffix}"
    write_idx(folder, x, y, suffix=suffix)
    file = sorted(folder.iterdir())[which]
    content = file.read_bytes()
    file.write_bytes(content[:at] + junk + content[at + len(junk) :] if junk else content[:at])
    try:
        data = load_data(folder)
    except NetmarkError as error:
        assert "\n" not in str(error)
    else:
        assert (len(data.train), len(data.test)) == (20, 10)


@pytest.mark.parametrize("pattern", ["{}-0000{}-of-00002", "data/{}-{}", "plain_text/{}-{}", "default/{}/000{}"])
def test_parquet_shards(x, y, tmp_path, pattern):
    for split, shard, rows in [("train", 0, slice(10)), ("train", 1, slice(10, 20)), ("valid", 0, slice(20, 30))]:
        write_parquet(tmp_path / f"{pattern.format(split, shard)}.parquet", x[rows], y[rows])
    write_parquet(tmp_path / f"{pattern.format('test', 0)}.parquet", x[:5], [-1] * 5)
    Image.fromarray(x[0]).save("sample.png")
    data = load_data(tmp_path, (3, 32, 32))
    assert is_split(data, x, y)
    assert data.classes == tuple("abcdefghij")


@pytest.mark.parametrize(("image", "label"), [("img", "fine_label"), ("photo", "species")])
def test_one_parquet_file(x, y, tmp_path, image, label):
    write_parquet(tmp_path / "test.parquet", x, y, image=image, label=label, coarse_label=y // 2)
    assert is_held_out(load_data("test.parquet"), x, y)


def test_one_odd_picture_makes_parquet_take_the_models_shape(x, y, tmp_path, monkeypatch):
    monkeypatch.setattr("netmark.modalities.image.data.pictures._SURVEYED", 2)  # so that the survey misses it
    write_parquet(tmp_path / "train.parquet", [x[0], x[1, :9], *x[2:]], y)
    assert load_data(tmp_path, (3, 12, 10)).shape == (3, 12, 10)
    assert load_data(tmp_path).shape == GREY


def test_bad_parquet(x, y, tmp_path):
    write_parquet(tmp_path / "a/test.parquet", x, y, names=list("jihgfedcba"))
    refused("a", "no Parquet file named train")
    write_parquet(tmp_path / "a/train.parquet", x, y)
    refused("a", "numbers its classes unlike")
    write_parquet(tmp_path / "b/train.parquet", x, y)
    refused(tmp_path, r"several Parquet data sets \(a, b\)")
    for columns, message in [
        ({"size": [1, 2]}, "no column of images among size"),
        ({"image": [{"bytes": None, "path": "a.png"}]}, "Row 0"),
        ({"image": [png(x[0])["bytes"], b"junk"], "label": [0, 1]}, "bad.parquet row 1"),
    ]:
        pq.write_table(pa.table(columns), "bad.parquet")
        refused("bad.parquet", message)
    (tmp_path / "bad.parquet").write_text("version https://git-lfs")
    refused("bad.parquet", "Cannot read bad.parquet")


def test_official_cifar(y, tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (30, 3, 32, 32), np.uint8)
    for folder, index, files, labels in [
        ("ten", "batches.meta.txt", [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], [y]),
        ("hundred", "fine_label_names.txt", ["train", "test"], [y // 5, y]),
    ]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / index).write_text("\n".join("abcdefghij") + "\n\n")
        rows = np.column_stack([*labels, x.reshape(30, -1)]).astype(np.uint8)
        for name, part in zip(files, [*np.split(rows[:20], len(files) - 1), rows[20:]], strict=True):
            part.tofile(tmp_path / folder / f"{name}.bin")
        data = load_data(folder)
        assert is_split(data, x, y)
        assert data.classes == tuple("abcdefghij")
    (tmp_path / "data_batch_1").touch()
    refused(tmp_path, "pickles")


def test_spellings_of_names():
    spellings = ["CIFAR-10", "cifar_100", "FashionMNIST", "TinyImageNet", "tiny-imagenet-200", "cifar"]
    assert list(map(known_as, spellings)) == ["cifar10", "cifar100", "fashion-mnist", *["tiny-imagenet"] * 2, None]
    assert all(entry.summary and entry.credit for entry in DATASETS.values())


def test_a_name_is_looked_for_here_then_in_netmark_data_then_in_the_cache(x, y, tmp_path, monkeypatch):
    (tmp_path / "GTSRB").mkdir()  # holds no data, so it does not hide the name
    refused("GTSRB", r"Cannot read gtsrb from Hugging Face.*NETMARK_DATA/gtsrb")
    repo = tmp_path / ".cache/datasets--tanganke--gtsrb"
    colour = np.stack([x] * 3, 3)
    write_parquet(repo / "snapshots" / ("0" * 40) / "data/train-00000-of-00001.parquet", colour, y)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("0" * 40)
    data = load_data("GTSRB")
    assert (data.name, data.shape, data.mirrors) == ("gtsrb", (3, 28, 28), False)
    monkeypatch.setenv("NETMARK_DATA", str(tmp_path / "store"))
    write_idx(tmp_path / "store/gtsrb", x, y)
    assert is_split(load_data("GTSRB"), x, y)
    write_idx(tmp_path / "GTSRB", x, 9 - y)
    assert is_split(load_data("GTSRB"), x, 9 - y)


def test_heavy_libraries_are_imported_only_when_needed(x, y):
    np.savez("set.npz", x=x, y=y)
    script = """
import sys
from netmark.core.catalogue import datasets
assert "mnist" in datasets()
assert not {"torch", "numpy", "pyarrow"} & sys.modules.keys()
from netmark import load_data
load_data("set.npz"), load_data("digits")
assert not {"pyarrow", "PIL", "torchvision", "huggingface_hub", "mlxtend"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
