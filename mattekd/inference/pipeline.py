"""Letting the stages of a stream overlap."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_AHEAD, _BEHIND = 2, 3
_END = object()


def in_background(items: Iterable[T]) -> Generator[T, None, None]:
    """Produce the items in a thread of their own, a few ahead of their use."""
    source = iter(items)
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(next, source, _END) for _ in range(_AHEAD))
        while (item := pending.popleft().result()) is not _END:
            pending.append(pool.submit(next, source, _END))
            yield item  # type: ignore[misc]
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def behind() -> Iterator[Callable[..., None]]:
    """Give a function that has calls made in order on another thread, and waits if that lags."""
    pool, pending = ThreadPoolExecutor(1), deque[Future[object]]()

    def later(function: Callable[..., object], *arguments: object) -> None:
        pending.append(pool.submit(function, *arguments))
        if len(pending) > _BEHIND:
            pending.popleft().result()

    try:
        yield later
        for call in pending:
            call.result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    source = iter(items)
    while chunk := list(itertools.islice(source, size)):
        yield chunk
