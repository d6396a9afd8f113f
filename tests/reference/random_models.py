"""Seeded random non-linear models, with unit errors and the fiducial at zero."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import cobaya_dali

# Element-wise response functions by kind. Each has value 0 and slope 1 at 0.
RESPONSES = {
    "super-linear": [np.expm1, lambda z: z + z * z / 2],
    "sub-linear": [
        lambda z: 2 * (np.log(2) - np.logaddexp(0, -z)),
        lambda z: np.sqrt(2) * (np.arcsinh(z + 1) - np.arcsinh(1)),
    ],
    "saturating": [np.tanh, lambda z: (np.tanh(z + 0.5) - np.tanh(0.5)) * np.cosh(0.5) ** 2],
    "odd": [lambda z: z + z**3, np.arcsinh],
}
# The linear combinations of the parameters that the response function is applied to.
STRUCTURES = ("per observable", "per parameter", "hidden", "coupled")


@dataclass
class RandomModel:
    """The observables mixing @ response(inner @ x) of n parameters x.

    If `structure` is "coupled", each response is also multiplied by 1 + tanh(coupling @ x).
    `covariance`, (n, n), is the inverse Fisher matrix, and `bounds`, (2, n), is the flat prior.
    """

    seed: int
    kind: str
    structure: str
    response: Callable
    inner: np.ndarray
    coupling: np.ndarray
    mixing: np.ndarray
    covariance: np.ndarray
    bounds: np.ndarray

    @property
    def names(self):
        return [f"p{index}" for index in range(len(self.covariance))]

    def __call__(self, points):
        """Return the observables, (..., m), at `points`, (..., n)."""
        responses = self.response(points @ self.inner.T)
        if self.structure == "coupled":
            responses = responses * (1 + np.tanh(points @ self.coupling.T))
        return responses @ self.mixing.T

    def compute_chi2(self, points):
        """Return chi-square, (k,), at `points`, (k, n). It is infinite outside the prior."""
        is_inside = ((points >= self.bounds[0]) & (points <= self.bounds[1])).all(axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.where(is_inside, (self(points) ** 2).sum(axis=1), np.inf)

    def run_forecast(self, **settings):
        """Run `cobaya_dali.forecast` on the model with these `settings`."""
        fiducial = dict.fromkeys(self.names, 0.0)
        priors = dict(zip(self.names, self.bounds.T))
        function = wrap_with_named_arguments(self, self.names)
        return cobaya_dali.forecast(function, fiducial, errors=1, priors=priors, **settings)


def wrap_with_named_arguments(function, names):
    """Convert a `function` of one vector to a function with one argument for each of `names`."""
    arguments = ", ".join(names)
    return eval(f"lambda {arguments}: f(array([{arguments}]))", {"f": function, "array": np.array})


def build_random_model(seed, n=None, observables=None, strength=None, bounded=None):
    """Return the model of one `seed`. Any argument that is None is drawn at random.

    Parameters
    ----------
    n, observables : int
        The numbers of parameters and of observables.
    strength : float
        The largest standard deviation of a response's argument under the Fisher posterior.
    bounded : bool
        Whether one lower prior bound is within 3.5 sigma of the fiducial.
    """
    rng = np.random.default_rng(seed)
    n = n or int(rng.integers(2, 11))
    observable_count = observables or int(rng.integers(n + 2, 4 * n + 6))
    kind = list(RESPONSES)[seed % 4]
    structure = STRUCTURES[seed // 4 % 4]
    strength = strength or np.exp(rng.uniform(np.log(0.015), np.log(0.6)))

    # The Jacobian's singular values span a factor of 2 to 100.
    singular_values = np.geomspace(1, np.exp(-rng.uniform(np.log(2), np.log(100))), n)
    left_vectors = np.linalg.qr(rng.normal(size=(observable_count, n)))[0]
    right_vectors = np.linalg.qr(rng.normal(size=(n, n)))[0]
    jacobian = left_vectors * singular_values @ right_vectors * np.exp(rng.uniform(-2, 2, n))
    covariance = np.linalg.inv(jacobian.T @ jacobian)
    sigma = np.sqrt(np.diag(covariance))

    def scale_to_strength(directions):
        std = np.sqrt(np.einsum("ia,ab,ib->i", directions, covariance, directions))
        target_std = strength * rng.uniform(0.3, 1, len(directions))
        return directions * (target_std / std)[:, None]

    if structure in ("per observable", "coupled"):
        inner = scale_to_strength(jacobian)
        mixing = np.diag(np.linalg.norm(jacobian, axis=1) / np.linalg.norm(inner, axis=1))
    else:
        directions = np.eye(n) if structure == "per parameter" else rng.normal(size=(n, n)) / sigma
        inner = scale_to_strength(directions)
        mixing = jacobian @ np.linalg.inv(inner)
    coupling = scale_to_strength(rng.normal(size=(len(inner), n)) / sigma) / 2

    bounds = np.outer([-1, 1], sigma * rng.uniform(8, 15))
    if bounded is None:
        bounded = rng.random() < 0.3
    if bounded:
        bounded_index = rng.integers(n)
        bounds[0, bounded_index] = -rng.uniform(0.5, 3.5) * sigma[bounded_index]
    response = RESPONSES[kind][rng.integers(2)]
    return RandomModel(seed, kind, structure, response, inner, coupling, mixing, covariance, bounds)
