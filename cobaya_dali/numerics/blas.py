"""Control of the thread count of the BLAS libraries.

A forecast's own matrices are too small to benefit from threads. Rounding also depends on the
thread count, which would change the points that a rerun looks up in the cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import ThreadpoolController

# The libraries and their thread count on entry to each active `limit_blas_threads` context.
_saved_thread_counts: list[tuple[ThreadpoolController, int]] = []


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit the BLAS libraries to one thread within this context."""
    libraries = ThreadpoolController().select(user_api="blas")
    thread_count = max((library["num_threads"] for library in libraries.info()), default=1)
    _saved_thread_counts.append((libraries, thread_count))
    try:
        with libraries.limit(limits=1):
            yield
    finally:
        _saved_thread_counts.pop()


@contextmanager
def restore_blas_threads() -> Iterator[None]:
    """Suspend any `limit_blas_threads` within this context, for a theory that uses threads."""
    if not _saved_thread_counts:
        yield
        return
    libraries, thread_count = _saved_thread_counts[0]
    with libraries.limit(limits=thread_count):
        yield
