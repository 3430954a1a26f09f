"""What any release has stored must open whole in this one. storing.py wrote the files."""

import json
import shutil

import pytest
from conftest import FIXTURES
from storing import glyphs, verdict_on
from studying import rows, written

import netmark
from netmark import report
from netmark.core import registry
from netmark.core.records import Audit

pytestmark = pytest.mark.quick


RELEASES = sorted(FIXTURES.glob("format-*"))
ADDED = FIXTURES / "release-0.3"
every_release = pytest.mark.parametrize("stored", RELEASES, ids=lambda path: path.name)


def each(pattern):
    paths = [path for release in (*RELEASES, ADDED) for path in sorted(release.glob(pattern))]
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parents[1].name}-{path.name}")


def expected(path):
    return json.loads((path.parents[1] / "expected.json").read_bytes())[path.name]


def test_every_built_in_scheme_has_a_stored_key():
    stored = {path.name for release in (*RELEASES, ADDED) for path in release.glob("marked/*")}
    assert stored >= set(registry.summaries("schemes"))


@each("marked/*")
def test_a_stored_key_still_finds_its_mark(path):
    found, then = verdict_on(path), expected(path)
    assert (found["outcome"], found["digest"], found["recipients"]) == ("detected", then["digest"], then["recipients"])
    for figure in "log10_p", "recall":  # another machine may round a few answers otherwise
        assert (found[figure] or 0) == pytest.approx(then[figure] or 0, rel=0.1)


@each("models/*")
def test_a_stored_model_answers_as_it_did(path, tmp_path):
    assert netmark.accuracy(path, glyphs(tmp_path / "glyphs.npz")) == pytest.approx(expected(path), abs=0.03)


@every_release
def test_stored_evidence_rechecks(stored):
    found = netmark.recheck(stored / "evidence")
    assert (found.outcome, found.inexact_requests) == ("detected", 0)
    assert found.commitment.alpha == 1e-6


def test_a_stored_record_of_ties_still_names_its_client(tmp_path):
    record, folder = shutil.copytree(ADDED / "record", tmp_path / "record"), ADDED / "marked" / "ties"
    model, breaker = netmark.load(folder / "model.safetensors"), netmark.TieBreaker(folder / "owner.key", record)
    relaying = netmark.verify(lambda x: breaker.settled(x, model(x), "Bo")[0], folder / "owner.key", record=record)
    assert relaying.recipients == ["Bo"]


@every_release
def test_a_stored_audit_is_drawn_again(stored, tmp_path):
    report.write(Audit.model_validate_json((stored / "audit" / "audit.json").read_bytes()), tmp_path)
    assert all(then.items() <= now.items() for then, now in zip(rows(stored / "audit"), rows(tmp_path), strict=True))
    assert ("Gap kept" in (tmp_path / "report.html").read_text("utf-8")) == (stored.name != "format-1")


@every_release
def test_a_stored_study_needs_no_step_again(stored, tmp_path):
    glyphs(tmp_path / "glyphs.npz")
    out = shutil.copytree(stored / "study", tmp_path / "out")
    assert netmark.study(shutil.copy(stored / "study.toml", tmp_path), out).ran == 0
    assert all(then.items() <= now.items() for then, now in zip(rows(stored / "study"), rows(out), strict=True))
    assert ("5 points or less" in (out / "report.html").read_text("utf-8")) == (stored.name == "format-1")
    (key,) = out.glob("private/steps/*/owner.key")
    assert netmark.verify(key.with_name("model.safetensors"), key).outcome == "detected"


def test_a_study_of_the_5_point_rule_that_grows_has_all_its_attacks_judged_anew(tmp_path):
    glyphs(tmp_path / "glyphs.npz")
    out = shutil.copytree(RELEASES[0] / "study", tmp_path / "out")
    file = written(tmp_path, (RELEASES[0] / "study.toml").read_text("utf-8").replace("0.3", "[0.3, 0.4]"))
    assert [work.kind for work in netmark.study(file, out, dry_run=True).work] == ["attack", "attack"]
