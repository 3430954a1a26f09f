"""What `spread` does to the victims of a study, beside marking them: true loss, junk, and honest siblings accused.

Give the unmarked model, labelled images that neither it nor the marking has seen, and the folders of its embed steps.
The siblings are the unmarked model and the copies that were marked under the other keys. A pair is one of them, and one
key's claim under a fresh secret.
"""

import argparse
import secrets
from collections import Counter
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from common import table
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import netmark
from netmark.core import stats
from netmark.core.modality import load_inputs
from netmark.core.streams import Stream
from netmark.modalities.image import pictures
from netmark.models.base import correct, run
from netmark.schemes.common.base import Challenge
from netmark.schemes.common.keys import scheme_of
from netmark.schemes.spreading import sequential
from netmark.verification.suspects import as_suspect

LEVELS = 0.05, 0.01, 0.001
TESTS = {"tilt_log10_p": "The tilt", "twins_log10_p": "The twins"}


def rejection(model: nn.Module, real: Tensor, junks: list[Tensor]) -> str:
    """For each kind of junk, the area under the ROC curve of the top probability."""
    sure, *others = (run(model, each).softmax(1).amax(1) for each in (real, *junks))
    areas = (roc_auc_score([1] * len(sure) + [0] * len(each), torch.cat([sure, each])) for each in others)
    return ", ".join(f"{area:.2f}" for area in areas)


def accused(key: netmark.Key, siblings: list[nn.Module], pairs: int) -> Counter[tuple[str, float]]:
    measured = [[*scheme_of(key).stages(as_suspect(each, key.classes), key, Challenge())] for each in siblings]
    counts, tails, real = Counter[tuple[str, float]](), {}, stats.choice_tail

    def remembered(points: np.ndarray, total: int) -> float:
        if (name := (points.tobytes(), total)) not in tails:
            tails[name] = real(points, total)
        return tails[name]

    with patch.object(stats, "choice_tail", remembered):
        for stages in islice(cycle(measured), pairs):
            vars(fresh := replace(key))["bound"] = Stream(secrets.token_bytes(32))  # all that a secret decides
            deepest = sequential.decided(stages[-1:], fresh, 1e-300).details
            found = {name: deepest[part] for part, name in TESTS.items() if part in deepest}
            found["The verdict"] = sequential.decided(stages, fresh, LEVELS[-1]).log10_p
            counts.update((name, level) for name, p in found.items() for level in LEVELS if stats.reaches(p, level))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("unmarked", type=Path)
    parser.add_argument("marked", type=Path, nargs="+")
    parser.add_argument("--data", required=True)
    parser.add_argument("--foreign", default="digits", help="pictures of none of the classes")
    parser.add_argument("--pairs", type=int, default=10_000)
    args = parser.parse_args()

    original, unseen = netmark.load(args.unmarked), netmark.load_data(args.data).train
    models = [netmark.load(folder / "model.safetensors") for folder in args.marked]
    junks = [make(Stream(b"junk"), 500, unseen.shape) for make in (pictures.static, pictures.abstract)]
    junks.append(load_inputs(args.foreign, unseen.shape)[:500])
    real, before = unseen[:1000].inputs, correct(original, unseen).float()
    rows = [["unmarked", f"{before.mean():.2%}", "", rejection(original, real, junks), ""]]
    for number, (model, folder) in enumerate(zip(models, args.marked, strict=True), 1):
        lost, size = 100 * (before - correct(model, unseen).float()), (folder / "owner.key").stat().st_size
        loss = f"{lost.mean():.2f} ± {lost.std() / len(lost) ** 0.5:.2f}"
        rows.append([f"key {number}", "", loss, rejection(model, real, junks), f"{size / 1e6:.1f}"])
    table(["Model", "Accuracy", "Points lost", "Rejects noise, abstract and foreign pictures", "Key, MB"], rows)
    if args.pairs:
        counts = accused(netmark.Key.load(args.marked[0] / "owner.key"), [original, *models[1:]], args.pairs)
        names = [*TESTS.values(), "The verdict"]
        shares = ([name, *(f"{counts[name, level] / args.pairs:.2%}" for level in LEVELS)] for name in names)
        table([f"{args.pairs:,} pairs", *(f"Accused at {level}" for level in LEVELS)], shares)


if __name__ == "__main__":
    main()
