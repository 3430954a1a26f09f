"""Finding the top labels in a server's reply. Every protocol's replies are told apart by their structure."""

import json
import math
from typing import Any

from netmark.errors import Inconclusive
from netmark.suspects.source import Label

_LABELS = "label", "class", "class_name", "classname", "class_id", "prediction", "predicted_class", "category", "name"
_SCORES = "score", "probability", "confidence", "prob"
_HOLDERS = (
    "predictions",
    "outputs",
    "output",
    "logits",
    "scores",
    "probabilities",
    "classes",
    "labels",
    "result",
    "results",
    "data",
)
_LONGEST_LABEL = 500


class _Unclear(Exception):
    pass


def top_labels(body: str, count: int, path: str = "") -> list[Label]:
    """One label for each of `count` images. `path` leads to them, as in `result.0.tag` or `items.*.tag`."""
    try:
        value = _walk(_parsed(body), path.split(".") if path else [])
        return [_label(row) for row in _rows(value, count)]
    except _Unclear as error:
        cause = str(error)
    except (RecursionError, OverflowError):
        cause = "it is too deep or too large"
    raise Inconclusive(
        f"Cannot find {count} label{'s' * (count > 1)} in the reply {body[:120]!r}: {cause}. "
        "If it does hold them, --set reply=PATH says where."
    )


def _parsed(body: str) -> Any:
    text = body.removeprefix("\ufeff").strip()
    try:
        return json.loads(text)  # it takes the bare NaN that TensorFlow Serving writes
    except ValueError:
        if text.startswith(("<", "{", "[", '"')) or "\n" in text:
            raise _Unclear("it is neither JSON nor a bare label") from None
        return text


def _walk(value: Any, steps: list[str]) -> Any:
    if not steps:
        return value
    step, *rest = steps
    if isinstance(value, dict) and step in value:
        return _walk(value[step], rest)
    if isinstance(value, list) and step == "*":
        return [_walk(item, rest) for item in value]
    if isinstance(value, list) and step in map(str, range(len(value))):
        return _walk(value[int(step)], rest)
    raise _Unclear(f"it has no {step!r}")


def _rows(value: Any, count: int) -> list[Any]:
    if isinstance(value, dict) and isinstance(value.get("outputs"), list) and all(map(_is_tensor, value["outputs"])):
        named = {str(output.get("name")): output for output in value["outputs"]}
        value = next(iter(named.values())) if len(named) == 1 else _inside(named)
    if _is_tensor(value):  # the Open Inference Protocol's: row-major, flat or nested
        flat = _flat(value["data"])
        if not flat or len(flat) % count or (value["shape"][:1] not in ([count], [-1]) and count > 1):
            raise _Unclear("its tensor has another shape")
        width = len(flat) // count
        return [flat[start : start + width] for start in range(0, len(flat), width)]
    if count == 1:
        return [value]
    if isinstance(value, dict):
        return _rows(_inside(value), count)
    if not isinstance(value, list) or len(value) != count:
        raise _Unclear("it has no entry for each image")
    return value


def _label(value: Any) -> Label:
    if isinstance(value, str) and 0 < len(value) <= _LONGEST_LABEL:
        return value
    if _is_number(value) and float(value).is_integer():
        return int(value)
    if isinstance(value, dict) and value:
        # A map from labels to scores may have a class that is called "label" or "data".
        fractions = any(isinstance(value.get(name), float) and value[name] % 1 for name in _LABELS + _HOLDERS)
        known = any(name.lower() in _LABELS + _HOLDERS for name in value)
        if all(map(_is_number, value.values())) and (fractions or not known):
            return _label(_best([*value], [*value.values()]))
        return _label(_inside(value))
    if isinstance(value, list) and value:
        if len(value) > 1 and all(map(_is_number, value)):
            return _best([*range(len(value))], value)
        scores = [_score(item) for item in value]
        if None not in scores:
            best = _best(value, scores)
            return _label(best[0] if isinstance(best, list) else best)
        if len(value) == 1 or isinstance(value[0], str):  # names come best first
            return _label(value[0])
    raise _Unclear(f"{json.dumps(value):.40} is neither a label nor a set of scores")


def _inside(value: dict[str, Any]) -> Any:
    fields = {name.lower(): inner for name, inner in value.items()}
    if fields.get("error") or fields.get("error_code"):
        raise _Unclear("it reports an error")
    # A "name" beside a result is the model's or the file's.
    for name in *_LABELS[:-1], *_HOLDERS, "name":
        if name in fields:
            return fields[name]
    if len(fields) == 1 and not fields.keys() & {"detail", "message", "status"}:
        return next(iter(fields.values()))
    raise _Unclear("none of its fields is known to hold a label")


def _score(item: Any) -> float | None:
    """Of one entry in a ranking: an object with a score, or a pair of a name and a score."""
    found = [item.get(name) for name in _SCORES] if isinstance(item, dict) else []
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):
        found = item[1:]
    return next(filter(_is_number, found), None)


def _best(items: list[Any], scores: list[Any]) -> Any:
    if any(map(math.isnan, scores)):
        raise _Unclear("its scores are not numbers (NaN)")
    return items[scores.index(max(scores))]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("shape"), list) and isinstance(value.get("data"), list)


def _flat(data: Any) -> list[Any]:
    return [leaf for item in data for leaf in _flat(item)] if isinstance(data, list) else [data]
