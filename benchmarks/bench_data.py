"""The data of studies/pretrained.toml and scratch.toml, dealt out between the owner and the thief.

For each source, NAME-owner.npz holds the owner's 30,000 images and the test set. NAME-thief.npz holds 20,000 other
images, which are the thief's queries. Nothing of the owner's is trained or tuned on them.
"""

import argparse
from pathlib import Path

import numpy as np
import torch.nn.functional as F

import netmark
from netmark.core.samples import Samples

OWNED, QUERIES = 30_000, 20_000


def arrays(samples: Samples, split: str, size: int) -> dict[str, np.ndarray]:
    pixels = F.interpolate(samples.inputs, size, mode="bicubic", antialias=True) if size else samples.inputs
    return {f"x_{split}": pixels.movedim(1, 3).numpy(), f"y_{split}": samples.labels.numpy()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", metavar="NAME=DATA", help="such as cifar10=cifar10")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--size", type=int, default=48, help="0 keeps the size")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name, source in (given.split("=", 1) for given in args.sources):
        data = netmark.load_data(source)
        train, test = data.train.sample(OWNED + QUERIES), arrays(data.test, "test", args.size)
        np.savez(args.out / f"{name}-owner.npz", **arrays(train[:OWNED], "train", args.size), **test)
        np.savez(args.out / f"{name}-thief.npz", **arrays(train[OWNED:], "train", args.size), **test)


if __name__ == "__main__":
    main()
