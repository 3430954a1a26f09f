"""The command line: parse, call the Python twin, print."""

from netmark.cli.commands import app

__all__ = ["main"]


def main() -> None:
    app(prog_name="netmark")
