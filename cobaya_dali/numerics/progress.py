"""Periodic log lines with a run's stage, its call counts and an estimate of the remaining time."""

import logging
from dataclasses import dataclass

from cobaya_dali.numerics import clock

log = logging.getLogger("forecast")

# The minimum interval between progress lines, so that a short run logs none.
SECONDS_BETWEEN_LINES = 10
# A run that outlasts its plan is a hard one, and is assumed to need this fraction of its elapsed
# time again. Empirical.
OVERRUN_FRACTION = 0.9
# The time spent outside the model, in fits and samplers, for ten parameters. Empirical.
OVERHEAD_SECONDS = 12.0
# The fraction of that overhead that falls in the final stage. Empirical.
FINAL_OVERHEAD_FRACTION = 0.4


@dataclass
class WorkCounter:
    """The completed and expected evaluations of one kind, and the time spent on them.

    `profiled_seconds` is the time of one evaluation when the model was profiled.
    """

    completed_count: int = 0
    expected_count: int = 0
    elapsed_seconds: float = 0.0
    profiled_seconds: float = 0.0

    @property
    def remaining_seconds(self) -> float:
        """The time that the remaining evaluations will take, at the mean rate so far."""
        remaining_count = max(self.expected_count - self.completed_count, 0)
        total_seconds = self.elapsed_seconds + self.profiled_seconds
        return remaining_count * total_seconds / (self.completed_count + 1)


class ProgressReporter:
    """Logs a progress line at most once in SECONDS_BETWEEN_LINES.

    Attributes
    ----------
    prefix : str
        Precedes the stage in each line.
    theory_work, likelihood_work : WorkCounter
        The theory calls and the likelihood evaluations.
    remaining_forecast_count : int
        In a sweep, the number of forecasts after the current one.
    """

    def __init__(self) -> None:
        self.stage = "Starting"
        self.prefix = ""
        self.remaining_forecast_count = 0
        self.theory_work = WorkCounter()
        self.likelihood_work = WorkCounter()
        self._plan_time = clock.get_seconds()
        self._last_line_time = self._plan_time
        self._model_seconds_at_plan = 0.0
        self._seconds_per_later_forecast = 0.0
        self._expected_overhead = 0.0
        self._is_final_stage = False

    def plan_forecast(self, call_count: int, evaluation_count: int, parameter_count: int) -> None:
        """Start timing a forecast, given its expected theory calls and likelihood evaluations."""
        self.set_expected_work(call_count, evaluation_count)
        self._plan_time = clock.get_seconds()
        self._expected_overhead = OVERHEAD_SECONDS * max(parameter_count / 10, 1)
        self._model_seconds_at_plan = self._model_seconds
        self._seconds_per_later_forecast = (
            self.likelihood_work.remaining_seconds + self._expected_overhead
        )

    def set_expected_work(
        self, call_count: int, evaluation_count: int, *, is_final_stage: bool = False
    ) -> None:
        """Set the number of further theory calls and likelihood evaluations to expect.

        `is_final_stage` means that no further round can follow, so no overrun is assumed.
        """
        theory = self.theory_work
        theory.expected_count = theory.completed_count + call_count
        likelihood = self.likelihood_work
        likelihood.expected_count = likelihood.completed_count + evaluation_count
        self._is_final_stage = is_final_stage

    def begin_stage(self, stage: str) -> None:
        """Set the name of the stage that later lines show."""
        self.stage = stage
        self._log_if_due()

    def record_work(self, counter: WorkCounter, count: int, start_time: float) -> None:
        """Add `count` evaluations to `counter`, which began when the clock read `start_time`."""
        counter.completed_count += count
        counter.elapsed_seconds += clock.get_seconds() - start_time
        self._log_if_due()

    def estimate_remaining_seconds(self) -> float:
        """Return the estimated remaining time of the run, including a sweep's later forecasts."""
        elapsed = clock.get_seconds() - self._plan_time
        overhead_so_far = elapsed - (self._model_seconds - self._model_seconds_at_plan)
        remaining = self.theory_work.remaining_seconds + self.likelihood_work.remaining_seconds
        remaining += FINAL_OVERHEAD_FRACTION * self._expected_overhead
        if not self._is_final_stage:
            early_overhead = (1 - FINAL_OVERHEAD_FRACTION) * self._expected_overhead
            remaining += max(early_overhead - overhead_so_far, 0)
            remaining = max(remaining, OVERRUN_FRACTION * elapsed)
        return remaining + self.remaining_forecast_count * self._seconds_per_later_forecast

    @property
    def _model_seconds(self) -> float:
        return self.theory_work.elapsed_seconds + self.likelihood_work.elapsed_seconds

    def _log_if_due(self) -> None:
        if clock.get_seconds() - self._last_line_time < SECONDS_BETWEEN_LINES:
            return
        self._last_line_time = clock.get_seconds()
        log.info(
            "%s%s: %d theory calls and %d likelihood evaluations so far; about %s to go.",
            self.prefix,
            self.stage,
            self.theory_work.completed_count,
            self.likelihood_work.completed_count,
            _format_remaining_time(self.estimate_remaining_seconds()),
        )


def _format_remaining_time(seconds: float) -> str:
    """Format a duration in minutes, or if it is short, rounded up to a multiple of 5 seconds."""
    if seconds > 90:
        return f"{seconds / 60:.0f} min"
    return f"{5 * (seconds // 5 + 1):.0f} s"
