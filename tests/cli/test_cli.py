import csv
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from conftest import secret
from typer.testing import CliRunner

import netmark
from netmark.cli import app
from netmark.core import registry
from netmark.schemes.common.keys import scheme_of

pytestmark = pytest.mark.xdist_group("abstract")


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path, monkeypatch, original, marked, digits):
    """A working folder with `original`, `marked` and `key`, and some files that are wrong in one way each."""
    monkeypatch.chdir(tmp_path)
    model, key = marked("abstract")
    netmark.save(original, "original")
    netmark.save(model, "marked")
    key.save("key")
    (tmp_path / "short").write_bytes((tmp_path / "key").read_bytes()[:5000])
    (tmp_path / "notes").write_text("hello")
    few = digits.train.sample(200)
    np.savez("colour.npz", x=few.inputs.expand(-1, 3, -1, -1), y=few.labels)
    np.savez("three.npz", x=few.inputs, y=few.labels % 3)
    return tmp_path


def test_the_main_job(folder):
    trained = json.loads(run("train --arch lenet3 --data digits --out a --epochs 4 --json").stdout)
    result = run("embed a --data digits --out b --key k --scheme Abstract --set Size=40 --json")
    embedded = json.loads(result.stdout)
    assert "Embedding abstract" in result.stderr
    assert embedded["accuracy_before"] == trained["accuracy"] > 0.9

    result = run("verify b --key k --json")
    verdict = json.loads(result.stdout)
    assert (result.exit_code, verdict["outcome"], verdict["basis"], verdict["recall"]) == (0, "detected", "exact", 1)
    assert (verdict["log10_p"], verdict["queries"], verdict["recipients"]) == (pytest.approx(-40), 100, [])
    result = run("verify a --key k")
    assert (result.exit_code, "clears no one" in result.stdout) == (3, True)
    assert run("verify b --key k --alpha 1e-50").exit_code == 4

    attacked = json.loads(run("attack b --with prune --set rate=0.99 --data digits --out c --json").stdout)
    assert attacked["accuracy"] < attacked["accuracy_before"] - 0.2


def test_several_keys_and_suspects_are_all_tested_and_paid_for(folder, marked):
    model, key = marked("abstract")
    scheme_of(key).sealed(replace(key, secret=secret("other"))).save("other")
    result = run("verify original marked --key key --key other --evidence e --json")
    found = json.loads(result.stdout)
    assert result.exit_code == 0
    assert [(each["suspect"], each["key"]) for each in found if each["outcome"] == "detected"] == [("marked", "key")]
    assert found[2]["log10_p"] == pytest.approx(netmark.verify(model, key).log10_p + np.log10(4))
    assert [netmark.recheck(each["evidence"]).log10_p for each in found] == [each["log10_p"] for each in found]
    result = run("verify original --key key --key other")
    assert (result.exit_code, result.stdout.count("not-detected")) == (3, 2)
    assert run("verify marked --key key --key other --alpha 1.5e-100").exit_code == 4
    assert run("verify marked --key key --alpha 1.5e-100 --alpha=1.5e-100").exit_code == 0


def test_an_audit_s_report_holds_no_secret_unless_asked(folder, marked):
    audit = json.loads(
        run("audit marked --key key --data digits --control original --out r --suite thesis --json").stdout
    )
    page = (folder / "r" / "report.html").read_text()
    assert audit["conclusion"] in page
    assert "stand-in" in page
    assert "data:image/png" not in page
    assert marked("abstract")[1].secret.hex() not in page + json.dumps(audit)
    assert all(point["control"]["verdict"]["outcome"] != "detected" for a in audit["attacks"] for point in a["curve"])
    with (folder / "r" / "results.csv").open(encoding="utf-8-sig") as file:
        stated = sum(row["escalated"] == "False" for row in csv.DictReader(file))
    assert stated == 2 + 2 * sum(len(attack["curve"]) for attack in audit["attacks"])
    run("audit marked --key key --data digits --aux three.npz --control original --out r --show-triggers")
    assert "data:image/png" in (folder / "r" / "report.html").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("verify marked --key short", "truncated"),
        ("verify marked absent --key key --evidence e", "no model file"),
        ("verify marked --key key --commitment a --commitment b", "one commitment for each key"),
        ("verify marked --key key --alpha 0.1 --alpha=0.2", "--alpha takes one value"),
        ("commit --key key --key notes --out new", "--key takes one value"),
        ("train --arch lenet1 --data digits --out new --out newer", "--out takes one value"),
        ("verify marked --key notes", "not a netmark key"),
        ("verify marked --key marked", "not a netmark key"),
        ("verify key --key key", "a key, not a model"),
        ("verify absent --key key", "no model file"),
        ("embed original --data digits --out new --key key", "never overwritten"),
        ("embed original --data digits --out key --key new", "never overwritten"),
        ("embed original --data digits --out new --key new", "both the output and the key"),
        ("embed original --data digits --out original --key new", "both the output and the model"),
        ("embed original --arch a.toml --data digits --out a.toml --key new", "both the output and the description"),
        ("audit marked --key key --data results.csv --out .", "both the output and the data"),
        ("train --arch lenet1 --data digits --out new --train flip", "--train takes"),
        ("embed original --data digits --out notes/new --key new", "Cannot write"),
        ("embed original --data absent.npz --out new --key k", "absent.npz"),
        ("embed original --data colour.npz --out new --key k", "1x28x28, but these are 3x28x28"),
        ("embed original --data three.npz --out new --key k", "9), but three.npz has 3 (0, 1, 2)"),
        ("embed --data digits --out new --key k", "either a trained model"),
        ("embed original --data digits --out new --key k --scheme abstrct", "Did you mean 'abstract'"),
        ("embed original --data digits --out new --key k --scheme noise --set sise=3", "Did you mean 'size'"),
        ("embed original --data digits --out new --key k --scheme noise --set size=many", "size='many'"),
        ("embed original --data digits --out new --key k --set size", "OPTION=VALUE"),
        ("embed original --data digits --out new --key k --set epochs=3", "Unknown option 'epochs'"),
        ("embed original --data digits --out new --key k --scheme noise --set model=a", "Unknown option 'model'"),
        (
            "embed original --data digits --out new --key k --scheme noise --train optimiser=sgd --train rate=1e9",
            "diverg",
        ),
        ("train --arch lenet6 --data digits --out new", "Unknown architecture"),
        ("train --arch lenet5 --data digits --out new --epochs 0", "epochs"),
        ("train --arch lenet5 --data three.npz --out three.npz", "would be lost"),
        ("attack marked --with fine-tune --data digits --out new --set optimiser=sgd --set rate=1e9", "diverged"),
        ("attack marked --with prune --data digits --out key", "never overwritten"),
        ("audit original --key key --data digits --out new", "not in this model"),
        ("audit marked --key key --data digits --out new --suite all", "Unknown suite"),
        ("list things", "Choose from"),
    ],
)
def test_bad_input_gives_one_message_and_loses_nothing(folder, line, cause):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = run(line + " --json")
    assert (result.exit_code, result.stdout, result.stderr.count("Error: ")) == (2, "", 1)
    assert cause in result.stderr.splitlines()[-1]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_listing_needs_no_torch():
    code = (
        "import sys; from netmark.cli import app\n"
        "for kind in 'schemes', 'attacks', 'archs', 'datasets': app(['list', kind, '--json'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.splitlines()
    names = [{row["name"] for row in json.loads(line) if row["summary"]} for line in lines]
    assert all(name in known for name, known in zip(["frontier", "evade", "vgg16", "cifar10"], names, strict=True))


def test_a_method_s_options_are_listed_with_their_defaults():
    assert "sigma=0.25" in run("list schemes noise").stdout


@pytest.mark.parametrize("kind", ["schemes", "attacks"])
def test_each_method_is_listed_with_its_inputs_and_its_paper(kind):
    rows, lines = json.loads(run(f"list {kind} --json").stdout), run(f"list {kind}").stdout.splitlines()
    assert {"any", "image"} <= {row["inputs"] for row in rows} and any(row["paper"] for row in rows)
    for row, line in zip(rows, lines, strict=True):
        method = registry.find(kind, row["name"])
        assert (row["inputs"], row["paper"]) == (method.modality or "any", method.paper)
        assert line.split()[:2] == [row["name"], row["inputs"]]
        links = [line for line in run(f"list {kind} {row['name']}").stdout.splitlines() if line.startswith("Paper: ")]
        assert links == [f"Paper: {method.paper}"] * bool(method.paper)


def test_a_table_s_options_go_to_its_own_default_scheme_and_its_model_is_exported(tmp_path, monkeypatch, digits):
    monkeypatch.chdir(tmp_path)
    rows = digits.train.inputs[:, 0, 2::3, 2::3].flatten(1).float()
    table = np.column_stack([rows, digits.train.labels])[::4]
    np.savetxt("t.csv", table, "%d", ",", header=",".join([*map("x{}".format, range(81)), "label"]), comments="")
    assert run("train --arch mlp --data t.csv --out a --epochs 8").exit_code == 0
    result = run("embed a --data t.csv --out b --key k --set carriers=20 --budget 10")
    assert result.exit_code == 0 and "image" not in result.output
    key = netmark.Key.load("k")
    assert (key.scheme, key.options["carriers"]) == ("spread", 20)

    assert run("export b --out b.onnx").exit_code == 0
    onnxruntime.disable_telemetry_events()
    (logits,) = onnxruntime.InferenceSession("b.onnx").run(None, {"inputs": rows[:9].numpy()})
    assert logits == pytest.approx(netmark.load("b")(rows[:9]).detach().numpy(), abs=1e-3)


def test_the_version_is_printed():
    result = run("--version")
    assert (result.exit_code, result.stdout) == (0, f"netmark {netmark.__version__}\n")
