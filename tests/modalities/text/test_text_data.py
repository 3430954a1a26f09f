import json

import numpy as np
import pandas as pd
import pytest
from prose import corpus, write_csv

import netmark
from netmark import NetmarkError
from netmark.core.errors import Unlabelled
from netmark.core.modality import load_inputs
from netmark.modalities.text.data import is_text
from netmark.modalities.text.strings import SHAPE, decoded

pytestmark = pytest.mark.quick

TEXTS = [*corpus()[0][::40], 'She said "no", twice;\nthen she left', "Où est mon colis, s'il vous plaît ?"]
LABELS = [*corpus()[1][::40], "web", "xml"]
FRAME = pd.DataFrame({"id": range(len(TEXTS)), "Review": TEXTS, "sentiment": LABELS})


def pairs(data, part=None):
    part = data.train + data.test if part is None else part
    return sorted(zip(decoded(part.inputs), (data.classes[label] for label in part.labels), strict=True))


def in_folders(folder, texts=TEXTS, labels=LABELS):
    for number, (text, label) in enumerate(zip(texts, labels, strict=True)):
        (folder / label).mkdir(exist_ok=True, parents=True)
        (folder / label / f"{number}.txt").write_text(f"{text}\n", "utf-8")
    return folder


def saved(path, write):
    write(path)
    return path


FORMS = {
    "csv": lambda home: write_csv(home / "a.csv", TEXTS, LABELS),
    "semicolons": lambda home: write_csv(home / "a.CSV", LABELS, TEXTS, ("Kind", "Body"), delimiter=";"),
    "tsv": lambda home: saved(home / "a.tsv", lambda path: FRAME.to_csv(path, sep="\t")),
    "no header": lambda home: saved(home / "a.csv", lambda path: FRAME.iloc[:, 1:].to_csv(path, header=0, index=False)),
    "jsonl": lambda home: saved(home / "a.jsonl", lambda path: FRAME.to_json(path, orient="records", lines=True)),
    "parquet": lambda home: saved(home / "a.parquet", FRAME.to_parquet),
    "folders": in_folders,
    "lists": lambda _: (TEXTS, LABELS),
    "arrays": lambda _: (np.array(TEXTS), np.array(LABELS)),
    "series": lambda _: (FRAME.Review, FRAME.sentiment),
    "frame": lambda _: FRAME,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_samples_with_no_flag(form, tmp_path):
    assert pairs(netmark.load_data(FORMS[form](tmp_path))) == sorted(zip(TEXTS, LABELS, strict=True))


@pytest.mark.parametrize(
    "names", [("train.csv", "test.csv"), ("data/x_train-0.csv", "data/x_dev-0.csv"), ("train", "val")]
)
def test_a_stated_split_is_kept(names, tmp_path):
    for name, part in zip(names, (slice(None, -3), slice(-3, None)), strict=True):
        (write_csv if "." in name else in_folders)(tmp_path / name, TEXTS[part], LABELS[part])
    (tmp_path / "README.txt").write_text("These are some texts.")
    data = netmark.load_data(tmp_path)
    assert pairs(data, data.test) == sorted(zip(TEXTS[-3:], LABELS[-3:], strict=True))
    assert len(load_inputs(tmp_path, SHAPE, {})) == len(TEXTS) - 3


def test_texts_without_labels(tmp_path):
    (tmp_path / "a.txt").write_text("\r\n\r\n".join(TEXTS[:-2]), "utf-8-sig")
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"id": 1, "text": text}) for text in TEXTS[:-2]))
    for source in tmp_path / "a.txt", tmp_path / "a.jsonl", TEXTS[:-2]:
        assert decoded(load_inputs(source, SHAPE, {})) == TEXTS[:-2]
        with pytest.raises(Unlabelled):
            netmark.load_data(source)


def test_lists_of_files_and_tables_with_remarks_are_left_to_others(tmp_path):
    photos = [f"my best cat {number}.jpg" for number in range(len(TEXTS))]
    assert not is_text(write_csv(tmp_path / "a.csv", photos, LABELS, ("name", "label")))
    assert not is_text(write_csv(tmp_path / "b.csv", photos, TEXTS, ("photo", "text")))
    assert not is_text(FRAME.assign(age=1, height=2, weight=3))
    assert not is_text((photos, LABELS))
    (in_folders(tmp_path / "both") / "asyncio/0.png").touch()
    assert not is_text(tmp_path / "both")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame({"premise": TEXTS, "hypothesis": TEXTS, "label": LABELS}), "each of premise, hypothesis could"),
        ((TEXTS, LABELS[1:]), "one label for each"),
        ((TEXTS, [None, *LABELS[1:]]), "no label on row 1"),
        ((TEXTS, ["WEB", *LABELS[1:]]), "Spell one class one way"),
        ({"text": [["a"], *TEXTS[1:]], "label": LABELS}, "Row 1 of the data has no string"),
        ("absent.csv", "does not exist"),
    ],
)
def test_bad_data_is_named(source, message):
    with pytest.raises(NetmarkError, match=message):
        netmark.load_data(source, SHAPE)
