"""The counts of a forecast's theory calls, and the limit that `max_calls` sets on them."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from cobaya_dali.errors import BudgetError


class CallBudget:
    """Counts and limits the calls of the slow block in one forecast.

    The limit applies to the points that are requested, and not to those that are computed. A run
    therefore takes the same path whether or not the disk cache holds its points.

    Attributes
    ----------
    used_count : int
        The distinct points requested in the current attempt, whether cached or computed. Points
        preloaded from earlier runs are not counted.
    profiling_count : int
        The timed evaluations of the whole model.
    computed_count : int
        The points that the slow block has computed for the evaluation store, in all attempts.
    is_cache_reused : bool
        Whether the first timed evaluation only reproduced a point of the disk cache.
    """

    def __init__(self, max_calls: float = math.inf) -> None:
        self.max_calls = max_calls
        self.used_count = 0
        self.profiling_count = 0
        self.computed_count = 0
        self.is_cache_reused = False
        self._limit = max_calls
        self._temporary_limits: list[float] = []
        self._direct_counts = Counter[Hashable]()

    @property
    def remaining_count(self) -> float:
        """The number of points that may still be requested. It is infinite without a limit."""
        return min([self._limit, *self._temporary_limits]) - self.used_count

    @property
    def evaluation_count(self) -> int:
        """The number of timed and computed points."""
        return self.computed_count + self.profiling_count

    @property
    def new_evaluation_count(self) -> int:
        """`evaluation_count`, less the evaluation that only verified the disk cache."""
        return self.evaluation_count - int(self.is_cache_reused)

    @property
    def allows_profiling(self) -> bool:
        """Whether `max_calls` allows another timed evaluation."""
        return self.profiling_count < self.max_calls

    def start_attempt(self) -> None:
        """Reset `used_count` for a new evaluation store, and charge all evaluations so far."""
        self.used_count = 0
        self._limit = self.max_calls - self.evaluation_count

    def consume(self, count: int) -> None:
        """Charge `count` requested points, or raise BudgetError if fewer remain."""
        if count > self.remaining_count:
            raise BudgetError(
                f"The budget of {self._limit:.0f} theory calls (max_calls) ran out before the "
                "derivatives were known. Raise it and rerun, which continues from the cache."
            )
        self.used_count += count

    def extend_limit(self, count: float) -> None:
        """Allow `count` more points, which may be infinite. Temporary limits are unchanged."""
        self._limit += count

    @contextmanager
    def limit_calls(self, count: float) -> Iterator[None]:
        """Allow at most `count` further points within the context. Contexts may be nested."""
        self._temporary_limits.append(self.used_count + count)
        try:
            yield
        finally:
            self._temporary_limits.pop()

    def record_direct_calls(self, caller: Hashable, count: int) -> None:
        """Count calls of a cheap theory that bypass the evaluation store and the limit.

        They are counted for each `caller`, because the two posteriors of a bias forecast share one
        budget and each reports only the direct calls that it made.
        """
        self._direct_counts[caller] += count

    def get_direct_call_count(self, caller: Hashable) -> int:
        """Return the number of direct calls recorded for `caller`."""
        return self._direct_counts[caller]
