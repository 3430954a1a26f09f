"""Marking a model."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast, overload

from torch import nn

from netmark.api import copies
from netmark.api.train import checkpointed, untrained
from netmark.core import files, progress, registry, roster
from netmark.core.catalogue import architectures
from netmark.core.errors import NetmarkError
from netmark.core.key import Key, KeyLike, as_key
from netmark.core.modality import DataLike, modality_of
from netmark.models import formats
from netmark.models.adapter import restored
from netmark.models.description import DescriptionLike, is_pretrained
from netmark.models.formats.modules import Function, Scorer
from netmark.models.pairing import does_the_task, load_pair, require_trained
from netmark.models.wrapping import handed_back
from netmark.schemes import Scheme
from netmark.schemes.common.base import Loop
from netmark.schemes.common.embedding import mark, marking_recipe
from netmark.schemes.common.keys import scheme_of
from netmark.training import Recipe, fit, seeded
from netmark.training.tuning import adjusted, recipe_for
from netmark.verification.acceptance import accepted, check_saved


@overload
def embed(
    model: formats.ModelLike | Scorer | None, data: DataLike, scheme: str | Scheme | None = ..., *,
    recipients: Sequence[str],
    arch: formats.ArchLike | None = ..., out: files.PathLike | None = ..., key: KeyLike | None = ...,
    budget: float | None = ..., epochs: float | None = ..., seed: int = ..., recipe: str = ...,
    settings: Mapping[str, Any] | None = ..., loop: Loop | None = ..., secret: bytes | None = ..., **options: Any,
) -> tuple[copies.Copies, Key]: ...  # fmt: skip
@overload
def embed(
    model: formats.ModelLike | Scorer | None, data: DataLike, scheme: str | Scheme | None = ..., *,
    recipients: tuple[()] = ...,
    arch: formats.ArchLike | None = ..., out: files.PathLike | None = ..., key: KeyLike | None = ...,
    budget: float | None = ..., epochs: float | None = ..., seed: int = ..., recipe: str = ...,
    settings: Mapping[str, Any] | None = ..., loop: Loop | None = ..., secret: bytes | None = ..., **options: Any,
) -> tuple[nn.Module, Key]: ...  # fmt: skip
def embed(
    model: formats.ModelLike | Scorer | None,
    data: DataLike,
    scheme: str | Scheme | None = None,
    *,
    arch: formats.ArchLike | None = None,
    out: files.PathLike | None = None,
    key: KeyLike | None = None,
    recipients: Sequence[str] = (),
    budget: float | None = None,
    epochs: float | None = None,
    seed: int = 0,
    recipe: str = "fast",
    settings: Mapping[str, Any] | None = None,
    loop: Loop | None = None,
    secret: bytes | None = None,
    **options: Any,
) -> tuple[nn.Module | copies.Copies, Key]:
    """Put a watermark into a copy of a model, and make the key that verifies it.

    Args:
        model: A trained model: a module, which is left unchanged, or anything that `load` takes. With None, `arch` is
            trained first. For `ties` it may be any function from a batch of inputs to scores.
        data: The model's data: a path, a data set's name, an `(inputs, labels)` pair or a torch `Dataset`. `spread` and
            `ties` need no labels, and so also take a flat folder of pictures, or an array.
        scheme: A name from `list("schemes")`, or an instance. The default is `spread`.
        arch: The architecture to train, or that of a bare checkpoint.
        out: Where to save the marked model. With `recipients` it is a folder. It needs a path for `key`.
        key: Where to save the key, which reaches the disk before the model does. With `recipients` it may be a key
            that exists, and that key then gains them.
        recipients: Names, each of whom gets a copy that `verify` can trace to her.
        budget: The most accuracy, in percentage points, that marking may cost. By default the scheme decides.
        epochs: Passes over the data. By default the recipe decides.
        seed: Seeds training. The key's secret never depends on it.
        recipe: For training from scratch: `fast`, or `thesis` for the long recipes of Lederer's thesis.
        settings: Changes to single fields of the recipe, such as `{"batch": 64}`.
        loop: Your own training loop. It is called as `loop(model, mark)`, and minimises
            `mark.loss(model, inputs, labels)`.
        secret: 32 bytes in place of a fresh secret, so that a test can be repeated.
        **options: The scheme's own, which `list("schemes", name)` describes, such as `time="5m"` for `spread`.

    Returns:
        The marked model and its key, whose `notes` hold the accuracy before and after. With `recipients`, the first
            result maps each name to her copy.

    Raises:
        NetmarkError: If the model, data and scheme do not suit each other, a path cannot be written, the mark does not
            take, or it costs more than the budget. Such a model is not saved.

    Examples:
        >>> marked, key = netmark.embed(model, "digits", "uchida", epochs=3, bits=64)
        >>> netmark.verify(marked, key).outcome, netmark.verify(model, key).outcome
        ('detected', 'not-detected')
    """
    adds = key and recipients and (isinstance(key, Key) or files.is_key(Path(key).expanduser()))
    known = as_key(key) if key and adds else None
    names = roster.checked(recipients, known.recipients if known else ())
    named = _scheme(scheme, options, known) if scheme or known else None
    _check_request(model, data, arch, out, key, budget, secret, adding=known is not None)
    adjusted(Recipe(), epochs, settings)  # refuses bad settings before any work
    with seeded(seed), checkpointed(out, str(key), named or options) as resumable:
        marked: nn.Module
        if model is None:
            marked, loaded = untrained(cast(DescriptionLike, arch), data)
        else:
            needs_labels, claim = bool(named and named.needs_labels), known.claim if known else None
            original, loaded = load_pair(_as_module(model), data, arch, needs_labels=needs_labels, claim=claim)
            marked = copy.deepcopy(original).eval()
        modality = modality_of(loaded.shape)
        modality.require(method := named or _scheme(modality.default_scheme, options, None))
        if method.needs_labels and not loaded.labelled:
            raise NetmarkError(f"{method.name} needs labels. Give labelled data, or choose spread or ties.")
        if isinstance(marked, Function) and method.family != "ties":
            raise NetmarkError(f"{method.name} needs a model's weights, and a function has none. Choose ties.")
        method.check(loaded)
        if names:
            method.check_copies()
            copies.check(marked, out, names)
        elif out is not None:
            formats.check_target(marked, out)

        # From scratch there is no accuracy to compare with, so a stated budget is met by marking a trained model.
        fresh = (model is None and not is_pretrained(arch)) or (loop is not None and not does_the_task(marked, loaded))
        trained = not fresh or method.needs_trained or budget is not None or known is not None
        if trained and model is not None:
            require_trained(marked, loaded)
        elif trained:
            progress.note(f"Training {arch} on {loaded.name}")
            fit(marked, loaded.train, adjusted(recipe_for(marked, loaded, recipe, arch), epochs, settings))
        plan = marking_recipe(
            method, marked, loaded, None if trained and not loop else recipe_for(marked, loaded, recipe)
        )
        if model is not None or not trained:
            plan = adjusted(plan, epochs, settings)

        progress.note(f"Embedding {method.name}")
        if known:
            copies.check_unmarked(marked, loaded, known)
        origin = known or secret or resumable.secret()
        job, made = mark(method, marked, loaded, plan, origin, trained=trained, budget=budget, loop=loop)
        known = known or accepted(method, job, made)
        resumable.forget_secret()
        if names:
            return copies.issue(method, job, known, names, out, None if isinstance(key, Key) else key)

        if key is not None and not isinstance(key, Key):
            known.save(key)
            if out is not None:
                formats.save(marked, out)
                check_saved(method, marked, out, Key.load(key))
    return handed_back(restored(method.served(marked if isinstance(model, nn.Module) else marked.cpu(), known))), known


def _as_module(model: formats.ModelLike | Scorer) -> formats.ModelLike:
    return Function(cast(Scorer, model)) if formats.is_function(model) else cast(formats.ModelLike, model)


def _scheme(scheme: str | Scheme | None, options: Mapping[str, Any], known: Key | None) -> Scheme:
    if known is None:
        return registry.resolve("schemes", scheme or "", options)
    fixed = scheme_of(known)
    if registry.resolve("schemes", fixed if scheme in (None, fixed.name) else scheme or "", options) != fixed:
        raise NetmarkError(
            f"This key's scheme is {fixed.name}, and neither that nor its options can change. Leave them out to add "
            "recipients to it, or give the path of a new key."
        )
    return fixed


def _check_request(
    model: formats.ModelLike | Scorer | None,
    data: DataLike,
    arch: formats.ArchLike | None,
    out: files.PathLike | None,
    key: KeyLike | None,
    budget: float | None,
    secret: bytes | None,
    *,
    adding: bool,
) -> None:
    if model is None and arch is None:
        raise NetmarkError(f"Give either a trained model, or an architecture to train ({', '.join(architectures())}).")
    if out is not None and (key is None or isinstance(key, Key)):
        raise NetmarkError("A marked model is no use without its key. Give a path for the key too.")
    if budget is not None and not 0 < budget <= 100:
        raise NetmarkError(f"The budget is in points of accuracy, above 0 and up to 100, not {budget:g}.")
    if secret is not None and len(secret) != 32:
        raise NetmarkError("A secret has 32 bytes. Leave it out to get a fresh one.")
    if isinstance(key, Key) and not adding:
        raise NetmarkError("An existing key can only gain recipients. Name some, or leave the key out.")
    if key is not None and not isinstance(key, Key) and not adding:
        files.check_target(key, secret=True)
    if out is not None:
        files.check_apart(out, key=key, model=model, data=data, description=arch)
