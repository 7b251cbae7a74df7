"""Progress of long tasks, as occasional plain lines: concurrent jobs share one terminal or log."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass

from prsflow.core.diagnostics import print_messages

MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 10, 300
_DEFAULT_UNIT = "chunks"


@dataclass(eq=False)
class _Loop:
    unit: str
    total_count: int | None
    completed_count: int = 0

    def __str__(self) -> str:
        total = f" of {self.total_count:,}" if self.total_count else ""
        return f"{self.completed_count:,}{total} {self.unit}"


class _Reporter:
    def __init__(self, task: str, clock: Callable[[], float]) -> None:
        self.loops: list[_Loop] = []
        self._task, self._clock, self._lock = task, clock, threading.Lock()
        self._start_time, self._due_seconds = clock(), float(MIN_INTERVAL_SECONDS)

    def print_if_due(self) -> None:
        """The interval is half of the elapsed time, within limits, so that a long log stays short."""
        with self._lock:
            elapsed = self._clock() - self._start_time
            if elapsed < self._due_seconds:
                return
            self._due_seconds = elapsed + min(max(elapsed / 2, MIN_INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)
            loop = min(self.loops.copy(), key=lambda loop: loop.unit == _DEFAULT_UNIT)
            print_messages(f"{self._task}: running for {format_duration(elapsed)}, now at {loop}")


# Not a context variable: a pool's threads would not inherit it.
_reporters: list[_Reporter] = []


def format_duration(seconds: float) -> str:
    """Return MINUTES:SECONDS."""
    return "{}:{:02}".format(*divmod(int(seconds), 60))


@contextmanager
def report_progress(task: str, clock: Callable[[], float] = time.monotonic) -> Iterator[None]:
    """Print the progress of this process's tracked loops on standard error, under the name `task`.

    Nothing is printed in the first `MIN_INTERVAL_SECONDS`. Of nested blocks, the outermost reports.
    """
    reporter = _Reporter(task, clock)
    _reporters.append(reporter)
    try:
        yield
    finally:
        _reporters.remove(reporter)


def track_progress[Item](
    items: Iterable[Item], unit: str = _DEFAULT_UNIT, total_count: int | None = None
) -> Iterator[Item]:
    """Yield `items`, and count them if `report_progress` is active. `total_count` defaults to their length.

    A line shows the outermost running loop that names its `unit`, or else the outermost.
    """
    reporter = next(iter(_reporters), None)
    if not reporter:
        yield from items
        return
    loop = _Loop(unit, total_count or get_length(items))
    reporter.loops.append(loop)
    try:
        for item in items:
            yield item
            loop.completed_count += 1
            reporter.print_if_due()
    finally:
        reporter.loops.remove(loop)


def get_length(items: Iterable[object]) -> int | None:
    return len(items) if isinstance(items, Sized) else None
