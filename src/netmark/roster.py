"""Recipients' names. A key file is never written twice, so those added later are listed in a text file beside it."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import quote

from netmark import drafts, files
from netmark.errors import NetmarkError

MOST_RECIPIENTS = 100_000
_LONGEST_FILE_NAME = 200  # bytes


def checked(typed: Iterable[str], known: Sequence[str] = ()) -> tuple[str, ...]:
    """The names as they are stored. One that is `known` may come again, if it is spelled the same."""
    names = tuple(map(_tidy, [typed] if isinstance(typed, str) else typed))
    if len(names) + len(known) > MOST_RECIPIENTS:
        raise NetmarkError(f"A key takes up to {MOST_RECIPIENTS:,} recipients. Use another key for the rest.")
    taken = {name.casefold(): name for name in set(known) - set(names)}
    for name in names:
        if not (name and name.isprintable() and len(file_name(name).encode()) <= _LONGEST_FILE_NAME):
            raise NetmarkError(f"{name[:60]!r} cannot name a recipient. Use 1 to 60 printable characters.")
        if name.casefold() in taken:
            raise NetmarkError(f"There is already a recipient '{taken[name.casefold()]}'. Give each her own name.")
        taken[name.casefold()] = name
    return names


def file_name(name: str) -> str:
    """The name, with what a file system would take for something else percent-encoded."""
    return re.sub(r'[/\\:*?"<>|%]|^\.|\.$', lambda found: quote(found[0], safe="").replace(".", "%2E"), name)


def beside(key: Path) -> Path:
    return key.with_name(f"{key.name}.recipients")


def read(key: Path) -> list[str]:
    try:
        lines = beside(key).read_text("utf-8-sig").splitlines()
    except FileNotFoundError:
        return []
    except (OSError, UnicodeDecodeError):
        raise NetmarkError(f"Cannot read {beside(key)}. It must be UTF-8 text with one name on each line.") from None
    return [name for line in lines if (name := _tidy(line))]


def add(key: Path, names: Sequence[str]) -> None:
    """The list is replaced whole, since an append that is cut short would leave half a name."""
    with drafts.locked(key):  # so that two runs cannot lose each other's names
        path, text = beside(key).resolve(), "".join(f"{name}\n" for name in (*read(key), *names))
        files.write_together(path.parent, {path.name: text.encode()}, 0o600)


def _tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())
