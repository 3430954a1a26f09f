import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from netmark.core import sheets
from netmark.core.errors import NetmarkError, Unlabelled

CLEAN = 'text,label\n"Hello, you",a\n"two\nlines",b\nbye,a\nagain,b\n'
COLUMNS = {"text": ["Hello, you", "two\nlines", "bye", "again"], "label": list("abab")}


def saved(folder, content, name="data.csv", encoding="utf-8"):
    (folder / name).write_bytes(content.encode(encoding))
    return folder / name


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("\n", "\r\n"), "utf-8"),
        ("Tickets, as of May\n\n" + CLEAN + ",\n\n", "utf-8"),
        ("Tickets,\n" + CLEAN.replace("bye", "text,label\n# the rest\nbye"), "utf-8"),
        ('sep=;\ntext;label\nHello, you;a\n"two\nlines";b\nbye;a\nagain;b', "utf-8"),
        ('text \t label\t\nHello, you\t a\t\n"two\nlines"\tb\t\n bye\ta\t\nagain\tb\t', "utf-8"),
        (',text,label\n7,"Hello, you",a\n3,"two\nlines",b\n2,bye,a\n0,again,b\n', "utf-8"),
        ('Unnamed: 0,text,label\n7,"Hello, you",a\n3,"two\nlines",b\n2,bye,a\n0,again,b\n', "utf-8"),
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(tmp_path, content, encoding):
    file = saved(tmp_path, content, encoding=encoding)
    assert sheets.read(file).columns == sheets.peek(file).columns == COLUMNS


def test_rows_know_the_line_on_which_they_start(tmp_path):
    assert sheets.read(saved(tmp_path, "Title\n\n" + CLEAN)).lines == [4, 5, 7, 8]


def test_whatever_a_csv_writer_wrote_comes_back(tmp_path):
    draw = random.Random(0)
    for _ in range(60):
        width, out = draw.randint(1, 5), io.StringIO()
        cell = lambda: "a" + "".join(draw.choices('ab ,;"\n|é', k=draw.randint(0, 6))) + "z"  # noqa: E731
        rows = [[cell() for _ in range(width)] + [draw.choice("pq")] for _ in range(20)]
        header = [*(f"x{place}" for place in range(width)), "label"]
        csv.writer(out, delimiter=draw.choice(",;\t|")).writerows([header, *rows])
        sheet = sheets.read(saved(tmp_path, out.getvalue()))
        assert list(map(list, zip(*sheet.columns.values(), strict=True))) == rows


def test_plain_tsv_keeps_its_quotation_marks(tmp_path):
    sheet = sheets.read(saved(tmp_path, 'text\tlabel\n"Well" he said\ta\n"no\tb\n', "data.tsv"))
    assert sheet.columns["text"] == ['"Well" he said', '"no']


def test_a_first_row_of_data_is_not_taken_for_a_header(tmp_path):
    assert len(sheets.read(saved(tmp_path, "1.5,2,a\n3,4,b\n"))) == 2
    assert not sheets.read(saved(tmp_path, "hello,a\nbye,b\nagain,a\n")).headed
    assert list(sheets.read(saved(tmp_path, ",0,1,y\n0,0,1,a\n1,1,1,b\n")).columns) == ["0", "1", "y"]


def test_json_lines_and_parquet_keep_their_types_and_class_names(tmp_path):
    rows = [{"x": 1.5, "label": 1}, {"label": 0}]
    sheet = sheets.read(saved(tmp_path, "\n\n".join(map(json.dumps, rows)), "data.jsonl"))
    assert (sheet.columns["x"], sheet.lines, sheet.labels("label")) == ([1.5, None], [1, 3], ["1", "0"])
    notes = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["no", "yes"]}}}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=notes), tmp_path / "data.parquet")
    sheet = sheets.read(tmp_path / "data.parquet")
    assert (sheet.columns["x"], sheet.labels("label")) == ([1.5, None], ["yes", "no"])


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN + "one, two,a\n", "data.csv", "Line 7 .* has 3 cells"),
        (CLEAN + "cut sho", "data.csv", "Line 7 .* has 1 cells"),
        (CLEAN + '"open,a\n', "data.csv", "line 7"),
        (CLEAN + "none,NA\n", "data.csv", "no label on line 7"),
        (CLEAN + "x,Cat\ny,cat\n", "data.csv", "'Cat' on line 7 and 'cat' on line 8"),
        ("x,x,label\n1,2,a\n", "data.csv", "several columns headed 'x'"),
        ("x,Label,label\n1,2,a\n", "data.csv", "could each be the label"),
        ("", "data.csv", "no rows"),
        ('{"label": 1}\n[1]\n', "data.jsonl", "Line 2"),
        ("not parquet", "data.parquet", "Cannot read"),
    ],
)
def test_a_bad_sheet_is_refused_with_its_cause(tmp_path, content, name, message):
    file = saved(tmp_path, content, name)
    sheets.peek(file)
    with pytest.raises(NetmarkError, match=message):
        sheet = sheets.read(file)
        sheet.labels(sheet.find(sheets.LABELS))


def test_labels_and_a_split_column_become_data(tmp_path):
    sheet = sheets.read(saved(tmp_path, "x,Class,split\n1,10,train\n2,2.0,train\n3,10,Test\n4,2,val\n"))
    labels = sheet.labels(sheet.find(sheets.LABELS))
    data = sheets.as_data(torch.arange(4.0)[:, None], labels, tested=sheet.split()[1])
    assert (data.classes, data.train.labels.tolist(), data.test.inputs.tolist()) == (("2", "10"), [1, 0, 0], [[2]])
    with pytest.raises(Unlabelled):
        sheets.as_data(torch.zeros(4, 1), None)
