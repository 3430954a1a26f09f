"""Running a small study on real digits: here, killed, twice at once, and on Ray."""

import base64
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from sklearn.datasets import load_digits
from studying import SMALL, done, processes, rows, started, until, written

import netmark
from netmark.core import files
from netmark.core.trials import Study
from netmark.experiments import executor
from netmark.experiments.studies import execution
from netmark.report import study as writing
from netmark.report.study import FILES
from netmark.training import Recipe

pytestmark = pytest.mark.xdist_group("study")
linux = pytest.mark.skipif(sys.platform != "linux", reason="finds its processes in /proc")
STEPS = 1 + 1 + 2 * 4  # three triggers are too few, so that model has no steps after its embedding
OUTWARD = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # unless this is 0, Ray swaps 127.0.0.1 for the machine's outside address
# `ray start` joins a cluster only with that at 1, so here it is told its address instead of looking for a route out.
JOIN = f"""
import os
from ray._private import services
from ray.scripts.scripts import main
services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
os.environ["{OUTWARD}"] = "0"  # for the processes that it starts
main()
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    home = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "Process", executor.Worker)
        summary = netmark.study(written(home), home / "out", workers=1)
    assert (summary.ran, summary.failed) == (STEPS, 0)
    return home / "out"


@pytest.fixture
def copied(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "Process", executor.Worker)
    monkeypatch.setattr(writing, "MOST_PLOTS", 0)
    return Path(shutil.copytree(unbroken, tmp_path / "out"))


def reported(out):
    return {(row["size"], row["label"], row["model"]): row for row in rows(out) if row["reported"] == "True"}


def test_results_are_those_of_the_kept_models(unbroken, digits):
    found = reported(unbroken)
    keys = {str(netmark.Key.load(path).options["size"]): path for path in unbroken.glob("private/steps/*/owner.key")}
    stages = {
        (row["size"], row["at"], row["model"]): (float(row["accuracy"]), row["recall"])
        for row in rows(unbroken)
        if row["attack"] == "prune"
    }
    assert set(keys) == {"24", "40"}
    for size, key in keys.items():
        model, row = key.with_name("model.safetensors"), found[size, "baseline", "marked"]
        assert float(row["log10_p"]) == netmark.verify(model, key).log10_p < -6
        assert float(row["test_accuracy"]) == netmark.accuracy(model, digits)
        pruned = netmark.attack(model, "prune", digits, rate=0.9)
        recall = netmark.verify(pruned.model, key).recall  # none, where pruning left too little to test
        assert stages[size, "0.9", "marked"] == (pruned.accuracy, "" if recall is None else str(recall))
        assert {row["outcome"] for (_, _, model), row in found.items() if model == "control"} == {"not-detected"}
    assert "Set size to at least" in found["3", "baseline", "marked"]["message"]


def test_shared_files_hold_no_secret_and_no_path(unbroken):
    secrets = [netmark.Key.load(path).secret for path in unbroken.glob("private/steps/*/owner.key")]
    secrets.append((unbroken / "private" / "secret").read_bytes())
    assert len(set(secrets)) == 3
    assert {path.name for path in unbroken.iterdir()} == {*FILES, "private"}
    assert stat.S_IMODE((unbroken / "private").stat().st_mode) == 0o700
    shared = b"".join((unbroken / name).read_bytes() for name in FILES)
    for secret in secrets:
        assert not any(form in shared for form in (secret, secret.hex().encode(), base64.b64encode(secret)))
    assert bytes(unbroken.parent) not in shared


def test_every_plot_has_its_table_and_names_stay_text(unbroken):
    page = (unbroken / "report.html").read_text("utf-8")
    cards = page.split('<div class="card curve">')[1:]
    assert len(cards) == page.count("<svg") >= 10
    assert all(re.search(r"<td>.?\d", card.split("</details>")[0]) for card in cards)
    assert "<script" not in page and "&lt;script&gt;alert" in page
    assert {row["scheme_label"] for row in rows(unbroken)} == {"'=1+1"}


def test_seeds_are_averaged_with_an_interval(unbroken, monkeypatch):
    monkeypatch.setattr(writing, "MOST_PLOTS", 0)
    study = Study.model_validate_json((unbroken / "study.json").read_bytes())
    trial = study.trials[1]
    seeds = [
        trial.model_copy(update={"setup": trial.setup.model_copy(update={"seed": seed}), "accuracy": accuracy})
        for seed, accuracy in enumerate([0.90, 0.91, 0.92])
    ]
    assert "91.00\xa0±\xa02.48" in writing.page(study.model_copy(update={"trials": seeds}))


def test_a_finished_study_is_not_touched_and_needs_no_torch(unbroken):
    before = (unbroken / "report.html").stat().st_mtime_ns
    code = "import sys, netmark; assert netmark.study(*sys.argv[1:]).ran == 0;assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, unbroken.parent / "study.toml", unbroken], check=True)
    assert (unbroken / "report.html").stat().st_mtime_ns == before


def test_only_new_work_runs_and_a_lost_report_comes_back(copied):
    file = written(copied.parent, SMALL.replace("step = 0.3", "step = [0.3, 0.45]"))
    assert len(netmark.study(file, copied, dry_run=True).work) == 2
    assert netmark.study(file, copied, workers=1).ran == 2
    (copied / "results.csv").unlink()
    assert netmark.study(file, copied).ran == 0
    assert ("24", "<script> step=0.45", "control") in reported(copied)


def test_a_failed_cell_is_recorded_and_retried(copied, monkeypatch):
    class Fragile(executor.Worker):
        def advance(self, step):
            if self.runner.results is None:
                tried.append(step.attack_options["rate"])
                if tried[-1] == 0.1 or tried == [0.1, 0.2]:
                    (death := Future()).set_exception(EOFError())
                    return death
            return super().advance(step)

    def scored(line, *rest, real=execution.scored, **more):
        return 1 / 0 if line.options["rate"] == 0.3 else real(line, *rest, **more)

    text = SMALL.split("schemes")[0] + 'schemes = "abstract"\nattacks = { name = "prune", rate = [0.1, 0.2, 0.3] }'
    file, tried = written(copied.parent, text), []
    with monkeypatch.context() as patch:
        patch.setattr(executor, "Process", Fragile)
        patch.setattr(execution, "scored", scored)
        summary = netmark.study(file, copied, workers=1)
    assert (summary.ran, summary.failed, sorted(tried)) == (1, 2, [0.1, 0.1, 0.2, 0.2, 0.3])
    failed = {row["label"]: row["message"] for row in rows(copied) if row["status"] == "failed"}
    assert "died 2 times" in failed["prune rate=0.1"] and "ZeroDivisionError" in failed["prune rate=0.3"]
    assert "ZeroDivisionError" in (copied / "report.html").read_text("utf-8")
    summary = netmark.study(file, copied, workers=1)
    assert (summary.ran, summary.failed) == (2, 0)


def test_a_full_disk_stops_the_study_at_once(copied, monkeypatch):
    def full(draft, target):
        tried.append(target)
        raise OSError(28, "No space left on device")

    file, tried = written(copied.parent, SMALL.replace("step = 0.3", "step = [0.4, 0.45]")), []
    monkeypatch.setattr(files, "publish", full)
    with pytest.raises(netmark.NetmarkError, match="No space left"):
        netmark.study(file, copied, workers=1)
    assert len(tried) == 1


def test_a_mark_that_embed_would_refuse_is_measured(copied):
    text = (
        SMALL.split("schemes")[0]
        + 'schemes = "abstract"\nembeddings = "scratch"\nattacks = { name = "prune", rate = 0.1 }'
    )
    text = text.replace("epochs = 2", "epochs = 1, batch = 16, rate = 1e-9")
    netmark.study(written(copied.parent, text), copied, workers=1)
    row = reported(copied)["24", "baseline", "marked"]
    assert row["embedded"] == "False" and row["unfit"] and float(row["test_accuracy"]) < 0.5
    assert "0 of 1 marks were detected" in (copied / "report.html").read_text("utf-8")


def test_a_second_run_waits_for_the_first(copied):
    file, found = written(copied.parent, SMALL.replace("0.3", "0.45")), []
    runs = [threading.Thread(target=lambda: found.append(netmark.study(file, copied, workers=1).ran)) for _ in range(2)]
    for run in runs:
        run.start()
    for run in runs:
        run.join()
    assert sorted(found) == [0, 2]


def test_other_folders_are_refused(copied):
    (copied / "private" / "format.json").write_text('{"format": 3}')
    with pytest.raises(netmark.NetmarkError, match="format 1 to 2"):
        netmark.study(written(copied.parent), copied)
    (copied / "private" / "format.json").unlink()
    with pytest.raises(netmark.NetmarkError, match="not part of a study"):
        netmark.study(written(copied.parent), copied)


@linux
def test_a_killed_study_resumes_and_equals_an_unbroken_one(unbroken, tmp_path):
    file, out, tag = written(tmp_path), tmp_path / "out", f"STUDY_TEST={tmp_path}"
    with started(file, out, "--workers", "1", env=os.environ | {"STUDY_TEST": str(tmp_path)}) as run:
        try:
            until(lambda: done(out) >= 2)
            (worker,) = set(processes(tag)) - {run.pid}
            os.kill(worker, signal.SIGKILL)
            until(lambda: done(out) >= 5)
        finally:
            run.kill()
        until(lambda: not processes(tag))
        said = run.stderr.read()
    assert "Failed" not in said and (unbroken / "private" / "secret").read_bytes().hex() not in said
    left = STEPS - done(out)
    assert netmark.study(file, out, workers=2).ran == left > 0
    assert (out / "results.csv").read_bytes() == (unbroken / "results.csv").read_bytes()


@pytest.fixture(scope="module")
def cluster():
    """Two nodes with a core each, on 127.0.0.1. Yields their address and environment."""
    pytest.importorskip("ray")
    home = tempfile.mkdtemp(prefix="ray")  # short, since Ray's sockets lie under it
    # Without this file, Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = os.environ | {
        "HOME": home,
        "RAY_TMPDIR": home,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(32).hex(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",  # or the head reports that statistics are off
        OUTWARD: "0",
        "RAY_enable_metrics_collection": "false",
        "RAY_memory_monitor_refresh_ms": "0",
        "SPT_NOENV": "1",  # or naming a worker's process wipes its environment from /proc
    }
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    node = ["start", "--num-cpus=1", "--num-gpus=0", "--disable-usage-stats", "--dashboard-agent-listen-port=0"]
    node += [f"--object-store-memory={80 * 2**20}", "--min-worker-port=0", "--max-worker-port=0"]
    head = [Path(sys.executable).with_name("ray"), *node, "--head", "--include-dashboard=false"]
    head += ["--node-ip-address=127.0.0.1", f"--port={port}"]
    second = [sys.executable, "-c", JOIN, *node, "--node-ip-address=127.0.0.1", f"--address=127.0.0.1:{port}"]
    try:
        for command, mode in ((head, "0"), (second, "1")):
            subprocess.run(command, env=env | {OUTWARD: mode}, check=True, stdout=subprocess.DEVNULL, timeout=300)
        yield f"127.0.0.1:{port}", env
    finally:
        while ours := processes(f"RAY_TMPDIR={home}"):
            for process in ours:
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
        shutil.rmtree(home, ignore_errors=True)


def listening(ids):
    """The addresses on which these processes accept TCP connections, as /proc writes them."""
    sockets = set()
    for handle in (handle for process in ids for handle in Path(f"/proc/{process}/fd").glob("*")):
        with suppress(OSError):
            sockets.add(str(handle.readlink()))
    lines = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {line[1].split(":")[0] for line in lines if line[3] == "0A" and f"socket:[{line[9]}]" in sockets}


@linux
@pytest.mark.slow
def test_ray_gives_the_same_results_although_a_worker_is_killed(unbroken, tmp_path, cluster):
    (address, env), out = cluster, tmp_path / "out"

    def ours(name):
        return [process for process, line in processes(f"RAY_TMPDIR={env['HOME']}").items() if re.match(name, line)]

    with started(written(tmp_path), out, "--ray", address, env=env) as run:
        try:
            until(lambda: done(out) >= 2 or run.poll() is not None)
            assert run.poll() is None, run.stderr.read()
            assert len(ours(r"\S*/raylet\0")) == len(ours("ray::Runner")) == 2
            os.kill(until(lambda: ours("ray::Runner.advance"))[0], signal.SIGKILL)
            assert listening(ours("")) <= {"0100007F", "0000000000000000FFFF00000100007F"}
            _, said = run.communicate(timeout=600)
        finally:
            run.kill()
    assert run.returncode == 0, said
    assert (out / "results.csv").read_bytes() == (unbroken / "results.csv").read_bytes()


RACE = """
import sys, torch, netmark, netmark.training
from torch import nn
from netmark.attacks.common.suites import Line
from netmark.experiments.recommending import candidates

class Own(nn.Sequential):
    pass

torch.manual_seed(0)
model = Own(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
table = netmark.load_data(sys.argv[1])
netmark.training.fit(model, table.train, netmark.training.Recipe(rate=0.003).lasting(100))
candidates.attacks = lambda _: ([Line("mild", "permute", {})], [])
found = netmark.recommend(model, table, fear="leak", spend=20, schemes=["uchida"], workers=1, ray=sys.argv[2])
print(found.scheme, found.attacks)
"""


@linux
@pytest.mark.slow
def test_ray_races_a_class_from_the_users_script(tmp_path, cluster):
    (address, env), file = cluster, tmp_path / "table.csv"
    heading = ",".join([*(f"block {n}" for n in range(64)), "label"])
    np.savetxt(file, np.column_stack(load_digits(return_X_y=True)), "%d", ",", header=heading, comments="")
    said = subprocess.check_output([sys.executable, "-c", RACE, file, address], env=env, text=True, timeout=600)
    assert said == "uchida ['mild']\n"


def test_seeds_share_one_victim_which_starts_from_a_pretrained_backbone_as_the_thief_does(
    digits, tmp_path, monkeypatch
):
    monkeypatch.setattr("netmark.attacks.common.own_models.recipe_for", lambda *_: Recipe())
    few = digits.train.balanced(120)
    np.savez(tmp_path / "few.npz", images=few.inputs[:, 0, ::2, ::2].numpy(), labels=few.labels.numpy())
    text = """
    data = "few.npz"
    archs = "pretrained:resnet18.a1_in1k"
    train = { epochs = 1, batch = 32 }
    schemes = "ties"
    seeds = [0, 1]
    shared_victim = true
    share = 0.3
    controls = false
    attacks = { name = "transfer", task = "few.npz", layers = "last", rate = 0.01, epochs = 1 }
    """
    file = written(tmp_path, text)
    kinds = [work.kind for work in netmark.study(file, tmp_path / "out", dry_run=True).work]
    assert (kinds.count("train"), kinds.count("embed")) == (1, 2)
    assert not netmark.study(written(tmp_path, text.replace("[0, 1]", "0")), tmp_path / "out", workers=1).failed
    published = timm.create_model("resnet18.a1_in1k", pretrained=True).layer2[0].conv1.weight
    private = tmp_path / "out" / "private"
    for path in *private.glob("steps/*/model.safetensors"), next(private.glob("thieves/*[!k]")):
        tuned = netmark.load(path).net.layer2[0].conv1.weight
        assert torch.cosine_similarity(tuned.flatten(), published.flatten(), 0) > 0.9
