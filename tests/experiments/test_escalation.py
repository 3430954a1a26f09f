"""Raising an attack's strength, and judging it by the gap that it keeps."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_report import Page, attack, audit, rows, score

import netmark
from netmark.attacks.common.base import LEARNING_RATE
from netmark.attacks.common.chain import resolved
from netmark.attacks.common.suites import SUITES, Line
from netmark.attacks.quantise import Quantise
from netmark.core import registry
from netmark.core.records import Gap, Point
from netmark.experiments import attack_data as thieves
from netmark.experiments.attack_data import AttackData, Target
from netmark.experiments.trial import levels, scored
from netmark.models.base import accuracy
from netmark.models.building import create

real = pytest.mark.xdist_group("abstract")


def gap(alone, error=1.0):
    return Gap(stolen=0.9, alone=alone, error=error, start="from scratch")


def stage(worth, cost, detected, **verdict):
    return worth.score(0.9 - cost / 100, score(-40 if detected else -1, **verdict).verdict)


def searched(strength, start, gone, worthless, diverges=float("inf")):
    """The levels tried, against a mark that goes at one level and a model that is wrecked at another."""
    worth, rank = gap(0.7), strength.rank

    def tried(level):
        return stage(worth, 60 if rank(level) >= rank(worthless) else 1, rank(level) < rank(gone))

    scores = {start: tried(start)}
    for level in levels(strength, scores, worth):
        assert level not in scores
        scores |= {level: tried(level)} if level < diverges else {}
    return scores


def won(scores):
    return any(each.affordable and not each.detected for each in scores.values())


@given(st.floats(-5, 0), st.floats(-4, 0))
def test_the_window_between_the_mark_and_the_wreck_is_found_from_above_and_below(start, gone):
    width = 1.1 if start < gone else 2.5
    assert won(searched(LEARNING_RATE, 10**start, 10**gone, width * 10**gone))


def test_the_search_ends_as_soon_as_there_is_nothing_to_find():
    assert [*searched(LEARNING_RATE, 0.01, 0.001, 1)] == [0.01]
    assert [*searched(LEARNING_RATE, 0.01, 1, 0.05)] == [0.01, 0.03, 0.09]
    assert [*searched(Quantise.strength, 3, 0, 0)] == [3, 2, 1]
    assert won(searched(LEARNING_RATE, 0.01, 0.02, 1, diverges=0.025))


def test_only_attacks_with_nothing_to_raise_lack_a_strength():
    fixed = {name for name in registry.summaries("attacks") if resolved(name, {}).strength is None}
    extracting = {"steal", "adaptive-steal", "distil"}
    assert fixed == extracting | {"ensemble", "permute", "ambiguity", "false-claim", "transfer", "clean-up"}
    for strength in filter(None, (resolved(line.attack, line.options).strength for line in SUITES["full"].lines)):
        level = strength.between(strength.mildest, strength.strongest) or strength.mildest
        while higher := strength.above(level):
            level = higher
        assert level == strength.strongest


@pytest.mark.parametrize(
    ("alone", "cost", "detected", "status", "kept", "by_points"),
    [
        (0.67, 7, False, "removed", 16 / 23, False),
        (0.67, 11.5, False, "removed", 0.5, False),
        (0.67, 12, False, "too-costly", 11 / 23, False),
        (0.86, 3, False, "too-costly", 0.25, True),
        (0.86, 3, True, "worthless", 0.25, False),
        (0.86, 1, True, "survived", 0.75, False),
        *((alone, 0.9, False, "removed", None, True) for alone in (0.895, 0.9, 0.95)),
        *((alone, 3, False, "too-costly", None, True) for alone in (0.895, 0.9, 0.95)),
    ],
)
def test_she_wins_with_half_of_the_gap(alone, cost, detected, status, kept, by_points):
    record = attack(marked=stage(gap(alone), cost, detected)).model_copy(update={"gap": gap(alone)})
    whole = audit(record, gap=gap(alone))
    stored, row, text = json.loads(whole.model_dump_json())["attacks"][0], rows(whole)[-1], Page(whole).text
    assert (stored["status"], stored["wins_by_points"]) == (status, by_points)
    assert stored["result"]["marked"]["kept"] == pytest.approx(kept)
    assert (row["status"], row["wins_by_points"], row["thief_alone_accuracy"]) == (status, str(by_points), str(alone))
    assert f"Survived {status == 'survived':d} of 1" in text and f"the thief wins {by_points:d} of 1" in text
    assert (("class", "good") in Page(whole).attributes) == (status == "survived")
    assert ("nothing measurable" in text) == (kept is None)


def test_a_report_says_what_a_verdict_assumes_and_which_images_the_owner_may_have_seen():
    whole = audit(attack(marked=score(details={"assumes": "that <b> holds"})), has_test=False)
    assert "it assumes that <b> holds." in Page(whole).text and rows(whole)[-1]["assumes"] == "that <b> holds"
    assert "held-out" not in Page(whole).text and "may have trained on these" in Page(whole).text


def test_the_stated_settings_stay_visible_beside_an_escalated_result():
    worth = gap(0.8)
    stated = Point(at=20, level=1e-4, marked=stage(worth, 0, True))
    raised = Point(at=0.01, level=0.01, escalated=True, marked=stage(worth, 2, False, recall=0.1))
    found = {"axis": "epoch", "strength": "learning rate", "curve": [stated], "escalation": [raised], "result": raised}
    whole = audit(attack().model_copy(update=found | {"gap": worth}), gap=worth)
    assert "At its stated settings (learning rate 0.0001): detected, recall 100%" in Page(whole).text
    shown = [(row["axis"], row["at"], row["escalated"], row["reported"]) for row in rows(whole)[2:]]
    assert shown == [("epoch", "20.0", "False", "False"), ("learning rate", "0.01", "True", "True")]


@real
def test_refit_goes_on_until_abstract_is_removed_and_the_control_follows_only_the_result(marked, original, digits):
    """With 60 labelled images she gains much by stealing, so no verdict here lies near the rule's edge."""
    model, key = marked("abstract")
    attack_data = AttackData(digits, digits.train.sample(1000).inputs, 0.06, 0)
    refit = next(line for line in SUITES["full"].lines if "REFIT" in line.label)
    options = refit.options | {"rate": 1e-3, "sweep": False, "epochs": 12}
    record = scored(
        Line("", refit.attack, options), key, target := Target(model, attack_data), Target(original, attack_data)
    )
    assert record.stated.marked.detected
    assert (record.status, record.result.escalated) == ("removed", True)
    assert record.result.marked.kept > 0.5
    assert [point for point in record.escalation if point.control] == [record.result]
    *_, (_, keyless, _) = target.attacked(resolved(refit.attack, options).at(record.result.level))
    assert keyless == record.result.marked.accuracy


@real
def test_a_thief_starts_from_the_backbone_that_is_named_or_that_the_model_resembles(original, digits, monkeypatch):
    """The original stands in for a backbone: it has seen far more than her 30 images."""
    backbone, attack_data = copy.deepcopy(original), AttackData(digits, digits.test.inputs[:9], 0.03, 0)
    backbone.spec = backbone.spec.model_copy(update={"classes": tuple("abcdefghij")})
    monkeypatch.setattr("netmark.attacks.common.own_models._TUNING_RATES", (1e-3, 1e-9))
    scratch = Target(original, copy.copy(attack_data)).gap
    attack_data.alone(original, thieves.backbone_of(original, backbone))
    named = Target(original, attack_data).gap
    assert (scratch.start, "as named" in named.start) == ("from scratch", True)
    assert accuracy(original, attack_data.held_out) > named.alone > scratch.alone + 0.05

    with pytest.raises(netmark.NetmarkError, match="fine-tuned from"):
        thieves.backbone_of(original, torch.nn.Linear(2, 2))
    monkeypatch.setattr(thieves, "_recorded", lambda _: "origin")
    for donor, known in (backbone, True), (original, False), (create("lenet5", digits), False):
        classes = original.spec.classes if donor is original else ()
        monkeypatch.setattr(thieves, "_read", {"origin": (donor.state_dict(), classes)}.get)
        assert bool(thieves.backbone_of(original).tensors) == known
