"""Suppression of other libraries' log messages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_logging(level: int) -> Iterator[None]:
    """Disable all log messages of severity `level` or lower within this context."""
    previous_level = logging.root.manager.disable
    logging.disable(max(level, previous_level))
    try:
        yield
    finally:
        logging.disable(previous_level)
