"""Loading a model together with data, and refusing a pair that does not belong together."""

from dataclasses import replace

import torch
from torch import nn

from netmark import stats
from netmark.data import Data, numbered
from netmark.errors import NetmarkError
from netmark.io.datasets import DataLike, load_data
from netmark.io.models import ModelLike, as_model
from netmark.model import count_classes, predict, spec_of


def load_pair(model: ModelLike, data: DataLike) -> tuple[nn.Module, Data]:
    """The model, and the data with its labels numbered as the model's outputs are."""
    module = as_model(model)
    spec = spec_of(module)
    loaded = load_data(data, spec.shape, spec.framing) if spec else load_data(data)
    count = count_classes(module, loaded.train[:2].pixels)
    if count != len(loaded.classes):
        raise NetmarkError(
            f"The model has {count} classes, but {loaded.name} has {len(loaded.classes)}. "
            "Give the model and the data that belong together."
        )
    if spec and set(spec.classes) == set(loaded.classes) and len(set(spec.classes)) == count:
        return module, loaded.renumbered([spec.classes.index(name) for name in loaded.classes], spec.classes)
    if spec and spec.classes != numbered(count):
        return module, replace(loaded, classes=spec.classes)
    return module, loaded


def does_the_task(model: nn.Module, data: Data) -> bool:
    """Whether the model is clearly better than guessing on its training data."""
    sample = data.train.balanced(max(300, 2 * len(data.classes)))
    hits = int((predict(model, sample.pixels) == sample.labels).sum())
    guessing = int(torch.bincount(sample.labels).max()) / len(sample)
    likely_luck = not stats.reaches(stats.binomial_tail(hits, len(sample), guessing), 0.01)
    return not likely_luck and hits / len(sample) > min(3 * guessing, guessing + 0.15 * (1 - guessing))


def require_trained(model: nn.Module, data: Data) -> None:
    if not does_the_task(model, data):
        raise NetmarkError(
            f"The model scores near chance on {data.name}. It is untrained, or it expects other labels or "
            "preprocessing (it must take pixels in [0, 1]). Check that the model and the data belong together."
        )
