"""One copy of a marked model for each recipient."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from netmark.core import files, progress, roster
from netmark.core.errors import NetmarkError
from netmark.core.key import Key
from netmark.core.samples import Data
from netmark.models import adapter, formats
from netmark.models.adapter import restored
from netmark.models.formats.assembly import origin_of
from netmark.models.freezing import unfrozen
from netmark.models.views import shipped
from netmark.models.wrapping import Wrapped, handed_back
from netmark.schemes import Job, Scheme
from netmark.verification.acceptance import accept_copy, accepted
from netmark.verification.judge import verdict_on

_EFFORT = 0.26  # a copy's training, as a share of the owner's mark's


@dataclass(frozen=True)
class Copies(Mapping[str, nn.Module]):
    """Each recipient's model, by her name. One that was saved is loaded when it is asked for, to spare memory.

    Attributes:
        made: Each copy's path, or the copy itself if it was not saved.
        accuracies: Each copy's accuracy, from 0 to 1.
    """

    like: nn.Module = field(repr=False)
    made: dict[str, nn.Module | Path] = field(default_factory=dict)
    accuracies: dict[str, float] = field(default_factory=dict)

    def __getitem__(self, name: str) -> nn.Module:
        made = self.made[name]
        return handed_back(formats.load(made, arch=self.like) if isinstance(made, Path) else made)

    def __iter__(self) -> Iterator[str]:
        return iter(self.made)

    def __len__(self) -> int:
        return len(self.made)


def check(model: nn.Module, out: files.PathLike | None, names: Sequence[str]) -> None:
    """Refuse, before any training, copies that could not be saved."""
    if out is not None:
        for name in names:
            formats.check_target(model, _path(model, out, name))


def check_unmarked(model: nn.Module, data: Data, key: Key) -> None:
    """A copy made from someone else's would carry her mark too, and so accuse her. Even a faint trace disqualifies."""
    same_task = data.shape == key.shape and data.classes == key.classes[: len(data.classes)]
    if not same_task or verdict_on(model, key, 1e-3).outcome != "not-detected":
        raise NetmarkError(
            "To add recipients to an existing key, give the unmarked model that it was made from. This model has other "
            "classes or inputs, or carries the mark already. For another model, give the path of a new key."
        )


def issue(
    scheme: Scheme, job: Job, key: Key, names: Sequence[str], out: files.PathLike | None, path: files.PathLike | None
) -> tuple[Copies, Key]:
    """Make each copy from `job.model`, which has the owner's mark alone. Every name is on disk before any copy is."""
    added = [name for name in names if name not in key.recipients]
    key, base = key.adding(names), job.model
    job = scheme.training(job, key)
    recipe = job.recipe.lasting(round(_EFFORT * job.recipe.steps(len(job.data.train))) + 1)
    copies = Copies(restored(shipped(copy.deepcopy(base))))
    for name in progress.track(names, "Copies", len(names)):
        progress.note(f"Marking the copy for {name}")
        model, copies.accuracies[name] = _made(scheme, replace(job, recipe=recipe), key, name)
        if path is not None and not copies:
            _record(key, added, Path(path).expanduser())
        model = restored(shipped(model))
        copies.made[name] = model if out is None else _saved(model, _path(base, out, name))
    return copies, key


def _made(scheme: Scheme, job: Job, key: Key, name: str) -> tuple[nn.Module, float]:
    """Her copy and its accuracy, once it has passed the checks."""
    if quick := scheme.quick_copy(job, key, name):
        accept_copy(quick, scheme, job, key, name)
        return quick.model, quick.cost.accuracy
    job = replace(job, model=copy.deepcopy(job.model))
    with unfrozen(job.model):
        scheme.copy_for(job, key, name)
    adapter.round_off(job.model)
    return job.model, accepted(scheme, job, key, name).notes["accuracy"] or 0.0


def _record(key: Key, added: Sequence[str], path: Path) -> None:
    if not (files.is_key(path) and Key.load(path).secret == key.secret):
        key.save(path)
    elif added:
        roster.add(path, added)


def _saved(model: nn.Module, path: Path) -> Path:
    formats.save(model, path)
    loaded = formats.load(path, arch=model).state_dict()
    if not all(torch.equal(loaded[name], tensor.cpu()) for name, tensor in model.state_dict().items()):
        raise NetmarkError(f"{path} differs from what was saved. Check the disk, and run this again.")
    return path


def _path(model: nn.Module, out: files.PathLike, name: str) -> Path:
    """Only another library's file gets a suffix, since that library tells the format by that."""
    is_foreign = origin_of(model := shipped(model)) or (isinstance(model, Wrapped) and model.suffix)
    return Path(out).expanduser() / (roster.file_name(name) + (formats.suffix(model) if is_foreign else ""))
