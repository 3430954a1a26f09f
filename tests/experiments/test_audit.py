"""An audit on workers, killed, and resumed."""

import base64
import glob
import os
import signal
import time
from functools import partial

import pytest
from mishaps import KILLED, in_child
from studying import until
from torch import nn

import netmark
from netmark import report
from netmark.attacks.common.suites import SUITES, Line
from netmark.experiments import auditing, executor

pytestmark = [
    pytest.mark.xdist_group("abstract"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
    pytest.mark.skipif(not executor.forks(), reason="the workers must share this process's patches"),
]
LINES = [
    Line("permute", "permute", {}),
    Line("steal", "steal", {"epochs": 1}),
    Line("chain", "steal+permute", {"steal.epochs": 1}),
]


@pytest.fixture(scope="module")
def audit(marked, original, digits, tmp_path_factory):
    class Own(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, inputs):
            return self.net(inputs)

    def run(out, **more):
        terms = {"control": original, "share": 0.1, "out": out, "show_triggers": True} | more
        return netmark.audit(Own(model), key, digits, digits.train.inputs[:50], **terms)

    model, key = marked("abstract")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SUITES, "quick", SUITES["quick"]._replace(lines=LINES))
        patch.setattr("netmark.experiments.attack_data.alone", lambda thief, _: thief.model)
        run.unbroken = tmp_path_factory.mktemp("audit")
        assert base64.b64decode(run(run.unbroken).triggers[0]).startswith(b"\x89PNG")
        yield run


def same(first, second):
    return (first / "results.csv").read_bytes() == (second / "results.csv").read_bytes()


def watch(monkeypatch, before):
    def scored(line, *rest, real=auditing.scored):
        before(line)
        return real(line, *rest)

    monkeypatch.setattr(auditing, "scored", scored)


def test_a_killed_audit_leaves_no_secret_and_resumes_to_the_same_results(audit, marked, tmp_path, monkeypatch):
    def killed():
        def before(line):
            if line.label == LINES[-1].label:
                # Unlike Path.rglob, this passes over a folder that the other worker renames meanwhile.
                found = partial(glob.glob, "**/steps/[!.]*/result.json", root_dir=tmp_path, include_hidden=True)
                until(lambda: len(found(recursive=True)) == 2)
                os.kill(parent, signal.SIGKILL)
                time.sleep(60)

        parent = os.getpid()
        watch(monkeypatch, before)
        audit(tmp_path, workers=2)

    assert in_child(killed) == KILLED
    left, secret = (
        b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()),
        marked("abstract")[1].secret,
    )
    assert left and not any(form in left for form in (secret, secret.hex().encode(), base64.b64encode(secret)))
    watch(monkeypatch, (ran := []).append)
    audit(tmp_path)
    assert [line.label for line in ran] == [LINES[-1].label]
    assert same(tmp_path, audit.unbroken)
    assert {path.name for path in tmp_path.iterdir()} == set(report.FILES)


def test_an_attack_that_breaks_is_named_and_another_seed_reuses_nothing(audit, tmp_path, monkeypatch):
    watch(monkeypatch, lambda line: ran.append(line.label) or 1 / (line.label == "permute"))
    for seed, again in (0, True), (0, False), (1, True):
        ran = []
        with pytest.raises(netmark.NetmarkError, match=r"'steal' failed\. ZeroDivisionError"):
            audit(tmp_path, seed=seed)
        assert ("permute" in ran) == again


def test_a_worker_that_cannot_be_forked_is_sent_the_users_own_class(audit, tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "forks", lambda: False)
    monkeypatch.setattr(executor, "local", lambda _: executor.Executor(executor.Process, 1))
    audit(tmp_path, workers=2)
    assert same(tmp_path, audit.unbroken)
