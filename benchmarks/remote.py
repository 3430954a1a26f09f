"""The verifier's processor time for an ONNX file and a server, against the forward passes of the same queries.

The server is a process of its own on 127.0.0.1, and its time is not counted. Each figure is the least of three runs.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import baselines
import torch
from common import marked, table, trained
from remote_speed import serving

import netmark

PASSES = 4_992


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    runs = []
    for _ in range(3):
        start, result = time.process_time(), job()
        runs.append(time.process_time() - start)
    return min(runs), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/remote"), help="Where the model and key are kept.")
    home = parser.parse_args().folder

    torch.set_num_threads(1)
    digits, weights = netmark.load_data("digits"), home / "spread" / "marked.safetensors"
    honest = trained(home / "model.safetensors", "lenet5", digits)
    model, key = marked(weights.parent, honest, digits, "spread")
    each, rows = timed(partial(baselines.forward_passes, weights, PASSES))[0] / PASSES, []
    with tempfile.TemporaryDirectory() as scratch, serving(weights, latency=0, failures=0) as url:
        netmark.export(model, copy := Path(scratch, "copy.onnx"))
        netmark.export(honest, parent := Path(scratch, "parent.onnx"))
        suspects = {
            "ONNX, an intact copy": copy,
            "ONNX, the unmarked model": parent,
            "HTTP, tensors in batches": netmark.Endpoint(f"{url}/invocations", rate=10_000, journal=scratch),
            "HTTP, one JPEG in a request": netmark.Endpoint(url, send="jpeg", rate=10_000, journal=scratch),
        }
        for name, suspect in suspects.items():
            seconds, verdict = timed(partial(netmark.verify, suspect, key))
            ratio = seconds / (verdict.queries * each)
            rows.append([name, verdict.outcome, f"{verdict.queries:,}", f"{seconds:.2f}", f"{ratio:.1f}"])
    print(f"A forward pass takes {each * 1e6:.0f} microseconds in batches of 64.\n")
    table(["Suspect", "Outcome", "Queries", "Processor seconds", "Times its forward passes"], rows)


if __name__ == "__main__":
    main()
