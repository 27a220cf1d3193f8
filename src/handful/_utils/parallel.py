"""Ordered maps over thread pools, with a bounded number of pending items."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_TENSOR_WORKERS = 8  # Further threads only wait for the interpreter lock.


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(
    function: Callable[[T], R],
    items: Iterable[T],
    worker_count: int | None = None,
    initializer: Callable[[], None] | None = None,
    max_pending: int | None = None,
) -> Generator[R, None, None]:
    """Yield `function(item)` in order, with at most `max_pending` items, or four a worker, pending."""
    worker_count, caller_thread_id = worker_count or count_usable_cores(), threading.get_ident()
    pool = ThreadPoolExecutor(worker_count, initializer=initializer)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (pending[0].done() or len(pending) >= (max_pending or 4 * worker_count)):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector may close an abandoned generator on any thread, even on one of these workers.
        pool.shutdown(wait=threading.get_ident() == caller_thread_id, cancel_futures=True)


def split_batches(items: Iterable[T], batch_size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, batch_size)):
        yield batch


@contextmanager
def partition_cores() -> Iterator[tuple[int, Callable[[], None]]]:
    """Yield a worker count and their initializer. One core per item is faster than all cores per item."""
    import torch

    thread_count = torch.get_num_threads()
    worker_count = min(thread_count, count_usable_cores(), _MAX_TENSOR_WORKERS)

    def set_worker_threads() -> None:
        torch.get_num_threads()  # Starts this thread's pool, which would undo the next line.
        torch.set_num_threads(thread_count // worker_count)

    try:
        yield worker_count, set_worker_threads
    finally:
        torch.set_num_threads(thread_count)


def map_without_gradients(
    function: Callable[[T], R], items: Iterable[T], max_pending: int | None = None
) -> Generator[R, None, None]:
    """Run `map_in_threads` in inference mode, with the cores partitioned among the threads."""
    import torch

    with partition_cores() as (worker_count, set_worker_threads):
        yield from map_in_threads(
            torch.inference_mode()(function), items, worker_count, set_worker_threads, max_pending
        )
