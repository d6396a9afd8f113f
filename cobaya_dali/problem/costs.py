"""The time per evaluation of a model's slow and fast blocks, and the decisions based on it."""

import math
from dataclasses import dataclass

# Below this time per call, direct sampling of the posterior takes under a minute.
CHEAP_CALL_SECONDS = 1e-3
# Below this time per call, the few thousand calls that a likelihood surrogate needs take minutes.
MAX_DIRECT_CALL_SECONDS = 0.1
# The approximate time that the mode search may spend in the slow block. Empirical: tuned on the
# calibration models, as are the two limits below.
SEARCH_SECONDS = 1.0
# The fewest slow calls with which a mode search is attempted.
MIN_SEARCH_CALLS = 60
# The most slow calls that a mode search may make.
MAX_SEARCH_CALLS = 240
# MIN_SEARCH_CALLS points can cover a prior in at most this many dimensions.
MAX_SPARSE_SEARCH_DIMENSIONS = 4


@dataclass(frozen=True)
class EvaluationCosts:
    """The seconds that the slow block and the fast block take for one point.

    The `cheap` and `max_calls` options can override `slow_seconds` with zero or infinity.
    """

    slow_seconds: float
    fast_seconds: float

    @property
    def is_emulation_worthwhile(self) -> bool:
        """Whether an emulator of the slow block would save a significant fraction of the time."""
        return self.slow_seconds >= max(CHEAP_CALL_SECONDS, self.fast_seconds)

    @property
    def is_cheap(self) -> bool:
        """Whether the whole model is fast enough to be sampled without any surrogate model."""
        return max(self.slow_seconds, self.fast_seconds) < CHEAP_CALL_SECONDS

    @property
    def allows_direct_sampling(self) -> bool:
        """Whether the slow block can be called directly if its emulator fails validation."""
        return self.slow_seconds < MAX_DIRECT_CALL_SECONDS

    def get_search_call_count(self, dimension_count: int) -> int:
        """Return the slow calls allowed to a mode search over `dimension_count` slow parameters.

        The count is rounded down to MIN_SEARCH_CALLS times a power of two, so that timing noise
        seldom changes it.
        """
        seconds_per_call = max(self.slow_seconds, CHEAP_CALL_SECONDS)
        call_count = min(SEARCH_SECONDS / seconds_per_call, MAX_SEARCH_CALLS)
        if call_count < MIN_SEARCH_CALLS:
            return MIN_SEARCH_CALLS if dimension_count <= MAX_SPARSE_SEARCH_DIMENSIONS else 0
        return MIN_SEARCH_CALLS * 2 ** int(math.log2(call_count / MIN_SEARCH_CALLS))
