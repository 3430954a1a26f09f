import io
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace

import httpx
import numpy as np
import pytest
import torch
from conftest import secret
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binom
from studying import until
from typer.testing import CliRunner

import netmark
from netmark import NetmarkError, TieBreaker
from netmark.cli import app
from netmark.core.samples import Samples, floats
from netmark.models.base import run, weights_of
from netmark.schemes.common.keys import scheme_of
from netmark.schemes.tiebreaking import recorded
from netmark.schemes.tiebreaking.record import Tie, TieRecord
from netmark.training import Recipe, fit, seeded
from netmark.training.tuning import varied_copies
from netmark.verification.suspects import as_suspect

pytestmark = pytest.mark.xdist_group("ties")


@pytest.fixture(scope="module")
def key(marked):
    return marked("ties")[1]


@pytest.fixture(scope="module")
def queries(original, digits):
    """Digits that the model has not seen, with its logits."""
    inputs = varied_copies(digits.train).inputs
    return floats(inputs), run(original, inputs)


def student(arch, inputs, scores, digits):
    with seeded(0):
        model = netmark.train(arch, digits, epochs=0.01)
        return fit(model, Samples(inputs, scores.argmax(1)), Recipe(rate=0.012, epochs=12))


@pytest.fixture(scope="module")
def theft(key, queries, digits, tmp_path_factory):
    """The record of 30 clients, and the model that one of them trained on her labels."""
    (inputs, logits), folder = queries, tmp_path_factory.mktemp("record")
    breaker = TieBreaker(key, folder)
    answers = [breaker(inputs, logits, f"<b>client {number}") for number in range(30)]
    return folder, student("lenet3", inputs, answers[17], digits)


def test_a_copy_names_the_client_whose_labels_it_learnt(key, theft, original, rival, tmp_path):
    folder, stolen = theft
    netmark.commit(key, tmp_path / "c")
    verdict = netmark.verify(stolen, key, record=folder, evidence=tmp_path / "e", commitment=tmp_path / "c")
    assert (verdict.outcome, verdict.recipients) == ("detected", ["<b>client 17"])
    assert "assumes that the record is whole" in verdict.message
    assert not verdict.details["forgery"]["fit_for_third_party"]
    assert netmark.recheck(tmp_path / "e").recipients == verdict.recipients
    assert {netmark.verify(each, key, record=folder).outcome for each in (original, rival)} == {"not-detected"}


def test_choosing_a_client_saves_queries_and_still_pays_for_all(key, theft, tmp_path):
    folder, stolen = theft
    netmark.save(stolen, tmp_path / "m")
    key.save(tmp_path / "k")
    command = ["verify", str(tmp_path / "m"), "--key", str(tmp_path / "k"), "--record", str(folder), "--json"]
    everyone, chosen = (
        json.loads(CliRunner().invoke(app, [*command, *more]).stdout) for more in ([], ["--client", "<b>client 17"])
    )
    assert chosen["recipients"] == everyone["recipients"] and chosen["queries"] < everyone["queries"] / 5
    assert chosen["details"]["clients"] == 30
    assert CliRunner().invoke(app, [*command, "--client", "nobody"]).exit_code == 2


def test_innocents_are_named_no_more_than_the_level_allows(key, theft, rival):
    held = recorded.from_disk(key, theft[0], [f"<b>client {number}" for number in range(3)])
    held = recorded.holding(held, ["a", "b", "c"], [
        Tie("abc"[place % 3], place, *sorted(row[2:]), one.numpy().tobytes())
        for place, (row, one) in enumerate(zip(held.extras["record_ties"].tolist(), recorded.inputs(held), strict=True))
    ])  # fmt: skip
    suspect = as_suspect(rival, key.classes)
    found = [recorded.tested(suspect, replace(held, secret=secret(number)), 0.3, 10**4) for number in range(150)]
    assert 0 < sum(10**each.log10_p <= 0.3 for each in found) <= binom.ppf(0.999, 150, 0.3)
    assert sum(bool(each.recipients) for each in found) <= binom.ppf(0.999, 150, 0.3)


def test_only_near_ties_change_and_they_cost_the_budget(key, original, digits):
    inputs, logits, breaker = floats(digits.test.inputs), run(original, digits.test), TieBreaker(key, None)
    costs = []
    for client in map(str, range(20)):
        answers = breaker(inputs, logits, client)
        assert torch.equal(answers.sort(1).values, logits.sort(1).values)
        assert (answers.argmax(1, True) == logits.topk(2).indices).any(1).all()
        before, after = ((each.argmax(1) == digits.test.labels).float().mean() for each in (logits, answers))
        costs.append(100 * float(before - after))
    assert 0 < np.mean(costs) < 0.4


def test_asking_again_or_with_slight_noise_reveals_little_and_another_client_gets_other_coins(key, queries, original):
    (inputs, logits), breaker = queries, TieBreaker(key, None)
    answers = breaker(inputs, logits, "Ada").argmax(1)
    flipped = answers != logits.argmax(1)
    with seeded(0):
        noisy = (inputs + torch.randn_like(inputs) / 255).clamp(0, 1)
    assert torch.equal(breaker(inputs, logits, "Ada").argmax(1), answers)
    assert (breaker(noisy, run(original, noisy), "Ada").argmax(1) == answers)[flipped].float().mean() > 0.85
    assert 0.3 < (breaker(inputs, logits, "Bo").argmax(1) == answers)[flipped].float().mean() < 0.7


@given(st.integers(0, 3900), st.integers(0, 100))
def test_an_answer_does_not_depend_on_its_batch_or_the_form_of_the_scores(key, queries, start, size):
    (inputs, logits), breaker, part = queries, TieBreaker(key, None), slice(start, start + size)
    whole = breaker(inputs[3000:], logits[3000:], "Ada"), breaker(inputs[:3000], logits[:3000], "Ada")
    chances = logits[part].softmax(1).numpy()
    answers = breaker((255 * inputs[part]).round().byte().numpy(), chances, "Ada")
    assert answers.argmax(1).tolist() == torch.cat(whole[::-1])[part].argmax(1).tolist()
    assert np.array_equal(chances, logits[part].softmax(1).numpy())


def test_bad_calls_name_their_cause(key, queries, marked, theft, tmp_path):
    inputs, logits = queries
    for call, cause in [
        (lambda: TieBreaker(key, None)(inputs[:3], logits[:2], "Ada"), "a row of 10 scores for each"),
        (lambda: TieBreaker(key, None)(inputs, logits, "A\nB"), "cannot name a client"),
        (lambda: TieBreaker(replace(key, claim={}), None), "breaks no ties"),
        (lambda: TieBreaker(scheme_of(key).sealed(replace(key, secret=secret(1))), theft[0]), "another key"),
        (lambda: netmark.verify(theft[1], key, record=tmp_path), "holds no record"),
    ]:
        with pytest.raises(NetmarkError, match=cause):
            call()
    TieBreaker(key, tmp_path)
    assert netmark.verify(theft[1], key, record=tmp_path).outcome == "inconclusive"
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "ties.sqlite").write_bytes(b"no database" * 100)
    with pytest.raises(NetmarkError, match="Cannot use the record"):
        TieBreaker(key, tmp_path / "bad")


def write_until_killed(record, number, acknowledged):
    for cell in range(10**9):
        record.add([Tie(f"worker {number}", cell, 0, 1, bytes(784)), Tie("shared", cell, 0, 1, bytes(784))])
        acknowledged[number] = cell + 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_that_are_killed_lose_no_tie_that_they_answered(key, tmp_path):
    record, context = TieRecord(tmp_path, key, create=True), multiprocessing.get_context("fork")
    acknowledged = context.Array("q", 3, lock=False)
    workers = [context.Process(target=write_until_killed, args=(record, n, acknowledged)) for n in range(3)]
    for worker in workers:
        worker.start()
    try:
        until(lambda: min(acknowledged) > 30, 60)
    finally:
        for worker in workers:
            os.kill(worker.pid, signal.SIGKILL)
            worker.join()
    counts = TieRecord(tmp_path, key, create=False).counts()
    assert all(0 <= counts[f"worker {n}"] - acknowledged[n] <= 1 for n in range(3))
    assert counts["shared"] == max(counts[f"worker {n}"] for n in range(3))
    assert (tmp_path / "ties.sqlite").stat().st_mode & 0o077 == 0


def test_a_function_that_gives_scores_is_enough(original, digits):
    def scorer(pixels):
        return original(pixels).softmax(1).numpy()

    served, key = netmark.embed(scorer, digits.train.inputs, "ties", secret=secret(0))
    assert [netmark.verify(each, key).outcome for each in (served, original)] == ["detected", "not-detected"]
    with pytest.raises(NetmarkError, match="a function has none"):
        netmark.embed(scorer, digits)


def test_one_key_holds_spread_and_ties(original, queries, digits, tmp_path):
    served, key = netmark.embed(original, digits, ties=0.3, twins=0, secret=secret(0))
    model, inputs = weights_of(served), queries[0]
    stolen = student("lenet3", inputs, TieBreaker(key, tmp_path)(inputs, run(model, inputs), "Eve"), digits)
    assert netmark.verify(stolen, key, record=tmp_path).recipients == ["Eve"]
    leaked = netmark.verify(model, key, record=tmp_path)
    assert (leaked.outcome, leaked.recipients, "assumes" in leaked.details) == ("detected", [], False)
    assert netmark.verify(original, key, record=tmp_path).outcome == "not-detected"
    with pytest.raises(NetmarkError, match="of a budget of 1"):
        netmark.embed(original, digits, ties=1)


def test_the_command_serves_records_and_is_verified(key, original, queries, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    netmark.save(original, tmp_path / "m")
    key.save(tmp_path / "k")
    command = [sys.executable, "-m", "netmark", "serve", "m", "--key", "k", "--record", "r", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = "http://127.0.0.1:" + re.search(r"port (\d+)", process.stderr.readline())[1]
            inputs, logits = (part[:1000] for part in queries)
            expected = TieBreaker(key, None)(inputs, logits, "Zoë").argmax(1)
            with httpx.Client(trust_env=False, headers={"X-Client": "Zoë".encode()}, timeout=60) as client:
                batch = client.post(url, json={"instances": inputs.tolist()}).json()["predictions"]
                assert [answer["label"] for answer in batch] == [*map(str, expected.tolist())]
                place = int((expected != logits.argmax(1)).nonzero()[0])
                Image.fromarray((255 * inputs[place, 0]).round().byte().numpy()).save(file := io.BytesIO(), "PNG")
                assert client.post(f"{url}/predict", content=file.getvalue()).json() == batch[place]
                for body in b"no picture", b'{"instances": [[1, 2]]}', b"{" * 10**5, b"":
                    assert client.post(url, content=body).status_code == 400
            settings = {"headers": {"X-Client": "relay"}, "send": "png"}
            with httpx.Client(trust_env=False, headers=settings["headers"], timeout=60) as client:
                client.post(url, json={"instances": inputs.tolist()})
            assert netmark.verify(url, key, record=tmp_path / "r", settings=settings).recipients == ["relay"]
        finally:
            process.kill()
    assert TieRecord(tmp_path / "r", key, create=False).counts()["Zoë"] >= (expected != logits.argmax(1)).sum()
