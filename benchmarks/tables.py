"""`spread` and `ties` on a random forest and an MLP, with default options and fresh keys. The worst key is reported.

Give LetterRecognition.rda or Satellite.rda of R's package mlbench, which Debian has as r-cran-mlbench. Reading it needs
PyPI's rdata. The owner fits on 70% of the rows and gives `embed` all of those. The rest show the true loss, and the
thief holds half of them with their labels. Times are CPU time.
"""

import argparse
import json
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import pandas as pd
import rdata
from common import table
from onnxruntime.quantization import quantize_dynamic
from side_effects import LEVELS, accused
from sklearn.ensemble import RandomForestClassifier
from torch import nn

import netmark
from netmark.attacks.common.chain import resolved
from netmark.core.samples import Data
from netmark.experiments.attack_data import AttackData, marked_target
from netmark.models.base import accuracy, predict
from netmark.models.pairing import load_pair

QUERIES = 10_000
CLEAN_UPS = {
    "Rounded to half a deviation": ("clean-rows", {"how": "round", "amount": 0.5}),
    "Rounded to a deviation": ("clean-rows", {"how": "round", "amount": 1}),
    "Clipped by 5% at each end": ("clean-rows", {"how": "clip", "amount": 0.05}),
    "Outlier filter, 5% flagged": ("clean-rows", {"how": "outliers", "amount": 0.05}),
    "Outlier filter, 20% flagged": ("clean-rows", {"how": "outliers", "amount": 0.2}),
}
TUNINGS = {
    "Fine-tuned, default": ("fine-tune", {}),
    "Fine-tuned, Adam 0.001 on true labels": ("fine-tune", {"optimiser": "adam", "rate": 1e-3, "with_aux": False}),
    "Fine-tuned, Adam 0.01 on true labels": ("fine-tune", {"optimiser": "adam", "rate": 1e-2, "with_aux": False}),
}
THEFTS = {
    f"Stolen into {arch}": ("steal", {"arch": arch, "queries": QUERIES}) for arch in ("mlp", "forest", "boosting")
}


def split(file: Path) -> tuple[tuple[pd.DataFrame, pd.Series], tuple[pd.DataFrame, pd.Series]]:
    with warnings.catch_warnings(action="ignore"):
        (frame,) = rdata.read_rda(file).values()
    frame = frame.rename(columns=str).sample(frac=1, random_state=0)
    rows, labels = frame.select_dtypes("number").astype(int), frame.select_dtypes("category").squeeze().astype(str)
    cut = round(0.7 * len(frame))
    return (rows[:cut], labels[:cut]), (rows[cut:], labels[cut:])


def fitted(victim: str, own: Any, seed: int) -> Any:
    if victim == "forest":
        return RandomForestClassifier(random_state=seed).fit(*own)
    data = netmark.load_data(own)
    return netmark.train("mlp", replace(data, train=data.train + data.test), seed=seed)


@contextmanager
def served(model: nn.Module, key: netmark.Key) -> Iterator[str]:
    """Labels alone, for MLflow's requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            rows = pd.DataFrame(**request["dataframe_split"]) if "dataframe_split" in request else request["inputs"]
            answers = predict(model, key.modality.internal(rows, key.shape, key.details))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"predictions": [key.classes[index] for index in answers]}).encode())

        def log_message(self, *_: Any) -> None:
            """Keep quiet."""

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/invocations"
        server.shutdown()


def exported(model: Any, folder: Path) -> Path:
    netmark.export(model, file := folder / "model.onnx")
    if isinstance(model, nn.Module):
        quantize_dynamic(file, file := folder / "int8.onnx")
    return file


def attacked(model: nn.Module, key: netmark.Key, data: Data, attacks: dict[str, Any]) -> Iterator[tuple[str, Any, str]]:
    target = marked_target(model, AttackData(data, None, 0.5, 0), key)
    for name, (attack, options) in attacks.items():
        *_, (output, after, _) = target.attacked(resolved(attack, options))
        yield name, netmark.verify(output.model, target.evidence(key)), f"{after:.1%}"


def measure(victim: str, own: Any, rest: Any, args: argparse.Namespace) -> None:
    start = time.process_time()
    model = fitted(victim, own, 0)
    print(f"## {victim}, fitted in {time.process_time() - start:.1f} s\n")
    module, unseen = load_pair(model, rest)
    data = replace(load_pair(model, own)[1], test=unseen.train + unseen.test, has_test=True)
    before, found, costs, made = accuracy(module, data.test), defaultdict(list), defaultdict(list), []
    for _ in range(args.keys):
        for scheme in "spread", "ties":
            start = time.process_time()
            marked, key = netmark.embed(model, own, scheme)
            seconds, answering = time.process_time() - start, load_pair(marked, own)[0]
            costs[scheme].append((100 * (before - accuracy(answering, data.test)), seconds))
            results = [*attacked(module if scheme == "ties" else answering, key, data, THEFTS)]
            if scheme == "spread":
                made.append((answering, key))
                results += attacked(answering, key, data, CLEAN_UPS | (TUNINGS if victim == "mlp" else {}))
                with served(answering, key) as url, tempfile.TemporaryDirectory() as folder:
                    ways = {"Intact": marked, "ONNX": exported(marked, Path(folder)), "Server, labels only": url}
                    results += [(name, netmark.verify(way, key), "") for name, way in ways.items()]
            for name, verdict, after in results:
                found[scheme, name].append((verdict, after))
    rows = [
        [name, f"{before:.2%}", *(", ".join(f"{n:.2f}" for n in part) for part in zip(*each, strict=True))]
        for name, each in costs.items()
    ]
    table(["Scheme", "Unmarked", "Points lost", "Seconds"], rows)
    rows = []
    for (scheme, name), each in found.items():
        verdict, after = max(each, key=lambda pair: pair[0].log10_p or 0)
        count, z = sum(one.outcome == "detected" for one, _ in each), verdict.details.get("z")
        rows.append([scheme, name, after, f"{count} of {len(each)}", f"{verdict.log10_p:.1f}", f"{z:.1f}" if z else ""])
    table(["Scheme", "Suspect", "Accuracy", "Detected", "log10 p", "The tilt's z"], rows)
    siblings = [module, load_pair(fitted(victim, own, 1), own)[0], *(each for each, _ in made[1:])]
    counts = accused(made[0][1], siblings, args.pairs)
    table([f"Accused of {args.pairs:,}, at {level}" for level in LEVELS], [[counts["The verdict", n] for n in LEVELS]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--victims", nargs="+", default=["forest", "mlp"], choices=["forest", "mlp"])
    parser.add_argument("--keys", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=1000)
    args = parser.parse_args()
    for victim in args.victims:
        measure(victim, *split(args.file), args)


if __name__ == "__main__":
    main()
