"""The commands that test a suspect."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import netmark
from netmark.cli.app import Json, Key, app
from netmark.cli.console import show, working

_STATUS = {"detected": 0, "not-detected": 3, "inconclusive": 4}


@app.command()
def verify(
    suspect: Annotated[str, Argument(help="A model file.")],
    key: Key,
    alpha: Annotated[
        float | None, Option(help="The chance of a false accusation. Default: 1e-6, or 0.001 for calibrated schemes.")
    ] = None,
    unaltered: Annotated[bool, Option("--unaltered", help="spread: send only ordinary images.")] = False,
    images: Annotated[str | None, Option(help="spread: a judge's labelled images, to probe with.")] = None,
    reference: Annotated[Path | None, Option(help="spread: the judge's own model, made without the key.")] = None,
    challenge: Annotated[str, Option(help="spread: the judge's text, which seeds the probes.")] = "",
    as_json: Json = False,
) -> None:
    """Test a suspect. Exit status: 0 detected, 3 not detected, 4 inconclusive."""
    with working():
        verdict = netmark.verify(
            suspect, key, alpha, unaltered=unaltered, images=images, reference=reference, challenge=challenge
        )
    control = "" if verdict.control_recall is None else f" (the model before marking: {verdict.control_recall:.0%})"
    show(
        as_json,
        verdict.model_dump(mode="json"),
        f"{verdict.outcome}: {verdict.message}",
        "" if verdict.recall is None else f"Recall: {verdict.recall:.0%}{control}",
        f"Scheme: {verdict.scheme}. Basis: {verdict.basis}. Level: {verdict.alpha:g}. Queries: {verdict.queries:,}.",
    )
    raise typer.Exit(_STATUS[verdict.outcome])
