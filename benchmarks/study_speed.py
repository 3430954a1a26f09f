"""Studies: two workers against one, rerunning a finished study, and planning 10,000 cells.

Each is timed as a whole `netmark study` process, with its start-up and its report. It needs two idle cores.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import table
from measuring import command

SPEED_UP, RERUN_SECONDS, PLAN_SECONDS = 1.7, 5, 10

WORK = """
data = "digits"
archs = "lenet5"
schemes = "abstract"
seeds = [0, 1, 2, 3]
controls = false
attacks = { name = "fine-tune", epochs = 30 }
"""
LARGE = f"""
data = "digits"
archs = ["lenet1", "lenet5"]
schemes = ["content", "noise", "unrelated", "abstract", "mark"]
sizes = [24, 60, 120, 300, 600]
seeds = {list(range(20))}
attacks = ["prune", {{ name = "fine-tune", rate = [1e-4, 1e-3, 1e-2], epochs = [5, 10, 20] }}]
"""


def timed(home: Path, text: str, out: str, *options: str) -> tuple[float, dict[str, Any]]:
    (file := home / "study.toml").write_text(text)
    os.environ["NETMARK_CACHE"] = str(home / "cache")
    found = command("-m", "netmark", "study", file, "--out", home / out, "--json", *options)
    if isinstance(found["failed"], str):  # otherwise it is the study's count of failed cells
        sys.exit(f"The study failed. {found['failed']}")
    return found["seconds"], found


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        plan, large = timed(home, LARGE, "large", "--dry-run")
        one, first = timed(home, WORK, "one", "--workers", "1")
        two, second = timed(home, WORK, "two", "--workers", "2")
        again, third = timed(home, WORK, "two")
        same = (home / "one" / "results.csv").read_bytes() == (home / "two" / "results.csv").read_bytes()
    table(
        ["Run", "Steps", "Seconds"],
        [
            ("One worker", first["ran"], f"{one:.1f}"),
            ("Two workers", second["ran"], f"{two:.1f}"),
            ("The finished study again", third["ran"], f"{again:.2f}"),
            (f"A dry run of {large['cells']:,} cells", large["steps"], f"{plan:.1f}"),
        ],
    )
    print(f"Two workers are {one / two:.2f} times as fast as one. Their results are {'' if same else 'not '}the same.")
    if not (same and one / two >= SPEED_UP and again < RERUN_SECONDS and plan < PLAN_SECONDS):
        sys.exit(f"Missed a target: {SPEED_UP} times, a rerun in {RERUN_SECONDS} s, a plan in {PLAN_SECONDS} s.")


if __name__ == "__main__":
    main()
