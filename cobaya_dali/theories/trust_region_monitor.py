"""A run-time check that the trust region of a saved emulator does not truncate the posterior."""

import logging
from typing import Any

import numpy as np

from cobaya_dali.errors import ForecastError
from cobaya_dali.io.formats.emulator_file import StoredEmulator
from cobaya_dali.numerics.arrays import Array, describe_point
from cobaya_dali.surrogates.feasibility import compute_feasibility_margin

# The boundary truncates the posterior if ln P there is within this of the highest value seen.
# It is 3^2 / 2, which is 3 sigma for a Gaussian.
TRUNCATION_DELTA_LOGPOST = 4.5
# An increase of the highest ln P by more than this shows that a chain is still burning in.
BURN_IN_DELTA_LOGPOST = 2.0
# This many truncations, with no such increase between them, stop a run.
MAX_TRUNCATIONS = 10
# This many are an error at the end of a run.
MAX_FINAL_TRUNCATIONS = 3
# Bisection locates the boundary to this many sigma, however distant the rejected point is.
BOUNDARY_TOLERANCE = 0.02
# The reference point is moved if its RMS offset from the posterior exceeds this many sigma.
MAX_REFERENCE_OFFSET = 1.5


class TrustRegionMonitor:
    """Raises if the posterior is not negligible at the boundary of the emulator's trust region.

    The emulator rejects points outside that region, which is valid only if it is negligible.
    Construction moves a distant `ref` into the region.

    Attributes
    ----------
    is_evaluating : bool
        Whether the monitor itself, and not a sampler, is evaluating the model.
    """

    def __init__(self, stored: StoredEmulator, provider: Any, log: logging.Logger) -> None:
        self.is_evaluating = False
        self._stored = stored
        self._provider = provider
        self._log = log
        self._sampled_names = list(provider.model.parameterization.sampled_params())
        # The highest ln P seen anywhere, and that seen away from the boundary.
        self._max_logpost = -np.inf
        self._max_interior_logpost = -np.inf
        self._last_accepted_point: Array | None = None
        self._truncation_count = 0
        self._truncation_location = ""
        self._has_warned = False
        self._move_reference_inside()

    def record_accepted_point(self) -> None:
        """Record that the point under evaluation is inside the trust region."""
        self._last_accepted_point = self._get_current_point()

    def record_rejected_point(self, emulator_point: Array) -> None:
        """Record that the point under evaluation is outside, and check for truncation.

        `emulator_point`, (s,), holds its values of the emulator's parameters.
        """
        if self.is_evaluating or self._is_infeasible(emulator_point):
            return
        location = describe_point(self._stored.parameters, emulator_point)
        current_point = self._get_current_point()
        # Cobaya's post bypasses the model's parameterization, which identifies it here. It
        # misaligns the weights if it must drop a row, so any rejection is an error.
        sampled = self._provider.model.parameterization.sampled_params()
        if not np.array_equal(current_point, [sampled[name] for name in self._sampled_names]):
            raise _create_truncation_error(
                f"The chain has a point outside the emulator's tested region, at {location}"
            )
        if self._last_accepted_point is not None:
            self._check_boundary(self._last_accepted_point, current_point, emulator_point, location)
        elif not self._has_warned:
            self._log.warning(
                "%s is outside the emulator's tested region, so it is rejected.", location
            )
            self._has_warned = True

    def check_finished_run(self) -> None:
        """Raise after a few truncations, or after one if ln P is highest at the boundary."""
        if not self._truncation_count or self._last_accepted_point is None:
            return
        last_logpost = self._compute_logpost(self._last_accepted_point)
        interior_logpost = max(self._max_interior_logpost, last_logpost)
        is_highest_at_boundary = interior_logpost < self._max_logpost - BURN_IN_DELTA_LOGPOST
        self._raise_if_truncated(1 if is_highest_at_boundary else MAX_FINAL_TRUNCATIONS)

    def _move_reference_inside(self) -> None:
        """Replace a distant `ref`, since a chain that starts outside the region cannot enter it."""
        stored = self._stored
        description = stored.description
        prior = self._provider.model.prior
        reference_values = {
            name: reference.median() if hasattr(reference, "median") else reference
            for name, reference in zip(self._sampled_names, prior.ref_pdf)
        }
        varied_names = [name for name in stored.parameters if name in reference_values]
        point = stored.unwrap_point(
            [reference_values.get(name, description["mean"][name]) for name in stored.parameters]
        )
        offset = np.linalg.norm(stored.validated_emulator.emulator.whitening(point[None]))
        if not varied_names or offset <= MAX_REFERENCE_OFFSET * np.sqrt(len(point)):
            return
        bounds = dict(zip(self._sampled_names, prior.bounds()))
        new_references = {}
        for name in varied_names:
            lower, upper = bounds[name]
            mean = description["mean"][name]
            if name in description["periods"] and np.isfinite(lower):
                mean = lower + (mean - lower) % description["periods"][name]
            if lower < mean < upper:
                scale = description["spread"][name] / 2
                new_references[name] = {"dist": "norm", "loc": mean, "scale": scale}
        prior.set_reference(new_references)
        self._log.info(
            "Starting near the forecast's posterior, in place of `ref`, for %s.",
            ", ".join(new_references),
        )

    def _get_current_point(self) -> Array:
        """Return the sampled parameters of the point under evaluation, (n,)."""
        return np.array([self._provider.params[name] for name in self._sampled_names])

    def _is_infeasible(self, emulator_point: Array) -> bool:
        """Return whether the real theory would fail there too, so that nothing is truncated."""
        emulator = self._stored.validated_emulator.emulator
        margins = compute_feasibility_margin(
            emulator.trust_region.feasibility_boundary, emulator.whitening(emulator_point[None])
        )
        return bool(margins[0] < 0)

    def _compute_logpost(self, sampled_point: Array) -> float:
        model = self._provider.model
        self.is_evaluating = True
        try:
            return model.logpost(model.prior.reduce_periodic(sampled_point))
        finally:
            self.is_evaluating = False

    def _check_boundary(
        self, inside: Array, outside: Array, emulator_outside: Array, location: str
    ) -> None:
        """Count a truncation if ln P is high where the segment between two points exits.

        `inside` and `outside`, (n,), are sampled points. `emulator_outside`, (s,), is the latter in
        the emulator's parameters, and `location` describes it.
        """
        boundary_point = self._find_boundary_point(inside, outside, emulator_outside)
        interior_logpost = self._compute_logpost(inside)
        boundary_logpost = self._compute_logpost(boundary_point)
        if boundary_logpost > self._max_logpost - TRUNCATION_DELTA_LOGPOST:
            # A minimizer may have visited only poor points so far, which would make any boundary
            # value look high. So evaluate the forecast's mean too.
            values = dict(zip(self._sampled_names, inside)) | self._stored.description["mean"]
            center = np.array([values[name] for name in self._sampled_names])
            interior_logpost = max(interior_logpost, self._compute_logpost(center))
        if max(interior_logpost, boundary_logpost) > self._max_logpost + BURN_IN_DELTA_LOGPOST:
            self._truncation_count = 0
        self._max_logpost = max(self._max_logpost, interior_logpost, boundary_logpost)
        self._max_interior_logpost = max(self._max_interior_logpost, interior_logpost)
        if boundary_logpost > self._max_logpost - TRUNCATION_DELTA_LOGPOST:
            self._truncation_count += 1
            self._truncation_location = location
            self._raise_if_truncated(MAX_TRUNCATIONS)

    def _find_boundary_point(self, inside: Array, outside: Array, emulator_outside: Array) -> Array:
        """Bisect from `inside` to `outside`, and return the last sampled point that is inside."""
        stored = self._stored
        validated_emulator = stored.validated_emulator
        inside_values = dict(zip(self._sampled_names, inside))
        emulator_inside = stored.unwrap_point(
            [
                inside_values.get(name, value)
                for name, value in zip(stored.parameters, emulator_outside)
            ]
        )
        emulator_step = emulator_outside - emulator_inside
        step = outside - inside
        for index, name in enumerate(stored.parameters):
            # A periodic parameter takes the unwrapped step.
            if name in stored.description["periods"] and name in inside_values:
                step[self._sampled_names.index(name)] = emulator_step[index]
        distance = np.linalg.norm(emulator_step @ validated_emulator.emulator.whitening.matrix)
        fraction = 0.0
        increment = 0.5
        while np.isfinite(distance) and increment * distance > BOUNDARY_TOLERANCE:
            candidate = emulator_inside + (fraction + increment) * emulator_step
            if np.isfinite(validated_emulator.predict_std(candidate)):
                fraction += increment
            increment /= 2
        return inside + fraction * step

    def _raise_if_truncated(self, max_truncations: int) -> None:
        if self._truncation_count >= max_truncations:
            self._truncation_count = 0
            raise _create_truncation_error(
                f"The posterior reaches the boundary of the emulator's tested region, "
                f"near {self._truncation_location}"
            )


def _create_truncation_error(cause: str) -> ForecastError:
    return ForecastError(
        f"{cause}, so the result would be truncated. Run cobaya_dali.Forecast on these likelihoods "
        "and priors with the real theory, which reuses the cached evaluations, and use its "
        "emulator."
    )
