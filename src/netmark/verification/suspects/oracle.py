"""Where a suspect's answers come from, before they are put in the key's terms."""

from abc import ABC, abstractmethod
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from netmark.core.errors import Inconclusive
from netmark.core.records import Details
from netmark.verification.suspects.forms import Candidates, Form
from netmark.verification.suspects.vectors import Vector

Label = int | float | str | None
"""A top label as the suspect gave it: an index, a name, the one score of two classes, or nothing."""


class Answer(NamedTuple):
    label: Label
    lead: float | None = None
    """By how many logits it leads the next label, where the suspect gives scores."""
    vector: Vector | None = None
    """The whole row of scores or the embedding, where there is one and the oracle `wants_vectors`."""


class Reply(NamedTuple):
    answers: list[Answer]
    body: str | None = None
    """What a server sent, without any credential that it echoed."""
    time: str | None = None
    rows: int | None = None
    """How many labels the body holds. A server with a fixed batch size answers for the filling too."""


class Unanswered(Inconclusive):
    """A request failed, after `answered` of the inputs had their answers. Another attempt may not, if `passing`."""

    def __init__(self, message: str, answered: int = 0, passing: bool = False) -> None:
        super().__init__(message)
        self.answered, self.passing = answered, passing


class Refused(Unanswered):
    """The suspect does not take inputs in this form. It may take them in another."""


class Faltered(Refused):
    """The server failed on this form, as it also might on any form while it starts."""


class Oracle(ABC):
    title: str
    """What it is, for the record. Never a credential."""
    names: tuple[str, ...] | None = None
    """Its own class names by index, where it states them."""
    module: nn.Module | None = None
    file: Path | None = None
    remote: Details | None = None
    """For a suspect behind HTTP, what shapes the requests."""
    steady = False
    """Whether it is a model in the verifier's hands, which cannot stop doing its task halfway."""
    first_format = False
    """Whether it replays evidence of format 1, and so must be asked what was asked then."""
    wants_vectors = False
    """Whether answers carry their `vector`. Only then is a reply with a row for each token or patch taken."""

    @cached_property
    def candidates(self) -> Candidates:
        """The forms that it may take."""
        return [[Form()]]

    def forget(self, labels: set[Label] | None) -> None:  # noqa: B027
        """Never use again the replies that hold only these labels; or any reply, for None."""

    @abstractmethod
    def ask(self, inputs: Tensor, form: Form) -> list[Reply]:
        """Replies in order, with one label for each input. Raises `Inconclusive` on any failure."""


def filled(inputs: Tensor, size: int | None) -> Tensor:
    """A batch for a model that takes no other size: the last input is repeated."""
    return inputs[torch.arange(size).clamp(max=len(inputs) - 1)] if size else inputs


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
