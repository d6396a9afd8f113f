"""The entries that a finished forecast adds to the provenance of its tensors."""

import math
from dataclasses import replace
from typing import Any

from cobaya_dali.derivatives.tensors import Tensors
from cobaya_dali.pipeline.output import Assessment


def record_verdict_and_priors(tensors: Tensors, assessment: Assessment) -> Tensors:
    """Return `tensors` with the verdict of `assessment`, and the priors that it assumed."""
    verdict = assessment.verdict
    distributions = assessment.diagnostics.posterior.priors.distributions
    additions = {
        "verdict": {"fisher": verdict.fisher, "dali_trusted": bool(verdict.dali_trusted)},
        "priors": {name: _describe_prior(prior) for name, prior in distributions.items()},
    }
    return replace(tensors, provenance={**tensors.provenance, **additions})


def _describe_prior(prior: Any) -> dict[str, Any]:
    """Return a frozen SciPy distribution or a pair of bounds in Cobaya's notation."""
    is_distribution = hasattr(prior, "dist")
    if is_distribution and prior.dist.name != "uniform":
        arguments = {key: float(value) for key, value in prior.kwds.items()}
        return {"dist": prior.dist.name, **arguments}
    bounds = zip(("min", "max"), prior.support() if is_distribution else prior)
    return {key: float(bound) for key, bound in bounds if math.isfinite(bound)}
