import copy
import json
import shutil
from dataclasses import replace

import pytest
import torch
from conftest import secret
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from typer.testing import CliRunner

import netmark
from netmark import Key, NetmarkError
from netmark.cli import app
from netmark.core import roster
from netmark.schemes.common.base import Challenge
from netmark.schemes.common.keys import scheme_of
from netmark.schemes.spreading import sequential
from netmark.verification.suspects import as_suspect

NAMES = "Ada", "Zoë & Co", "../x"
INNOCENTS = tuple(f"innocent {number}" for number in range(200))

pytestmark = pytest.mark.xdist_group("recipients")


@pytest.fixture(scope="module", params=["spread", "abstract"])
def issued(request, original, digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("issued")
    paths = {"out": folder / "copies", "key": folder / "owner.key"}
    copies, key = netmark.embed(original, digits, request.param, recipients=NAMES, secret=secret(0), **paths)
    return copies, replace(key, recipients=key.recipients + INNOCENTS), folder


def averaged(*models):
    model, states = copy.deepcopy(models[0]), [each.state_dict() for each in models]
    model.load_state_dict({name: torch.stack([state[name] for state in states]).mean(0) for name in states[0]})
    return model


def test_each_copy_is_the_owner_s_and_is_traced(issued, original):
    copies, key, folder = issued
    assert {path.name for path in folder.rglob("*")} == {
        "owner.key",
        "owner.key.recipients",
        "copies",
        "Ada",
        "Zoë & Co",
        "%2E.%2Fx",
    }
    assert Key.load(folder / "owner.key").recipients == NAMES
    for name, model in copies.items():
        verdict = netmark.verify(model, key)
        assert (verdict.outcome, verdict.recipients) == ("detected", [name])
    verdict = netmark.verify(original, key)
    assert (verdict.outcome, verdict.recipients) == ("not-detected", [])


def test_a_copy_is_traced_after_fine_tuning(issued, digits):
    copies, key, _ = issued
    tuned = netmark.attack(copies["Ada"], "fine-tune", digits, rate=1e-3, epochs=3).model
    assert netmark.verify(tuned, key).recipients == ["Ada"]


@pytest.mark.parametrize("count", [2, 3])
def test_recipients_who_average_their_copies_are_caught(issued, count):
    copies, key, _ = issued
    verdict = netmark.verify(averaged(*(copies[name] for name in NAMES[:count])), key)
    assert verdict.outcome == "detected"
    assert set() < set(verdict.recipients) <= set(NAMES[:count])


def test_a_recipient_can_be_added_later_and_the_key_stays_as_it_was(issued, original, tmp_path):
    _, _, folder = issued
    (key := tmp_path / "owner.key").write_bytes(before := (folder / "owner.key").read_bytes())
    shutil.copy(folder / "owner.key.recipients", tmp_path)
    netmark.commit(key, tmp_path / "commitment")
    netmark.save(original, tmp_path / "model")
    shared = ["--data", "digits", "--out", str(tmp_path / "more"), "--key", str(key), "--json"]
    result = CliRunner().invoke(app, ["embed", str(tmp_path / "model"), *shared, "--recipient", "=1+1"])
    assert json.loads(result.stdout)["recipients"] == [*NAMES, "=1+1"]
    assert key.read_bytes() == before
    assert netmark.verify(tmp_path / "more/=1+1", key).recipients == ["=1+1"]
    assert netmark.verify(folder / "copies/Ada", key).recipients == ["Ada"]

    committed = netmark.verify(tmp_path / "more/=1+1", key, commitment=tmp_path / "commitment")
    assert (committed.outcome, committed.recipients, "not tested" in committed.message) == ("detected", [], True)
    parted = netmark.verify(tmp_path / "more/=1+1", shutil.copy(key, tmp_path / "alone"), evidence=tmp_path / "e")
    assert parted.recipients == netmark.recheck(tmp_path / "e").recipients == ["recipient no. 4"]
    assert "missing" in parted.message and "missing" in (tmp_path / "e" / "statement.html").read_text()

    for model, more, cause in [
        (folder / "copies/Ada", ["--recipient", "Eve"], "carries the mark already"),
        (tmp_path / "model", ["--recipient", "ADA"], "already a recipient 'Ada'"),
        (tmp_path / "model", ["--recipient", "Eve", "--scheme", "noise"], "neither that nor its options"),
        (tmp_path / "model", [], "never overwritten"),
    ]:
        result = CliRunner().invoke(app, ["embed", str(model), *shared, *more])
        assert (result.exit_code, cause in result.stderr) == (2, True)
    assert Key.load(key).recipients == (*NAMES, "=1+1")


@pytest.mark.parametrize("issued", ["spread"], indirect=True)
def test_spread_traces_from_one_set_of_queries_and_names_innocents_no_more_than_the_level_allows(issued):
    copies, key, _ = issued
    assert netmark.verify(copies["Ada"], key).queries < 5000
    stages = [*scheme_of(key).stages(as_suspect(copies["Ada"], key.classes), key, Challenge())]
    # Marks go by place, so each trial takes ten other places for its innocents.
    names = ("Ada", *(f"innocent {number}" for number in range(600)))
    everyone, wrong = replace(key, recipients=names), 0
    for start in range(1, 601, 10):
        some = replace(key, recipients=("Ada", *names[start : start + 10]))
        object.__setattr__(some, "bound_to", everyone.bound_to)
        wrong += sequential.decided(stages, some, 0.2).recipients != ["Ada"]
    assert wrong <= binom.ppf(0.999, 60, 0.2)


@given(st.lists(st.text(min_size=1, max_size=30), min_size=1, max_size=3))
def test_any_names_are_refused_or_become_distinct_files_inside_the_folder(tmp_path_factory, names):
    try:
        stored = roster.checked(names)
    except NetmarkError:
        return
    folder = tmp_path_factory.mktemp("names")
    for name in stored:
        (folder / roster.file_name(name)).touch(exist_ok=False)
    assert len([*folder.iterdir()]) == len(names)
    roster.add(folder / "k", stored)
    assert tuple(roster.read(folder / "k")) == stored
