"""When the next request may start."""

import threading
import time
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

_RECOVERY = 0.96  # of the gap between requests, for each one that succeeds
_LONGEST_GAP = 10.0


class Cancelled(Exception):
    """Another request has failed for good, or the user has interrupted."""


class Pace:
    """One rate limit for all workers. It halves when the server says so, and creeps back up."""

    def __init__(self, rate: float) -> None:
        self.cancelled = threading.Event()
        self._shortest = self._gap = 1 / rate
        self._next = self._slowed = 0.0
        self._queue, self._lock = threading.Lock(), threading.Lock()

    def turn(self) -> float:
        """Wait for a turn, and return its time."""
        with self._queue:
            while True:
                with self._lock:
                    wait = self._next - (now := time.monotonic())
                    if wait <= 0 and not self.cancelled.is_set():
                        self._next = now + self._gap
                        return now
                self.sleep(wait)

    def sleep(self, seconds: float) -> None:
        if self.cancelled.wait(seconds):
            raise Cancelled

    def pause(self, seconds: float) -> None:
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)

    def slow_down(self, started: float) -> None:
        with self._lock:
            if started > self._slowed:  # requests that were already under way say nothing new
                self._gap, self._slowed = max(self._shortest, min(2 * self._gap, _LONGEST_GAP)), time.monotonic()

    def speed_up(self) -> None:
        with self._lock:
            self._gap = max(self._shortest, self._gap * _RECOVERY)


def retry_after(header: str) -> float | None:
    """The seconds that a Retry-After header asks for. It holds a number or an HTTP date."""
    if header.replace(".", "", 1).isdecimal():
        return float(header)
    try:
        date = parsedate_to_datetime(header)
        return max(0.0, (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds())
    except (ValueError, OverflowError):
        return None
