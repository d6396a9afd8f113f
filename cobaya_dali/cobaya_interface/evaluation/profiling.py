"""The first stage of the set-up: timing each component of the model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from cobaya_dali.cobaya_interface.evaluation.runtime import ModelRuntime
from cobaya_dali.cobaya_interface.evaluation.timed_evaluation import (
    TimedEvaluation,
    run_timed_evaluation,
)
from cobaya_dali.derivatives.trial_steps import build_trial_points
from cobaya_dali.errors import BudgetError
from cobaya_dali.io.cache.disk_cache import CacheNamespace
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.blas import restore_blas_threads
from cobaya_dali.problem.costs import CHEAP_CALL_SECONDS
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.problem import make_failure_error

# A time within this factor of an earlier run's is replaced by that, so that both runs choose the
# same partition. Empirical.
TIMING_TOLERANCE_FACTOR = 8
# A component that takes this many seconds on its second call is slow, and not just warming up.
# Empirical.
MAX_WARM_UP_SECONDS = 0.05
# The most points at which the model is timed, counting from the first success.
MAX_TIMED_POINTS = 4
# The multiples of its nominal offset at which a new verification point is tried, in order.
VERIFICATION_OFFSET_SCALES = (1, -1 / 16, 1 / 256)


@dataclass(frozen=True)
class StartCandidates:
    """Where a forecast may start.

    Attributes
    ----------
    points : (k, n) array
        Points at which the model may succeed, the preferred one first.
    steps : (n,) array
        The first steps that the forecast will take.
    """

    points: Array
    steps: Array


@dataclass(frozen=True)
class ComponentProfile:
    """The successful timed evaluations of a model, and each component's seconds per point."""

    evaluations: tuple[TimedEvaluation, ...]
    seconds: Mapping[str, float]

    @property
    def first_evaluation(self) -> TimedEvaluation:
        """The evaluation that verifies the disk cache and the provider proxy."""
        return self.evaluations[0]


def profile_components(
    runtime: ModelRuntime,
    candidates: StartCandidates,
    *,
    has_cache: bool,
    latest_namespace: CacheNamespace | None,
) -> ComponentProfile:
    """Time every component at up to MAX_TIMED_POINTS points.

    If `has_cache`, the first point is one that can verify the cache. `latest_namespace` is the
    newest part of the cache for this theory, and supplies that point and an earlier run's times.
    """
    first_points = list(candidates.points)
    if has_cache:
        first_points[:0] = _list_verification_points(runtime.priors, candidates, latest_namespace)
    first_evaluation = _find_first_success(runtime, first_points, candidates.points[0])
    evaluations = [first_evaluation]
    seconds = dict(first_evaluation.seconds)
    previous_seconds = {} if latest_namespace is None else latest_namespace.metadata["seconds"]

    # First calls also pay for imports and compilation, so each time is the minimum of several.
    further_points = _iterate_further_points(runtime, candidates, first_evaluation.point)
    for timed_count, point in zip(range(1, MAX_TIMED_POINTS), further_points):
        new_times = [time for name, time in seconds.items() if name not in previous_seconds]
        if not _is_timing_uncertain(max(new_times, default=0), timed_count):
            break
        if not runtime.budget.allows_profiling:
            break
        evaluation = _fetch_timed_evaluation(runtime, point)
        if not evaluation.failure:
            evaluations.append(evaluation)
        for name, time in evaluation.seconds.items():
            seconds[name] = min(time, seconds.get(name, time))

    for name in runtime.components.by_name:
        time = seconds.setdefault(name, 0.0)
        if name in previous_seconds and _is_similar_time(time, previous_seconds[name]):
            seconds[name] = previous_seconds[name]
    return ComponentProfile(tuple(evaluations), seconds)


def _is_timing_uncertain(longest_seconds: float, timed_count: int) -> bool:
    """Return whether the slowest component may still be warming up after `timed_count` calls."""
    if timed_count == 1:
        return longest_seconds > CHEAP_CALL_SECONDS / 4
    return CHEAP_CALL_SECONDS < longest_seconds < MAX_WARM_UP_SECONDS


def _is_similar_time(seconds: float, previous_seconds: float) -> bool:
    """Return True unless a component is now far quicker, or far slower and beyond any warm-up."""
    lower = previous_seconds / TIMING_TOLERANCE_FACTOR
    upper = max(TIMING_TOLERANCE_FACTOR * previous_seconds, MAX_WARM_UP_SECONDS)
    return lower < seconds < upper


def _fetch_timed_evaluation(runtime: ModelRuntime, point: Array) -> TimedEvaluation:
    """Return the timed evaluation at `point`, (n,), running it unless this job already has."""
    evaluations = runtime.history.timed_evaluations
    key = point.tobytes()
    if key not in evaluations:
        budget = runtime.budget
        if not budget.allows_profiling:
            raise BudgetError(
                f"The model failed at every point that max_calls = {budget.max_calls:.0f} allows."
            )
        with restore_blas_threads():
            evaluations[key] = run_timed_evaluation(runtime.components, runtime.accessors, point)
        budget.profiling_count += 1
    return evaluations[key]


def _find_first_success(
    runtime: ModelRuntime, points: list[Array], preferred_start: Array
) -> TimedEvaluation:
    """Return the first successful evaluation, or raise the failure at `preferred_start`."""
    for point in points:
        evaluation = _fetch_timed_evaluation(runtime, point)
        if not evaluation.failure:
            return evaluation
    failure = _fetch_timed_evaluation(runtime, preferred_start).failure
    raise make_failure_error(failure, runtime.priors.names, preferred_start)


def _list_verification_points(
    priors: Priors, candidates: StartCandidates, namespace: CacheNamespace | None
) -> list[Array]:
    """Return points that can verify the cache: that of `namespace` first, and then new ones.

    A new point is offset from the start in every parameter, since a change to a theory may have no
    effect at the start itself.
    """
    start = candidates.points[0]
    points = []
    if namespace is not None:
        stored_values = namespace.metadata["witness"]
        values = [stored_values.get(name, value) for name, value in zip(priors.names, start)]
        points.append(np.array(values))
    inward_steps = np.diag(build_trial_points(priors, start, candidates.steps)[1:] - start)
    # Irregular fractions of a step, between 0.3 and 0.7.
    fractions = 0.3 + 0.4 * (np.sqrt(np.arange(2, len(inward_steps) + 2) + 0.1) % 1)
    for scale in VERIFICATION_OFFSET_SCALES:
        point = start + scale * fractions * inward_steps
        if priors.is_within_bounds(point[None])[0]:
            points.append(point)
    return points


def _iterate_further_points(
    runtime: ModelRuntime, candidates: StartCandidates, first_point: Array
) -> Iterator[Array]:
    """Yield more points to time: the start and its neighbors, which the forecast needs anyway."""
    priors = runtime.priors
    components = runtime.components
    center = first_point
    if not any(np.array_equal(center, start) for start in candidates.points):
        center = candidates.points[0]
        yield center
    varied_names = components.get_sampled_parameters(components.theory_names) or priors.names
    neighbors = build_trial_points(priors, center, candidates.steps)[1:]
    forward_points = neighbors[np.isin(priors.names, varied_names)]
    backward_points = 2 * center - forward_points
    yield from forward_points
    yield from backward_points[priors.is_within_bounds(backward_points)]
