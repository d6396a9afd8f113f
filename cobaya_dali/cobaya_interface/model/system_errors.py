"""Distinguishes a system failure from a model's failure at one point."""

import signal
from concurrent.futures import BrokenExecutor
from subprocess import CalledProcessError, TimeoutExpired

from cobaya.mpi import OtherProcessError

# These exceptions do not depend on the parameters, so they must not count as zero likelihood.
SYSTEM_ERRORS = (
    BrokenExecutor,
    EOFError,
    ImportError,
    MemoryError,
    OSError,
    OtherProcessError,
    SystemError,
    TimeoutExpired,
)


def is_system_error(error: BaseException | None) -> bool:
    """Return whether `error`, or an exception in its `__cause__` chain, is a system failure.

    `__context__` is ignored: a model may handle a missing file, and then reject its point.
    """
    if error is None:
        return False
    if isinstance(error, BaseExceptionGroup) and any(map(is_system_error, error.exceptions)):
        return True
    # The kernel's out-of-memory killer sends SIGKILL.
    if isinstance(error, CalledProcessError) and error.returncode == -signal.SIGKILL:
        return True
    return isinstance(error, SYSTEM_ERRORS) or is_system_error(error.__cause__)
