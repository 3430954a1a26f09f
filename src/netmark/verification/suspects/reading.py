"""A suspect's embeddings, or its scores for many labels, read as the classes of `models.views`."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from netmark.core.key import Key
from netmark.models.views import LANDMARKS, MOST_SETS, likeness
from netmark.verification.suspects.forms import Form
from netmark.verification.suspects.oracle import Answer

Ask = Callable[[Tensor, Form], list[Answer]]


def reads_vectors(key: Key) -> bool:
    return bool(key.claim.keys() & {"landmarks", "label_sets"})


def reading(ask: Ask, key: Key) -> Ask:
    """An answer that holds no such vector stays as it is. None of this depends on the key's secret."""
    count = len(key.classes)
    if "label_sets" in key.claim:
        sets = key.require("label_sets", torch.uint8, count, range(2, max(MOST_SETS, count)), below=2).float()
        return lambda inputs, form: _classes(ask(inputs, form), key, sets, None)
    landmarks = key.require("landmarks", key.modality.stored_type, range(count, min(count, LANDMARKS) + 1), *key.shape)
    layers: dict[Form, tuple[Tensor, Tensor] | None] = {}

    def nearest(inputs: Tensor, form: Form) -> list[Answer]:
        if form not in layers:
            vectors = _vectors(ask(landmarks, form))
            layers[form] = None if vectors is None else likeness(vectors)
        answers, layer = ask(inputs, form), layers[form]
        return _classes(answers, key, *layer) if layer else answers

    return nearest


def _vectors(answers: list[Answer]) -> Tensor | None:
    rows = [answer.vector for answer in answers if answer.vector is not None]
    if not rows or len(rows) < len(answers) or len({*map(len, rows)}) > 1 or len(rows[0]) < 2:
        return None
    return torch.from_numpy(np.stack(rows)).float().nan_to_num(0, 0, 0)


def _classes(answers: list[Answer], key: Key, weight: Tensor, bias: Tensor | None) -> list[Answer]:
    usable = [answer.vector is not None and len(answer.vector) == weight.shape[1] for answer in answers]
    if (vectors := _vectors([answer for answer, fits in zip(answers, usable, strict=True) if fits])) is None:
        return answers
    if bias is None:  # probabilities, or a 0 or 1 for each label
        are_shares = ((vectors >= 0) & (vectors <= 1)).all(1, keepdim=True)
        vectors = torch.where(are_shares, vectors.logit(1e-7), vectors)
    top = torch.nn.functional.linear(vectors, weight, bias).topk(2)
    leads = (top.values[:, 0] - top.values[:, 1]).double().round(decimals=3).tolist()
    read = (Answer(key.classes[index], lead) for index, lead in zip(top.indices[:, 0].tolist(), leads, strict=True))
    return [next(read) if fits else answer for answer, fits in zip(answers, usable, strict=True)]
