"""Threads over fixed chunks of work, so that the core count never changes a result."""

import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from prsflow.core.progress import get_length, track_progress

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_has_serial_blas = threading.Event()


def configure_process() -> None:
    """Limit BLAS to one thread, as its rounding depends on the count, and collect garbage less often.

    Call it before numpy is imported, and only in prsflow's own processes. Imports create about a million
    long-lived objects, and frequent collections of them take a third of the start-up time.
    """
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    if "numpy" not in sys.modules:
        _has_serial_blas.set()
    gc.set_threshold(200_000)
    sys.setswitchinterval(2e-4)  # A thread that returns from a kernel would wait 5 ms for the GIL.


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context with BLAS on one thread. Finding its libraries takes 10 ms, unless that is known."""
    if _has_serial_blas.is_set():
        return nullcontext()
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1)


def count_available_cores() -> int:
    """Return the cores in this process's affinity mask, which on a cluster node is not all of them."""
    return os.process_cpu_count() or 1


def map_ordered[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Yield `function(item)` in order, with BLAS on one thread and at most `threads + 1` results pending."""
    return track_progress(_map_in_pool(function, items, threads), total_count=get_length(items))


@contextmanager
def open_thread_pool(threads: int) -> Iterator[Callable[..., list[Any]]]:
    """Yield a `map` for many short rounds of work, in which each thread keeps taking the next item.

    A future per item, or a pool per round, would cost as much as a round.
    """
    from concurrent.futures import ThreadPoolExecutor

    def map_items(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        results, indices = [None] * len(items), iter(range(len(items)))

        def process_items() -> None:
            for index in indices:
                results[index] = function(items[index])

        futures = [pool.submit(process_items) for _ in range(min(threads, len(items)) - 1)]
        process_items()
        for future in futures:
            future.result()
        return results

    with ThreadPoolExecutor(threads) as pool:
        yield map_items


def _map_in_pool[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    with limit_blas_threads():
        if threads == 1 or get_length(items) == 1:
            yield from map(function, items)
            return
        from concurrent.futures import Future, ThreadPoolExecutor  # `--help` does not need it.

        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future[Result]] = deque()
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
