"""Fixed lists of attacks. Any change to a list, to its defaults or to the rule of winning raises its version."""

from collections.abc import Iterable
from typing import NamedTuple

from netmark.attacks.common.base import Kind
from netmark.attacks.common.chain import resolved
from netmark.core import registry
from netmark.core.records import Details


class Line(NamedTuple):
    label: str
    attack: str
    """A name, or a chain such as `steal+prune`."""
    options: Details

    @property
    def kind(self) -> Kind:
        return resolved(self.attack, self.options).kind


class Suite(NamedTuple):
    version: int
    lines: tuple[Line, ...]


def _swept(label: str, **options: float | bool) -> Line:
    return Line(f"fine-tune, {label}", "fine-tune", _SWEPT | options)


def _plain(*names: str) -> tuple[Line, ...]:
    return tuple(Line(name, name, {}) for name in names)


def _on_true_labels(label: str, optimiser: str, rate: float, **more: str | int) -> Line:
    return Line(f"fine-tune, {label}", "fine-tune", {"optimiser": optimiser, "rate": rate, "with_aux": False, **more})


_SWEPT: Details = {"with_aux": False, "epochs": 4, "schedule": "ramp", "sweep": True}
"""A short fine-tuning at three rates."""
_PRUNE = Line("prune", "prune", {})
_HARD = _on_true_labels("Adam 0.01", "adam", 0.01, schedule="ramp")

SUITES = {
    "quick": Suite(2, (_PRUNE, _HARD, Line("steal", "steal", {"queries": 20_000, "epochs": 4}))),
    "thesis": Suite(
        2,
        (
            _PRUNE,
            _on_true_labels("SGD 0.0001", "sgd", 1e-4, epochs=20),
            _on_true_labels("SGD 0.01", "sgd", 0.01, epochs=20),
            _on_true_labels("last layer", "sgd", 0.01, layers="last"),
            _on_true_labels("fresh last layer", "adam", 0.01, layers="last", fresh_head=True),
            _on_true_labels("all layers, fresh head", "adam", 1e-3, fresh_head=True),
            _HARD,
        ),
    ),
    "lee": Suite(
        3,
        (
            *_plain("fine-tune", "adaptive-fine-tune", "steal", "adaptive-steal"),
            Line("prune", "prune", {"step": 0.05, "recalibrate": True}),
            Line("adaptive-prune", "adaptive-prune", {"step": 0.05}),
            *_plain("evade", "piracy", "ambiguity"),
        ),
    ),
}

_DISTORTIONS = "jpeg", "noise", "blur", "quantise", "squeeze", "flip", "shift", "crop"
_DEGRADATIONS = "resample", "mp3", "ogg", "noise", "gain", "shift", "trim"
_BEYOND_THE_PAPERS = (
    *(Line(f"distort, {name}", "distort", {"transform": name, "sweep": True}) for name in _DISTORTIONS),
    Line("distort, crop and repair", "distort", {"transform": "crop", "repair": 150}),
    *_plain("reconstruct", "ensemble", "quantise", "permute", "shift-weights", "regularise"),
    Line("fine-prune", "prune", {"by": "activation", "step": 0.2, "repair": 150}),
    Line("neural-cleanse", "neural-cleanse", {}),
    Line("neural laundering", "neural-cleanse", {"then": "launder"}),
    *_plain("dehydra", "overwrite", "divert", "transfer"),
    _swept("REFIT", with_aux=True, queries=5000, epochs=3, consolidation=0.1),
    _swept("label smoothing", smoothing=0.3),
    _swept("adversarial", adversarial=0.03),
    Line("steal, distillation", "steal", {"answers": "scores", "temperature": 3, "relabel": True, "queries": 20_000}),
    Line("steal, knockoff", "steal", {"answers": "scores", "own": False}),
    Line("steal, transfer learning", "steal", {"pretrain": 150, "queries": 5000}),
    Line(
        "steal, fine-tune, JPEG",
        "steal+fine-tune+distort",
        {"steal": {"answers": "scores", "queries": 20_000}, "fine-tune": _SWEPT, "distort": {"sweep": True}},
    ),
    Line("false-claim, bent triggers", "false-claim", {}),
    Line("false-claim, searched secret", "false-claim", {"forgery": "search"}),
)
# Both papers prune, and only Lee et al.'s thief recalibrates.
_LEE = (line._replace(label="prune, recalibrated") if line.label == "prune" else line for line in SUITES["lee"].lines)
_OTHER_KINDS = (
    *(Line(f"clean-up, {step}", "clean-up", {"step": step}) for step in ("all", "rare", "truncate")),
    *(Line(f"degrade, {name}", "degrade", {"transform": name}) for name in _DEGRADATIONS),
    Line("degrade, resample and repair", "degrade", {"transform": "resample", "repair": 150}),
    *(Line(f"clean-rows, {how}", "clean-rows", {"how": how}) for how in ("round", "clip", "outliers")),
    *_plain("perplexity", "project", "distil"),
)
SUITES["full"] = Suite(4, (*SUITES["thesis"].lines, *_LEE, *_BEYOND_THE_PAPERS, *_OTHER_KINDS))


def suited(lines: Iterable[Line], modality: str, outputs: str = "classes") -> list[Line]:
    """Without the attacks for other kinds of input or model."""

    def suits(name: str) -> bool:
        is_taken = registry.modality_of_method("attacks", name) in (None, modality)
        return is_taken and registry.find("attacks", name).outputs in (None, outputs)

    return [line for line in lines if all(map(suits, line.attack.split("+")))]
