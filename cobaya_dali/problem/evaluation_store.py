"""The memoized outputs of the slow block, which all stages of a forecast share."""

from collections.abc import Callable, Sequence

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.call_budget import CallBudget

# The slow block's output vector at one point, or the message that explains its failure.
OutputsOrFailure = Array | str


class EvaluationStore:
    """Outputs of the slow block, keyed by the slow parameters so that none is computed twice.

    Parameters
    ----------
    slow_indices : (s,) int array
        The indices of the slow parameters among the n sampled ones.
    compute_outputs : callable
        Maps (k, n) points, which differ in their slow parameters, to k `OutputsOrFailure`.
    budget : CallBudget, optional
        Charged for each new point. By default there is no limit.

    Attributes
    ----------
    output_count : int
        The length m of an output vector, or zero before the first success.
    last_failure : str
        The message of the most recent failure.
    ever_finite_mask : (m,) bool array
        The outputs that have been finite at some point.
    """

    def __init__(
        self,
        slow_indices: Array,
        compute_outputs: Callable[[Array], Sequence[OutputsOrFailure]],
        budget: CallBudget | None = None,
    ) -> None:
        self.slow_indices = slow_indices
        self.budget = CallBudget() if budget is None else budget
        self.output_count = 0
        self.last_failure = ""
        self.ever_finite_mask = np.zeros(0, dtype=bool)
        self._compute_outputs = compute_outputs
        self._evaluations: dict[bytes, OutputsOrFailure] = {}
        self._points: dict[bytes, Array] = {}

    def add_evaluation(self, point: Array, evaluation: OutputsOrFailure) -> None:
        """Store the evaluation at `point`, (n,), without charging the budget.

        The fast parameters of `point` may be NaN.
        """
        key = to_point_key(point[self.slow_indices])
        self._evaluations[key] = evaluation
        self._points[key] = point
        if isinstance(evaluation, str):
            self.last_failure = evaluation
            return
        # Compression changes the length of the vectors, and so invalidates the mask.
        was_finite = self.ever_finite_mask if self.output_count == len(evaluation) else False
        self.output_count = len(evaluation)
        self.ever_finite_mask = np.isfinite(evaluation) | was_finite

    def fetch_evaluations(self, points: Array) -> list[OutputsOrFailure]:
        """Return the evaluations at (k, n) `points`, computing the new ones in one batch."""
        keys = [to_point_key(slow_values) for slow_values in points[:, self.slow_indices]]
        new_points = {
            key: point for key, point in zip(keys, points) if key not in self._evaluations
        }
        self.budget.consume(len(new_points))
        if new_points:
            evaluations = self._compute_outputs(np.array(list(new_points.values())))
            for point, evaluation in zip(new_points.values(), evaluations):
                self.add_evaluation(point, evaluation)
        return [self._evaluations[key] for key in keys]

    def __call__(self, points: Array) -> Array:
        """Return the outputs, (k, n) -> (k, m), with a row of NaN for each failure."""
        evaluations = self.fetch_evaluations(points)
        outputs = np.empty((len(points), self.output_count))
        for row, evaluation in zip(outputs, evaluations):
            row[:] = np.nan if isinstance(evaluation, str) else evaluation
        return outputs

    def get_points(self, *, succeeded: bool = True) -> Array:
        """Return the successful points, or else the failed ones, oldest first: (N, n)."""
        points = [
            self._points[key]
            for key, evaluation in self._evaluations.items()
            if isinstance(evaluation, str) != succeeded
        ]
        parameter_count = len(next(iter(self._points.values())))
        return np.array(points).reshape(len(points), parameter_count)


def to_point_key(values: Array) -> bytes:
    """Return a dictionary key that is equal for equal parameter values."""
    # Adding zero turns -0.0 into 0.0.
    return (values + 0.0).tobytes()
