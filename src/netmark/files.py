"""Writing files so that none is ever half-written and no key is ever overwritten."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from netmark.errors import NetmarkError

PathLike = str | os.PathLike[str]

KEY_TAG = "netmark-key"
"""The one metadata entry of a key file. Safetensors puts it at the start of the header."""


def is_key(path: Path) -> bool:
    """Whether the file starts as a key does, even if the rest is damaged."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'{{"__metadata__":{{"{KEY_TAG}"'.encode() in file.read(64)


def check_target(path: PathLike, *, secret: bool = False) -> Path:
    """Refuse a path that `write` would fail on. Call it before long work; it leaves nothing behind."""
    target = Path(path).expanduser()
    with _explained(target):
        if is_key(target) or (secret and os.path.lexists(target)):
            raise NetmarkError(f"{target} exists, and a key is never overwritten. Choose another path.")
        if target.is_dir():
            raise NetmarkError(f"{target} is a folder. Give the path of a file.")
        folder = next(parent for parent in target.absolute().parents if parent.exists())
        with tempfile.TemporaryDirectory(prefix=".netmark-", dir=folder) as trial:
            _publish(Path(trial, "trial"), b"", secret)
    return target


def check_apart(out: PathLike, **others: object) -> None:
    """Refuse an output path that is also one of the named inputs or outputs. Those that are not paths are ignored."""
    target = Path(out).expanduser().resolve()
    for name, other in others.items():
        if isinstance(other, str | os.PathLike) and Path(other).expanduser().resolve().is_relative_to(target):
            raise NetmarkError(f"{out} is both the output and the {name}, which would be lost. Change one.")


def write(path: PathLike, content: bytes, *, secret: bool = False) -> None:
    """Write all of `content` or nothing. A secret file gets mode 0600 and never replaces another file."""
    target = check_target(path, secret=secret)
    with _explained(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        _publish(target, content, secret)


def _publish(target: Path, content: bytes, secret: bool) -> None:
    draft = target.with_name(f".netmark-{secrets.token_hex(8)}.part")
    mode = 0o600 if secret else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        # Unlike a rename, a link fails if another process made the target in the meantime.
        (os.link if secret else os.replace)(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":  # Windows cannot open a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NetmarkError(f"Cannot write {target}: {error.strerror}. Fix that, or choose another path.") from None
