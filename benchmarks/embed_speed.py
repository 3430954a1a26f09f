"""`netmark embed` against the thesis's recipe in a conventional loop, each timed as a whole process."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import table


def timed(*command: object) -> dict[str, Any]:
    """The command's JSON output, with its wall time and peak memory."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    output = process.stdout.read() if process.stdout else b""
    usage = os.wait4(process.pid, 0)[2]
    return json.loads(output) | {"seconds": time.perf_counter() - start, "megabytes": usage.ru_maxrss / 1000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="MNIST as an .npz file")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--baseline-epochs", type=int, default=42)
    args = parser.parse_args()

    runs = []
    for seed in range(args.runs):
        with tempfile.TemporaryDirectory() as folder:
            paths = "--data", args.data, "--out", f"{folder}/model", "--key", f"{folder}/key", "--seed", seed
            runs.append(timed("-m", "netmark", "embed", "--arch", "lenet5", "--scheme", "abstract", "--json", *paths))
    baseline = timed(Path(__file__).with_name("conventional.py"), args.data, args.baseline_epochs)
    rows = [(f"netmark, seed {seed}", run) for seed, run in enumerate(runs)]
    table(
        ["Run", "Seconds", "Peak MB", "Accuracy", "Recall"],
        (
            [name, f"{run['seconds']:.1f}", f"{run['megabytes']:.0f}", f"{run['accuracy']:.2%}", f"{run['recall']:.0%}"]
            for name, run in [*rows, (f"conventional, {args.baseline_epochs} epochs", baseline)]
        ),
    )
    print(f"Ratio to the median run: {baseline['seconds'] / statistics.median(run['seconds'] for run in runs):.1f}")


if __name__ == "__main__":
    main()
