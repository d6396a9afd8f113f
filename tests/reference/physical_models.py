"""The numbered calibration models. A model's number selects its family, size and precision."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import cobaya_dali
from tests.reference.model_families import FAMILIES, get_label
from tests.reference.pathological_models import PATHOLOGICAL_NUMBERS, build_pathological_model
from tests.reference.random_models import wrap_with_named_arguments

# The probability that a model with Gaussian errors has noisy data.
NOISY_DATA_PROBABILITY = 0.35
# With noisy data, the start is this fraction of the way from the fiducial to a prior draw.
START_OFFSET = 0.02


@dataclass
class PhysicalModel:
    """A model of n parameters with Gaussian data, or with Poisson counts if `errors` is None.

    `bounds`, (n, 2), is the flat prior. If `is_mock`, `data` is the prediction at `fiducial`, and
    otherwise it has noise. A forecast starts from `start`, (n,).
    """

    number: int
    family: str
    function: Callable
    errors: np.ndarray | float | None
    names: list[str]
    fiducial: np.ndarray
    bounds: np.ndarray
    data: np.ndarray | None = None
    is_mock: bool = True
    start: np.ndarray | None = None

    def predict(self, points):
        """Return the observables, (k, m), at `points`, (k, n)."""
        return self.function(**dict(zip(self.names, points.T[:, :, None])))

    @np.errstate(all="ignore")
    def compute_loglike(self, points):
        """Return ln L, (k,), at `points`, (k, n). It is minus infinity for a NaN prediction."""
        mean = self.predict(points)
        if self.errors is None:
            log_ratio = np.log(mean / np.maximum(self.data, 1e-300))
            loglike = (self.data * log_ratio - mean + self.data).sum(axis=1)
        else:
            loglike = -(((mean - self.data) / self.errors) ** 2).sum(axis=1) / 2
        return np.where(np.isnan(loglike), -np.inf, loglike)

    def run_forecast(self, **settings):
        """Run a forecast on a likelihood function for counts, or else on the observables."""
        start = dict(zip(self.names, self.start.tolist()))
        priors = dict(zip(self.names, self.bounds.tolist()))
        if self.errors is None:
            likelihood = wrap_with_named_arguments(
                lambda x: self.compute_loglike(x[None])[0], self.names
            )
            params = {name: {"prior": priors[name], "ref": start[name]} for name in self.names}
            info = {"likelihood": {"counts": likelihood}, "params": params}
            return cobaya_dali.forecast(info, **settings)
        function = wrap_with_named_arguments(lambda x: self.predict(x[None])[0], self.names)
        data = None if self.is_mock else self.data
        return cobaya_dali.forecast(
            function, start, errors=self.errors, data=data, priors=priors, **settings
        )


def build_physical_model(number):
    """Return the model seeded by `number`.

    Outside `PATHOLOGICAL_NUMBERS`, each family appears once in every ten consecutive numbers.
    """
    if number in PATHOLOGICAL_NUMBERS:
        return build_pathological_model(number)
    rng = np.random.default_rng(number)
    build_family = FAMILIES[number % 10]
    function, errors, parameters = build_family(rng, number // 20)
    fiducial, lower, upper = np.array(list(parameters.values()), dtype=float).T
    bounds = np.transpose([lower, upper])
    model = PhysicalModel(
        number, get_label(build_family), function, errors, list(parameters), fiducial, bounds
    )
    model.data = model.predict(fiducial[None])[0]
    model.start = fiducial
    if errors is None or rng.random() < NOISY_DATA_PROBABILITY:
        noisy_data = rng.poisson(model.data) if errors is None else rng.normal(model.data, errors)
        model.data = noisy_data.astype(float)
        model.is_mock = False
        model.start = fiducial + START_OFFSET * (rng.uniform(lower, upper) - fiducial)
    return model
