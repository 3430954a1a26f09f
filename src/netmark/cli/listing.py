"""The command that lists what there is."""

from typing import Annotated

from typer import Argument

import netmark
from netmark.cli.app import Json, app
from netmark.cli.console import show, working


@app.command("list")
def list_(
    kind: Annotated[str, Argument(help="schemes, attacks, archs or datasets.")],
    name: Annotated[str | None, Argument(help="A scheme or attack, to list its options.")] = None,
    as_json: Json = False,
) -> None:
    """List what netmark offers."""
    with working():
        rows = netmark.list(kind, name)
    heads = [row["name"] + (f"={row['default']}" if row.get("default") else "") for row in rows]
    width = max(map(len, heads), default=0)
    show(as_json, rows, *(f"{head:{width}}  {row['summary']}" for head, row in zip(heads, rows, strict=True)))
