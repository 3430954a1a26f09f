"""What a marked model must show before it is handed over."""

from dataclasses import replace

from torch import nn

from netmark.core import files, stats
from netmark.core.errors import NetmarkError
from netmark.core.key import Key
from netmark.models import formats
from netmark.models.base import accuracy
from netmark.models.pairing import does_the_task
from netmark.models.views import shipped
from netmark.schemes import Job, Scheme
from netmark.schemes.common.base import Copy
from netmark.schemes.common.fidelity import Cost
from netmark.verification.judge import verdict_on
from netmark.verification.suspects import as_suspect

_LEAST_RECALL = 0.9
_LOOKS = 100


class Unfit(NetmarkError):
    """A marked model that must not be shipped."""

    def __init__(self, reason: str, remedy: str, recipient: str | None) -> None:
        self.reason = f"The model {reason}." if recipient is None else f"The copy for {recipient} {reason}."
        super().__init__(f"{self.reason} {'Nothing was' if recipient is None else 'It was not'} saved. {remedy}")


def accepted(scheme: Scheme, job: Job, key: Key, recipient: str | None = None) -> Key:
    """The key with what was measured. Raises `Unfit` with advice."""
    model = scheme.served(job.model, key)
    cost = None if job.unmarked is None else job.fidelity.cost(model)
    if (cost is None or cost.accuracy < cost.accuracy_before / 2) and not does_the_task(model, job.data):
        raise Unfit("scores near chance after marking", "Train longer or at a lower rate.", recipient)
    verdict = verdict_on(model, key)
    weak = verdict.recall is not None and verdict.recall < _LEAST_RECALL
    traced = [name for name in verdict.recipients if name in key.recipients]  # the rest are a server's clients
    if verdict.outcome != "detected" or weak or traced != ([] if recipient is None else [recipient]):
        seen = verdict.outcome + ("" if verdict.recall is None else f", recall {verdict.recall:.0%}")
        seen += "" if recipient is None else f", traced to {', '.join(traced) or 'no one'}"
        remedy = "Give it more epochs, change the scheme's options, or choose another scheme."
        raise Unfit(f"did not take the mark ({seen})", remedy, recipient)
    notes = {"recall": verdict.recall, "log10_p": verdict.log10_p}
    if isinstance(matched := verdict.details.get("twins_log10_p"), float):
        notes["twins_log10_p"] = matched
    if cost is None or job.unmarked is None:
        return replace(key, notes=notes | {"accuracy": accuracy(model, job.data.test)})
    _require_within_budget(cost, job, key, recipient)
    notes |= {
        "accuracy": cost.accuracy,
        "accuracy_before": cost.accuracy_before,
        "varied": float(job.fidelity.is_varied),
        "labelled": float(job.data.labelled and not job.fidelity.is_agreement),
        "worst_class": float(cost.worst_class),
        "worst_class_loss": cost.worst_class_loss,
        "control_recall": scheme.recall(as_suspect(job.unmarked, key.classes), key),
    }
    return replace(key, notes=notes)


def accept_copy(made: Copy, scheme: Scheme, job: Job, key: Key, recipient: str) -> None:
    """For a copy that its scheme has measured. The margin is for the looks that a real test pays for."""
    _require_within_budget(made.cost, job, key, recipient)
    if not stats.reaches(made.log10_p, scheme.level / len(key.recipients) / _LOOKS):
        raise Unfit("cannot be traced to her", "Raise the budget, or choose another scheme.", recipient)


def _require_within_budget(cost: Cost, job: Job, key: Key, recipient: str | None) -> None:
    if excess := cost.excess(job.budget, key.classes):
        raise Unfit(excess, "Raise the budget, give it more epochs, or choose a lighter mark.", recipient)


def check_saved(scheme: Scheme, marked: nn.Module, path: files.PathLike, key: Key) -> None:
    if verdict_on(scheme.served(formats.load(path, arch=shipped(marked)), key), key).outcome != "detected":
        raise NetmarkError(f"{path} does not verify after saving. Check the disk, and embed again with a new key.")
