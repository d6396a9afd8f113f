"""A `Problem` made from a NumPy function, so that a test can call the core without Cobaya."""

import math

import numpy as np
from scipy import stats

from cobaya_dali.numerics.progress import ProgressReporter
from cobaya_dali.problem.call_budget import CallBudget
from cobaya_dali.problem.costs import EvaluationCosts
from cobaya_dali.problem.evaluation_store import EvaluationStore
from cobaya_dali.problem.measurements import Gaussian, LogpOnly
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.problem import LikelihoodTerm, Problem


class ResidualLikelihood:
    """The `LikelihoodEvaluator` of chi-square = |r|^2, where the theory's outputs are r."""

    def __init__(self, theory, size, *, has_residuals, is_vectorized):
        measurement = Gaussian(np.zeros(size), 1) if has_residuals else LogpOnly()
        self.terms = [LikelihoodTerm("data", slice(0, size if has_residuals else 1), measurement)]
        self.derived_names = []
        self.last_failure = ""
        self.is_vectorized = is_vectorized
        self.direct_call_count = 0
        self._theory = theory
        self._size = size

    def compute_observables(self, points, source, selected_terms=None):
        if source is None:
            self.direct_call_count += len(points)
            residuals = np.reshape([self._theory(*point) for point in points], (-1, self._size))
        else:
            residuals = source if isinstance(source, np.ndarray) else source(points)
        if self.terms[0].is_logp_only:
            return (residuals**2).sum(axis=1, keepdims=True)
        return residuals

    def compute_observables_and_chi2(self, points, source):
        observables = self.compute_observables(points, source)
        return observables, self.terms[0].measurement.chi2(observables)[:, None]

    def compute_chi2_and_derived(self, points, source):
        return self.compute_observables_and_chi2(points, source)[1]

    def predict_slow_derived(self, points, emulator):
        return np.full((len(points), 1), np.nan)


def build_array_problem(
    theory,
    bounds,
    *,
    slow_seconds=0.0,
    fast_seconds=0.0,
    max_calls=math.inf,
    has_residuals=True,
    is_vectorized=False,
):
    """Return the posterior exp(-|theory|^2 / 2) under uniform priors. Every parameter is slow.

    `theory` takes one number for each (lower, upper) pair in `bounds`, and returns a vector, with
    NaN for a failure. The seconds are the declared costs of the theory and of the likelihood.
    """
    distributions = {
        f"x{index}": stats.uniform(lower, upper - lower)
        for index, (lower, upper) in enumerate(bounds)
    }
    size = len(theory(*np.zeros(len(bounds))))

    def compute_outputs(points):
        outputs = [np.asarray(theory(*point), dtype=float) for point in points]
        return [row if np.isfinite(row).all() else "the theory failed" for row in outputs]

    store = EvaluationStore(np.arange(len(bounds)), compute_outputs, CallBudget(max_calls))
    return Problem(
        priors=Priors(distributions),
        store=store,
        likelihoods=ResidualLikelihood(
            theory, size, has_residuals=has_residuals, is_vectorized=is_vectorized
        ),
        source=store,
        trial_steps=np.full(len(bounds), 1e-3),
        product_mask=np.ones(size, dtype=bool),
        log_eligible_mask=np.zeros(size, dtype=bool),
        compute_derived=lambda points, scores: {},
        joint_priors={},
        progress=ProgressReporter(),
        costs=EvaluationCosts(slow_seconds, fast_seconds),
    )
