"""A model behind DAWN's wrapper, which alters a keyed share of its answers and records those queries."""

import io
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from netmark.core import files
from netmark.core.errors import NetmarkError, first_line
from netmark.core.key import Key
from netmark.core.samples import Samples
from netmark.core.streams import Stream
from netmark.models.base import batch_size
from netmark.schemes.common.service import Service


def cells(key: Key, inputs: Tensor) -> list[int]:
    """On which side of each of the key's planes an 8-bit input lies. The sums are whole numbers, and so exact."""
    planes, offsets = key.claim["planes"].double(), key.claim["offsets"]
    sides = torch.cat([part.flatten(1).double() @ planes.T > offsets for part in inputs.split(batch_size(inputs))])
    return (sides.long() << torch.arange(len(planes))).sum(1).tolist()


@lru_cache(2**16)
def _label(stream: Stream, cell: int, rate: float, classes: int) -> int:
    # One label in C is the answer that the model gives anyway, so a few more cells are chosen than `rate`.
    chosen = (stream / "chosen" / cell).integer(2**32) < 2**32 * rate * classes / (classes - 1)
    return (stream / "label" / cell).integer(classes) if chosen else -1


def labels_of(key: Key, numbers: list[int]) -> Tensor:
    """The key's label for each cell, or -1 where answers are left alone."""
    rate, classes = float(key.options["rate"]), len(key.classes)  # type: ignore[arg-type]
    return torch.tensor([_label(key.bound, cell, rate, classes) for cell in numbers], dtype=torch.int64)


def recorded(key: Key, inputs: Tensor) -> Samples:
    """The first sample of each altered cell, with its label. A second one would be no new evidence."""
    first: dict[int, int] = {}
    for place, cell in enumerate(cells(key, inputs) if len(inputs) else []):
        first.setdefault(cell, place)
    samples = Samples(inputs[list(first.values())], labels_of(key, list(first)))
    return samples[samples.labels >= 0]


class Served(Service):
    """Serve this in place of the model. Give each client her own `record` folder, or it stays in memory."""

    def __init__(self, model: nn.Module, key: Key, record: files.PathLike | None = None) -> None:
        if key.scheme != "dawn":
            raise NetmarkError(f"Only a dawn key marks a model's answers, and this is a {key.scheme} key.")
        super().__init__(model, key, record)
        if self.folder:
            files.check_target(self.folder / "trial", secret=True)

    def forward(self, inputs: Tensor) -> Tensor:
        logits, samples = self.model(inputs), self.key.modality.stored(inputs).cpu()
        numbers = cells(self.key, samples)
        labels = labels_of(self.key, numbers)
        for place in (labels >= 0).nonzero()[:, 0].tolist():
            self._note(numbers[place], samples[place])
        # The top score changes places with the label's, so the answer looks like any other.
        top, labels = logits.argmax(1, keepdim=True), labels.to(logits.device)[:, None]
        other = torch.where(labels < 0, top, labels)
        return logits.scatter(1, top, logits.gather(1, other)).scatter(1, other, logits.gather(1, top))

    def _note(self, cell: int, sample: Tensor) -> None:
        """The query reaches the disk before its answer leaves."""
        if cell in self.record:
            return
        if self.folder:
            file, content = self.folder / f"{cell}.npy", io.BytesIO()
            np.save(content, sample.numpy())
            try:
                files.write(file, content.getvalue(), secret=True)
            except NetmarkError:
                if not file.exists():  # else another process, or an earlier run, met this cell first
                    raise
        self.record[cell] = sample.clone()

    def evidence(self) -> Key:
        samples = map(self._read, sorted(self.folder.glob("*.npy"))) if self.folder else self.record.values()
        inputs = torch.cat([torch.empty(0, *self.key.shape, dtype=torch.uint8), *(sample[None] for sample in samples)])
        triggers = recorded(self.key, inputs)
        if len(triggers) < len(inputs):
            raise NetmarkError(f"{self.folder} holds queries that this key did not alter. Give the key that served.")
        return self.key.keeping(triggers=triggers.inputs, labels=triggers.labels)

    def _read(self, file: Path) -> Tensor:
        try:
            return torch.from_numpy(np.load(file)).to(torch.uint8).view(self.key.shape)
        except (OSError, ValueError, EOFError, RuntimeError, TypeError) as error:
            raise NetmarkError(f"{file} is not a recorded query ({first_line(error)}). Move it away.") from None
