"""Training an unmarked model."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from netmark.core import files, progress
from netmark.core.files import cache_folder
from netmark.core.modality import DataLike, load_data
from netmark.core.samples import Data
from netmark.models import formats
from netmark.models.adapter import adapted, restored
from netmark.models.base import Classifier, best_device
from netmark.models.base import accuracy as accuracy_on
from netmark.models.building import create
from netmark.models.description import DescriptionLike, read
from netmark.models.pairing import load_pair
from netmark.models.wrapping import expected
from netmark.training import fit, seeded
from netmark.training.checkpoints import Resumable, resuming
from netmark.training.tuning import adjusted, recipe_for


def train(
    arch: DescriptionLike,
    data: DataLike,
    *,
    out: files.PathLike | None = None,
    epochs: float | None = None,
    seed: int = 0,
    recipe: str = "fast",
    settings: Mapping[str, Any] | None = None,
) -> Classifier:
    """Train an unmarked model, from scratch or from a pretrained backbone.

    Args:
        arch: A name from `list("archs")`, `timm:NAME`, `pretrained:NAME` for that model with its published weights, or
            a TOML description or its fields.
        data: A path, a data set's name, an `(inputs, labels)` pair or a torch `Dataset`.
        out: Where to save the model. A run that is stopped then resumes when it is repeated.
        epochs: Passes over the data. By default the recipe decides.
        seed: Seeds the first weights and the batches.
        recipe: `fast`, or `thesis` for the long recipes of Lederer's thesis.
        settings: Changes to single fields of the recipe, such as `{"batch": 64}`.

    Returns:
        The model, in eval mode and on the CPU.

    Raises:
        NetmarkError: If a name or setting is unknown, the data cannot be read, `out` cannot be written, or training
            diverges.

    Examples:
        >>> model = netmark.train("lenet1", "digits", epochs=1)
        >>> model.spec.shape
        (1, 28, 28)
    """
    if out is not None:
        if not Path(out).expanduser().is_dir():
            files.check_target(out)
        files.check_apart(out, data=data, description=arch)
    with seeded(seed), checkpointed(out):
        model, loaded = untrained(arch, data)
        if out is not None:
            formats.check_target(model, out)
        plan = adjusted(recipe_for(model, loaded, recipe, arch), epochs, settings)
        progress.note(f"Training {model.spec.arch} on {loaded.name}")
        fit(model, loaded.train, plan)
        if out is not None:
            formats.save(model, out)
    return restored(model.cpu())


def checkpointed(out: files.PathLike | None, *facts: object) -> AbstractContextManager[Resumable]:
    """Checkpoints for a job that writes `out`. They may hold a secret, so they stay in the user's own cache."""
    if out is None:
        return resuming(None)
    return resuming(cache_folder() / "checkpoints", Path(out).expanduser().resolve(), *facts)


def untrained(arch: DescriptionLike, data: DataLike) -> tuple[Classifier, Data]:
    """A new classifier on the best device, and the data, with photos decoded as a description asks."""
    description = read(arch)
    loaded = load_data(data, *((description.shape, description.framing) if description.size else expected(description)))
    return adapted(create(arch, loaded).to(best_device())), loaded


def accuracy(model: formats.ModelLike, data: DataLike, arch: formats.ArchLike | None = None) -> float:
    """Measure a model on the data's test set.

    Args:
        model: A module, or anything that `load` takes.
        data: A path, a data set's name, an `(inputs, labels)` pair or a torch `Dataset`. Where it has no test set, a
            fifth of each class serves as one.
        arch: The architecture of a bare checkpoint, as for `load`.

    Returns:
        The share of test samples that the model labels correctly, from 0 to 1.

    Raises:
        NetmarkError: If either cannot be read, or their shapes or classes differ.

    Examples:
        >>> netmark.accuracy(model, "digits") > 0.9
        True
    """
    module, loaded = load_pair(formats.as_model(model, arch), data)
    return accuracy_on(module, loaded.test)
