"""The only clock from which the package measures durations.

Call it as `clock.get_seconds()`, so that a test can replace it in this module alone.
"""

import time


def get_seconds() -> float:
    """Return a monotonic time in seconds, from an arbitrary origin."""
    return time.perf_counter()
