"""The command that runs a grid of experiments."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import netmark
from netmark.cli.app import Folder, Json, app
from netmark.cli.console import show, working
from netmark.errors import NetmarkError


@app.command()
def study(
    file: Annotated[Path, Argument(help="The study's TOML file.")],
    out: Folder,
    data: Annotated[list[str] | None, Option(metavar="NAME=PATH", help="Point a name in the file at a path.")] = None,
    workers: Annotated[int | None, Option(help="By default one for each GPU, or else for each core.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the work and estimate its time.")] = False,
    as_json: Json = False,
) -> None:
    """Run a grid of models, marks and attacks, and write a report. Run it again to resume."""
    with working():
        from netmark.report.words import duration

        result = netmark.study(file, out, data=_pointed(data or []), workers=workers, ray=ray, dry_run=dry_run)
    size = f"{result.title}: {result.models:,} marked models, {result.cells:,} cells, {result.steps:,} steps."
    if dry_run:
        hours = result.estimated_seconds / 3600
        time = f"{hours:,.1f} hours" if hours > 2 else duration(result.estimated_seconds)
        listed = [f"{work.kind:6}  {duration(work.seconds):>10}  {work.title}" for work in result.work]
        total = f"Steps to run: {len(result.work):,}. Roughly {time} on this machine, {result.workers} at a time."
        show(as_json, result.model_dump(), *listed, size, total)
        return
    report = out / "report.html"
    lines = size, f"Steps run now: {result.ran:,}.", result.conclusion, f"Report: {report}"
    show(as_json, result.model_dump(exclude={"work", "workers", "estimated_seconds"}) | {"report": str(report)}, *lines)
    if result.failed:
        raise typer.Exit(1)


def _pointed(pairs: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs:
        name, _, path = (part.strip() for part in pair.partition("="))
        if not (name and path) or found.setdefault(name, path) != path:
            raise NetmarkError(f"--data takes NAME=PATH, once for each name, as in mnist=mnist.npz, not '{pair}'.")
    return found
