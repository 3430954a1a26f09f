"""`ties` against thieves who steal labels, among 100 clients who all sent the same queries. And its latency."""

import argparse
import secrets
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from common import cached, marked, table
from torch import Tensor, nn

import netmark
from netmark.core import stats
from netmark.core.samples import Data, Samples, floats
from netmark.core.streams import Stream
from netmark.core.suspect import Suspect
from netmark.models.base import accuracy, predict, run
from netmark.schemes.tiebreaking import recorded

CLIENTS = [f"client {number}" for number in range(1, 101)]
LEVELS = 0.05, 0.01, 0.001


def stolen(arch: str, rate: float, answers: Samples, data: Data, key: netmark.Key, record: Path) -> list[str]:
    student = netmark.train(arch, replace(data, train=answers), epochs=2, settings={"rate": rate})
    verdict = netmark.verify(student, key, record=record)
    named = ", ".join(verdict.recipients) or "no one"
    return [f"{accuracy(student, data.test[:3000]):.1%}", f"{-verdict.log10_p:z.0f}", named, f"{verdict.queries:,}"]


class Answered(Suspect):
    """An honest model's answers to one client's whole record, which the test asks about in order."""

    def __init__(self, labels: Tensor) -> None:
        self.given = labels

    def answer(self, inputs: Tensor) -> Tensor:
        return self.given[self.queries - len(inputs) : self.queries]


def accused(model: nn.Module, key: netmark.Key, record: Path, pairs: int) -> list[str]:
    held = recorded.from_disk(key, record, CLIENTS[:1])
    held = recorded.holding(held, CLIENTS[:1], recorded.TieRecord(record, key, create=False).of(CLIENTS[0], 256))
    labels, found = predict(model, recorded.inputs(held)), []
    for _ in range(pairs):
        vars(fresh := replace(held))["bound"] = Stream(secrets.token_bytes(32))
        found.append(recorded.tested(Answered(labels), fresh, 1e-3, 10**4).log10_p)
    return [f"{sum(stats.reaches(p, level) for p in found) / pairs:.2%}" for level in LEVELS]


@torch.no_grad()
def latency(model: nn.Module, breaker: netmark.TieBreaker, inputs: Tensor, size: int) -> list[str]:
    """Both parts are timed on each request, so that the machine's mood touches them alike."""
    passes, added = [], []
    for batch in floats(inputs).split(size):
        start = time.perf_counter()
        scores = model(batch)
        passes.append((middle := time.perf_counter()) - start)
        breaker(batch, scores, f"timing {size}")
        added.append(time.perf_counter() - middle)
    return [str(size), f"{1000 * median(passes):.1f}", f"{sum(added) / sum(passes):.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--data", required=True, help="the owner's")
    parser.add_argument("--queries", required=True, help="the clients', with labels to measure the cost by")
    parser.add_argument("--students", nargs="*", default=[], metavar="ARCH=RATE")
    parser.add_argument("--pairs", type=int, default=0, help="of the unmarked model and a fresh secret")
    parser.add_argument("--latency", action="store_true")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    data, queries, record = netmark.load_data(args.data), netmark.load_data(args.queries).train, args.out / "record"
    model, key = marked(args.out, netmark.load(args.model), data, "ties")
    breaker = netmark.TieBreaker(key, record)

    def serve() -> dict[str, object]:
        logits = run(model, queries)
        answers = torch.stack([breaker(queries.inputs, logits, client).argmax(1) for client in CLIENTS])
        lost = 100 * ((logits.argmax(1) == queries.labels).float().mean() - (answers == queries.labels).float().mean())
        return {"lost": float(lost), "answers": answers[:10].tolist(), "ties": breaker.disk.counts()[CLIENTS[0]]}

    served = cached(args.out / "served.json", serve)
    print(f"{served['ties']:,} ties in {len(queries):,} queries cost {served['lost']:.2f} points.\n")
    rows = []
    for number, (arch, rate) in enumerate(given.split("=") for given in args.students):
        answers = queries.relabelled(torch.tensor(served["answers"][number]))
        steal = partial(stolen, arch, float(rate), answers, data, key, record)
        rows.append([arch, CLIENTS[number], *cached(args.out / f"{arch.replace(':', '-')}.json", steal)])
    table(["Student", "Thief", "Accuracy", "-log10 p", "Named", "Queries"], rows)
    if args.pairs:
        table([f"Accused at {level}" for level in LEVELS], [accused(model, key, record, args.pairs)])
    if args.latency:
        timing = netmark.TieBreaker(key, args.out / "timing" / secrets.token_hex(4))
        table(["Batch", "Model, ms", "Added"], [latency(model, timing, queries[:1500].inputs, n) for n in (1, 32)])


if __name__ == "__main__":
    main()
