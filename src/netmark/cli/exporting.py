"""The command that writes ONNX."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import netmark
from netmark.cli.app import Arch, Json, app
from netmark.cli.console import show, working


@app.command()
def export(
    model: Annotated[str, Argument(help="A model file, a timm or Transformers folder, or a hub name.")],
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    arch: Arch = None,
    as_json: Json = False,
) -> None:
    """Write a model as one ONNX file, with its normalisation and class names."""
    with working():
        netmark.export(model, out, arch)
    show(as_json, {"model": str(out)}, f"Model: {out}")
