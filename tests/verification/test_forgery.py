"""Forged claims, and what verdicts, statements and `recheck` say of them."""

import hashlib
import html
import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import FIXTURES, secret
from hypothesis import given
from hypothesis import strategies as st
from storing import glyphs
from test_evidence import rehash, run

import netmark
from netmark import Key, NetmarkError
from netmark.core import registry, stats
from netmark.core.errors import KeyRejected
from netmark.core.price import FULL_COST, cheap_keys
from netmark.models.base import predict
from netmark.models.base import run as logits_of
from netmark.schemes.common.base import Challenge
from netmark.schemes.common.keys import scheme_of
from netmark.schemes.common.served import recorded
from netmark.schemes.spreading import signs
from netmark.verification.evidence import folder, statement
from netmark.verification.evidence.commitment import Opening, TimeStamp
from netmark.verification.judge import forgery
from netmark.verification.suspects import as_suspect
from netmark.verification.suspects.oracle import Oracle

STORED = FIXTURES / "format-1"
LEVEL = 1e-3  # laxer than the default, so that the searches are short


def stored(name):
    return netmark.load(STORED / "marked" / name / "model.safetensors"), Key.load(
        STORED / "marked" / name / "owner.key"
    )


def renewed(name, cost=1):
    """A stored key's claim under format 2."""
    key = replace(stored(name)[1], cost=cost, recipients=())
    return registry.resolve("schemes", name, key.options).sealed(key)


def words(evidence):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", (evidence / "statement.html").read_text())).split())


@pytest.fixture(scope="module")
def plain():
    return netmark.load(STORED / "models" / "plain.safetensors")


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    return netmark.load_data(glyphs(tmp_path_factory.mktemp("glyphs") / "glyphs.npz"))


@pytest.fixture(scope="module")
def strangers(figures):
    """Honest models that no forger has seen."""
    return [netmark.train("lenet1", figures, seed=seed) for seed in (1, 2)]


def test_a_searched_and_committed_key_is_priced_and_the_judge_s_control_rejects_it(plain, figures, strangers, tmp_path):
    easy = figures.train[logits_of(plain, figures.train).softmax(1).amax(1).argsort(descending=True)[:600]]
    claim = Key.load(FIXTURES / "release-0.3/marked/spread/owner.key")
    scheme, count = scheme_of(claim), len(claim.claim["sources"])
    claim = replace(claim, recipients=()).claiming(
        sources=easy.inputs[torch.arange(count) % 600], references=torch.zeros_like(claim.claim["references"])
    )
    (stage,) = scheme.stages(as_suspect(plain, claim.classes), claim, Challenge(unaltered=True))
    tilt = stage.directions["labels"]
    tries = (replace(claim, secret=secret(number)) for number in range(20_000))
    key = scheme.sealed(next(each for each in tries if signs.of_owner(each, len(tilt)).double() @ tilt > 3.2))
    netmark.commit(key, tmp_path / "c", alpha=0.02)

    verdict = netmark.verify(strangers[0], key, commitment=tmp_path / "c", evidence=tmp_path / "e", unaltered=True)
    assert (verdict.outcome, verdict.details["forgery"]["fit_for_third_party"]) == ("detected", False)
    for said in verdict.message, words(tmp_path / "e"), run("recheck", tmp_path / "e").stdout:
        assert "not fit for a third party" in said and "processor-year" in said and "cannot have been" not in said
    netmark.save(strangers[1], tmp_path / "own")
    result = run("recheck", tmp_path / "e", "--control", tmp_path / "own")
    assert (result.exit_code, result.stdout, "also detects control 1" in result.stderr) == (2, "", True)


def test_an_honest_key_passes_the_judge_s_controls_and_a_useless_control_is_refused(plain, strangers):
    found = netmark.recheck(STORED / "evidence", controls=[plain, *strangers])
    assert [control.outcome for control in found.controls] == ["not-detected"] * 3
    with pytest.raises(NetmarkError, match="Control 2 cannot test"):
        netmark.recheck(STORED / "evidence", controls=[plain, lambda pixels: torch.zeros(len(pixels))])


@pytest.fixture(scope="module")
def lucky(plain):
    """A key of format 1, and a name whose signs happen to follow the unmarked model."""
    key = stored("spread")[1]
    tilt = scheme_of(key).measured(as_suspect(plain, key.classes), key, unaltered=True)[0]["natural"]
    owner = signs.of_owner(key, len(tilt)).double() @ tilt
    names = (f"Acme {number}" for number in range(200_000))
    return key, next(n for n in names if 0.44 * owner + 0.9 * signs.of_recipient(key, n, len(tilt)).double() @ tilt > 3)


def test_a_searched_name_after_the_commitment_turns_no_verdict(plain, lucky, tmp_path, monkeypatch):
    key, name = lucky
    netmark.commit(key, tmp_path / "c", alpha=0.02)
    forged, terms = key.adding([name]), {"unaltered": True, "commitment": tmp_path / "c"}
    loose = netmark.verify(plain, forged, 0.02, unaltered=True)
    assert (loose.outcome, loose.details["forgery"]["fit_for_third_party"]) == ("detected", False)
    assert "name can be searched" in loose.message

    verdict = netmark.verify(plain, forged, evidence=tmp_path / "e", **terms)
    assert (verdict.outcome, verdict.recipients, "were not tested" in verdict.message) == ("not-detected", [], True)
    assert verdict.log10_p == netmark.verify(plain, key, **terms).log10_p == netmark.recheck(tmp_path / "e").log10_p

    with monkeypatch.context() as first_release:
        first_release.setattr(folder, "FORMAT", 1)
        first_release.setattr(Oracle, "first_format", True)
        first_release.setattr(Opening, "covered", lambda _, key: key)
        assert netmark.verify(plain, forged, evidence=tmp_path / "old", **terms).outcome == "detected"
    with pytest.raises(NetmarkError, match="added after the commitment"):
        netmark.recheck(tmp_path / "old")


@given(st.text(), st.text())
def test_in_format_2_no_name_changes_a_mark(first, second):
    key = Key("spread", {}, ("a", "b"), (1, 1, 1), secret(0))
    assert replace(key, recipients=(first,)).bound_to(first) == replace(key, recipients=(second,)).bound_to(second)


def test_a_record_of_chosen_queries_shows_its_assumption_everywhere_and_no_price(plain, figures, tmp_path):
    key = renewed("dawn")
    altered = recorded(
        key,
        torch.cat(
            [figures.train.inputs.roll(shift, 3) for shift in range(-5, 6)]
            + [figures.train.inputs.roll(shift, 2) for shift in range(1, 9)]
        ),
    )
    chosen = altered[predict(plain, altered.inputs) == altered.labels]
    key = key.keeping(triggers=chosen.inputs, labels=chosen.labels)
    verdict = netmark.verify(plain, key, LEVEL, evidence=tmp_path / "e")
    assert (verdict.outcome, verdict.details["forgery"]) == ("detected", {"fit_for_third_party": False})
    for said in verdict.message, words(tmp_path / "e"), run("recheck", tmp_path / "e").stdout:
        assert "assumes that the record is whole, and not a selection" in said and "not fit for a third party" in said
        assert "processor-year" not in said and "however similar" not in said
    with pytest.raises(KeyRejected):
        netmark.recheck(tmp_path / "e", controls=[plain])


def test_a_fingerprint_s_statement_shows_its_assumption_and_an_old_one_is_corrected(tmp_path, monkeypatch):
    assumed = "assumes that the owner's model was trained as the controls were"
    netmark.verify(*stored("ipguard"), evidence=tmp_path / "new")
    assert assumed in words(tmp_path / "new") and "processor-year" not in words(tmp_path / "new")
    with monkeypatch.context() as first_release:
        first_release.setattr(folder, "FORMAT", 1)
        first_release.setattr(Oracle, "first_format", True)
        netmark.verify(*stored("ipguard"), evidence=tmp_path / "old")
    assert assumed not in words(tmp_path / "old")
    assert assumed in " ".join(netmark.recheck(tmp_path / "old").corrections)


@pytest.fixture(scope="module", params=[1, 2])
def kept(request, tmp_path_factory):
    if request.param == 1:
        return STORED / "evidence"
    netmark.verify(*stored("abstract"), evidence=(path := tmp_path_factory.mktemp("kept") / "e"))
    return path


@pytest.mark.parametrize("version", ["{} ", "9.9", "{}. The suspect confessed", "{}"])
def test_no_version_lets_a_statement_say_something_else(kept, tmp_path, version):
    evidence = shutil.copytree(kept, tmp_path / "e")
    record = json.loads((evidence / "record.json").read_text())
    (evidence / "record.json").write_text(json.dumps(record | {"version": version.format(record["version"])}))
    page = (
        (evidence / "statement.html")
        .read_text()
        .replace(record["version"] + ",", version.format(record["version"]) + ",")
    )
    (evidence / "statement.html").write_text(page)
    rehash(evidence)
    if " " not in version:
        assert netmark.recheck(evidence).outcome == "detected"
    (evidence / "statement.html").write_text(page.replace("They follow it", "They do not follow it"))
    rehash(evidence)
    with pytest.raises(NetmarkError, match="damaged" if " " in version else "statement does not say"):
        netmark.recheck(evidence)


@pytest.mark.parametrize(
    "change",
    [
        lambda details: details["forgery"].update(fit_for_third_party=False),
        lambda details: details["forgery"].update(log10_processor_years=99.0),
        lambda details: details.pop("forgery"),
        lambda details: details.update(assumes="nothing"),
        lambda details: details.update(places=3),
    ],
)
@pytest.mark.parametrize("kept", [2], indirect=True)
def test_a_record_cannot_misstate_what_its_statement_shows(kept, tmp_path, change):
    evidence = shutil.copytree(kept, tmp_path / "e")
    record = json.loads((evidence / "record.json").read_text())
    change(record["verdict"]["details"])
    (evidence / "record.json").write_text(json.dumps(record))
    rehash(evidence)
    with pytest.raises(NetmarkError, match="misstates"):
        netmark.recheck(evidence)


def test_a_new_key_cannot_borrow_the_old_wording(plain, tmp_path, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr(folder, "FORMAT", 1)
        first_release.setattr(Oracle, "first_format", True)
        netmark.verify(plain, renewed("abstract"), evidence=tmp_path / "e")
    with pytest.raises(NetmarkError, match="newer than the format"):
        netmark.recheck(tmp_path / "e")


def test_rechecking_old_evidence_corrects_its_statement_and_gives_its_price():
    said = run("recheck", STORED / "evidence").stdout
    assert "2^79 tries of 1e-07 s" in said
    quoted = re.findall(r'Correction: [^"]*"([^"]*)"', said)
    assert len(quoted) == 2 and all(sentence in words(STORED / "evidence") for sentence in quoted)


@pytest.mark.parametrize(("number", "pinned"), [(1, "81103aef37b51924"), (2, "268ec07ad0d0719f")])
def test_the_wording_of_a_format_never_changes(number, pinned):
    """Evidence that was handed over would no longer recheck. A new wording needs a new format."""
    template = Path(statement.__file__).with_name(statement._TEMPLATES[number]).read_text("utf-8")
    template = template.replace("{{ noun }}", "images")
    key, verdict = stored("spread")[1], netmark.Verdict.model_construct(recipients=["later"])
    stamps = (
        None,
        *(TimeStamp(time="2027-01-01T00:00:00+00:00", authority="CN=a", vouched=each) for each in (False, True)),
    )
    openings = [Opening(digest="d", alpha=0.1, recipients=count, stamp=stamp) for count, stamp in enumerate(stamps)]
    said = [template, *(statement.on_commitment(opening, key, verdict) for opening in (None, *openings))]
    assert hashlib.sha256("".join(said).encode()).hexdigest()[:16] == pinned


@pytest.mark.parametrize(
    ("name", "cost", "recipients", "least"),
    [
        ("abstract", FULL_COST, (), 36),
        ("spread", FULL_COST, ("Ada",), 40),
        ("abstract", 1, (), 52),
        ("abstract", None, ("Ada",), 59),
        ("spread", None, ("Ada",), 121),
    ],
)
def test_the_bits_that_make_a_verdict_fit_for_a_third_party(name, cost, recipients, least):
    key = replace(stored(name)[1], cost=cost, recipients=recipients)
    scheme = registry.find("schemes", name).of_key(key).parse(key.options)
    prices = [forgery(scheme, key, -bits * math.log10(2)) for bits in (least - 1, least)]
    assert [each["fit_for_third_party"] for each in prices] == [False, True]
    years = 2 ** prices[1]["log2_tries"] * prices[1]["seconds_per_try"] / (365.25 * 86400)
    assert years == pytest.approx(10 ** prices[1]["log10_processor_years"])
    assert prices[1]["log2_tries"] <= stats.bits(-least * math.log10(2))


def test_a_key_has_the_full_cost_unless_asked_and_pays_it_once(monkeypatch):
    calls, scrypt = [], hashlib.scrypt
    monkeypatch.setattr(hashlib, "scrypt", lambda *given, **terms: calls.append(terms) or scrypt(*given, **terms))
    with cheap_keys(False):
        key = Key("abstract", {}, ("a", "b"), (1, 1, 1), secret("dear"))
    assert key.bound == replace(key, notes={"recall": 1}).keeping(more=torch.ones(1)).adding(["Ada"]).bound
    assert [(call["n"], call["r"], call["p"]) for call in calls] == [(2**17, 8, 2)]
    assert key.bound.seed.hex()[:16] == "014e5a064f80866c"  # stored keys depend on it
    assert len({key.bound, replace(key, cost=1).bound, replace(key, cost=2).bound, replace(key, cost=None).bound}) == 4
