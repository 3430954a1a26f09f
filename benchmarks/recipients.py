"""A key with 1,000 recipients: what a copy costs, and whether it is traced after fine-tuning and averaging.

All 1,000 copies are made and checked, one at a time. Only the first few are saved and attacked.
"""

import argparse
import copy
import secrets
import tempfile
import time
from collections.abc import Sequence
from functools import partial

import torch
from common import table
from torch import nn

import netmark
from netmark.api import copies
from netmark.schemes import Spread
from netmark.schemes.common.embedding import mark, marking_recipe


def averaged(models: Sequence[nn.Module]) -> nn.Module:
    model, states = copy.deepcopy(models[0]), [each.state_dict() for each in models]
    model.load_state_dict({name: torch.stack([s[name] for s in states]).double().mean(0) for name in states[0]})
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    parser.add_argument("--share", type=float, default=0.25, help="of the test set, on which a thief fine-tunes")
    parser.add_argument("--rates", type=float, nargs="*", default=[3e-4, 1e-3])
    parser.add_argument("--made", type=int, default=1000, help="copies that are made. The key has 1,000 in any case")
    args = parser.parse_args()

    netmark.tune_allocator()
    data, model, scheme = netmark.load_data(args.data), netmark.load(args.model), Spread()
    names, start = [f"customer {number}" for number in range(1, 1001)], time.perf_counter()
    job, key = mark(scheme, model, data, marking_recipe(scheme, model, data), secrets.token_bytes(32), trained=True)
    key, first = key.adding(names), time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        saved, _ = copies.issue(scheme, job, key, names[:6], folder, None)
        further, kept = (time.perf_counter() - start) / len(saved), [*saved.values()]
    scores = [copies.issue(scheme, job, key, [name], None, None)[0].accuracies[name] for name in names[: args.made]]
    print(f"Marking takes {first:.1f} s. A saved copy takes {further:.2f} s, or {further / first:.1%} of that.")
    print(f"{len(scores):,} copies passed their checks, at accuracies of {min(scores):.2%} to {max(scores):.2%}.\n")

    def tuned(rate: float, models: Sequence[nn.Module]) -> nn.Module:
        options = {"rate": rate, "epochs": 4, "schedule": "ramp", "with_aux": False, "share": args.share}
        return netmark.attack(models[0], "fine-tune", data, data.test[:1].inputs, **options).model

    cases = [("The copy", 1, 6, lambda models: models[0]), ("Two copies, averaged", 2, 3, averaged)]
    cases += [(f"Fine-tuned, Adam {rate:g}", 1, 2, partial(tuned, rate)) for rate in args.rates]
    rows = []
    for case, size, count, make in cases:
        groups = [range(start, start + size) for start in range(0, size * count, size)]
        verdicts = [netmark.verify(make([kept[place] for place in group]), key) for group in groups]
        named = [{*map(names.index, verdict.recipients)} for verdict in verdicts]
        guilty = sum(len(found & {*group}) for found, group in zip(named, groups, strict=True))
        detected = sum(verdict.outcome == "detected" for verdict in verdicts)
        rows.append([case, f"{detected} of {count}", f"{guilty} of {size * count}", sum(map(len, named)) - guilty])
    table(["Suspect", "Detected", "Sources named", "Innocents named"], rows)


if __name__ == "__main__":
    main()
