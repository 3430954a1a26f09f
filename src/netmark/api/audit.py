"""Putting a marked model through a suite of attacks."""

import base64
import time

import torch
from torch import Tensor, nn

from netmark import report
from netmark.attacks.common.suites import SUITES, suited
from netmark.core import files, progress
from netmark.core.errors import NetmarkError, unknown
from netmark.core.key import KeyLike, as_key
from netmark.core.modality import DataLike
from netmark.core.records import Audit
from netmark.core.samples import Data
from netmark.experiments.attack_data import AttackData, Target, backbone_of, marked_target, shown_name, shown_text
from netmark.experiments.auditing import AuditTrials, unfinished
from netmark.experiments.steps import check_workers, digest
from netmark.experiments.trial import baseline, data_digest, tensor_digest
from netmark.models.base import reinitialised, weights_of
from netmark.models.formats import ArchLike, ModelLike, as_model
from netmark.models.pairing import load_pair, require_trained
from netmark.models.views import View, outputs_of, shipped
from netmark.models.wrapping import reading
from netmark.schemes.common.keys import scheme_of
from netmark.training import fit, seeded
from netmark.training.tuning import recipe_for


def audit(
    marked: ModelLike,
    key: KeyLike,
    data: DataLike,
    aux: DataLike | None = None,
    *,
    arch: ArchLike | None = None,
    suite: str = "quick",
    out: files.PathLike | None = None,
    control: ModelLike | None = None,
    backbone: ModelLike | None = None,
    share: float = 0.5,
    seed: int = 0,
    show_triggers: bool = False,
    workers: int | None = None,
) -> Audit:
    """Attack a marked model and an unmarked control alike, and measure what each attack costs and leaves.

    With `out`, an audit that was stopped goes on from its finished attacks when it is run again.

    Args:
        marked: The marked model, or its path.
        key: Its key, or the key's path. It is never written to `out`.
        data: Labelled data, as `load_data` takes it.
        aux: Unlabelled inputs that the thief has. By default a stand-in is made from her own.
        arch: As for `load`. It describes the control too, unless that is a module.
        suite: "quick", "thesis", "lee" or "full".
        out: A folder for `report.html`, `results.csv` and `audit.json`.
        control: An unmarked model. By default the same architecture is trained from scratch.
        backbone: The pretrained model that the owner fine-tuned, from which the thief could start too.
        share: The share of the test set that the thief holds.
        seed: Seeds the thief and the control.
        show_triggers: Put some of the secret triggers in the report, if they can be shown.
        workers: How many attacks run at once. Each then has one thread, so any number gives the same results.
            By default they run in turn, in this process and on all its threads.

    Returns:
        Each attack's record, and the worst case as `conclusion`.

    Raises:
        NetmarkError: If an input is unusable, the key's mark is not in the model, or an attack breaks.

    Examples:
        >>> result = netmark.audit(marked, key, "digits", control=model, share=0.05)
        >>> result.marked.detected, [record.attack for record in result.attacks]
        (True, ['prune', 'fine-tune', 'steal'])
    """
    start, suite = time.perf_counter(), suite.strip().lower()
    if suite not in SUITES:
        raise unknown("suite", suite, SUITES)
    check_workers(workers)
    if out is not None:
        files.check_together(out, report.FILES, model=marked, data=data, aux=aux, control=control, backbone=backbone)
    key = as_key(key)
    model, loaded = load_pair(reading(as_model(marked, arch), key.shape, key.details), data, claim=key.claim)
    require_trained(model, loaded)
    attack_data = AttackData(loaded, aux, share, seed)
    target = marked_target(model, attack_data, key)
    before = baseline(target, key)
    if not before.detected:
        raise NetmarkError(
            f"This key's mark is not in this model ({before.verdict.outcome}), so there is nothing to attack. "
            "Give the marked model and the key that `embed` wrote with it."
        )
    plain = weights_of(model)
    attack_data.alone(plain, origin := backbone_of(plain, backbone))
    honest = _twin(model, loaded, seed) if control is None else _control(control, arch, loaded, model)
    weights = plain.state_dict(), origin.tensors, {} if control is None else honest.state_dict()
    ground = digest(
        [key.digest, before.model_dump(), seed, data_digest(loaded), tensor_digest(attack_data.aux), origin.start],
        [[tensor_digest(tensor) for tensor in each.values() if isinstance(tensor, Tensor)] for each in weights],
    )
    lines = suited(SUITES[suite].lines, key.modality.name, outputs_of(shipped(plain)))
    lines = [line._replace(options=line.options | {"share": share}) for line in lines]
    shown = key.modality.thumbnails(scheme_of(key).probes(key)[:12]) if show_triggers else []
    with unfinished(out) as folder:
        result = Audit(
            model=shown_name(marked),
            scheme=key.scheme,
            data=shown_text(loaded.name),
            noun=key.modality.noun,
            suite=suite,
            suite_version=SUITES[suite].version,
            thief=attack_data.description,
            control_source="The same architecture, trained from scratch." if control is None else shown_name(control),
            held_out=len(attack_data.held_out),
            has_test=loaded.has_test,
            gap=target.gap,
            marked=before,
            control=baseline(Target(honest, attack_data), key),
            attacks=AuditTrials(plain, honest, key, attack_data, folder).run(lines, ground, workers),
            triggers=[base64.b64encode(png).decode() for png in shown],
            seconds=time.perf_counter() - start,
        )
        if out is not None:
            report.write(result, out)
    return result


def _control(control: ModelLike, arch: ArchLike | None, data: Data, marked: nn.Module) -> nn.Module:
    honest = as_model(control, None if isinstance(control, nn.Module) else arch)
    if isinstance(marked, View):
        return marked.over(honest)
    honest, paired = load_pair(honest, data)
    if not torch.equal(paired.test.labels, data.test.labels):
        raise NetmarkError("The control has its classes in another order than the marked model. Give another.")
    return honest


def _twin(model: nn.Module, data: Data, seed: int) -> nn.Module:
    progress.note("Training an unmarked control")
    with seeded(seed):
        return fit(reinitialised(model), data.train, recipe_for(model, data))
