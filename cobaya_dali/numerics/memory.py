"""The memory that a forecast requires, and the limit of this process."""

import contextlib
import math
import os
import resource
from pathlib import Path

from cobaya_dali.errors import InputError

# Empirical: the memory of Python, its libraries, the samples and the figures.
BASE_BYTES = 600e6
# Empirical: the memory of the sampler's draws and particles, per sampled parameter.
BYTES_PER_PARAMETER = 0.9e6
# The memory limit of a batch job or container, under cgroup v2 and v1.
CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_memory_limit() -> float:
    """Return the minimum of physical memory, the resource limits and the cgroup limit, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in CGROUP_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min((limit for limit in limits if limit > 0), default=math.inf)


def require_memory(parameter_count: int, vector_count: int, observable_count: int) -> float:
    """Return the bytes that a forecast requires, or raise an InputError if they exceed the limit.

    `vector_count` is the number of vectors of observables held at once. The theory's own memory
    is not included.
    """
    vector_bytes = 8 * vector_count * observable_count
    required_bytes = BASE_BYTES + BYTES_PER_PARAMETER * parameter_count + vector_bytes
    limit = get_memory_limit()
    if required_bytes > limit:
        raise InputError(
            f"This forecast needs about {required_bytes / 1e9:.1f} GB of memory, with "
            f"{parameter_count} parameters and {observable_count:,} observables, but the limit "
            f"here is {limit / 1e9:.1f} GB. Bin or compress the observables, fix some parameters, "
            "set `check: false`, or ask for more memory."
        )
    return required_bytes
