import csv
import json
import multiprocessing
import os
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from typer.testing import CliRunner

import netmark
from netmark.attacks.common.suites import SUITES, Line
from netmark.cli import app
from netmark.core import registry
from netmark.core.options import duration
from netmark.core.trials import price
from netmark.experiments import executor
from netmark.experiments.attack_data import AttackData, Target
from netmark.experiments.recommending import candidates, race
from netmark.experiments.recommending.candidates import attacked
from netmark.experiments.recommending.config import RaceConfig, command
from netmark.experiments.recommending.race import BadCase
from netmark.training import Recipe, fit

forks = pytest.mark.skipif(not executor.forks(), reason="workers are forked only on Linux without CUDA")


def config(fear="both", recipients=(), rank="bad-case", **weights):
    return RaceConfig.checked(fear, 1.0, recipients, rank, weights)


@pytest.mark.slow
def test_a_real_race_ends_in_a_command_that_works(original, tmp_path, monkeypatch):
    # The race is cut short by its rules, so that the result does not depend on this machine's speed.
    monkeypatch.setattr(race, "MOST_KEYS", 1)
    monkeypatch.setattr(candidates, "attacks", lambda _, whole=candidates.attacks: (whole(config("leak"))[0], []))
    monkeypatch.chdir(tmp_path)
    netmark.save(original, name := "it's <b>$mine.safetensors")
    (tmp_path / "owner.key").write_text("taken")
    schemes = [word for scheme in ("Abstract", "uchida", "dawn", "ipguard") for word in ("--scheme", scheme)]
    line = ["recommend", name, "--data", "digits", "--out", "advice", "--fear", "leak", "--spend", "3", *schemes]
    run = CliRunner().invoke(app, [*line, "--workers", "2", "--json"])
    assert run.exit_code == 0, run.output
    result = json.loads(run.stdout)
    assert set(result["dropped"]) == {"dawn", "ipguard"}
    assert sorted(result["tie"]) == ["abstract", "uchida"]
    assert "It is a tie" in result["conclusion"]

    with (tmp_path / "advice/results.csv").open() as file:
        status = {(row["scheme"], row["attack"]): row["status"] for row in csv.DictReader(file)}
    assert (status["uchida", "permute"], status["abstract", "permute"]) == ("removed", "survived")
    page = (tmp_path / "advice/report.html").read_text()
    assert result["conclusion"] in page
    assert "<b>$mine" not in page
    assert sorted(os.listdir("advice")) == ["report.html", "results.csv"]  # noqa: PTH208

    assert CliRunner().invoke(app, shlex.split(result["command"])[1:]).exit_code == 0
    assert netmark.verify("marked.safetensors", "owner-2.key").scheme == result["scheme"]


def test_wrecking_is_no_removal_but_losing_the_recipient_is(marked, digits):
    model, key = marked("abstract")
    target = Target(model, AttackData(digits, digits.test.inputs[:20], 0.5, 0))
    assert attacked(Line("wreck", "distort", {"transform": "flip"}), target, key).status in ("too-costly", "worthless")
    assert attacked(Line("broken", "steal", {"arch": "absent"}), target, key).status == "not-applicable"
    mild = attacked(Line("mild", "permute", {}), target, key)
    assert (mild.status, price(mild)) == ("survived", 50)
    untraceable = attacked(Line("mild", "permute", {}), target, replace(key, recipients=("Ann",)))
    assert untraceable.status == "removed"


@pytest.fixture(scope="module")
def table():
    return load_digits(return_X_y=True)


@pytest.fixture(scope="module")
def mlp(table):
    return netmark.train("mlp", table, epochs=1, settings={"min_steps": 60})


def test_a_recipients_copy_is_made_and_traced(mlp, table, monkeypatch):
    monkeypatch.setattr(candidates, "attacks", lambda _: ([Line("mild", "permute", {})], []))
    trial = netmark.recommend(mlp, table, spend=20, recipients=["Ann", "Bo"], schemes=["abstract"], workers=1).trials[
        -1
    ]
    assert ([record.status for record in trial.attacks], trial.marked.verdict.recipients) == (["survived"], ["Ann"])


def test_a_table_meets_only_the_methods_that_take_rows(mlp, table, tmp_path, monkeypatch):
    lines = [Line("mild", "permute", {}), Line("blur", "permute+distort", {})]
    monkeypatch.setattr(candidates, "attacks", lambda _: (lines, []))
    result = netmark.recommend(mlp, table, fear="leak", spend=20, schemes=["uchida", "content"], out=tmp_path)
    assert (result.scheme, result.attacks, result.untried_attacks) == ("uchida", ["mild"], [])
    assert "this model takes rows" in result.dropped["content"]
    assert "may have trained on these rows" in (tmp_path / "report.html").read_text("utf-8")
    entrants, dropped = candidates.schemes([], netmark.load_data(table), config("leak"))
    assert {"abstract", "uchida"} <= set(entrants) and "content" not in {*entrants, *dropped}


def test_a_budget_too_small_says_so_and_writes_nothing(original, digits, tmp_path):
    with pytest.raises(netmark.NetmarkError, match=r"too short.*larger --budget"):
        netmark.recommend(original, digits, budget=0.01, out=tmp_path / "advice")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=forks)])
def test_training_that_would_never_end_is_abandoned_and_earlier_steps_are_kept(digits, workers):
    embedded = multiprocessing.get_context("spawn").RawValue("i")

    def perform(entry):
        yield entry.trial()
        embedded.value = os.getpid()
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
        fit(model, digits.train, Recipe(optimiser="sgd", rate=1e-4).lasting(10**12))

    looks = iter(range(300 if workers == 1 else 1))

    def left():
        return 0.01 if not embedded.value or next(looks, None) is not None else 0

    contest = race.Race(["endless"], ["prune"], [], BadCase(), left, workers)
    executor.local(workers).run(contest, perform, left)
    assert [trial.scheme for trial in contest.trials] == ["endless"]
    assert Path(f"/proc/{embedded.value}").exists() == (workers == 1) or not executor.forks()
    assert torch.is_grad_enabled()


@forks
def test_a_worker_that_dies_is_recorded():
    contest = race.Race(["fatal"], ["prune"], [], BadCase(), lambda: 60, 2)
    executor.local(2).run(contest, lambda _: os._exit(9))
    assert ["status 9" in trial.failure for trial in contest.trials] == [True, True]


def test_schemes_that_cannot_serve_are_dropped_for_what_they_are(digits):
    def dropped(asked):
        return {name for name in registry.summaries("schemes") if candidates.obstacle(name, digits, asked)}

    white_box = {"uchida", "riga", "deepmarks", "deepsigns-whitebox"}
    assert dropped(config("leak")) == {"dawn", "ties", "ipguard"}
    assert dropped(config("extraction")) == white_box | {"ipguard"}
    assert dropped(config("both")) == dropped(config("extraction", ["Ann"])) == white_box | {"dawn", "ties", "ipguard"}


def test_the_attacks_are_those_feared():
    def lines(asked):
        return [line for part in candidates.attacks(asked) for line in part]

    assert {line.kind for line in lines(config("extraction"))} == {"extraction"}
    assert {line.kind for line in lines(config("leak"))} == {"model", "input"}
    both = lines(config())
    assert len({line.label for line in both}) == len(both)
    assert all(line in both for line in SUITES["full"].lines if line.kind != "claim")
    assert {candidates.category(line) for line in lines(config("leak", rank="points", pruning=0))} == {"fine-tuning"}


@pytest.mark.parametrize(("typed", "meant"), [("10m", 600), (" 1H 30Min ", 5400), ("1.5 hours", 5400), (90, 90)])
def test_budgets_as_people_type_them(typed, meant):
    assert duration(typed, "budget") == meant


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--budget", "10"], "with its unit"),
        (["--budget", "0s"], "above 0"),
        (["--budget", "10ms"], "with its unit"),
        (["--fear", "leek"], "Did you mean 'leak'"),
        (["--spend", "nan"], "points of accuracy"),
        (["--weight", "pruning=2"], "--rank points"),
        (["--rank", "points", "--weight", "pruning"], "CATEGORY=N"),
        (["--rank", "points", "--weight", "pruning=1,5"], "such as 1.5"),
        (["--rank", "points", "--fear", "extraction", "--weight", "extraction=0"], "no attack would count"),
        (["--scheme", "sprad"], "Did you mean 'spread'"),
        (["--workers", "0"], "workers"),
    ],
)
def test_bad_options_are_refused_before_anything_is_loaded(options, message, tmp_path):
    run = CliRunner().invoke(app, ["recommend", "absent", "--data", "absent", "--out", str(tmp_path / "out"), *options])
    assert run.exit_code == 2
    assert message in run.stderr


@given(st.text(min_size=1), st.text(min_size=1))
def test_the_command_keeps_any_path_as_one_word(model, data):
    words = shlex.split(command(model, data, None, ".pt", "noise", config(recipients=["O'Neil & Co"])))
    assert words[2] == (f"./{model}" if model[0] == "-" else model)
    assert words[3:11] == ["--data", data, "--scheme", "noise", "--budget", "1", "--recipient", "O'Neil & Co"]
