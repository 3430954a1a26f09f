"""Which queries are ties, and how each client's coin falls."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from netmark.core.errors import NetmarkError, NotApplicable, first_line
from netmark.core.files import PathLike
from netmark.core.key import Key, KeyLike, as_key
from netmark.core.samples import describe, floats
from netmark.models.base import batches, device_of
from netmark.models.views import claim_of
from netmark.schemes.common.base import Job
from netmark.schemes.common.service import Service
from netmark.schemes.tiebreaking import recorded
from netmark.schemes.tiebreaking.record import Tie, TieRecord

MOST_NAME = 200

_PLANES = 16
_SKETCHED = 2000
_WIDEST_GAP = 0.5
_TINY = 1e-30


def rule(job: Job, key: Key, points: float) -> dict[str, Tensor]:
    """What a key's claim needs in order to break ties for so many points of accuracy.

    Half of the coins pick the second answer, which is then right less often by the gap between the two chances.
    """
    if claim_of(job.model):
        raise NotApplicable("ties chooses between two classes, and this model does not answer with one. Use spread.")
    chances = job.fidelity.chances.topk(2).values
    gaps = (chances[:, 0] - chances[:, 1]).sort().values
    # A tie just past the last affordable one would be met in part.
    spent, widths = torch.cat([torch.zeros(1), gaps]).cumsum(0) * 50 / len(gaps), torch.cat([torch.zeros(1), gaps])
    gap = min(float(np.interp(points, spent.numpy(), widths.numpy())), _WIDEST_GAP)

    # The directions in which inputs differ most are those that noise disturbs least.
    sample = job.samples.sample(_SKETCHED, key.stream / "sketched")
    sketches = torch.cat([key.modality.sketch(floats(part)) for part in batches(sample)])
    spread = sketches.std(0).clamp(min=0.5 * float(sketches.std(0).mean()) + 1e-9)
    planes = torch.pca_lowrank(sketches / spread, min(_PLANES, *sketches.shape), niter=4)[2].T / spread
    offsets = (sketches @ planes.T).median(0).values
    return {"tie_rule": torch.tensor([job.fidelity.scale, gap]), "tie_planes": planes, "tie_offsets": offsets}


def check_rule(key: Key) -> None:
    key.require("tie_rule", torch.float32, 2)
    width = key.modality.sketch(floats(key.claim["ordinary"][:1])).shape[1]
    key.require("tie_offsets", torch.float32, len(key.require("tie_planes", torch.float32, range(1, 33), width)))


class TieBreaker:
    """Marks the answers of a server of your own. It needs the model's scores, and never the model.

    Args:
        key: A key of the scheme `ties`, or of `spread` with the option `ties`; or its file.
        record: The folder that keeps the tied queries. Threads and processes on one machine may share it.

    Returns:
        A callable `(inputs, scores, client)`. `inputs` are a batch as netmark's models take it, `scores` are its logits
        or probabilities, and `client` names who asked. It gives the scores back, with the top two exchanged wherever
        her coin says so, as a tensor or an array like the one that came in.

    Raises:
        NetmarkError: If the key breaks no ties, or the folder cannot be written or is another key's.

    Examples:
        >>> _, key = netmark.embed(model, "digits", "ties")
        >>> break_ties = netmark.TieBreaker(key, "record")
        >>> batch = netmark.load_data("digits").test.inputs / 255
        >>> break_ties(batch, model(batch), "Ada").shape
        torch.Size([1000, 10])
    """

    def __init__(self, key: KeyLike, record: PathLike | None) -> None:
        self.key = key = as_key(key)
        recorded.require_rule(key)
        check_rule(key)
        self.scale, self.gap = key.claim["tie_rule"].tolist()
        self.stream = key.bound  # drawn now, so that no query waits for it
        self._is_checked = False
        self.is_inside = False
        """Whether inputs come as netmark's floats, even where users' own differ from those."""
        self.disk = None if record is None else TieRecord(record, key, create=True)

    def __call__(self, inputs: Any, scores: Any, client: str) -> Any:
        settled, ties = self.settled(inputs, scores, client)
        self.keep(ties)
        return settled

    def keep(self, ties: Sequence[Tie]) -> None:
        if ties and self.disk:
            self.disk.add(ties)

    def settled(self, inputs: Any, scores: Any, client: str) -> tuple[Any, list[Tie]]:
        """The scores to answer with, and the ties that have yet to be recorded."""
        is_tensor = isinstance(scores, Tensor)
        values = scores.detach().float().cpu().numpy() if is_tensor else np.asarray(scores, np.float32)
        self._check(inputs, values, client)
        rows, pairs = self._tied(values)
        if not len(rows):
            return scores, []
        stored = self._stored(inputs, rows)
        ties = [
            Tie(client, cell, min(pair), max(pair), one.tobytes())
            for cell, pair, one in zip(self._cells(stored), pairs.tolist(), stored.numpy(), strict=True)
        ]
        wanted = [tie.high if recorded.coin(self.stream, tie) else tie.low for tie in ties]
        rows, (second, first) = rows[turned := pairs[:, 1] != wanted], pairs[turned].T
        settled = scores.clone() if is_tensor else np.array(scores)
        settled[rows, first], settled[rows, second] = settled[rows, second], settled[rows, first]
        equal = values[rows, first] == values[rows, second]  # as in a forest. Exchanging those would change nothing
        settled[rows[equal], first[equal]] -= 1e-6 * abs(settled[rows[equal], first[equal]])
        return settled, ties

    def _stored(self, inputs: Any, rows: NDArray[np.intp]) -> Tensor:
        key = self.key
        if isinstance(inputs, Tensor) and inputs.shape[1:] == key.shape and (self.is_inside or not key.details):
            return key.modality.stored(floats(inputs[rows].detach().cpu()))
        inputs = inputs.detach().cpu().numpy() if isinstance(inputs, Tensor) else inputs
        try:
            chosen = [inputs[row] for row in rows] if isinstance(inputs, Sequence) else inputs.take(rows, 0)
            return key.modality.internal(chosen, key.shape, key.details)
        except (ValueError, TypeError, AttributeError) as error:
            raise NetmarkError(f"Give a batch of {key.modality.noun} like the key's: {first_line(error)}.") from None

    def _check(self, inputs: Any, scores: NDArray[np.float32], client: str) -> None:
        if scores.shape != (len(inputs), len(self.key.classes)):
            raise NetmarkError(
                f"Give a row of {len(self.key.classes)} scores for each of the {len(inputs):,} "
                f"{self.key.modality.noun}. These have the shape {describe(scores.shape)}."
            )
        if not self._is_checked:  # a server that is set up wrongly must learn so before its first tie
            self._stored(inputs, np.arange(min(1, len(inputs))))
            self._is_checked = bool(len(inputs))
        if not (isinstance(client, str) and 0 < len(client) <= MOST_NAME and client.isprintable()):
            raise NetmarkError(f"{client!r:.60} cannot name a client. Use 1 to {MOST_NAME} printable characters.")

    def _tied(self, scores: NDArray[np.float32]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The rows that are ties, and each one's second and first class. NumPy is quicker than torch on one row."""
        if scores.size and scores.min() >= 0 and np.abs(scores.sum(1) - 1).max() < 0.01:
            scores = np.log(scores + _TINY)
        weights = np.exp(self.scale * (scores - scores.max(1, keepdims=True)))
        rows = np.flatnonzero(1 - np.partition(weights, -2)[:, -2] < self.gap * weights.sum(1))
        return rows, np.argsort(-scores[rows], kind="stable")[:, 1::-1]

    def _cells(self, stored: Tensor) -> list[int]:
        """On which side of each plane an input lies. Slight noise seldom changes that, or therefore the coin."""
        sketches, claim = self.key.modality.sketch(floats(stored)), self.key.claim
        sides = sketches @ claim["tie_planes"].T > claim["tie_offsets"]
        return (sides.numpy() @ (1 << np.arange(sides.shape[1]))).tolist()


class TiedModel(Service):
    """A model that breaks ties for one client. Without a folder, its record stays in memory."""

    client = "owner"

    def __init__(self, model: nn.Module, key: Key, record: PathLike | None = None) -> None:
        super().__init__(model, key, record)
        self.breaker = TieBreaker(key, record)
        self.breaker.is_inside = True

    def forward(self, inputs: Any) -> Tensor:
        if not isinstance(inputs, Tensor):
            inputs = floats(self.key.modality.internal(inputs, self.key.shape, self.key.details)).to(device_of(self))
        scores = self.model(inputs)
        if inputs.shape[1:] != self.key.shape:
            return scores
        scores, ties = self.breaker.settled(inputs, scores, self.client)
        if self.breaker.disk:
            self.breaker.keep(ties)
        else:
            self.record.update(item for item in _by_coin(ties).items() if item[0] not in self.record)
        return scores

    def evidence(self) -> Key:
        if self.folder:
            return recorded.from_disk(self.key, self.folder)
        return recorded.holding(self.key, [self.client], [*self.record.values()])


def _by_coin(ties: Sequence[Tie]) -> dict[Hashable, Tie]:
    """The first for each."""
    return {tie[:4]: tie for tie in reversed(ties)}
