"""Assembly of the `Result` of a Cobaya model's forecast."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from cobaya.model import Model

from cobaya_dali.cobaya_interface.evaluation.partitioned_model import PartitionedModel
from cobaya_dali.cobaya_interface.model.parameters import describe_parameters
from cobaya_dali.cobaya_interface.model.probe import get_probes
from cobaya_dali.cobaya_interface.runs.start_points import FiducialPoints
from cobaya_dali.io.json_values import to_abridged_json
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.optimize.levenberg_marquardt import compute_gradient_and_fisher
from cobaya_dali.pipeline.bias import ParameterBias
from cobaya_dali.pipeline.output import ForecastOutput
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.problem import Problem
from cobaya_dali.report.figures.experiment import ExperimentPart
from cobaya_dali.report.output_errors import log_output_errors
from cobaya_dali.report.result import Result
from cobaya_dali.report.summary.entries import build_best_fit_entry


@dataclass(frozen=True)
class CompletedRun:
    """A successful attempt at a forecast. `biases` is empty without the `unmodelled` option."""

    model: PartitionedModel
    output: ForecastOutput
    biases: Mapping[str, ParameterBias]


def build_result(
    run: CompletedRun,
    fiducial: FiducialPoints,
    *,
    true_values: Mapping[str, float] | None,
    merit_pair: list[str] | None,
    theory_call_count: int,
    provenance: dict[str, Any],
) -> Result:
    """Return the `Result` of a completed run.

    `true_values` are the inputs of the model that generated the mock data, if that is another one.
    """
    output = run.output
    problem = output.problem
    expansion = output.derivatives.expansion
    center = expansion.center
    parameters = describe_parameters(run.model.model, run.model.partition.slow_parameters)
    tensors = replace(
        expansion.sum_tensors(joint_priors=False),
        # A start that was moved just inside a bound is reported on the bound.
        fiducial=np.where(center == fiducial.start, fiducial.nominal, center),
        labels=parameters.labels,
        provenance=provenance,
    )
    reported_true_values = {}
    if true_values is not None:
        reported_true_values = _align_true_values(true_values, run.model.priors, fiducial, center)
    bias_entries = {
        name: _build_bias_entry(bias, reported_true_values.get(name))
        for name, bias in run.biases.items()
    }
    experiment_parts = _describe_experiments(run.model.model, problem)
    optional_entries: dict[str, Any] = {
        "bias": bias_entries,
        "experiments": {part.title: to_abridged_json(part.settings) for part in experiment_parts},
    }
    best_fit = output.assessment.best_fit
    if best_fit is not None:
        optional_entries["best_fit"] = build_best_fit_entry(best_fit, problem, output.objective)
    bounds = {**parameters.bounds, **problem.derived_periods}
    result = Result.from_outcome(
        output.assessment,
        tensors,
        replace(parameters, bounds=bounds, merit_pair=merit_pair),
        theory_calls=theory_call_count,
        likelihood_calls=run.model.runtime.count_likelihood_calls(),
        steps=dict(zip(problem.parameter_names, abs(expansion.stencil.steps).tolist())),
        **{key: entries for key, entries in optional_entries.items() if entries},
        provenance=provenance,
    )
    result.expansion = expansion
    result.compute_fisher = partial(_compute_fisher, problem, center)
    result.curves = [curve for part in experiment_parts for curve in part.curves]
    return result


def _align_true_values(
    true_values: Mapping[str, float], priors: Priors, fiducial: FiducialPoints, center: Array
) -> dict[str, float]:
    """Return the mocked parameters' true values, with periodic ones nearest to `center`, (n,)."""
    point = np.array([true_values.get(name, np.nan) for name in priors.names])
    point = priors.to_nearest_period(point, center)
    # The mock is generated just inside a bound, which stands for the bound itself.
    is_nominal = np.abs(point - fiducial.nominal) <= 2 * priors.inset
    point = np.where(is_nominal, fiducial.nominal, point)
    return {
        name: float(value)
        for name, value, is_mocked in zip(priors.names, point, fiducial.mocked_mask)
        if is_mocked
    }


def _build_bias_entry(bias: ParameterBias, true_value: float | None) -> dict[str, Any]:
    """Return one parameter's entry under `bias` in the summary. The keys are a stored format."""
    return {
        "true": true_value,
        "sigma": bias.sigma,
        "fisher": bias.fisher,
        "fisher_sigmas": bias.fisher_sigmas,
        "exact": bias.exact,
        "exact_sigmas": bias.exact_sigmas,
        "formula_fails": bias.formula_fails,
    }


def _describe_experiments(model: Model, problem: Problem) -> list[ExperimentPart]:
    """Return the probes' descriptions of their experiments. An error is only logged."""
    probes = get_probes(model)
    parts: list[ExperimentPart] = []
    with log_output_errors("description of the experiment"):
        for term in problem.terms:
            if term.name in probes:
                parts += probes[term.name].describe_experiment(term.measurement)
    return parts


def _compute_fisher(problem: Problem, center: Array, steps: Array) -> Array:
    """Return the (n, n) Fisher matrix for other `steps`, after the run has ended."""
    # `max_calls` limits only the run itself.
    problem.budget.extend_limit(math.inf)
    return compute_gradient_and_fisher(problem, center, steps)[1]
