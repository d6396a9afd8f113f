"""The theory emulator: a Gaussian process that predicts the outputs of the slow components."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.linalg import qr

from cobaya_dali.numerics.arrays import (
    Array,
    apply_in_chunks,
    compute_signed_factor,
    compute_squared_norm,
    scale_to_unit_diagonal,
)
from cobaya_dali.numerics.monomials import get_monomial_basis
from cobaya_dali.problem.measurements import Measurement
from cobaya_dali.surrogates.emulator_kernel import (
    EmulatorKernel,
    KrigingSolver,
    compute_linear_features,
)
from cobaya_dali.surrogates.trust_region import TrustRegion, WhiteningTransform

# Empirical: the range of the limit on a validated emulator's predicted error in chi-square.
CHI2_ERROR_LIMIT_RANGE = (1.0, 3.0)


@dataclass(frozen=True)
class _QuadraticForm:
    """The chi-square of `measurement` as a function of an emulator's features x, (f,).

    chi-square = constant + x @ gradient + (x @ factor)^2 @ signs.
    """

    # Forms are cached by id(measurement), so this reference keeps that id from being reused.
    measurement: Measurement
    constant: Array
    gradient: Array
    factor: Array
    signs: Array

    @classmethod
    def from_linear_model(
        cls, measurement: Measurement, base: Array, coefficients: Array
    ) -> _QuadraticForm:
        """Build the form for observables `base + x @ coefficients`, with shapes (m,) and (f, m)."""
        # The kernel coefficients cancel almost completely, so they are orthogonalized first.
        scales = np.maximum(coefficients.max(0), -coefficients.min(0)) + 1e-300
        q, r = qr((coefficients / scales).T, overwrite_a=True, mode="economic")
        directions = q.T
        directions *= scales
        gram = measurement.compute_inner_products(directions)
        factor, signs = compute_signed_factor(gram, 1 / scale_to_unit_diagonal(gram)[1])
        slopes = 2 * measurement.compute_slopes(base, directions)
        return cls(measurement, measurement.chi2(base), slopes @ r, (factor @ r).T, signs)

    def __call__(self, features: Array) -> Array:
        """Return chi-square: (k, f) -> (k,)."""
        return self.constant + features @ self.gradient + (features @ self.factor) ** 2 @ self.signs


@dataclass(frozen=True, eq=False)
class TheoryEmulator:
    """A Gaussian process in s slow parameters, for m outputs known at N training points.

    With f features x, the outputs are `base_outputs + x @ coefficients`, or
    `base_outputs * exp(x @ coefficients)` where `log_mask` is true.

    Attributes
    ----------
    training_points : (N, s) array
        In whitened coordinates.
    noise_variances : (N,) array
        The error variance allowed to the fit at each training point.
    taylor_origin : (s,) array
        The expansion point of the optional Taylor features, whose coefficients are the
        derivatives from a stencil.
    base_outputs, log_mask : (m,) arrays
    coefficients : (f, m) array
        N rows for the kernel, 1 + s for the linear trend, and then any for the Taylor features.
    """

    whitening: WhiteningTransform
    kernel: EmulatorKernel
    training_points: Array
    noise_variances: Array
    taylor_origin: Array
    base_outputs: Array
    coefficients: Array
    log_mask: Array
    trust_region: TrustRegion
    _quadratic_forms: dict[int, _QuadraticForm] = field(
        default_factory=dict, init=False, repr=False
    )

    @classmethod
    def from_taylor_series(
        cls, origin: Array, base_outputs: Array, derivatives: Array, log_mask: Array
    ) -> TheoryEmulator:
        """Build a Taylor series around `origin`, (s,), with an unbounded trust region.

        `derivatives`, (p, m), are the coefficients of the monomial basis of order 1 or 2.
        """
        dimension = len(origin)
        center = np.zeros((1, dimension))
        # First derivatives fill the rows of the linear trend; order 2 uses the Taylor features.
        zero_row_count = 2 if len(derivatives) == dimension else 2 + dimension
        zero_rows = np.zeros((zero_row_count, len(base_outputs)))
        metrics = np.zeros((2, dimension, dimension))
        return cls(
            whitening=WhiteningTransform(origin, np.eye(dimension)),
            kernel=EmulatorKernel(np.eye(dimension), metrics, np.empty(0)),
            training_points=center,
            noise_variances=np.ones(1),
            taylor_origin=origin,
            base_outputs=base_outputs,
            coefficients=np.vstack([zero_rows, derivatives]),
            log_mask=log_mask,
            trust_region=TrustRegion(center, np.inf, np.empty(0)),
        )

    @cached_property
    def solver(self) -> KrigingSolver:
        """The factorized kriging equations of the training points."""
        return KrigingSolver.from_kernel(self.kernel, self.training_points, self.noise_variances)

    def compute_features(self, points: Array) -> Array:
        """Return the kernel, linear and Taylor features of `points`: (k, s) -> (k, f)."""
        whitened = self.whitening(points)
        dimension = len(self.taylor_origin)
        features = [self.kernel(whitened, self.training_points), compute_linear_features(whitened)]
        if len(self.coefficients) > len(self.training_points) + 1 + dimension:
            features.append(get_monomial_basis(dimension, 2)(points - self.taylor_origin))
        return np.hstack(features)

    def compute_outputs(self, features: Array, columns: slice = slice(None)) -> Array:
        """Return the outputs in `columns`, from `features`: (k, f) -> (k, column_count)."""
        outputs = features @ self.coefficients[:, columns]
        base = self.base_outputs[columns]
        log_mask = self.log_mask[columns]
        if log_mask.any():
            with np.errstate(over="ignore", invalid="ignore"):
                np.exp(outputs, out=outputs, where=log_mask)
                outputs *= np.where(log_mask, base, 1.0)
        outputs += np.where(log_mask, 0.0, base)
        return outputs

    def __call__(self, points: Array) -> Array:
        """Predict all outputs: (k, s) -> (k, m)."""
        return self.compute_outputs(self.compute_features(points))

    def compute_chi2(self, features: Array, columns: slice, measurement: Measurement) -> Array:
        """Return the chi-square, (k,), of the emulated observables in `columns`.

        A quadratic measurement with more observables than features is reduced to a cached
        quadratic form in `features`, (k, f).
        """
        coefficients = self.coefficients[:, columns]
        base = self.base_outputs[columns]
        if not measurement.is_quadratic or len(base) <= len(coefficients):
            return measurement.chi2(self.compute_outputs(features, columns))
        key = id(measurement)
        if key not in self._quadratic_forms:
            form = _QuadraticForm.from_linear_model(measurement, base, coefficients)
            self._quadratic_forms[key] = form
        return self._quadratic_forms[key](features)

    def compute_relative_margin(self, points: Array) -> Array:
        """Return `TrustRegion.compute_relative_margin` of unwhitened points: (k, s) -> (k,)."""
        return self.trust_region.compute_relative_margin(self.whitening(points))

    def predict_variance(self, points: Array) -> Array:
        """Return the predictive variance, summed over outputs in noise units: (k, s) -> (k,)."""

        def predict_chunk(whitened: Array) -> Array:
            explained, trend = self._compute_covariance_factors(whitened)
            unexplained = (self.kernel(whitened) - compute_squared_norm(explained)).clip(0)
            return unexplained + compute_squared_norm(trend)

        return apply_in_chunks(predict_chunk, self.whitening(points), 4 * len(self.training_points))

    def predict_covariance(self, points: Array) -> Array:
        """Return the predictive covariance, summed as in `predict_variance`: (k, s) -> (k, k)."""
        whitened = self.whitening(points)
        explained, trend = self._compute_covariance_factors(whitened)
        return self.kernel(whitened, whitened) - explained @ explained.T + trend @ trend.T

    def _compute_covariance_factors(self, whitened: Array) -> tuple[Array, Array]:
        cross_covariance = self.kernel(whitened, self.training_points)
        return self.solver.compute_covariance_factors(whitened, cross_covariance)


@dataclass(frozen=True)
class ValidatedEmulator:
    """An emulator that may be used only where its predicted error in chi-square is small.

    Attributes
    ----------
    error_scale : float
        The error in chi-square per unit of the emulator's predictive standard deviation.
    max_chi2_error : float
        The limit on that error. Zero means that the emulator has not been validated.
    """

    emulator: TheoryEmulator
    error_scale: float
    max_chi2_error: float

    def predict_std(self, point: Array) -> float:
        """Return the predictive standard deviation at `point`, (s,).

        It is infinite outside the trust region, or if the error reaches `max_chi2_error`.
        """
        if self.emulator.compute_relative_margin(point[None])[0] < 0:
            return np.inf
        std = float(np.sqrt(self.emulator.predict_variance(point[None])[0]))
        return std if self.error_scale * std < self.max_chi2_error else np.inf

    @classmethod
    def from_constant(cls, point: Array, outputs: Array) -> ValidatedEmulator:
        """Build an emulator that always predicts `outputs`, (m,), which are exact at `point`, (s,).

        It counts as validated only if it has no parameters.
        """
        derivatives = np.zeros((len(point), len(outputs)))
        log_mask = np.zeros(len(outputs), dtype=bool)
        emulator = TheoryEmulator.from_taylor_series(point, outputs, derivatives, log_mask)
        return cls(emulator, error_scale=0.0, max_chi2_error=0.0 if len(point) else 1.0)

    @classmethod
    def from_samples(
        cls, emulator: TheoryEmulator, error_scale: float, points: Array
    ) -> ValidatedEmulator:
        """Set the limit to twice the largest error at posterior samples `points`, (k, s).

        The limit is clipped to CHI2_ERROR_LIMIT_RANGE.
        """
        chi2_errors = error_scale * np.sqrt(emulator.predict_variance(points))
        max_chi2_error = float(np.clip(2 * chi2_errors.max(), *CHI2_ERROR_LIMIT_RANGE))
        return cls(emulator, error_scale, max_chi2_error)
