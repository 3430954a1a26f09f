"""Racing the schemes on the owner's own model, to say which she should use."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch

from netmark.api.copies import issue
from netmark.attacks.common.suites import suited
from netmark.core import files, progress, registry
from netmark.core.errors import NetmarkError
from netmark.core.modality import DataLike, modality_of
from netmark.core.options import duration
from netmark.core.trials import Recommendation, counted
from netmark.experiments import executor
from netmark.experiments.attack_data import AttackData, Target, backbone_of, shown_name, shown_text
from netmark.experiments.recommending import candidates
from netmark.experiments.recommending.config import RaceConfig, command
from netmark.experiments.recommending.race import BadCase, Points, Race
from netmark.experiments.steps import MOST_WORKERS, check_workers
from netmark.models import formats
from netmark.models.base import accuracy, device_of
from netmark.models.pairing import load_pair, require_trained
from netmark.models.views import outputs_of, shipped
from netmark.report import recommendation, words

_FOR_THE_REPORT, _TO_LEAVE_RAY = 0.5, 1.5  # seconds
_USUAL_WORKERS, _MOST_HERE = 8, 64  # on one machine


def recommend(
    model: formats.ModelLike,
    data: DataLike,
    aux: DataLike | None = None,
    *,
    arch: formats.ArchLike | None = None,
    backbone: formats.ModelLike | None = None,
    budget: str | float = "10m",
    out: files.PathLike | None = None,
    fear: str = "both",
    spend: float = 1.0,
    recipients: Sequence[str] = (),
    rank: str = "bad-case",
    weights: Mapping[str, float | str] | None = None,
    schemes: Sequence[str] = (),
    workers: int | None = None,
    ray: str | None = None,
    seed: int = 0,
    started: float | None = None,
) -> Recommendation:
    """Mark copies of a model under each scheme, attack them, and name the best within a time budget.

    Args:
        model: The trained, unmarked model, or its path.
        data: Labelled data, as `load_data` takes it.
        aux: As for `audit`.
        arch: As for `load`.
        backbone: As for `audit`.
        budget: Seconds, or text such as "10m". Whatever is running when it ends is abandoned.
        out: A folder for `report.html` and `results.csv`. No key is kept.
        fear: "leak", "extraction" or "both".
        spend: The points of accuracy that marking may cost.
        recipients: With these, a mark survives only if it still names the copy.
        rank: "bad-case" or "points".
        weights: For points: of "fidelity", "pruning", "fine-tuning" and "extraction".
        schemes: Race only these. By default all that take the model's kind of input enter.
        workers: Trials at once. By default one for each GPU or else for each core: up to 8 here, or all on Ray.
        ray: The address of a Ray cluster to run the trials on.
        seed: Seeds training and the thief. Keys are always fresh.
        started: The `time.monotonic()` from which the budget counts, if not from the call.

    Returns:
        The `scheme` to use, the `command` that embeds it, and the `standings` and trials behind that.

    Raises:
        NetmarkError: If an input is unusable, no scheme can serve, or the budget is too short to measure one.

    Examples:
        >>> result = netmark.recommend(model, "digits", fear="leak", spend=5, schemes=["uchida"], workers=1)
        >>> result.conclusion
        'Use uchida, the only scheme that could be measured.'
    """
    start, allowed = time.monotonic() if started is None else started, duration(budget, "budget")
    config = RaceConfig.checked(fear, spend, recipients, rank, weights or {})
    check_workers(workers, _MOST_HERE if ray is None else MOST_WORKERS)
    if out is not None:
        files.check_together(out, recommendation.FILES, model=model, data=data, aux=aux, backbone=backbone)
    named = [registry.find("schemes", name).name for name in ([schemes] if isinstance(schemes, str) else schemes)]

    def left() -> float:
        return start + allowed - _FOR_THE_REPORT - (0 if ray is None else _TO_LEAVE_RAY) - time.monotonic()

    with nullcontext() if ray is None else executor.cluster(ray, workers) as pool:
        try:
            with executor.Deadline(left):
                module, loaded = load_pair(model, data, arch)
                require_trained(module, loaded)
                attack_data, before = AttackData(loaded, aux, 0.5, seed), accuracy(module, loaded.test)
                attack_data.alone(module, backbone_of(module, backbone))
                gap = Target(module, attack_data).gap
        except executor.OutOfTime:
            raise _too_short(allowed, "to load the model and the data, and to train the thief's own model") from None
        entrants, dropped = candidates.schemes(named, loaded, config)
        kind = modality_of(loaded.shape).name, outputs_of(shipped(module))
        opening, reserve = ({line.label: line for line in suited(part, *kind)} for part in candidates.attacks(config))
        lines = opening | reserve
        categories = {label: candidates.category(line) for label, line in lines.items()}
        # Elsewhere a worker must be sent the model, which pays only if it has a GPU of its own to gain.
        shares = executor.forks() or device_of(module) == torch.device("cuda", 0)
        pool = pool or executor.local(workers or (min(_USUAL_WORKERS, executor.capacity()) if shares else 1))
        ranking = Points(config.weights, categories) if config.weights else BadCase()
        race = Race(entrants, [*opening], [*reserve], ranking, left, pool.count)
        progress.note(f"Racing {counted(len(entrants), 'scheme')} on {counted(race.workers, 'worker')}")
        copies = partial(issue, out=None, path=None)
        pool.run(race, candidates.RaceTrials(module, before, attack_data, lines, config, copies, bool(ray)), left)

    standings = race.standings()
    unranked = set(entrants) - {each.scheme for each in standings}
    dropped |= {trial.scheme: trial.failure for trial in race.trials if trial.failure and trial.scheme in unranked}
    if not standings:
        raise _nothing(dropped) if unranked <= set(dropped) else _too_short(allowed, "to embed one mark and attack it")
    best = standings[0].scheme
    faced = {record.label for trial in race.trials if trial.scheme == best for record in trial.attacks}
    assumed = words.assumptions(trial.marked.verdict for trial in race.trials if trial.marked)
    result = Recommendation(
        model=shown_name(model),
        data=shown_text(loaded.name),
        noun=modality_of(loaded.shape).noun,
        fear=config.fear,
        spend=config.spend,
        recipients=len(config.recipients),
        rank=config.rank,
        weights=config.weights,
        thief=attack_data.description,
        gap=gap,
        has_test=loaded.has_test,
        command=command(model, data, arch, formats.suffix(module), best, config),
        standings=standings,
        attacks=race.attacks[: standings[0].attacks],
        categories=categories,
        harmless=race.harmless,
        trials=race.trials,
        dropped=dict(sorted(dropped.items())),
        caveats=candidates.caveats(best) + assumed + _failures(race, best),
        untried_schemes=sorted(unranked - set(dropped)),
        untried_attacks=[label for label in lines if label not in faced and label not in race.harmless],
        budget=allowed,
        workers=race.workers,
        seconds=time.monotonic() - start,
    )
    if out is not None:
        recommendation.write(result, out)
    return result


def _failures(race: Race, scheme: str) -> list[str]:
    own = [trial for trial in race.trials if trial.scheme == scheme]
    unrun = {each.label: each.not_applicable for trial in own for each in trial.attacks if not each.result}
    notes = [f"An attack ({attack}) could not run against it. {reason}" for attack, reason in unrun.items()]
    if failed := sum(bool(trial.failure) for trial in own):
        notes.append(f"{failed} of its {len(own)} keys failed, so embedding may need a second try.")
    return notes


def _too_short(allowed: float, task: str) -> NetmarkError:
    return NetmarkError(
        f"A budget of {words.duration(allowed)} is too short {task}, so nothing was measured. Give a larger --budget: "
        "each scheme needs a few times as long as training the model took."
    )


def _nothing(dropped: Mapping[str, str]) -> NetmarkError:
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in sorted(dropped.items()))
    return NetmarkError(f"No scheme can serve. Allow other schemes, or change --fear or --spend.{reasons}")
