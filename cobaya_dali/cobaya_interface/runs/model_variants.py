"""The `models` option: the input of each model, and the theory calls that nested ones share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cobaya.input import merge_params_info
from cobaya.parameterization import Parameterization
from cobaya.prior import Prior

from cobaya_dali import options
from cobaya_dali.cobaya_interface.evaluation.partitioned_model import PartitionedModel
from cobaya_dali.cobaya_interface.model.component_graph import compute_input_values
from cobaya_dali.cobaya_interface.model.parameters import compute_reference_point
from cobaya_dali.cobaya_interface.model.user_input import UserInput
from cobaya_dali.cobaya_interface.runs.input_changes import apply_parameter_changes
from cobaya_dali.cobaya_interface.runs.mock_data import DataGeneratingModel
from cobaya_dali.errors import InputError
from cobaya_dali.io.cache.flat_record import FlatRecord
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.priors import Priors

# Sampler options keyed by parameter name. A model drops the entries of parameters that it fixes.
PER_PARAMETER_OPTIONS = ("fiducial", "steps")


@dataclass(frozen=True)
class SharedData:
    """The mock data and priors that all models of a comparison share.

    Attributes
    ----------
    data_model : DataGeneratingModel or None
        The source of the mock data, if there are mocks.
    distributions : dict
        The prior of each parameter that any model samples. A prior that represents a measurement
        also contributes to the chi-square of the models that fix that parameter.
    """

    data_model: DataGeneratingModel | None
    distributions: Mapping[str, Any]


@dataclass(frozen=True)
class ModelVariant:
    """One model's input and sampler options, with the data shared between models, if any."""

    user_input: UserInput
    settings: dict[str, Any]
    shared_data: SharedData | None = None


def build_variant(
    user_input: UserInput,
    settings: Mapping[str, Any],
    changes: Mapping[str, Any],
    mock_names: Sequence[str],
    true_values: Mapping[str, float],
) -> ModelVariant:
    """Return the input and sampler options of one entry of `models`.

    Parameters
    ----------
    settings : mapping
        The sampler's options.
    changes : mapping
        The model's changes to `params`.
    mock_names : sequence of str
        The likelihoods that have a fiducial.
    true_values : mapping
        The input parameters of the data-generating model.
    """
    merged = merge_params_info([user_input.copy_block("params"), changes])
    sampled = [name for name in changes if "prior" in merged[name]]
    start_values = {
        name: _choose_start_value(name, merged[name], true_values.get(name)) for name in sampled
    }
    settings = dict(settings)
    for option in PER_PARAMETER_OPTIONS:
        if isinstance(settings[option], Mapping):
            settings[option] = {
                name: value
                for name, value in settings[option].items()
                if name not in changes or name in sampled
            }
    # A parameter that this model samples is no longer an unmodelled effect.
    unmodelled = dict(options.parse_mapping(settings["unmodelled"] or {}, None, "unmodelled"))
    if unmodelled.get("params"):
        values = options.parse_number_mapping(unmodelled["params"], None, "unmodelled.params")
        unmodelled["params"] = {name: values[name] for name in values if name not in sampled}
        settings["unmodelled"] = unmodelled if any(unmodelled.values()) else None
    unknown = [name for name in sampled if name not in true_values]
    if unknown and mock_names and settings["unmodelled"] is not None:
        raise InputError(
            f"A bias needs the true value of {', '.join(unknown)}, which a model samples. Fix it "
            "at that value in `params`."
        )
    variant_input = apply_parameter_changes(user_input, changes, mock_names, start_values)
    return ModelVariant(variant_input, settings)


def _choose_start_value(name: str, entry: Mapping[str, Any], true_value: float | None) -> float:
    """Return the value within the prior of `entry` that is nearest to `true_value`.

    If the mock data use a component's default, `true_value` is None and `ref` is used instead.
    """
    prior_entry = {key: entry[key] for key in ("prior", "ref") if key in entry}
    cobaya_prior = Prior(Parameterization({name: prior_entry}))
    priors = Priors({name: cobaya_prior.pdf[0]})
    value = compute_reference_point(cobaya_prior, priors)[0] if true_value is None else true_value
    return float(np.clip(value, priors.lower[0], priors.upper[0]))


@dataclass(frozen=True)
class TheoryEvaluations:
    """The theory calls of a finished forecast, for reuse by a model in which it is nested.

    Attributes
    ----------
    inputs : list of dict
        The value of every input parameter in each call.
    records : list of FlatRecord
        The theory's products in each call.
    """

    inputs: list[dict[str, Any]]
    records: list[FlatRecord]

    @classmethod
    def from_partitioned_model(cls, partitioned_model: PartitionedModel) -> TheoryEvaluations:
        """Collect the stored calls, or none if the slow block includes a likelihood."""
        slow_components = set(partitioned_model.partition.slow_components)
        if slow_components - set(partitioned_model.components.theory_names):
            return cls([], [])
        model = partitioned_model.model
        store = partitioned_model.store
        structure = partitioned_model.schema.structure
        points = store.get_points()
        # The fast parameters of a stored point may be NaN.
        points = np.where(np.isnan(points), partitioned_model.start_point, points)
        inputs = [dict(compute_input_values(model, point)) for point in points.tolist()]
        return cls(inputs, [FlatRecord(structure, vector) for vector in store(points)])

    def iterate_shared_points(
        self, partitioned_model: PartitionedModel
    ) -> Iterator[tuple[Array, FlatRecord]]:
        """Yield the calls that are also points, shape (n,), of another model of the same theory."""
        start_values = dict(
            zip(partitioned_model.priors.names, partitioned_model.start_point.tolist())
        )
        slow_components = partitioned_model.partition.slow_components
        slow_inputs = partitioned_model.components.get_input_parameters(slow_components)
        for inputs, record in zip(self.inputs, self.records):
            if record.structure != partitioned_model.schema.structure:
                return
            point = [inputs.get(name, start_value) for name, start_value in start_values.items()]
            target_inputs = compute_input_values(partitioned_model.model, point)
            # The target model would leave an input that it lacks at the theory's default.
            if not inputs.keys() <= target_inputs.keys():
                continue
            if all(inputs.get(name) == target_inputs[name] for name in slow_inputs):
                yield np.array(point), record
