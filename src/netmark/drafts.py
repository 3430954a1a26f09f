"""Hidden folders in which outputs are made. Each is locked while in use, so those of killed runs can be told apart."""

import os
import platform
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_MINE = f".netmark-{zlib.crc32(os.fsencode(platform.node())):08x}-"
_WEEK = 7 * 24 * 3600


@contextmanager
def inside(folder: Path) -> Iterator[Path]:
    """An empty folder that no one else can enter. Whatever is not moved out of it is deleted."""
    _sweep(folder)
    room = Path(tempfile.mkdtemp(".part", _MINE, folder))
    with locked(room):
        try:
            (room / "new").mkdir()
            yield room / "new"
        finally:
            _discard(room)


def publish(draft: Path, target: Path) -> None:
    """Move a whole draft into the folder that it was made in. If that stops halfway, the old `target` is put back."""
    if target.exists():
        draft.with_name("old").mkdir()
        target.rename(draft.with_name("old") / target.name)
    draft.rename(target)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Gives whether the lock is held: some systems have none. It is freed when its holder dies."""
    with ExitStack() as stack:
        held = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                stack.callback(os.close, handle := os.open(path, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held = True
        yield held


def _sweep(folder: Path) -> None:
    for room in folder.glob(".netmark-*.part") if os.name == "posix" else ():
        with suppress(OSError):  # another run may be clearing up too
            status = room.lstat()
            # A free lock proves nothing on another machine, or for a room so new that it is still empty.
            provable = room.name.startswith(_MINE) and any(room.iterdir())
            if status.st_uid == os.getuid() and (provable or time.time() - status.st_mtime > _WEEK):
                with locked(room, wait=False) as abandoned:
                    if abandoned:
                        _discard(room)


def _discard(room: Path) -> None:
    for old in room.glob("old/*") if (room / "new").exists() else ():
        if not os.path.lexists(room.parent / old.name):
            old.rename(room.parent / old.name)
    shutil.rmtree(room, ignore_errors=True)
