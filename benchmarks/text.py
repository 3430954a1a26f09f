"""`spread` and `ties` on MiniLM fine-tuned for Banking77: cost, survival, stealing, and honest siblings accused.

Every option of the owner's is the default. Times are the process's CPU time. A thief's models run in bfloat16 where the
processor has it. The thief holds half of the test set, and accuracy after an attack is on the other half.
"""

import argparse
import json
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import cached, table
from onnxruntime.quantization import quantize_dynamic
from side_effects import LEVELS, accused
from ties import Answered
from torch import Tensor, nn

import netmark
from netmark.attacks.common.chain import resolved
from netmark.core import stats
from netmark.core.samples import Data, Samples
from netmark.core.streams import Stream
from netmark.experiments.attack_data import AttackData, Target
from netmark.modalities.text.strings import decoded, encoded
from netmark.models.base import accuracy, correct, predict, run
from netmark.schemes.tiebreaking import recorded
from netmark.training import Recipe, fit, seeded
from netmark.training.loop import has_bfloat16

MINILM, OTHER = "pretrained:sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
ATTACKS: dict[str, tuple[str, dict[str, Any]]] = {
    "Fine-tuned": ("fine-tune", {"with_aux": False, "epochs": 4}),
    "Lower case, punctuation and spelling": ("clean-up", {}),
    "Without words seen under 4 times": ("clean-up", {"step": "rare", "amount": 4}),
    "Cut to 11 words": ("clean-up", {"step": "truncate", "amount": 11}),
    "Perplexity filter, 4% false alarms": ("perplexity", {"false_alarms": 0.04}),
}
STUDENTS = "TF-IDF", "e5-small, frozen", "MiniLM"
FOREIGN, THIEF = 1500, "Eve"


def mixed() -> AbstractContextManager[object]:
    return torch.autocast("cpu", enabled=has_bfloat16(torch.device("cpu")))


def shown(verdict: netmark.Verdict) -> dict[str, Any]:
    return {"outcome": verdict.outcome, "p": verdict.log10_p, "queries": verdict.queries, "z": verdict.details.get("z")}


@contextmanager
def served(folder: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    paths = folder / "marked", "--key", folder / "ties.key", "--record", folder / "served"
    with subprocess.Popen([sys.executable, "-m", "netmark", "serve", *paths, "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


class Frozen:
    """Another encoder as it is, under a head of the thief's. Each text is embedded once."""

    def __init__(self) -> None:
        self.encoder, self.known = netmark.load(OTHER), dict[str, Tensor]()

    def embedded(self, texts: list[str]) -> Tensor:
        if new := [text for text in dict.fromkeys(texts) if text not in self.known]:
            with mixed():
                self.known.update(zip(new, run(self.encoder, encoded(new)).float(), strict=True))
        return torch.stack([self.known[text] for text in texts])

    def student(self, answers: Samples, classes: int) -> Any:
        rows = self.embedded(decoded(answers.inputs))
        head = nn.Sequential(nn.Linear(rows.shape[1], 512), nn.ReLU(), nn.Linear(512, classes))
        std, mean = torch.std_mean(rows, 0)
        fit(head, Samples((rows - mean) / std, answers.labels), Recipe(optimiser="adam", rate=3e-3, epochs=20))
        return lambda texts: run(head, (self.embedded(texts) - mean) / std)


class Bench:
    def __init__(self, data: str, foreign: Path, out: Path) -> None:
        self.source, self.out, self.data = data, out, netmark.load_data(data)
        texts = encoded(text for text, _ in json.loads(foreign.read_bytes())["train"])
        self.thief = AttackData(self.data, Data.without_labels(texts), 0.5, 0)
        self.queries = torch.cat([self.thief.own.inputs, Data.without_labels(texts).train.sample(FOREIGN).inputs])
        if not (out / "victim").exists():
            netmark.train(MINILM, self.data, out=out / "victim")
        self.victim, self.frozen = netmark.load(out / "victim"), Frozen()

    def marked(self, folder: Path) -> dict[str, Any]:
        start = time.process_time()
        model, _ = netmark.embed(self.out / "victim", self.source, out=folder / "marked", key=folder / "owner.key")
        seconds, test = time.process_time() - start, self.data.test.sample(len(self.data.test))
        before = torch.tensor(cached(self.out / "right.json", lambda: correct(self.victim, test).tolist())).float()
        lost = 100 * (before - correct(model, test).float())
        # `embed` sizes the tilt on the first 2,000 of these.
        losses = [[float(part.mean()), float(part.std()) / len(part) ** 0.5] for part in (lost, lost[2000:])]
        return {"seconds": seconds, "before": float(before.mean()), "lost": losses}

    def attacked(self, model: nn.Module, key: netmark.Key, name: str) -> dict[str, Any]:
        thief = Target(model, self.thief).thief
        with seeded(0):
            *_, output = resolved(*ATTACKS[name]).run(thief)
        with mixed():
            return shown(netmark.verify(output.model, key)) | {"accuracy": accuracy(output.model, self.thief.held_out)}

    def quantised(self, folder: Path, key: netmark.Key) -> dict[str, Any]:
        netmark.export(folder / "marked", folder / "marked.onnx")
        quantize_dynamic(folder / "marked.onnx", folder / "int8.onnx")
        return shown(netmark.verify(folder / "int8.onnx", key))

    def answered(self, model: nn.Module, folder: Path) -> dict[str, Any]:
        """The marked model behind `ties`, so that one student shows both marks."""
        netmark.embed(model, self.data, "ties", key=folder / "ties.key")
        with mixed():
            logits, test = run(model, self.queries).float(), self.thief.held_out
            plain = run(model, test).float()
        breaker, free = (netmark.TieBreaker(folder / "ties.key", record) for record in (folder / "record", None))
        right = [(free(test.inputs, plain, f"client {number}").argmax(1) == test.labels) for number in range(20)]
        lost = 100 * float((plain.argmax(1) == test.labels).float().mean() - torch.stack(right).float().mean())
        labels = breaker(self.queries, logits, THIEF).argmax(1).tolist()
        return {"labels": labels, "lost": lost, "ties": breaker.disk.counts()[THIEF]}

    def stolen(self, name: str, labels: list[int], folder: Path, key: netmark.Key) -> dict[str, Any]:
        answers, test = Samples(self.queries, torch.tensor(labels)), self.thief.held_out
        if name == "MiniLM":
            student = netmark.train(MINILM, replace(self.data, train=answers), epochs=4, settings={"batch": 64})
        elif name == "TF-IDF":
            student = netmark.train("tfidf", replace(self.data, train=answers))
        else:
            student = self.frozen.student(answers, len(key.classes))

        def top(texts: list[str]) -> Tensor:
            with mixed(), torch.no_grad():
                return student(texts).argmax(1)

        right = torch.cat([*map(top, map(decoded, test.batches(100)))]) == test.labels
        tied, tilted = netmark.verify(top, folder / "ties.key", record=folder / "record"), netmark.verify(top, key)
        return {"accuracy": float(right.float().mean()), "ties": shown(tied), "tilt": shown(tilted)}

    def one_key(self, folder: Path, students: list[str]) -> dict[str, Any]:
        def kept(name: str, compute: Any, *arguments: Any) -> Any:
            return cached(folder / f"{name}.json", partial(compute, *arguments))

        def remote() -> dict[str, Any]:
            with served(folder) as url:
                return shown(netmark.verify(url, key, settings={"body": '{"instances": "{{texts}}"}'}))

        found = {"marking": kept("marking", self.marked, folder)}
        model, key = netmark.load(folder / "marked"), netmark.Key.load(folder / "owner.key")
        found["Intact"] = kept("intact", lambda: shown(netmark.verify(folder / "marked", key)))
        found |= {name: kept(name, self.attacked, model, key, name) for name in ATTACKS}
        found["ONNX, int8"] = kept("int8", self.quantised, folder, key)
        found["answers"] = answers = kept("answers", self.answered, model, folder)
        found["`netmark serve`, labels only"] = kept("served", remote)
        return found | {name: kept(name, self.stolen, name, answers["labels"], folder, key) for name in students}

    def siblings(self, pairs: int) -> dict[str, list[int]]:
        """The unmarked model, and the copies under the other keys. A pair is one of them, and a fresh secret."""
        folder, *others = sorted(self.out.glob("key*"))
        models = [self.victim, *(netmark.load(other / "marked") for other in others)]
        held = recorded.from_disk(netmark.Key.load(folder / "ties.key"), folder / "record")
        with mixed():
            counts = accused(netmark.Key.load(folder / "owner.key"), models, pairs)
            labels, found = [predict(model, recorded.inputs(held)) for model in models], []
        for number in range(pairs):
            vars(fresh := replace(held))["bound"] = Stream(secrets.token_bytes(32))
            found.append(recorded.tested(Answered(labels[number % len(labels)]), fresh, 1e-3, 10**4).log10_p)
        return {
            "spread": [counts["The verdict", level] for level in LEVELS],
            "ties": [sum(stats.reaches(p, level) for p in found) for level in LEVELS],
        }


def worst(results: list[dict[str, Any]]) -> list[str]:
    found = max(results, key=lambda result: result["p"])
    detected = sum(result["outcome"] == "detected" for result in results)
    return [f"{detected} of {len(results)}", f"{-found['p']:z.1f}", f"{found['queries']:,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder with Banking77's train.csv and test.csv")
    parser.add_argument("--foreign", type=Path, required=True, help="CLINC150's data_full.json")
    parser.add_argument("--keys", type=int, default=3)
    parser.add_argument("--students", nargs="*", choices=STUDENTS, default=STUDENTS)
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    netmark.tune_allocator()
    bench = Bench(args.data, args.foreign, args.out)
    keys = [bench.one_key(args.out / f"key{number}", args.students) for number in range(1, args.keys + 1)]
    print(f"The unmarked model gets {keys[0]['marking']['before']:.2%} right.\n")
    rows = []
    for marking, answers in ((key["marking"], key["answers"]) for key in keys):
        losses = (f"{mean:.2f} ± {error:.2f}" for mean, error in marking["lost"])
        rows.append([f"{marking['seconds']:.0f}", *losses, f"{answers['lost']:z.2f}", answers["ties"]])
    table(["Seconds", "Points lost", "On the texts that `embed` never saw", "Points lost to `ties`", "Ties"], rows)
    rows = []
    for name in (name for name in keys[0] if "outcome" in keys[0][name]):
        results = [key[name] for key in keys]
        right = f"{min(each['accuracy'] for each in results):.1%}" if "accuracy" in results[0] else ""
        rows.append([name, right, *worst(results)])
    table(["Suspect", "Accuracy", "Detected", "-log10 p", "Queries"], rows)
    rows = []
    for name in args.students:
        tied, tilted = ([key[name][mark] for key in keys] for mark in ("ties", "tilt"))
        right, z = min(key[name]["accuracy"] for key in keys), min(each["z"] for each in tilted)
        rows.append([name, f"{right:.1%}", *worst(tied), *worst(tilted)[:2], f"{z:.1f}"])
    table(["Student", "Accuracy", "`ties`: detected", "-log10 p", "Queries", "Tilt: detected", "-log10 p", "z"], rows)
    if args.pairs:
        counts = cached(args.out / f"siblings{args.pairs}.json", partial(bench.siblings, args.pairs))
        header = [f"Of {args.pairs:,} pairs", *(f"Accused at {level}" for level in LEVELS)]
        table(header, ([name, *each] for name, each in counts.items()))


if __name__ == "__main__":
    main()
