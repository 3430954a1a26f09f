"""An audit's report, drawn from its record alone."""

from pathlib import Path

from netmark import files
from netmark.files import PathLike
from netmark.records import Audit
from netmark.report import page, sheet

__all__ = ["FILES", "write"]

FILES = ("report.html", "results.csv", "audit.json")


def write(audit: Audit, out: PathLike) -> None:
    """Write `FILES` into the folder `out`. The record goes first, since the other two can be redrawn from it."""
    page_path, sheet_path, record_path = (Path(out, name) for name in FILES)
    files.write(record_path, audit.model_dump_json(indent=2).encode())
    files.write(sheet_path, sheet.render(audit).encode())
    files.write(page_path, page.render(audit).encode())
