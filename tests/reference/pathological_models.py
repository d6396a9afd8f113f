"""Calibration models 120 to 159, which are truncated, multimodal or not smooth.

Every ten numbers hold four models with a feasibility boundary, four with several modes in their
nuisance parameters, and two with a non-smooth likelihood. The 120s and 130s use one list of
factories and the 140s and 150s another, so the even and the odd tens differ only in their random
draws. In array shapes, k counts points, n parameters and m observables.
"""

import numpy as np
from cobaya.likelihood import Likelihood
from cobaya.theory import Theory

import cobaya_dali
from tests.reference.model_families import (
    build_b_modes,
    build_chronometers,
    build_growth,
    build_hydrogen_line,
    build_rotation_curve,
    build_supernovae_and_bao,
    build_transit,
    get_label,
)
from tests.reference.random_models import wrap_with_named_arguments

PATHOLOGICAL_NUMBERS = range(120, 160)
# The ln L that many public likelihoods return in place of minus infinity.
PENALTY_LOGLIKE = -1e30
# The range of the posterior mass that a boundary removes, if it avoids the best fit.
MIN_TRUNCATED_FRACTION = 0.07
MAX_TRUNCATED_FRACTION = 0.4
# The importance draws that position a boundary. They fix the removed mass to a few percent.
BOUNDARY_DRAW_COUNT = 20_000
# The finite-difference step of the Jacobian, as a fraction of the prior width.
DERIVATIVE_STEP = 1e-6
# The start is this fraction of the way from the fiducial to a prior draw, so in the same mode.
START_OFFSET = 0.01
# The phase of the numerical noise across the prior, in radians. No stencil resolves it.
NOISE_FREQUENCY = 1e7


class PathologicalModel:
    """A model family, split into a theory (`compute_curve`) and a likelihood of its residuals.

    Parameters
    ----------
    build_family, size
        One of the functions in `model_families`, and its `size` argument.
    interface : str
        How the model is passed to the package. 'function' is a function of observables and 'logp'
        a likelihood function. 'theory+logp' is a Theory with a likelihood class, and
        'theory+residuals' adds the `whitened_residuals` hook to that class.
    """

    def __init__(self, number, kind, build_family, size, interface):
        self.number = number
        self.family = f"{kind} {get_label(build_family)}"
        self.interface = interface
        self.rng = np.random.default_rng(number)
        self.function, errors, parameters = build_family(self.rng, size)
        self.theory_names = list(parameters)
        self.set_parameters(parameters)
        self.data = self.compute_smooth_curve(self.fiducial[None])[0]
        self.errors = np.broadcast_to(errors, self.data.shape)

    def set_parameters(self, parameters):
        """Store {name: (fiducial, lower, upper)}, and draw a start near the fiducial."""
        self.parameters = parameters
        self.names = list(parameters)
        table = np.array(list(parameters.values()), dtype=float)
        self.fiducial = table[:, 0]
        self.bounds = table[:, 1:]
        offset = self.rng.uniform(*self.bounds.T) - self.fiducial
        self.start = self.fiducial + START_OFFSET * offset

    def compute_smooth_curve(self, points):
        """Return the family's unmodified prediction, (k, m), at values of the theory parameters."""
        return self.function(**dict(zip(self.theory_names, points.T[:, :, None])))

    def compute_jacobian(self):
        """Return the fiducial derivatives of that prediction in units of the errors, (n, m)."""
        steps = DERIVATIVE_STEP * np.ptp(self.bounds, axis=1)
        differences = self.compute_smooth_curve(self.fiducial + np.diag(steps)) - self.data
        return differences / steps[:, None] / self.errors

    def compute_curve(self, points):
        """Return the theory's product, (k, m), at values of its parameters."""
        return self.compute_smooth_curve(points)

    def compute_residuals(self, curve, nuisance):
        """Return whitened residuals, (k, m), from that product and the nuisance parameters."""
        return (curve - self.data) / self.errors

    def compute_residual_loglike(self, residuals):
        """Return ln L, (k,), from whitened residuals, (k, m)."""
        return -(residuals**2).sum(axis=1) / 2

    @np.errstate(all="ignore")
    def compute_loglike(self, points):
        """Return ln L, (k,), at `points`, (k, n). It is minus infinity wherever the model fails."""
        theory_points, nuisance = np.hsplit(points, [len(self.theory_names)])
        residuals = self.compute_residuals(self.compute_curve(theory_points), nuisance)
        loglike = self.compute_residual_loglike(residuals)
        return np.where(np.isnan(loglike), -np.inf, loglike)

    def compute_user_curve(self, point):
        """Return the theory's product, (m,), at one point, failing as a user's code would."""
        return self.compute_curve(point[None])[0]

    def compute_user_logp(self, point):
        """Return ln L at one point, (n,), failing as a user's code would."""
        return self.compute_loglike(point[None])[0]

    def build_info(self):
        """Return the Cobaya input, for any interface but 'function'."""
        params = {
            name: {"prior": prior, "ref": start}
            for name, prior, start in zip(self.names, self.bounds.tolist(), self.start.tolist())
        }
        if self.interface == "logp":
            likelihood = wrap_with_named_arguments(self.compute_user_logp, self.names)
            return {"likelihood": {"data": likelihood}, "params": params}
        theory, likelihood = _build_component_classes(self)
        return {"theory": {"curve": theory}, "likelihood": {"data": likelihood}, "params": params}

    def run_forecast(self, **settings):
        """Run `cobaya_dali.forecast` on the model through its interface."""
        if self.interface != "function":
            return cobaya_dali.forecast(self.build_info(), **settings)
        return cobaya_dali.forecast(
            wrap_with_named_arguments(self.compute_user_curve, self.names),
            dict(zip(self.names, self.start.tolist())),
            errors=self.errors,
            data=self.data,
            priors=dict(zip(self.names, self.bounds.tolist())),
            **settings,
        )


def _build_component_classes(model):
    """Return a Theory class and a Likelihood class for `model`."""
    nuisance_names = model.names[len(model.theory_names) :]

    class Curve(Theory):
        params = dict.fromkeys(model.theory_names)

        def calculate(self, state, want_derived=True, **params):
            point = np.array([params[name] for name in model.theory_names])
            state["curve"] = model.compute_user_curve(point)

        def get_curve(self):
            return self.current_state["curve"]

    class Data(Likelihood):
        params = dict.fromkeys(nuisance_names)

        def get_requirements(self):
            return {"curve": None}

        def compute_residuals(self, **params):
            nuisance = np.array([[params[name] for name in nuisance_names]])
            return model.compute_residuals(self.provider.get_curve()[None], nuisance)[0]

        def logp(self, **params):
            return model.compute_residual_loglike(self.compute_residuals(**params)[None])[0]

    if model.interface == "theory+residuals":
        Data.whitened_residuals = Data.compute_residuals
    return Curve, Data


class TruncatedModel(PathologicalModel):
    """A model with noiseless data that fails where u - curvature v^2 exceeds a threshold.

    Here u and v are random orthogonal directions, in units of the Fisher errors about the fiducial.
    `failure` is 'nan', 'exception', '-inf' or 'penalty'. If `at_best_fit`, the boundary passes
    through the fiducial, so that the best fit lies on it.
    """

    def __init__(
        self, number, failure, build_family, size, interface, *, curvature=0.0, at_best_fit=False
    ):
        super().__init__(number, f"boundary ({failure})", build_family, size, interface)
        self.failure = failure
        self.curvature = curvature
        self.threshold = np.inf
        jacobian = self.compute_jacobian()
        # A flat prior of width w has the variance w^2 / 12.
        fisher = jacobian @ jacobian.T + np.diag(12 / np.ptp(self.bounds, axis=1) ** 2)
        cholesky_factor = np.linalg.cholesky(fisher)
        directions = np.linalg.qr(self.rng.normal(size=(len(self.names), 2)))[0]
        self.axes = cholesky_factor @ directions
        draws = self.draw_untruncated_posterior(cholesky_factor)
        constraint_values = self.compute_constraint(draws)
        positive_fraction = np.mean(constraint_values > 0)
        if at_best_fit:
            self.threshold = 0.0
            if positive_fraction > 0.5:
                self.axes = -self.axes
        else:
            # The threshold stays above zero, which keeps the best fit feasible.
            max_fraction = min(MAX_TRUNCATED_FRACTION, 0.9 * positive_fraction)
            truncated_fraction = self.rng.uniform(MIN_TRUNCATED_FRACTION, max_fraction)
            self.threshold = np.quantile(constraint_values, 1 - truncated_fraction)
        self.start = draws[self.compute_constraint(draws) < self.threshold][0]

    def draw_untruncated_posterior(self, cholesky_factor):
        """Resample the posterior from a Gaussian twice as wide as the Fisher one.

        `cholesky_factor`, (n, n), is that of the Fisher matrix.
        """
        whitened = self.rng.normal(size=(BOUNDARY_DRAW_COUNT, len(cholesky_factor)))
        points = self.fiducial + 2 * whitened @ np.linalg.inv(cholesky_factor)
        is_inside = ((points > self.bounds[:, 0]) & (points < self.bounds[:, 1])).all(axis=1)
        points = points[is_inside]
        weights = np.exp(self.compute_loglike(points) + (whitened[is_inside] ** 2).sum(axis=1) / 2)
        return self.rng.choice(points, BOUNDARY_DRAW_COUNT, p=weights / weights.sum())

    def compute_constraint(self, points):
        """Return u - curvature v^2 at `points`, (..., n)."""
        u, v = ((points - self.fiducial) @ self.axes).T
        return u - self.curvature * v**2

    def compute_curve(self, points):
        is_infeasible = self.compute_constraint(points) > self.threshold
        return np.where(is_infeasible[:, None], np.nan, self.compute_smooth_curve(points))

    def compute_user_curve(self, point):
        if self.failure == "exception" and self.compute_constraint(point) > self.threshold:
            raise ValueError("The solver did not converge.")
        return super().compute_user_curve(point)

    def compute_user_logp(self, point):
        if self.failure == "penalty" and self.compute_constraint(point) > self.threshold:
            return PENALTY_LOGLIKE
        return super().compute_user_logp(point)


def build_square(rng, observable_count):
    """Return a contaminant that is quadratic in its amplitude, and its parameters."""
    x = np.linspace(0, 1, observable_count)
    template = np.cos(3 * np.pi * x) * np.sqrt(2 / observable_count)

    def compute_contaminant(amplitude):
        return amplitude**2 * template

    return compute_contaminant, {"amplitude": (rng.uniform(2.2, 4), -6, 6)}


def build_product(rng, observable_count):
    """Return an auto and a cross term of two amplitudes, whose signs may be flipped together."""
    x = np.linspace(0, 1, observable_count)
    templates = np.cos(np.pi * np.outer([3, 4], x)) * np.sqrt(2 / observable_count)

    def compute_contaminant(first, second):
        return first**2 * templates[0] + first * second * templates[1]

    parameters = {"first": (rng.uniform(2.5, 4), -6, 6), "second": (rng.uniform(-3, 3), -6, 6)}
    return compute_contaminant, parameters


def build_swap(rng, observable_count):
    """Return two spectral lines of equal height, whose positions may be exchanged."""
    x = np.linspace(0, 1, observable_count)

    def compute_contaminant(first, second, height):
        return height * sum(np.exp(-(((x - center) / 0.07) ** 2) / 2) for center in (first, second))

    parameters = {
        "first": (rng.uniform(0.15, 0.35), 0, 1),
        "second": (rng.uniform(0.6, 0.85), 0, 1),
        "height": (rng.uniform(5, 9), 0, 15),
    }
    return compute_contaminant, parameters


def build_alias(rng, observable_count):
    """Return an evenly sampled sinusoid, whose frequencies f, 1 - f and 1 + f are aliases."""

    def compute_contaminant(frequency, ripple):
        return ripple * np.cos(2 * np.pi * frequency * np.arange(observable_count))

    parameters = {
        "frequency": (rng.uniform(0.2, 0.4), 0, 1.5),
        "ripple": (rng.uniform(3, 5), 0, 10),
    }
    return compute_contaminant, parameters


class MultimodalModel(PathologicalModel):
    """A model with noiseless data and a contaminant, in units of the errors, with several modes.

    The first nuisance parameter also shifts the data along the derivative by the first theory
    parameter. The modes thus differ in the theory parameters, and somewhat in their mass.
    """

    def __init__(self, number, build_contaminant, build_family, size, interface):
        kind = f"multimodal ({get_label(build_contaminant)})"
        super().__init__(number, kind, build_family, size, interface)
        self.compute_contaminant, nuisance_parameters = build_contaminant(self.rng, len(self.data))
        self.pivot, lower, upper = next(iter(nuisance_parameters.values()))
        slope = self.compute_jacobian()[0]
        self.leakage = self.rng.uniform(0, 4) / (upper - lower) * slope / np.linalg.norm(slope)
        nuisance_fiducial = [fiducial for fiducial, _, _ in nuisance_parameters.values()]
        self.data = self.data + self.errors * self.compute_contaminant(*nuisance_fiducial)
        self.set_parameters(self.parameters | nuisance_parameters)

    def compute_residuals(self, curve, nuisance):
        contaminant = self.compute_contaminant(*nuisance.T[:, :, None])
        leakage = (nuisance[:, :1] - self.pivot) * self.leakage
        return super().compute_residuals(curve, nuisance) + contaminant + leakage


class QuantizedModel(PathologicalModel):
    """Noisy data with a skewed ln L that is constant within bins, as in Planck's low-l EE table."""

    def __init__(self, number, build_family, size, interface):
        super().__init__(number, "quantized", build_family, size, interface)
        self.data = self.rng.normal(self.data, self.errors)
        self.bin_width = self.rng.uniform(0.02, 0.25)
        self.skew = self.rng.uniform(0.1, 0.3)

    def compute_residual_loglike(self, residuals):
        binned = self.skew * self.bin_width * np.floor(residuals / self.bin_width)
        return -(np.expm1(-binned) + binned).sum(axis=1) / self.skew**2


class NoisyTheoryModel(PathologicalModel):
    """Noisy data and a theory with deterministic numerical noise of 0.5% to 5% of the errors."""

    def __init__(self, number, build_family, size, interface):
        super().__init__(number, "noisy theory", build_family, size, interface)
        self.data = self.rng.normal(self.data, self.errors)
        self.noise_amplitude = self.rng.uniform(0.005, 0.05) * self.errors
        directions = self.rng.normal(size=(len(self.names), len(self.data)))
        self.wave_vectors = NOISE_FREQUENCY * directions / np.ptp(self.bounds, axis=1)[:, None]

    def compute_curve(self, points):
        noise = self.noise_amplitude * np.sin(points @ self.wave_vectors)
        return self.compute_smooth_curve(points) + noise


# Functions of the model number: ten for the 120s and 130s, then ten for the 140s and 150s.
MODEL_FACTORIES = (
    lambda n: TruncatedModel(n, "nan", build_chronometers, 0, "function"),
    lambda n: TruncatedModel(
        n, "exception", build_supernovae_and_bao, 0, "function", curvature=0.4
    ),
    lambda n: TruncatedModel(n, "-inf", build_transit, 0, "logp", at_best_fit=True),
    lambda n: TruncatedModel(n, "penalty", build_rotation_curve, 0, "logp", curvature=-0.2),
    lambda n: MultimodalModel(n, build_square, build_growth, 0, "theory+residuals"),
    lambda n: MultimodalModel(n, build_product, build_chronometers, 0, "theory+logp"),
    lambda n: MultimodalModel(n, build_swap, build_rotation_curve, 0, "theory+residuals"),
    lambda n: MultimodalModel(n, build_alias, build_chronometers, 0, "theory+logp"),
    lambda n: QuantizedModel(n, build_growth, 0, "theory+logp"),
    lambda n: NoisyTheoryModel(n, build_chronometers, 1, "theory+logp"),
    lambda n: TruncatedModel(
        n, "nan", build_growth, 0, "theory+residuals", curvature=0.3, at_best_fit=True
    ),
    lambda n: TruncatedModel(n, "exception", build_chronometers, 1, "theory+logp"),
    lambda n: TruncatedModel(n, "-inf", build_hydrogen_line, 0, "logp", curvature=0.3),
    lambda n: TruncatedModel(n, "penalty", build_supernovae_and_bao, 1, "logp"),
    lambda n: MultimodalModel(n, build_square, build_chronometers, 1, "theory+logp"),
    lambda n: MultimodalModel(n, build_product, build_b_modes, 0, "theory+residuals"),
    lambda n: MultimodalModel(n, build_swap, build_chronometers, 0, "theory+logp"),
    lambda n: MultimodalModel(n, build_alias, build_rotation_curve, 0, "theory+residuals"),
    lambda n: QuantizedModel(n, build_b_modes, 0, "theory+logp"),
    lambda n: NoisyTheoryModel(n, build_rotation_curve, 1, "theory+residuals"),
)


def build_pathological_model(number):
    """Return the model of a `number` in `PATHOLOGICAL_NUMBERS`."""
    tens, units = divmod(PATHOLOGICAL_NUMBERS.index(number), 10)
    return MODEL_FACTORIES[10 * (tens // 2) + units](number)
