"""How often honest models are accused, under each scheme, over many keys.

side_effects.py and ties.py do this for `spread` and `ties`.

A scheme marks one model. Labels and signs are all that a secret draws once the claim is fixed, so a fresh secret
makes a fresh key for the same claim, and every pair gets one. The honest models are the owners' unmarked ones, others
of the same task, the marked ones (their secrets are others), an untrained one and a constant one. The scheme's test is
called directly, since `verify` would stop the last two as inconclusive.
"""

import argparse
import copy
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import torch
from common import cached, marked, table, trained
from scipy.stats import binom
from torch import nn

import netmark
from netmark import Key
from netmark.core import registry, stats
from netmark.core.errors import Inconclusive
from netmark.core.price import cheap_keys
from netmark.core.samples import Data
from netmark.models.base import reinitialised
from netmark.schemes.common.keys import scheme_of
from netmark.verification.suspects import as_suspect

LEVELS = 0.05, 0.01, 0.001


def pair(model: nn.Module, key: Key, data: Data) -> Callable[[], float]:
    """Gives log10 of the model's p-value under a fresh key with this claim."""
    scheme, suspect = scheme_of(key), as_suspect(model, key.classes)

    def test() -> float:
        fresh = replace(key, secret=secrets.token_bytes(32))
        if key.scheme == "dawn":  # another secret alters other answers, so it needs a record of its own
            fresh = fresh.keeping(triggers=data.train.inputs[:4000])
        return scheme.test(suspect, scheme.sealed(fresh), LEVELS[-1]).log10_p

    return test


def p_values(name: str, args: argparse.Namespace, data: Data, honest: list[nn.Module]) -> Iterator[float]:
    made = [marked(args.out / f"{name}-0", honest[0], data, name)]
    if name == "ipguard":  # its chance is over the training of models, so each pair needs a new one
        for seed in range(1000, 1000 + args.models):
            yield netmark.verify(netmark.train("lenet5", data, seed=seed), made[0][1]).log10_p
        return
    constant = copy.deepcopy(honest[0])
    nn.init.zeros_(constant.net[-1].weight)
    models = [*honest, *(model for model, _ in made), reinitialised(honest[0]), constant]
    deadline = time.process_time() + args.seconds
    for test in cycle([pair(model, key, data) for (_, key), model in product(made, models)]):
        if time.process_time() > deadline:
            return
        try:
            yield test()
        except Inconclusive:  # such as a white-box key and another architecture
            continue


def counted(name: str, args: argparse.Namespace, data: Data, honest: list[nn.Module]) -> dict[str, object]:
    found = [p for _, p in zip(range(args.pairs), p_values(name, args, data, honest), strict=False)]
    levels = LEVELS[:1] if name == "ipguard" else LEVELS
    return {"pairs": len(found), "accused": [sum(stats.reaches(p, level) for p in found) for level in levels]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="digits")
    parser.add_argument("--schemes", nargs="+", default=sorted(set(registry.summaries("schemes")) - {"spread", "ties"}))
    parser.add_argument("--pairs", type=int, default=20_000, help="the most in one round")
    parser.add_argument("--least", type=int, default=1200, help="rounds are added until a scheme has this many pairs")
    parser.add_argument("--seconds", type=float, default=20, help="of testing in a round, for each scheme")
    parser.add_argument("--models", type=int, default=40, help="independent models for ipguard")
    parser.add_argument("--out", type=Path, default=Path("runs/accusations"))
    args = parser.parse_args()

    torch.set_num_threads(1)
    args.out.mkdir(parents=True, exist_ok=True)
    data, archs, rows = netmark.load_data(args.data), ["lenet5"] * 8 + ["lenet1", "lenet3"] * 2, []
    honest = [trained(args.out / f"{seed}.safetensors", arch, data, seed=seed) for seed, arch in enumerate(archs)]
    for name in args.schemes:
        rounds: list[Any] = []
        while (pairs := sum(each["pairs"] for each in rounds)) < (1 if name == "ipguard" else args.least):
            rounds.append(cached(args.out / f"{name}.{len(rounds)}.json", partial(counted, name, args, data, honest)))
        counts = list(zip(map(sum, zip(*(each["accused"] for each in rounds), strict=True)), LEVELS, strict=False))
        shares = [f"{count / pairs:.2%}" for count, _ in counts] + [""] * (len(LEVELS) - len(counts))
        excess = any(count > binom.ppf(0.999, pairs, level) for count, level in counts)
        rows.append([f"`{name}`", f"{pairs:,}", *shares, "**more than chance allows**" if excess else ""])
    table(["Scheme", "Pairs", *(f"Accused at {level}" for level in LEVELS), ""], rows)


if __name__ == "__main__":
    with cheap_keys():
        main()
