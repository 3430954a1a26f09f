"""Marking a model."""

import copy
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from netmark import files, progress, registry
from netmark.archs.building import create, recipe_for
from netmark.archs.catalogue import ARCHS
from netmark.data import Data
from netmark.errors import NetmarkError
from netmark.io import models
from netmark.io.datasets import DataLike, load_data
from netmark.io.pairing import does_the_task, load_pair, require_trained
from netmark.key import Key
from netmark.model import accuracy, best_device, unfrozen
from netmark.owner.training import adjusted
from netmark.owner.verifying import verify
from netmark.schemes import Job, Scheme
from netmark.schemes._verdicts import blank_key
from netmark.suspects import as_suspect
from netmark.training import Recipe, fit, seeded, tuning_recipe

_LEAST_RECALL = 0.9


def embed(
    model: models.ModelLike | None,
    data: DataLike,
    scheme: str | Scheme = registry.DEFAULT_SCHEME,
    *,
    arch: str | None = None,
    out: files.PathLike | None = None,
    key: files.PathLike | None = None,
    budget: float | None = None,
    epochs: float | None = None,
    seed: int = 0,
    recipe: str = "fast",
    settings: Mapping[str, Any] | None = None,
    secret: bytes | None = None,
    **options: Any,
) -> tuple[nn.Module, Key]:
    """Mark a copy of a trained `model`, or with `model=None` train `arch` from scratch. `options` are the scheme's.

    `budget` is the most accuracy, in points, that marking may cost. With `out` and `key` both are saved, the key
    first. `seed` drives training only: the secret is always fresh, unless a test supplies one.
    """
    method: Scheme = registry.resolve("schemes", scheme, options)
    _check_request(model, data, arch, out, key, budget, secret)
    adjusted(Recipe(), epochs, settings)
    with seeded(seed):
        if model is None:
            loaded = load_data(data)
            marked: nn.Module = create(str(arch), loaded).to(best_device())
        else:
            original, loaded = load_pair(model, data)
            require_trained(original, loaded)
            marked = copy.deepcopy(original).eval()
        method.check(loaded)

        # From scratch there is no accuracy to compare with, so a stated budget is met by marking a trained model.
        trained = model is not None or method.needs_trained or budget is not None
        if model is None and trained:
            progress.note(f"Training {arch} on {loaded.name}")
            fit(marked, loaded.train, adjusted(recipe_for(marked, loaded, recipe), epochs, settings))
        unmarked = copy.deepcopy(marked) if trained else None
        plan = further(method, marked, loaded) if trained else recipe_for(marked, loaded, recipe)
        plan = plan.but(min_steps=max(plan.min_steps, method.steps))
        if model is not None or not trained:
            plan = adjusted(plan, epochs, settings)

        progress.note(f"Embedding {method.name}")
        job = Job(marked, loaded, loaded.train, plan, method.budget if budget is None else budget)
        made = blank_key(method, marked, loaded, secret or secrets.token_bytes(32), trained=trained)
        with unfrozen(marked):
            made = method.embed(job, made)
    made = _accepted(method, job, made, unmarked)

    if key is not None:
        made.save(key)
    if out is not None and key is not None:
        models.save(marked, out)
        if verify(models.load(out, arch=marked), Key.load(key)).outcome != "detected":
            raise NetmarkError(f"{out} does not verify after saving. Check the disk, and embed again with a new key.")
    return (marked if isinstance(model, nn.Module) else marked.cpu()), made


def further(scheme: Scheme, model: nn.Module, data: Data) -> Recipe:
    """The recipe that marks a trained model. Long ones augment as training did, lest the model overfit."""
    scratch, plan = recipe_for(model, data), tuning_recipe(model, data.train, scheme.fastest)
    if not scheme.effort:
        return plan
    steps = round(scheme.effort * scratch.epochs * len(data.train) / plan.batch)
    return plan.but(shift=scratch.shift, flip=scratch.flip).lasting(max(steps, scheme.steps))


def _check_request(
    model: models.ModelLike | None,
    data: DataLike,
    arch: str | None,
    out: files.PathLike | None,
    key: files.PathLike | None,
    budget: float | None,
    secret: bytes | None,
) -> None:
    if (model is None) == (arch is None):
        raise NetmarkError(f"Give either a trained model, or an architecture to train ({', '.join(ARCHS)}); not both.")
    if out is not None and key is None:
        raise NetmarkError("A marked model is no use without its key. Give a path for the key too.")
    if budget is not None and not 0 < budget <= 100:
        raise NetmarkError(f"The budget is in points of accuracy, above 0 and up to 100, not {budget:g}.")
    if secret is not None and len(secret) != 32:
        raise NetmarkError("A secret has 32 bytes. Leave it out to get a fresh one.")
    if key is not None:
        files.check_target(key, secret=True)
    if out is not None:
        files.check_target(out)
        files.check_apart(out, key=key, model=model, data=data)


def _accepted(scheme: Scheme, job: Job, key: Key, unmarked: nn.Module | None) -> Key:
    """The finished key, or advice on why this marking is not fit to ship."""
    marked, data = job.model, job.data
    if not does_the_task(marked, data):
        raise NetmarkError("The marked model scores near chance. Nothing was saved. Train longer or at a lower rate.")
    verdict = verify(marked, key)
    if verdict.outcome != "detected" or (verdict.recall is not None and verdict.recall < _LEAST_RECALL):
        recall = "" if verdict.recall is None else f", recall {verdict.recall:.0%}"
        raise NetmarkError(
            f"The mark did not take ({verdict.outcome}{recall}). Nothing was saved. "
            "Give it more epochs, change the scheme's options, or choose another scheme."
        )
    after = accuracy(marked, data.test)
    notes = {"accuracy": after, "recall": verdict.recall, "log10_p": verdict.log10_p}
    if unmarked is None:
        return replace(key, notes=notes)

    before = accuracy(unmarked, data.test)
    if job.overspent(unmarked):
        raise NetmarkError(
            f"Marking cost {100 * (before - after):.2f} points, past the budget of {job.budget:g}. Nothing was saved. "
            "Raise the budget, give it more epochs, or choose a lighter mark."
        )
    control = scheme.recall(as_suspect(unmarked, key.classes), key)
    return replace(key, notes=notes | {"accuracy_before": before, "control_recall": control})
