"""A run-time check that a saved emulator is accurate enough for the likelihoods that use it."""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.cobaya_interface.model.probe import Probe
from cobaya_dali.errors import ForecastError
from cobaya_dali.io.formats.emulator_file import StoredEmulator
from cobaya_dali.log_filters import suppress_logging
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.surrogates.sensitivity import estimate_sensitivity

# A run is stopped if the emulator's median error shifts the posterior by more than this, in sigma.
MAX_MEDIAN_ERROR = 0.1
# The forecast's own validation covers likelihoods that are up to this factor more sensitive to the
# emulator's errors than the forecast's were.
MAX_VALIDATED_SENSITIVITY_RATIO = 2.0
# Measuring the sensitivity costs 17 likelihood evaluations, so the number of points grows by this
# factor between measurements.
MEASUREMENT_SPACING = 32
# The median is over the latter half of the points, but over at least this many.
MIN_WINDOW_SIZE = 20
# The median is over at most this many points, and is checked at least this often.
MAX_WINDOW_SIZE = 1000


class AccuracyMonitor:
    """Estimates the posterior shift that the emulator's errors cause, and raises if it is large.

    The shift is the likelihoods' sensitivity times the median predictive standard deviation.

    Parameters
    ----------
    theory : Emulator
        The Cobaya component that serves `stored`.
    override_outputs : callable
        Takes outputs, (m,), and returns a context manager in which `theory` provides those.
    """

    def __init__(
        self,
        stored: StoredEmulator,
        theory: Any,
        override_outputs: Callable[[Array], AbstractContextManager[None]],
    ) -> None:
        self._stored = stored
        self._override_outputs = override_outputs
        graph = ComponentGraph(theory.provider.model)
        self._graph = graph
        emulator_names = {name for name, component in graph.by_name.items() if component is theory}
        downstream_names = [
            name for name in graph.by_name if emulator_names & set(graph.include_upstream([name]))
        ]
        # Mock data come from the emulator itself, so they share its errors.
        self._likelihood_names = [
            name
            for name in graph.likelihood_names
            if name in downstream_names and not _is_mock(graph.by_name[name])
        ]
        required_names = [
            name
            for name in graph.include_upstream(self._likelihood_names)
            if name not in emulator_names
        ]
        self._dependent_names = [name for name in required_names if name in downstream_names]
        self._independent_names = [name for name in required_names if name not in downstream_names]
        self._predictive_stds: deque[float] = deque(maxlen=MAX_WINDOW_SIZE)
        self._sensitivity = 0.0
        self._point_count = 0
        # The values of `_point_count` at which the next measurement and the next check are due.
        self._next_measurement = 1
        self._next_check = 1

    def record_point(self, point: Array, predictive_std: float) -> None:
        """Record the emulator's `predictive_std` at the current `point`, (s,), and check if due."""
        if not self._likelihood_names or not len(point):
            return
        self._point_count += 1
        self._predictive_stds.append(predictive_std)
        if self._point_count >= self._next_measurement:
            self._measure_sensitivity(point)
        if self._point_count >= self._next_check:
            self.check_accuracy()
            self._next_check = self._point_count + min(self._point_count, MAX_WINDOW_SIZE)

    def check_accuracy(self) -> None:
        """Raise if the likelihoods are more sensitive than was validated and the error is large."""
        validated_sensitivity = self._stored.description["sensitivity"]
        if self._sensitivity <= MAX_VALIDATED_SENSITIVITY_RATIO * validated_sensitivity:
            return
        window_size = max(self._point_count // 2, MIN_WINDOW_SIZE)
        error = self._sensitivity * np.median(list(self._predictive_stds)[-window_size:])
        if error > MAX_MEDIAN_ERROR:
            raise ForecastError(
                f"The emulator is not accurate enough for these likelihoods: its errors could move "
                f"their posterior by {error:.2g} sigma. Run cobaya_dali.Forecast on them with the "
                "real theory, which reuses the cached evaluations, and use its emulator."
            )

    def _measure_sensitivity(self, point: Array) -> None:
        """Update the sensitivity at the current `point`, (s,), and schedule the next update."""
        inputs = self._graph.provider.params
        emulator = self._stored.validated_emulator.emulator
        compute_chi2 = partial(self._compute_chi2, inputs)
        with suppress_logging(logging.ERROR):
            has_failed = any(
                self._graph.calculate_cached(name, inputs) for name in self._independent_names
            )
            if has_failed:
                sensitivity = np.nan
            else:
                sensitivity = estimate_sensitivity(emulator, point, compute_chi2)
        if np.isnan(sensitivity):
            # A component rejects this point, so retry at a later one.
            self._next_measurement = 2 * self._point_count
        else:
            self._sensitivity = sensitivity
            self._next_check = self._point_count
            self._next_measurement = MEASUREMENT_SPACING * self._point_count

    def _compute_chi2(self, inputs: Mapping[str, Any], outputs: Array) -> Array:
        """Return each likelihood's chi-square, (k, t), for each row of `outputs`, (k, m).

        This bypasses Cobaya's cache. A row for which a component fails is infinite.
        """
        graph = self._graph
        likelihoods = [graph.by_name[name] for name in self._likelihood_names]
        chi2 = np.full((len(outputs), len(likelihoods)), np.inf)
        for index, output_row in enumerate(outputs):
            with self._override_outputs(output_row):
                has_failed = any(
                    graph.calculate(name, inputs, strict=False) for name in self._dependent_names
                )
                if not has_failed:
                    chi2[index] = [-2 * likelihood.current_logp for likelihood in likelihoods]
        return chi2


def _is_mock(likelihood: Any) -> bool:
    return isinstance(likelihood, Probe) and likelihood.fiducial is not None
