"""Loading a model together with data, and refusing a pair that does not belong together."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from netmark.core import progress, stats
from netmark.core.errors import NetmarkError, Unframed, Unlabelled, listed
from netmark.core.labelmap import natural, plain, positions
from netmark.core.modality import DataLike, load_data, load_unlabelled, modality_of
from netmark.core.samples import NEW_CLASS, Data, Samples, numbered
from netmark.models import views
from netmark.models.adapter import adapted
from netmark.models.base import Framing, count_classes, predict, spec_of, task_of
from netmark.models.formats import ArchLike, ModelLike, as_model
from netmark.models.formats.modules import Function
from netmark.models.wrapping import expected, reading, wrappers_of

Order = tuple[int, ...]
"""For each of the data's classes, the model's output."""

_FEWEST_UNLABELLED, _MOST_UNLABELLED = 50, 20_000
_COVERED = 0.3  # of the classes that as many samples would reach, if all were equally common


def load_pair(
    model: ModelLike,
    data: DataLike,
    arch: ArchLike | None = None,
    *,
    needs_labels: bool = True,
    claim: Mapping[str, Tensor] | None = None,
) -> tuple[nn.Module, Data]:
    """The model, and the data with its labels numbered as the model's outputs are, or else given by the model.

    A backbone or a multi-label model comes as its view: the one in a key's `claim`, if there is one.
    """
    module, truth, claim = as_model(model, arch), views.multi_hot(data), claim or {}
    outputs = "labels" if "label_sets" in claim else views.outputs_of(module)
    if truth is not None and outputs != "embeddings":
        module, loaded = _read(module, cast(tuple[Any, Any], data)[0], load_unlabelled)
        return views.by_label_sets(module, loaded, truth, claim.get("label_sets"))
    try:
        module, loaded = _read(module, data, load_data)
    except Unlabelled:
        if needs_labels and outputs == "classes":
            raise
        module, loaded = _read(module, data, load_unlabelled)
    if outputs == "embeddings":
        return views.by_landmarks(module, loaded, claim.get("landmarks"))
    if outputs == "labels" and not isinstance(module, views.LabelSets):
        loaded = replace(loaded, train=(loaded.train + loaded.test).sample(_MOST_UNLABELLED))
        return views.by_label_sets(module, loaded, None, claim.get("label_sets"))
    if not loaded.classes:
        return module, _labelled_by(module, loaded)
    spec = spec_of(module)
    classes = _classes(module, loaded.train)
    count = len(classes)
    if spec and classes == loaded.classes != numbered(count):
        return module, loaded
    order = _order(module, loaded, classes)
    if classes == numbered(count) and len(order) == count:  # the data's names are the only ones
        classes = tuple(name for _, name in sorted(zip(order, loaded.classes, strict=True)))
    return module, loaded.renumbered(order, classes)


def _read(model: nn.Module, source: DataLike, load: Callable[..., Data]) -> tuple[nn.Module, Data]:
    """The data as the model takes it. A model that says nothing of itself is instead made to take the data."""
    if spec := spec_of(model):
        data = load(source, spec.shape, spec.framing)
        return reading(model, data.shape, data.details), data
    try:
        data = load(source, *expected(model))
    except Unframed as error:
        data = load(source, None, Framing(details=error.details))
    if isinstance(model, Function):
        model.details = data.details
    elif (fed := wrappers_of(modality_of(data.shape)).fed(model, data)) is not None:
        return adapted(fed), data
    return model, data


def _classes(model: nn.Module, samples: Samples) -> tuple[str, ...]:
    spec, count = spec_of(model), count_classes(model, samples[:2].inputs)
    return spec.classes if spec and len(spec.classes) == count else numbered(count)


def _labelled_by(model: nn.Module, data: Data) -> Data:
    """Refuses samples that leave most of the model's classes out, since a mark could harm those unseen."""
    samples, classes, noun = data.train, _classes(model, data.train), modality_of(data.shape).noun
    if len(samples) < _FEWEST_UNLABELLED:
        raise NetmarkError(f"{len(samples)} {noun} without labels are too few. Give at least {_FEWEST_UNLABELLED}.")
    progress.note(f"The {noun} have no labels, so the model's own answers stand in for them")
    samples = samples.sample(_MOST_UNLABELLED)
    answers = predict(model, samples)
    seen, evenly = len(answers.unique()), len(classes) * -math.expm1(-len(samples) / len(classes))
    if seen < 2 or seen < _COVERED * evenly:
        raise NetmarkError(
            f"The model answers these {len(samples):,} {noun} with only {seen:,} of its {len(classes):,} classes. "
            f"Give {noun} like those that it is used on, or check its preprocessing."
        )
    return replace(Data.holding_out(samples.relabelled(answers), classes), labelled=False, details=data.details)


def does_the_task(model: nn.Module, data: Data) -> bool:
    """Whether the model is clearly better than guessing on its training data."""
    sample, answers = examined(model, data)
    return beats_guessing(answers, sample.labels)


def require_trained(model: nn.Module, data: Data) -> None:
    """Refuse a pair on which further training would harm the model in a way that its test accuracy cannot show."""
    if not data.labelled or task_of(model).is_agreement:
        return
    if set(data.lacking) - {NEW_CLASS}:
        raise NetmarkError(
            f"{data.name} lacks {len(data.lacking):,} of the model's {len(data.classes):,} classes "
            f"({listed(data.lacking)}). Training on the rest would make the model forget them. Add some of each."
        )
    sample, answers = examined(model, data)
    if mixed := mix_ups(answers, sample.labels, data.classes):
        raise NetmarkError(
            f"The labels of {data.name} do not fit the model, which consistently answers {mixed}. "
            "Correct the class names, or their order, in the data or in the model."
        )
    modality = modality_of(data.shape)
    errs = (answers != sample.labels).float().mean() >= CLEAR_GAIN
    if errs and (better := modality.better_preprocessing(model, data)):
        raise NetmarkError(
            f"The model's preprocessing looks wrong: it gets {data.name} {better}. Give the mean and std that it "
            f"was trained with. A module of your own must take {modality.contract}, and normalise them itself."
        )
    if not beats_guessing(answers, sample.labels):
        raise NetmarkError(
            f"The model scores near chance on {data.name}. It is untrained, or it expects other labels or "
            f"preprocessing (it must take {modality.contract}). Check that the model and the data belong together."
        )
    counts = torch.bincount(data.train.labels, minlength=len(data.classes)).tolist()
    empty = [name for name, count in zip(data.classes, counts, strict=True) if not count]
    if empty and not isinstance(model, views.View):
        progress.note(
            f"{data.name} has no training {modality.noun} of {listed(empty)}, so the model may forget those classes."
        )


def _order(model: nn.Module, data: Data, classes: Sequence[str]) -> Order:
    """By name where both sides have names. Otherwise the usual order that the model's answers bear out."""
    nameless, indexed, whole = _is_nameless(classes), _is_nameless(data.classes), len(data.classes) == len(classes)
    found = positions(data.classes, numbered(len(classes)) if nameless else classes)
    by_name = tuple(found.get(name, -1) for name in data.classes)
    orders = [by_name] if -1 not in by_name and len(set(by_name)) == len(by_name) else []
    if not (nameless or indexed):
        if orders:
            return by_name
        if found:
            raise _mismatch(data, classes, [name for name in data.classes if name not in found])
    if whole or (indexed and len(data.classes) < len(classes)):
        orders.append(tuple(range(len(data.classes))))
    if whole:
        orders += [_sorted_by(key, data.classes) for key in (str, natural)]
    if not orders:
        raise _mismatch(data, classes, [])
    # Where one side is only numbers and the counts agree, no name speaks against the pair, however weak the model.
    presumed = whole and (nameless or indexed)
    if presumed and len(set(orders)) == 1:
        return orders[0]

    sample, answers = examined(model, data)
    hits = [int((torch.tensor(order)[sample.labels] == answers).sum()) for order in orders]
    best = orders[hits.index(max(hits))]
    labels = torch.tensor(best)[sample.labels]
    if beats_guessing(answers, labels) and (presumed or not mix_ups(answers, labels, tuple(classes))):
        return best
    if presumed:
        return orders[0]
    raise _mismatch(data, classes, [])


def _is_nameless(classes: Sequence[str]) -> bool:
    """Whether the names only count the classes: 0, 1, 2, or LABEL_0, LABEL_1, LABEL_2."""
    return all(plain(name).removeprefix("label") == str(index) for index, name in enumerate(classes))


def _sorted_by(key: Callable[[str], Any], names: Sequence[str]) -> Order:
    """The numbering of a library that sorts class folders by `key`: `str` for torchvision, `natural` for timm."""
    ranked = sorted(range(len(names)), key=lambda index: key(names[index]))
    return tuple(sorted(range(len(names)), key=ranked.__getitem__))


def _mismatch(data: Data, classes: Sequence[str], strangers: Sequence[str]) -> NetmarkError:
    cause = f"The model has no class called {listed(strangers)}" if strangers else "They cannot be matched"
    if not strangers and len(classes) == len(data.classes):
        cause += " by name, and the model's answers do not bear out a match by order"
    return NetmarkError(
        f"The model has {len(classes)} classes ({listed(classes)}), but {data.name} has {len(data.classes)} "
        f"({listed(data.classes)}). {cause}. Give the model and the data that belong together, with the same names."
    )


_EACH = 10
FEWEST, _MOST = 300, 10_000
CLEAR_GAIN = 0.1


def examined(model: nn.Module, data: Data) -> tuple[Samples, Tensor]:
    """Training samples of every class, and the model's answers."""
    sample = data.train.balanced(max(FEWEST, min(_EACH * len(data.classes), _MOST)))
    return sample, predict(model, sample)


def beyond_luck(hits: int, labels: Tensor, log10_choices: float = 0.0) -> bool:
    """Whether always naming the commonest class would hardly do as well, even as the best of so many tries."""
    return stats.reaches(stats.binomial_tail(hits, len(labels), _guessing(labels)) + log10_choices, 0.01)


def clearly_better(right: Tensor, other: Tensor, luck: float) -> bool:
    """A sign test, on the samples that only one of the two got right."""
    return stats.reaches(stats.binomial_tail(int((right & ~other).sum()), int((right != other).sum()), 0.5), luck)


def beats_guessing(answers: Tensor, labels: Tensor) -> bool:
    hits, guessing = int((answers == labels).sum()), _guessing(labels)
    return beyond_luck(hits, labels) and hits / len(labels) > min(3 * guessing, guessing + 0.15 * (1 - guessing))


def _guessing(labels: Tensor) -> float:
    return int(torch.bincount(labels).max()) / len(labels)


def mix_ups(answers: Tensor, labels: Tensor, classes: tuple[str, ...]) -> str:
    """In words, the classes whose labels look exchanged; or ''.

    A weak model loses a class to one that it knows. With wrong labels, the class that it answers is itself misread.
    """
    present, taken_for = set(labels.tolist()), {}
    for label in sorted(present):
        given = answers[labels == label]
        usual = int(given.mode().values)
        if len(given) >= 4 and (given == usual).float().mean() > 0.5 and (given == label).float().mean() <= 0.15:
            taken_for[label] = usual
    moved = {label: usual for label, usual in taken_for.items() if usual in taken_for or usual not in present}
    if len(set(moved.values())) < 2:
        return ""
    return listed([f"'{classes[label]}' as '{classes[usual]}'" for label, usual in moved.items()])
