"""`netmark embed` from scratch against the thesis's recipe in a conventional loop, to the same accuracy.

netmark is timed as a whole process. The baseline is timed up to its best epoch by validation accuracy, or with
--baseline-epochs to the last, and without loading the data.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import cached, table
from measuring import command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--arch", choices=["lenet5", "resnet18"], default="lenet5")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--baseline-epochs", type=int, help="the thesis's LeNet-5 took 42")
    parser.add_argument("--baseline-minutes", type=float, default=30)
    parser.add_argument("--out", type=Path, default=Path("runs/race"), help="where the baseline's result is kept")
    args, changes = parser.parse_known_args()  # the rest are for netmark

    job, runs = ("--data", args.data, "--arch", args.arch), []
    limits = "--epochs", args.baseline_epochs or 200, "--minutes", args.baseline_minutes
    baseline = cached(
        args.out / f"{args.arch}.json", partial(command, Path(__file__).with_name("conventional.py"), *job, *limits)
    )
    last = baseline["curve"][-1] if args.baseline_epochs else baseline
    baseline["seconds"] = last["training_seconds"]
    for seed in range(args.runs):
        with tempfile.TemporaryDirectory() as folder:
            paths = "--out", f"{folder}/model", "--key", f"{folder}/key", "--seed", seed
            runs.append(command("-m", "netmark", "embed", *job, "--scheme", "abstract", "--json", *paths, *changes))
        if "failed" in runs[-1]:
            sys.exit(f"embed failed with {runs[-1]['failed']}.")
    rows = [(f"netmark, seed {seed}", run) for seed, run in enumerate(runs)]
    table(
        ["Run", "Seconds", "Peak MB", "Accuracy", "Recall"],
        (
            [name, f"{run['seconds']:.1f}", f"{run['megabytes']:.0f}", f"{run['accuracy']:.2%}", f"{run['recall']:.0%}"]
            for name, run in [*rows, (f"conventional, {last['epoch']} epochs", baseline)]
        ),
    )
    print(f"Ratio to the median run: {baseline['seconds'] / statistics.median(run['seconds'] for run in runs):.1f}")


if __name__ == "__main__":
    main()
