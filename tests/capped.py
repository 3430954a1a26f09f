"""Running something in a child process that has little memory to spare."""

import multiprocessing
import re
import resource
from contextlib import suppress
from pathlib import Path

import numpy as np

SPARE = 256 * 2**20


def outcome(work, spare=SPARE):
    """What `work` returns, or the type and message of its error. Linux only."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def child():
        used = 1024 * int(re.search(rb"VmData:\s+(\d+)", Path("/proc/self/status").read_bytes())[1])
        resource.setrlimit(resource.RLIMIT_DATA, (used, used + spare))
        taken = []
        with suppress(MemoryError):  # what earlier tests freed is still the process's, and would be spare too
            while True:
                taken.append(np.empty(4 * 2**20, np.uint8))
        resource.setrlimit(resource.RLIMIT_DATA, (used + spare, used + spare))
        try:
            theirs.send(str(work()))
        except Exception as error:
            theirs.send(f"{type(error).__name__}: {error}")

    process = context.Process(target=child)
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.kill()
        process.join()
