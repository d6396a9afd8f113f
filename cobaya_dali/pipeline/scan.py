"""The assessment of precomputed tensors, alone or beside a finished chain, with no theory call."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from cobaya_dali.dali.diagnostics import DaliDiagnostics
from cobaya_dali.dali.posterior import DaliPosterior
from cobaya_dali.derivatives.expansion import expand_joint_prior
from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.derivatives.tensors import Tensors
from cobaya_dali.numerics.arrays import BatchFunction
from cobaya_dali.pipeline.output import Assessment
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.problem import is_allowed_by_priors
from cobaya_dali.verdict.assessment import build_verdict
from cobaya_dali.verdict.comparison import MAX_GELMAN_RUBIN, ChainComparison, ChainSamples
from cobaya_dali.verdict.marginals import Marginals
from cobaya_dali.verdict.reference import Finding, ReferencePosterior

# The finite-difference step for a joint prior, in conditional standard deviations (empirical).
PRIOR_STEP_SIGMAS = 0.01


def run_scan(
    tensors: Tensors,
    priors: Priors,
    joint_priors: Mapping[str, BatchFunction],
    seed: int,
    chain: ChainSamples | None,
) -> Assessment:
    """Assess `tensors`, against `chain` if it is given and usable. Priors count as in a forecast.

    Each of `joint_priors` maps points, (k, n), to -2 ln prior, (k,).
    """
    posterior = DaliPosterior(_add_joint_priors(tensors, priors, joint_priors), priors)
    is_allowed = partial(is_allowed_by_priors, joint_priors) if joint_priors else None
    diagnostics = DaliDiagnostics.from_posterior(posterior, seed, is_allowed=is_allowed)
    comparison = None
    chain_samples = {}
    rejection_reason = ""
    if chain is not None:
        comparison = ChainComparison.from_chain(chain, posterior)
        gelman_rubin = comparison.gelman_rubin
        has_converged = gelman_rubin <= MAX_GELMAN_RUBIN
        chain_samples["exact" if has_converged else "unconverged"] = comparison.samples
        rejection_reason = chain.rejection_reason
        if not has_converged:
            rejection_reason = f"The chain has not converged (R - 1 is {gelman_rubin:.2g})"
    posteriors = Marginals.from_diagnostics(diagnostics, chain_samples)
    findings = []
    if rejection_reason:
        findings.append(Finding(f"{rejection_reason}, so the verdict ignores it."))
    reference = ReferencePosterior.from_estimate(None if rejection_reason else comparison)
    verdict = build_verdict(diagnostics, posteriors, reference, findings)
    return Assessment(diagnostics, verdict, posteriors, comparison)


def _add_joint_priors(
    tensors: Tensors, priors: Priors, joint_priors: Mapping[str, BatchFunction]
) -> Tensors:
    """Return `tensors` plus the expansion of each joint prior about their fiducial."""
    precisions = np.abs(np.diag(tensors.F)) + priors.width**-2.0
    widths = precisions.clip(1e-100) ** -0.5
    center = tensors.fiducial + priors.compute_bound_offset(tensors.fiducial)
    stencil = Stencil.from_priors(priors, center, PRIOR_STEP_SIGMAS * widths, 2)
    for compute_chi2 in joint_priors.values():
        prior_tensors = expand_joint_prior(priors.names, compute_chi2, stencil)
        tensors += replace(prior_tensors, fiducial=tensors.fiducial)
    return tensors
