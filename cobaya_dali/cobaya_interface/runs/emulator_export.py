"""Export of the theories' part of a forecast's emulator, which can then replace them."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from cobaya.tools import str_to_list

from cobaya_dali.cobaya_interface.evaluation.partitioned_model import PartitionedModel
from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.cobaya_interface.model.provider_proxy import (
    ProviderProxy,
    has_custom_redshift_grid,
)
from cobaya_dali.cobaya_interface.model.record_entries import (
    get_parameter_entry_name,
    is_likelihood_entry,
)
from cobaya_dali.cobaya_interface.model.standard_products import (
    STANDARD_PRODUCTS,
    is_standard_product,
)
from cobaya_dali.io.cache.disk_cache import compute_digest
from cobaya_dali.io.cache.flat_record import RecordSchema
from cobaya_dali.io.formats.emulator_file import StoredEmulator
from cobaya_dali.io.json_values import to_canonical_json
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.blas import limit_blas_threads
from cobaya_dali.pipeline.output import ForecastOutput
from cobaya_dali.posterior.emulator_state import build_emulator_from_samples
from cobaya_dali.posterior.estimate import PosteriorEstimate
from cobaya_dali.problem.problem import Problem
from cobaya_dali.sampling.weighted_samples import WeightedSamples
from cobaya_dali.surrogates.emulator import TheoryEmulator, ValidatedEmulator
from cobaya_dali.surrogates.emulator_refit import refit_emulator
from cobaya_dali.surrogates.sensitivity import estimate_sensitivity

log = logging.getLogger("forecast")

# The inputs are stored at a point this many standard deviations from the posterior's mean. Any
# irregular value serves to detect a different definition of an input.
TEST_POINT_OFFSET = 0.37
# The number of posterior samples that set the error limit of a refitted emulator.
REFIT_SAMPLE_COUNT = 1000
# The keys of the forecast's provenance that do not describe its likelihoods.
THEORY_PROVENANCE_KEYS = ("created", "cobaya_dali", "cobaya", "theory")


def export_forecast_emulator(
    model: PartitionedModel,
    output: ForecastOutput,
    build_provenance: Callable[[], Mapping[str, Any]],
) -> StoredEmulator | None:
    """Return the emulator of a completed forecast's theories, or None if none can be exported."""
    theory_names = list_exportable_theories(model)
    if not theory_names:
        return None
    problem = output.problem
    validated = output.emulator
    reference = output.assessment.reference_posterior
    posteriors = output.assessment.posteriors
    posterior = posteriors.samples[posteriors.best_kind]
    with np.errstate(all="ignore"), limit_blas_threads():
        if not problem.slow_mask.any() or not isinstance(reference, PosteriorEstimate):
            center = output.derivatives.expansion.center
            center_outputs = problem.store(center[None])[0]
            validated = ValidatedEmulator.from_constant(center[problem.slow_mask], center_outputs)
        elif validated is None:
            # The forecast called a cheap theory directly, so the emulator is trained only now.
            store = model.create_untracked_store()
            problem = replace(problem, store=store, source=store)
            validated = build_emulator_from_samples(problem, reference.samples)
        return _build_stored_emulator(
            model, theory_names, problem, validated, posterior, build_provenance()
        )


def list_exportable_theories(model: PartitionedModel) -> list[str]:
    """Return the slow theories that an emulator file can replace, in dependency order.

    A product is not stored if it is an object, or if only slow components call for it. A theory
    with only such products is left out if it can run on the exported theories that it depends on.
    """
    components = model.components
    selected = list[str]()
    for name in components.theory_names:
        requirements = [requirement for requirement, _ in components.get_requests(name)]
        if name not in model.partition.slow_components or not requirements:
            continue
        products = [
            requirement
            for requirement in requirements
            if get_parameter_entry_name(requirement) not in _get_output_schema(model).columns
        ]
        provides_parameters = len(products) < len(requirements)
        depends_on_selected = not set(components.include_upstream([name])).isdisjoint(selected)
        can_run_on_emulator = bool(products) and depends_on_selected
        has_stored_product = any(_is_product_stored(model, name, product) for product in products)
        if has_stored_product or (provides_parameters and not can_run_on_emulator):
            selected.append(name)
    required = components.include_upstream(selected)
    return [name for name in required if name in components.theory_names]


def _get_output_schema(model: PartitionedModel) -> RecordSchema:
    """Return the schema of the emulator's outputs. It differs from `model.schema` if compressed."""
    return model.runtime.fast_block.config.schema


def _is_product_stored(model: PartitionedModel, theory_name: str, product: str) -> bool:
    is_called = any(call.requirement == product for call in model.partition.provider_calls)
    return is_called or is_standard_product(model.components.by_name[theory_name], product)


def _build_stored_emulator(
    model: PartitionedModel,
    theory_names: list[str],
    problem: Problem,
    validated: ValidatedEmulator,
    posterior: WeightedSamples,
    provenance: Mapping[str, Any],
) -> StoredEmulator:
    """Restrict `validated`, which was fitted to `problem.store`, to those theories' outputs."""
    components = model.components
    parameter_names = components.get_sampled_parameters(theory_names)
    structure, columns = _select_theory_entries(model, theory_names)
    full_emulator = validated.emulator
    theory_emulator = replace(
        full_emulator,
        base_outputs=full_emulator.base_outputs[columns],
        coefficients=full_emulator.coefficients[:, columns],
        log_mask=full_emulator.log_mask[columns],
    )
    other_slow_names = [
        name for name in model.partition.slow_components if name not in theory_names
    ]
    sensitivity = 0.0
    if not parameter_names:
        validated = ValidatedEmulator.from_constant(np.empty(0), theory_emulator.base_outputs)
    elif validated.max_chi2_error and components.get_sampled_parameters(other_slow_names):
        # The forecast fitted and validated the outputs of those others, and not the products.
        validated = _refit_theory_outputs(
            problem, theory_emulator, columns, parameter_names, theory_names, posterior
        )
    else:
        if validated.max_chi2_error:
            sensitivity = _measure_forecast_sensitivity(problem, full_emulator, posterior)
        validated = replace(validated, emulator=theory_emulator)

    proxy = ProviderProxy(
        RecordSchema(structure), lambda: {"outputs": theory_emulator.base_outputs}
    )
    # The keys of the description are a stored format.
    description = {
        **_describe_parameters(model, theory_names, posterior),
        "sensitivity": sensitivity,
        "own_redshifts": any(
            has_custom_redshift_grid(components.by_name[name], proxy) for name in theory_names
        ),
        "requests": _digest_requests(model, theory_names),
        **_describe_interface(components, theory_names),
        "provenance": {key: provenance[key] for key in THEORY_PROVENANCE_KEYS if key in provenance},
    }
    remaining_names = [name for name in components.theory_names if name not in theory_names]
    if remaining_names:
        log.info(
            "To use the saved emulator, keep %s beside it in `theory:`.", ", ".join(remaining_names)
        )
    return StoredEmulator(validated, parameter_names, structure, to_canonical_json(description))


def _select_theory_entries(model: PartitionedModel, theory_names: list[str]) -> tuple[str, Array]:
    """Return the structure of those theories' record entries, and their columns in the outputs."""
    components = model.components
    schema = _get_output_schema(model)
    suppliers = {
        call.entry_name: components.suppliers[call.requirement]
        for call in model.partition.provider_calls
    }
    for name in model.partition.slow_components:
        for requirement, _ in components.get_requests(name):
            suppliers[get_parameter_entry_name(requirement)] = name

    def is_theory_entry(entry_name: str) -> bool:
        if entry_name in suppliers:
            return suppliers[entry_name] in theory_names
        # Any other entry is a likelihood's, or else a standard product.
        return not is_likelihood_entry(entry_name)

    entry_names = list(filter(is_theory_entry, schema.columns))
    all_columns = np.arange(schema.vector_size)
    columns = np.concatenate([all_columns[schema.columns[name]] for name in entry_names])
    templates = json.loads(schema.structure)
    return json.dumps({name: templates[name] for name in entry_names}), columns


def _refit_theory_outputs(
    problem: Problem,
    emulator: TheoryEmulator,
    columns: Array,
    parameter_names: list[str],
    theory_names: list[str],
    posterior: WeightedSamples,
) -> ValidatedEmulator:
    """Refit the theories' `columns` of the stored outputs, as functions of `parameter_names`."""
    store = problem.store
    slow_mask = problem.slow_mask
    varied_mask = np.isin(problem.parameter_names, parameter_names)
    points = store.get_points()
    outputs = np.array([np.take(vector, columns) for vector in store.fetch_evaluations(points)])

    # A failure message starts with the name of its component. A likelihood's failure does not mark
    # the theory's feasibility boundary.
    theory_prefixes = tuple(f"{name} " for name in (*theory_names, "the theory"))
    failed_points = store.get_points(succeeded=False)
    messages = store.fetch_evaluations(failed_points)
    is_theory_failure = [str(message).startswith(theory_prefixes) for message in messages]
    failed_points = failed_points[np.array(is_theory_failure, dtype=bool)]

    samples = posterior.resample_rows(REFIT_SAMPLE_COUNT, np.random.default_rng(0))
    samples = replace(samples, points=samples.points[:, varied_mask])
    return refit_emulator(
        emulator,
        points[:, slow_mask],
        outputs,
        failed_points[:, slow_mask],
        varied_mask[slow_mask],
        samples,
    )


def _measure_forecast_sensitivity(
    problem: Problem, emulator: TheoryEmulator, posterior: WeightedSamples
) -> float:
    """Return the sensitivity of the forecast's likelihoods to emulation errors, at one sample."""
    point = posterior.resample_rows(1, np.random.default_rng(0)).points

    def compute_term_chi2(slow_outputs: Array) -> Array:
        points = point.repeat(len(slow_outputs), axis=0)
        chi2_and_derived = problem.likelihoods.compute_chi2_and_derived(points, slow_outputs)
        return chi2_and_derived[:, : len(problem.terms)]

    sensitivity = estimate_sensitivity(emulator, point[0, problem.slow_mask], compute_term_chi2)
    return float(np.nan_to_num(sensitivity))


def _describe_parameters(
    model: PartitionedModel, theory_names: list[str], posterior: WeightedSamples
) -> dict[str, Any]:
    """Return the theories' inputs at a test point, and their sampled parameters' posterior."""
    components = model.components
    priors = model.priors
    test_point = posterior.mean + TEST_POINT_OFFSET * posterior.std
    inputs = components.set_current_point(test_point.tolist())
    input_names = components.get_input_parameters(theory_names)
    sampled_names = components.get_sampled_parameters(theory_names)
    constants = model.model.parameterization.constant_params()
    varied_mask = np.isin(priors.names, sampled_names)
    ranges = zip(priors.names, priors.upper - priors.lower, priors.periodic_mask & varied_mask)
    return {
        "inputs": {name: inputs[name] for name in input_names},
        "fixed": [name for name in input_names if name in constants],
        "probe": {name: inputs[name] for name in sampled_names},
        "mean": dict(zip(sampled_names, posterior.mean[varied_mask])),
        "spread": dict(zip(sampled_names, posterior.gaussian.conditional_std[varied_mask])),
        "periods": {name: period for name, period, is_periodic in ranges if is_periodic},
    }


def _digest_requests(model: PartitionedModel, theory_names: list[str]) -> dict[str, list[str]]:
    """Return the digests of the options requested for each product that is stored per call."""
    digests: dict[str, list[str]] = {}
    for name in theory_names:
        for product, options in model.components.get_requests(name):
            is_standard = is_standard_product(model.components.by_name[name], product)
            if _is_product_stored(model, name, product) and not is_standard:
                digests.setdefault(product, []).append(compute_digest(options or None))
    return digests


def _describe_interface(components: ComponentGraph, theory_names: list[str]) -> dict[str, Any]:
    """Return what determines the parameters and requirements that Cobaya assigns to theories."""
    accepted_parameters = set[str]()
    offered_products = set[str]()
    provided_names = set[str]()
    prefixes = []
    is_agnostic = False
    for name in theory_names:
        theory = components.by_name[name]
        # The extra inputs are derived here, but Cobaya would take them from `params` if present.
        accepted_parameters.update(theory.get_can_support_params(), theory.input_params_extra)
        offered_products.update(theory.get_can_provide_methods())
        provided_names.update(str_to_list(getattr(theory, "provides", None) or []))
        prefix = getattr(theory, "input_params_prefix", None)
        if prefix is not None:
            prefixes.append(prefix)
        elif theory.get_allow_agnostic() and not getattr(theory, "params", None):
            is_agnostic = True
    return {
        "accepted": sorted(accepted_parameters),
        "prefixes": prefixes,
        "agnostic": is_agnostic,
        "offered": sorted(offered_products.intersection(STANDARD_PRODUCTS)),
        "provides": sorted(provided_names),
    }
