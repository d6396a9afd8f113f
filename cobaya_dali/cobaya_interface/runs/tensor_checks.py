"""Check a model that uses tensors against what their provenance records."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from cobaya.model import Model

from cobaya_dali.cobaya_interface.runs.fingerprints import Match, RecordedLikelihood
from cobaya_dali.cobaya_interface.runs.provenance import describe_model
from cobaya_dali.derivatives.provenance import Provenance, iterate_records
from cobaya_dali.errors import InputError
from cobaya_dali.io.chain_files.metadata import DALI_LIKELIHOOD_NAME
from cobaya_dali.io.json_values import to_abridged_json

# Likelihoods without data: `one` is constant, and DALI's data are in its tensors' provenance.
DATALESS_LIKELIHOODS = {"one", DALI_LIKELIHOOD_NAME}
# The values of flat Lambda-CDM.
_DARK_ENERGY_AND_CURVATURE = {"w": -1.0, "wa": 0.0, "omk": 0.0}
# The parameters that each theory fixes unless they are in `params`, and on which distances or the
# sound horizon depend. None marks a default that depends on the version or the options.
THEORY_DEFAULTS: dict[str, Mapping[str, float | None]] = {
    "cobaya_dali.Background": _DARK_ENERGY_AND_CURVATURE | {"ombh2": None},
    "camb": _DARK_ENERGY_AND_CURVATURE | {"mnu": None, "nnu": None},
    "classy": {"w0_fld": -1.0, "wa_fld": 0.0, "Omega_k": 0.0, "m_ncdm": None, "N_ur": None},
}
# The relative tolerance for equal values, which allows for rounding in a lambda.
SAME_VALUE_TOLERANCE = 1e-9


def check_double_counting(name: str, provenance: Provenance, model: Model) -> list[str]:
    """Reject data that are in the tensors of likelihood `name` and also elsewhere in `model`.

    Returns a warning for each pair of likelihoods that the records cannot distinguish.
    """
    groups = [(f"the tensors of {name}", group) for group in _list_likelihood_groups(provenance)]
    pairs = list(itertools.combinations(groups, 2))
    model_source = "`likelihood`"
    other_sources = [(model_source, _list_likelihoods(describe_model(model)))]
    for other_name, other in model.likelihood.items():
        if other_name != name and hasattr(other, "tensor_provenance"):
            other_groups = _list_likelihood_groups(other.tensor_provenance)
            other_sources += [(f"the tensors of {other_name}", group) for group in other_groups]
    pairs += itertools.product(groups, other_sources)
    warnings = []
    for (first_source, first_group), (second_source, second_group) in pairs:
        for first, second in itertools.product(first_group, second_group):
            is_in_model = second_source == model_source
            defaults = model.likelihood[second.name].get_defaults() if is_in_model else None
            match = first.compare_with(second, to_abridged_json(defaults or {}))
            subject = f"{first.name} in {first_source} and {second.name} in {second_source}"
            if match is Match.SAME:
                raise InputError(
                    f"{subject} are the same likelihood, whose data would be counted twice. Remove "
                    "one. For two independent copies of a mock experiment, use Tensors.scaled(2)."
                )
            if match is Match.POSSIBLE:
                warnings.append(f"{subject} may hold the same data, which would be counted twice.")
    return warnings


def _list_likelihood_groups(provenance: Provenance) -> list[list[RecordedLikelihood]]:
    """Return the likelihoods of each forecast. Duplicates within one are intentional."""
    return [_list_likelihoods(record) for record in iterate_records(provenance)]


def _list_likelihoods(record: Provenance) -> list[RecordedLikelihood]:
    """Return the likelihoods of one forecast's `record` that have data."""
    fingerprints = record.get("fingerprints", {})
    is_transformed = bool(record.get("operations"))
    likelihoods = [
        RecordedLikelihood(name, options, fingerprints.get(name, {}), is_transformed)
        for name, options in record.get("likelihood", {}).items()
    ]
    return [item for item in likelihoods if item.class_names.isdisjoint(DATALESS_LIKELIHOODS)]


def require_same_fixed_parameters(
    provenance: Provenance, parameters: tuple[str, ...], model: Model
) -> None:
    """Reject a `model` that varies or changes a parameter which was fixed for the tensors.

    `parameters` are those of the tensors.
    """
    model_record = describe_model(model)
    varied = _list_varied_parameters(model)
    fixed_by_source = [("this input", _get_fixed_parameters(model_record, set(varied)))]
    for name, other in model.likelihood.items():
        for record in iterate_records(getattr(other, "tensor_provenance", {})):
            fixed_by_source.append((f"the tensors of {name}", record.get("fixed", {})))
    output_names = {name for name, dependencies in varied.items() if not dependencies}
    # Files of release 0.2 do not list the inputs that were functions of the parameters.
    presumed_varied = {*parameters, *(name for name in varied if varied[name] <= set(parameters))}
    for record in iterate_records(provenance):
        # A theory may report its own default as a derived parameter.
        recorded_varied = output_names.union(record.get("varied", presumed_varied))
        fixed = _get_fixed_parameters(record, recorded_varied)
        for name in sorted(fixed.keys() - set(record.get("independent_of", ()))):
            conflicts = []
            if name in varied:
                conflicts.append("is now sampled, or follows from sampled parameters")
            conflicts += [
                f"is {values[name]} in {source}"
                for source, values in fixed_by_source
                if not _is_same_value(fixed[name], values.get(name))
            ]
            if conflicts:
                value = "the theory's default" if fixed[name] is None else fixed[name]
                raise InputError(
                    f"{name} was fixed at {value} when the tensors were made, but {conflicts[0]}. "
                    f"The tensors hold no derivatives with respect to {name}. Fix it at that "
                    f"value, or make them again with {name} sampled. If those data do not depend "
                    "on it, list it under `independent_of`."
                )


def _list_varied_parameters(model: Model) -> dict[str, set[str]]:
    """Return each parameter that is not constant, with the sampled ones that it depends on.

    Each is listed under its `renames` too.
    """
    parameterization = model.parameterization
    varied: dict[str, set[str]] = {name: set() for name in parameterization.derived_params()}
    for sampled, inputs in parameterization.sampled_input_dependence().items():
        for name in (sampled, *inputs):
            varied.setdefault(name, set()).add(sampled)
    for name in parameterization.constant_params():
        varied.pop(name, None)
    for name, renames in parameterization.sampled_params_renames().items():
        varied |= dict.fromkeys(renames, varied[name])
    return varied


def _get_fixed_parameters(record: Provenance, varied: set[str]) -> dict[str, Any]:
    """Return the values that `record` fixes in `params`, or by theory defaults outside `varied`."""
    fixed: dict[str, Any] = {}
    for name, entry in record.get("theory", {}).items():
        defaults = THEORY_DEFAULTS.get(str(entry.get("class", name)), {})
        extra_args = entry.get("extra_args", {})
        fixed |= {key: extra_args.get(key, value) for key, value in defaults.items()}
        # The other `extra_args` are mostly accuracy settings, which may change.
        fixed |= {key: None for key in extra_args if key not in defaults}
    unvaried = {key: value for key, value in fixed.items() if key not in varied}
    return unvaried | record.get("fixed", {})


def _is_same_value(first: Any, second: Any) -> bool:
    """Return whether two fixed values agree. None means unknown, and agrees with any value."""
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=SAME_VALUE_TOLERANCE)
    return first is None or second is None or first == second


def list_verdict_warnings(provenance: Provenance, order: int) -> Iterator[str]:
    """Yield a warning for each forecast that did not confirm the approximation of that `order`."""
    for record in iterate_records(provenance):
        verdict = record.get("verdict")
        if verdict is None:
            continue
        if order == 1 and verdict.get("fisher") != "valid":
            yield f"The forecast that made these tensors found Fisher {verdict.get('fisher')}."
        elif order > 1 and not verdict.get("dali_trusted"):
            yield (
                "DALI was not trusted by the forecast that made these tensors: it failed the "
                "check, or was not checked. Its posterior may differ from the true one."
            )


def list_prior_warnings(provenance: Provenance, model: Model) -> Iterator[str]:
    """Yield a warning for each recorded prior that `model` lacks, or has a second time."""
    sampled = dict(zip(model.parameterization.sampled_params(), model.prior.pdf))
    constants = model.parameterization.constant_params()
    informative = {name for name, pdf in sampled.items() if pdf.dist.name != "uniform"}
    joint_arguments = [set(prior.params) for prior in model.prior.external.values()]
    constrained = informative.union(*joint_arguments)
    absence = "is missing from this input. The tensors hold no priors"
    for name in sorted(informative.intersection(provenance.get("included_priors", ()))):
        yield f"The tensors already include a prior on {name}, so `params` may count it twice."
    for record in iterate_records(provenance):
        satisfied = constrained.union(constants, record.get("included_priors", ()))
        for name, prior in record.get("priors", {}).items():
            if name in satisfied:
                continue
            if "dist" in prior:
                yield f"The forecast's prior on {name}, {prior}, {absence}: add it to `params`."
            elif name in sampled and not _is_within_prior(sampled[name].support(), prior):
                yield (
                    f"The forecast's prior on {name}, {prior}, {absence}, and their verdict does "
                    "not cover the wider range in `params`."
                )
        for name, arguments in record.get("joint_priors", {}).items():
            free = set(arguments) - constants.keys()
            has_joint_prior = name in model.prior.external or any(
                free <= prior_arguments for prior_arguments in joint_arguments
            )
            has_marginal_prior = len(free) == 1 and free <= informative
            if free and not has_joint_prior and not has_marginal_prior:
                yield (
                    f"The forecast's prior {name}, on {', '.join(sorted(free))}, {absence}: add it "
                    "to `prior`."
                )


def _is_within_prior(bounds: tuple[float, float], prior: Mapping[str, float]) -> bool:
    """Return whether `bounds` lie within the `min` and `max` of a uniform `prior`."""
    lower, upper = bounds
    # SciPy stores the upper bound as lower + width, which is rounded.
    margin = SAME_VALUE_TOLERANCE * (upper - lower)
    return prior.get("min", lower) - margin <= lower and upper <= prior.get("max", upper) + margin
