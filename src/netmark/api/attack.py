"""Running one attack, with no key."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from netmark.attacks import Attack
from netmark.attacks.common.chain import resolved
from netmark.core import files, progress
from netmark.core.modality import DataLike
from netmark.core.records import Details
from netmark.experiments.attack_data import AttackData, Target
from netmark.models import adapter, formats
from netmark.models.adapter import restored
from netmark.models.base import accuracy as accuracy_on
from netmark.models.base import spec_of
from netmark.models.description import Description
from netmark.models.formats import peft_folders
from netmark.models.formats.assembly import net_of
from netmark.models.pairing import load_pair, require_trained
from netmark.models.wrapping import Wrapped, handed_back


@dataclass(frozen=True)
class Attacked:
    """What `attack` made. Both accuracies are measured on test samples that the thief did not get."""

    model: nn.Module
    accuracy: float
    accuracy_before: float
    details: Details


def attack(
    model: formats.ModelLike,
    attack: str | Attack,
    data: DataLike,
    aux: DataLike | None = None,
    *,
    model_arch: formats.ArchLike | None = None,
    out: files.PathLike | None = None,
    seed: int = 0,
    **options: Any,
) -> Attacked:
    """Attack a copy of a model as a thief would, without its key.

    Args:
        model: The model, or its path.
        attack: A name, a chain such as "steal+fine-tune", or an `Attack`.
        data: Labelled data, as `load_data` takes it. The thief holds a share of its test set.
        aux: Unlabelled inputs that the thief has. By default a stand-in is made from her own.
        model_arch: The `arch` of `load`. It has a longer name here because `steal` has an option called `arch`.
        out: Where to save the attacked model.
        seed: Seeds the thief.
        **options: The attack's. For a chain, give each link's as in `fine_tune={"rate": 0.001}`.

    Returns:
        The attacked model with its accuracy. Of several strengths, it is the strongest that the thief can afford, or
        else the mildest.

    Raises:
        NetmarkError: If an input or option is unusable, or the attack cannot work on this model.

    Examples:
        >>> pruned = netmark.attack(marked, "prune", "digits", rate=0.3)
        >>> netmark.verify(pruned.model, key).outcome
        'detected'
    """
    method = resolved(attack, options)
    module = formats.as_model(model, model_arch)
    if out is not None:
        files.check_apart(out, model=model, data=data, aux=aux, description=model_arch)
        formats.check_target(module, out)
    module, loaded = load_pair(module, data)
    require_trained(module, loaded)
    target = Target(module, AttackData(loaded, aux, method.share, seed))
    progress.note(f"Running {method.name}. {target.attack_data.description}")
    result, curve = None, []
    for output, accuracy, cost in target.attacked(method):
        stage: Details = {method.axis.replace(" ", "_").replace("-", "_"): output.at} if method.axis else {}
        curve.append(stage | {"accuracy": accuracy})
        if output.offered and (result is None or cost <= method.tolerance + 1e-9):
            result = Attacked(copy.deepcopy(output.model), accuracy, target.accuracy, stage | target.findings(output))
    assert result is not None, "every attack offers a result"
    result.details.update({"thief": target.attack_data.description} | ({"curve": [*curve]} if len(curve) > 1 else {}))
    if adapter.round_off(result.model) and output.accuracy is None:
        result = replace(result, accuracy=accuracy_on(result.model, target.attack_data.held_out))
    result = replace(result, model=_whole(restored(result.model), module))
    if out is not None:
        formats.save(result.model, out)
    return replace(result, model=handed_back(result.model))


def _whole(attacked: nn.Module, original: nn.Module) -> nn.Module:
    """An adapter's folder would lose what the thief did to its base, so the two are merged."""
    if isinstance(attacked, Wrapped) or not (peft_folders.holds(attacked) and peft_folders.holds(original)):
        return attacked
    net: Any = net_of(attacked)
    if peft_folders.base_checksum(net) == peft_folders.base_checksum(net_of(original)):
        return attacked
    spec = spec_of(attacked)
    fields = Description.of(spec).model_dump(exclude={"arch", "arguments"}) if spec else None
    return formats.load(net.merge_and_unload(), fields)
