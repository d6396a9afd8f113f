"""Error handling for optional outputs, such as figures and tables."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("forecast")


@contextmanager
def log_output_errors(output_name: str) -> Iterator[None]:
    """Log and suppress any exception in the block, so that the posterior is still saved."""
    try:
        yield
    except Exception:
        log.exception(
            "The %s could not be made, but the results are saved without it.", output_name
        )
