"""Fixed lists of attacks. Any change to a list, or to the defaults that it relies on, raises its version."""

from typing import NamedTuple

from netmark.records import Details


class Line(NamedTuple):
    label: str
    attack: str
    options: Details


class Suite(NamedTuple):
    version: int
    lines: tuple[Line, ...]


def _plain(*names: str) -> tuple[Line, ...]:
    return tuple(Line(name, name, {}) for name in names)


def _on_true_labels(label: str, optimiser: str, rate: float, **more: str | int) -> Line:
    return Line(f"fine-tune, {label}", "fine-tune", {"optimiser": optimiser, "rate": rate, "with_aux": False, **more})


_PRUNE = Line("prune", "prune", {})
_HARD = _on_true_labels("Adam 0.01", "adam", 0.01, schedule="ramp")

SUITES = {
    "quick": Suite(1, (_PRUNE, _HARD, Line("steal", "steal", {"queries": 20_000, "epochs": 4}))),
    "thesis": Suite(
        1,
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
        1,
        (
            *_plain("fine-tune", "adaptive-fine-tune", "steal", "adaptive-steal"),
            Line("prune", "prune", {"step": 0.05, "recalibrate": True}),
            Line("adaptive-prune", "adaptive-prune", {"step": 0.05}),
            *_plain("evade", "piracy", "ambiguity"),
        ),
    ),
}
