"""How long the default scheme takes, against forward passes or an epoch of conventional fine-tuning.

With --pictures, MODEL is marked by the command line from a flat folder of so many, without their labels, and the
baseline is 10,000 forward passes in float32. Otherwise it is marked in Python on all of DATA, and the baseline is one
epoch in a DataLoader loop. Baselines run for a tenth of their length or less, and are scaled up.
"""

import argparse
import copy
import tempfile
import time
from itertools import islice
from pathlib import Path

import measuring
import torch
from common import table
from conventional import Pictures, descent, learn
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import netmark
from netmark.core.samples import Data


@torch.no_grad()
def forward_passes(model: netmark.Classifier, seconds: float = 8) -> float:
    batch, count = torch.rand(16, *model.spec.shape), 0
    model(batch)
    start = time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds:
        count += len(model(batch))
    return 10_000 * spent / count


def epoch(model: nn.Module, data: Data) -> float:
    model, loader = copy.deepcopy(model), DataLoader(Pictures(data.train, augment=data.mirrors), 64, shuffle=True)
    steps, optimiser = len(loader) // 10, descent(model)
    learn(model, optimiser, islice(loader, 2))
    start = time.perf_counter()
    learn(model, optimiser, islice(loader, steps))
    return (time.perf_counter() - start) * len(loader) / steps


def from_pictures(args: argparse.Namespace, data: Data, folder: Path) -> list[object]:
    (photos := folder / "photos").mkdir()
    for number, image in enumerate(data.train.sample(args.pictures).inputs):
        Image.fromarray(image.movedim(0, 2).numpy()).resize((320, 256), Image.BICUBIC).save(photos / f"{number}.jpg")
    baseline, key = forward_passes(netmark.load(args.model)), folder / "key"
    outputs = "--out", folder / "marked", "--key", key, "--json"
    found = measuring.command("-m", "netmark", "embed", args.model, "--data", photos, *outputs)
    if "failed" in found:
        raise SystemExit(found["failed"])
    figures = f"{found['seconds']:.0f}", f"{baseline:.0f}", f"{found['seconds'] / baseline:.2f}"
    evidence = (f"{-found.get(name, 0):z.0f}" for name in ("log10_p", "twins_log10_p"))
    return [*figures, *evidence, f"{found['megabytes']:,.0f}", f"{key.stat().st_size / 1e6:.1f}"]


def from_data(args: argparse.Namespace, data: Data) -> list[object]:
    baseline, start = epoch(model := netmark.load(args.model), data), time.perf_counter()
    _, key = netmark.embed(model, data)
    seconds = time.perf_counter() - start
    evidence = (f"{-(key.notes.get(name) or 0):z.0f}" for name in ("log10_p", "twins_log10_p"))
    return [f"{seconds:.1f}", f"{baseline:.1f}", f"{seconds / baseline:.2f}", *evidence, "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    parser.add_argument("--pictures", type=int)
    args = parser.parse_args()
    netmark.tune_allocator()
    data = netmark.load_data(args.data)
    with tempfile.TemporaryDirectory() as folder:
        row = from_pictures(args, data, Path(folder)) if args.pictures else from_data(args, data)
    table(["Seconds", "Baseline", "Ratio", "-log10 p", "Of the twins", "Peak MB", "Key, MB"], [row])


if __name__ == "__main__":
    main()
