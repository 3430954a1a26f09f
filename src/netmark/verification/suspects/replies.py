"""Finding the top labels in a suspect's reply. Replies are told apart by their structure."""

import base64
import json
import math
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netmark.core.errors import Inconclusive
from netmark.core.samples import describe
from netmark.verification.suspects.oracle import Answer, Refused
from netmark.verification.suspects.vectors import POOLED, TOKENS, as_vector, chosen, pooled

_LABELS = "label", "class", "class_name", "classname", "class_id", "prediction", "predicted_class", "category", "name"
_SCORES = "score", "probability", "confidence", "prob"
_LISTS = "classes", "labels", "class_names", "class_ids", "names", "indices", "categories", "displaynames"
_RANKED = *_LABELS[:-1], *_LISTS
_WEIGHTS = *_SCORES, "scores", "probabilities", "probs", "confidences", "logit", "logits", "values"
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
_TINY, _LONGEST_LEAD = 1e-30, 1e6


class _Unclear(Exception):
    pass


def answers_of(
    body: str, count: int, path: str = "", *, first_format: bool = False, vectors: bool = False
) -> list[Answer]:
    """One answer for each of `count` inputs. `path` leads to them, as in `result.0.tag` or `items.*.tag`.

    Evidence of format 1 was read without pairing labels with the scores beside them.
    """
    try:
        value = _in_order(_walk(_parsed(body), path.split(".") if path else []), count)
        if vectors:
            return [*map(_with_vector, _rows(_embeddings(value, count), count, True))]
        return [_answer(row, not first_format) for row in _rows(value, count, not first_format)]
    except _Unclear as error:
        cause = str(error)
    except (RecursionError, OverflowError):
        cause = "it is too deep or too large"
    raise Inconclusive(
        f"Cannot find {count} label{'s' * (count > 1)} in the reply {body[:120]!r}: {cause}. "
        "If it does hold them, --set reply=PATH says where."
    )


def answers_in(outputs: list[NDArray[Any]], count: int, vectors: bool = False) -> list[Answer]:
    """From one entry, or a row of scores, for each of `count` inputs. A second array says whose scores they are."""
    first, *indices = outputs
    if vectors and first.ndim > 2 and first.size:
        first = pooled(first)
    if first.shape[:1] != (count,) or first.ndim > 2:
        raise Refused(
            f"For {count} inputs the suspect answered with shape {describe(first.shape) or '()'}, which is neither a "
            "label nor a row of scores for each, so its labels do not map."
        )
    if indices:
        rows = zip(indices[0].tolist(), first.tolist(), strict=True)
        return [_answer_in({"labels": labels, "scores": scores}) for labels, scores in rows]
    if first.dtype.kind not in "iuf" or first.ndim == 1 or first.shape[1] < 2:
        return [_answer_in(value, vectors) for value in first.tolist()]
    scores = first.astype(np.float64)
    if np.isnan(scores).any():
        raise Refused("The suspect's scores are not numbers (NaN).")
    top = np.partition(scores, -2)[:, -2:].clip(-_LONGEST_LEAD, _LONGEST_LEAD)
    probabilities = ((scores >= 0) & (scores <= 1)).all(1, keepdims=True)
    leads = np.diff(np.where(probabilities, np.log(top.clip(_TINY)), top))[:, 0].round(3)
    whole = map(as_vector, scores) if vectors else [None] * count
    return [*map(Answer, scores.argmax(1).tolist(), leads.tolist(), whole)]


def _answer_in(value: Any, vectors: bool = False) -> Answer:
    """From what a function gives for one input."""
    try:
        return _with_vector(value) if vectors else _answer(value, True)
    except (_Unclear, RecursionError, OverflowError) as error:
        raise Refused(f"The suspect answered {value!r:.80}, but {error}.") from None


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
    if step.endswith("?") and not (isinstance(value, dict) and step in value):
        return _walk((isinstance(value, dict) and value.get(step[:-1])) or value, rest)
    if isinstance(value, dict) and step in value:
        return _walk(value[step], rest)
    if isinstance(value, list) and step == "*":
        return [_walk(item, rest) for item in value]
    if isinstance(value, list) and step in map(str, range(len(value))):
        return _walk(value[int(step)], rest)
    if value is None or value == []:  # nothing was found
        return None
    raise _Unclear(f"it has no {step!r}")


def _in_order(value: Any, count: int) -> Any:
    """The rows of a reply from `/v1/embeddings`, where each entry says which input it is for."""
    entries = value.get("data") if isinstance(value, dict) else None
    if not (entries and isinstance(entries, list) and all(isinstance(e, dict) and "embedding" in e for e in entries)):
        return value
    places = [entry.get("index", place) for place, entry in enumerate(entries)]
    if len(places) != count or any(place not in places for place in range(count)):
        raise _Unclear("it has no embedding for each input")
    rows = [entries[places.index(place)]["embedding"] for place in range(count)]
    try:
        return [
            np.frombuffer(base64.b64decode(row, validate=True), "<f4").tolist() if isinstance(row, str) else row
            for row in rows
        ]
    except ValueError:
        raise _Unclear("an embedding is neither numbers nor float32 in base64") from None


def _embeddings(value: Any, count: int) -> Any:
    """The part of a reply that holds its embeddings. Else all of it."""
    if not isinstance(value, dict) or _reports_error(value):
        return value
    if isinstance(outputs := value.get("outputs"), list) and all(map(_is_tensor, outputs)):
        with suppress(ValueError, TypeError):
            arrays = {str(each.get("name")): np.reshape(each["data"], each["shape"]) for each in outputs}
            if (rows := chosen(arrays, count)) is not None:
                return rows.tolist()
        return value
    if named := [name for name in POOLED + TOKENS if name in value]:
        return value[named[0]]
    inner = next((value[name] for name in _HOLDERS if isinstance(value.get(name), dict)), None)
    return value if inner is None or (found := _embeddings(inner, count)) is inner else found


def _with_vector(value: Any) -> Answer:
    numbers = _numbers(value)
    if (vector := as_vector(numbers)) is None:
        return _answer(value, True)
    if np.isnan(vector).any():
        raise _Unclear("its scores are not numbers (NaN)")
    if isinstance(value, dict):  # it may name its label too
        with suppress(_Unclear):
            return _answer(value, True)._replace(vector=vector)
    return answers_in([vector[None]], 1)[0]._replace(vector=vector)


def _numbers(value: Any) -> Any:
    """Where the whole row of one input would lie. Scores beside ranked labels are not in a fixed order."""
    if isinstance(value, list) and len(value) == 1:
        return _numbers(value[0])
    if not isinstance(value, dict) or _reports_error(value):
        return value
    fields = {str(name).lower(): inner for name, inner in value.items()}
    ranked = any(len(_flat(fields[name])) > 1 for name in _RANKED if name in fields and name != "prediction")
    names = POOLED + TOKENS + (() if ranked else (*_WEIGHTS, "prediction", *_HOLDERS))
    return next((_numbers(fields[name]) for name in names if isinstance(fields.get(name), list | dict)), None)


def _rows(value: Any, count: int, pairing: bool) -> list[Any]:
    if isinstance(value, dict) and isinstance(value.get("outputs"), list) and all(map(_is_tensor, value["outputs"])):
        named = {str(output.get("name")): output for output in value["outputs"]}
        value = next(iter(named.values())) if len(named) == 1 else named if pairing and _pair(named) else _inside(named)
    if pairing and isinstance(value, dict) and (pair := _pair(value)) and (count > 1 or all(map(_is_tensor, pair))):
        with suppress(_Unclear):  # else one list of names heads the columns of all the rows
            labels, scores = (_rows(part, count, pairing) for part in pair)
            if not (
                isinstance(scores[0], list)
                and isinstance(labels[0], str)
                and len(set(labels)) == len(scores[0]) == count
            ):
                return [{"labels": each, "scores": row} for each, row in zip(labels, scores, strict=True)]
        return [{"labels": pair[0], "scores": row} for row in _rows(pair[1], count, pairing)]
    if _is_tensor(value):  # the Open Inference Protocol's: row-major, flat or nested
        flat = _flat(value["data"])
        if not flat or len(flat) % count or (value["shape"][:1] not in ([count], [-1]) and count > 1):
            raise _Unclear("its tensor has another shape")
        width = len(flat) // count
        return [flat[start : start + width] for start in range(0, len(flat), width)]
    if count == 1:
        return [value]
    if isinstance(value, dict):
        return _rows(_inside(value), count, pairing)
    if not isinstance(value, list) or len(value) != count:
        raise _Unclear("it has no entry for each input")
    return value


def _answer(value: Any, pairing: bool) -> Answer:
    if value is None or value in ([], {}):
        return Answer(None)
    if isinstance(value, str) and len(value) <= _LONGEST_LABEL:
        return Answer(value)
    if isinstance(value, bool) or (_is_number(value) and float(value).is_integer()):
        return Answer(int(value))
    if _is_number(value) and math.isfinite(value):
        return Answer(value, abs(_lead([value, 1 - value if 0 < value < 1 else 0])))
    if isinstance(value, dict):
        return _in_fields(value, pairing)
    if isinstance(value, list):
        if len(value) > 1 and all(map(_is_number, value)):
            return _best([*range(len(value))], value, pairing)
        scores = [_score(item) for item in value]
        if None not in scores:
            return _best([item[0] if isinstance(item, list) else item for item in value], scores, pairing)
        if len(value) == 1 or isinstance(value[0], str):  # names come best first
            return _answer(value[0], pairing)
    if _is_number(value):
        raise _Unclear("its scores are not numbers (NaN)")
    raise _Unclear(f"{json.dumps(value, default=repr):.40} is neither a label nor a set of scores")


def _in_fields(value: dict[Any, Any], pairing: bool) -> Answer:
    names = [str(name).lower() for name in value]
    if all(map(_is_number, value.values())):
        if pairing and len(value) == 1 and names[0] in _WEIGHTS + _HOLDERS + ("prediction",):
            return _answer([*value.values()], pairing)
        # A map from labels to scores may have a class that is called "label" or "data".
        fractions = any(isinstance(value.get(name), float) and value[name] % 1 for name in _LABELS + _HOLDERS)
        if fractions or not any(name in _LABELS + _HOLDERS for name in names):
            return _best([*value], [*value.values()], pairing)
    if pairing and (pair := _pair(value)):
        labels, scores = map(_flat, pair)
        if len(labels) == len(scores) and labels and all(map(_is_number, scores)):
            return _best(labels, scores, pairing)
        if len(labels) <= 1 and not isinstance(pair[0], dict):  # the top label, beside the scores of all
            lead = _answer(scores, pairing).lead if scores and all(map(_is_number, scores)) else None
            return Answer(_answer(labels, pairing).label, lead)
    nested = [_score(inner) if isinstance(inner, dict) else None for inner in value.values()]
    if len(value) > 1 and None not in nested and not {*names} & {*_LABELS, *_HOLDERS}:  # {"cat": {"confidence": 0.9}}
        return _best([*value], nested, pairing)
    inner = _inside(value)
    ranking = pairing and any(value.get(name) is inner for name in ("classes", "labels", "indices"))
    if ranking and isinstance(inner, list) and inner and all(type(item) is int for item in inner):
        return Answer(inner[0])  # indices come best first too
    return _answer(inner, pairing)


def _pair(value: dict[Any, Any]) -> tuple[Any, Any] | None:
    """The labels and the scores, where they lie side by side."""
    fields = {str(name).lower(): inner for name, inner in value.items()}
    labels, scores = ([fields[name] for name in names if name in fields] for names in (_RANKED, _WEIGHTS))
    return (labels[0], scores[0]) if labels and scores and not _reports_error(fields) else None


def _reports_error(fields: dict[str, Any]) -> bool:
    return bool(fields.get("error") or fields.get("error_code"))


def _inside(value: dict[str, Any]) -> Any:
    fields = {str(name).lower(): inner for name, inner in value.items()}
    if _reports_error(fields):
        raise _Unclear("it reports an error")
    # A "name" beside a result is the model's or the file's.
    for name in *_LABELS[:-1], *_HOLDERS, "name", "tagname", "predicted_label":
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


def _best(items: list[Any], scores: list[Any], pairing: bool) -> Answer:
    if any(map(math.isnan, scores)):
        raise _Unclear("its scores are not numbers (NaN)")
    ranked = sorted(scores, reverse=True)
    lead = _lead(ranked if ranked[1:] else [ranked[0], 1 - ranked[0] if 0 <= ranked[0] <= 1 else 0])
    return Answer(_answer(items[scores.index(ranked[0])], pairing).label, lead)


def _lead(ranked: list[float]) -> float:
    """Of the first score over the second, in logits. Scores that all lie in [0, 1] are probabilities."""
    if all(0 <= score <= 1 for score in ranked):
        ranked = [math.log(max(score, _TINY)) for score in ranked[:2]]
    return 0.0 if ranked[0] == ranked[1] else round(max(-_LONGEST_LEAD, min(ranked[0] - ranked[1], _LONGEST_LEAD)), 3)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("shape"), list) and isinstance(value.get("data"), list)


def _flat(data: Any) -> list[Any]:
    return [leaf for item in data for leaf in _flat(item)] if isinstance(data, list) else [data]
