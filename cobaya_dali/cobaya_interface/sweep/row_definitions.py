"""Combine the models and configurations of a sweep into the input of each row."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cobaya.model import Model

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.parameters import (
    build_model_priors,
    list_reported_parameters,
)
from cobaya_dali.cobaya_interface.model.user_input import UserInput
from cobaya_dali.cobaya_interface.runs.mock_data import DataGeneratingModel, get_mock_names
from cobaya_dali.cobaya_interface.runs.model_variants import (
    ModelVariant,
    SharedData,
    build_variant,
)
from cobaya_dali.cobaya_interface.sweep.configurations import expand_configurations
from cobaya_dali.cobaya_interface.sweep.row_input import build_row_input
from cobaya_dali.report.summary.figure_of_merit import parse_merit_pair
from cobaya_dali.report.summary.parameter_selection import parse_parameter_names
from cobaya_dali.report.sweep.row import MODEL_COLUMN


@dataclass(frozen=True)
class RowDefinition:
    """One row of a sweep: its `values` by column name, and its input and sampler options."""

    values: dict[str, Any]
    variant: ModelVariant


def iterate_rows(
    user_input: UserInput, model: Model, settings: Mapping[str, Any]
) -> Iterator[RowDefinition]:
    """Yield every combination of a configuration and a model, with the models varying fastest.

    `model` is built from `user_input`, and `settings` are the options of the Forecast sampler.
    """
    model_changes = options.parse_mapping(
        options.default_to_empty(settings["models"]), None, "models"
    )
    variants = _build_variants(user_input, model, settings, model_changes)
    models = {
        label: variant.user_input.build_model() if model_changes else model
        for label, variant in variants.items()
    }
    reported_names: set[str] = set()
    for variant_model in models.values():
        reported_names.update(list_reported_parameters(variant_model))
    # Validate these options against all models here, since each row keeps only its own parameters.
    parse_merit_pair(settings["figure_of_merit"], reported_names, ())
    profile_names: list[str] = []
    if settings["profiles"]:
        profile_names = parse_parameter_names(settings["profiles"], reported_names, "profiles")
    # The first model that samples a parameter defines its shared prior.
    distributions: dict[str, Any] = {}
    for variant_model in reversed(models.values()):
        distributions.update(build_model_priors(variant_model).distributions)

    inputs = [user_input, *(variant.user_input for variant in variants.values())]
    configurations_by_input = [
        expand_configurations(
            settings["configurations"], settings["sweep"], model_input, len(model_changes)
        )
        for model_input in inputs
    ]
    for base_configuration, *model_configurations in zip(*configurations_by_input):
        shared_data = None
        if model_changes:
            likelihoods = base_configuration.likelihoods
            data_model = _build_data_model(user_input, model, settings, likelihoods)
            shared_data = SharedData(data_model, distributions)
        for (label, variant), configuration in zip(variants.items(), model_configurations):
            row_input, row_settings = build_row_input(
                variant.user_input, models[label], variant.settings, configuration.likelihoods
            )
            row_settings |= _restrict_to_row(row_input, profile_names, settings["figure_of_merit"])
            values = dict(configuration.values)
            if label is not None:
                values[MODEL_COLUMN] = label
            yield RowDefinition(values, ModelVariant(row_input, row_settings, shared_data))


def _restrict_to_row(
    row_input: UserInput, profile_names: Collection[str], merit_pair: Any
) -> dict[str, Any]:
    """Return overrides of `profiles` and `figure_of_merit` that omit what the row does not vary."""
    if not (profile_names or merit_pair):
        return {"profiles": []}
    varied = set(list_reported_parameters(row_input.build_model()))
    overrides: dict[str, Any] = {"profiles": [name for name in profile_names if name in varied]}
    if merit_pair and not set(merit_pair) <= varied:
        overrides["figure_of_merit"] = False
    return overrides


def _build_variants(
    user_input: UserInput,
    model: Model,
    settings: Mapping[str, Any],
    model_changes: Mapping[str, Any],
) -> dict[str | None, ModelVariant]:
    """Return each model's variant by label. Without models, the one key is None."""
    if not model_changes:
        return {None: ModelVariant(user_input, dict(settings))}
    mock_names = get_mock_names(model)
    true_values = {}
    if mock_names:
        data_model = DataGeneratingModel(user_input, mock_names, settings["unmodelled"])
        true_values = data_model.true_values
    variants: dict[str | None, ModelVariant] = {}
    for label, entry in model_changes.items():
        changes = options.parse_mapping(options.default_to_empty(entry), None, f"models.{label}")
        variants[str(label)] = build_variant(user_input, settings, changes, mock_names, true_values)
    return variants


def _build_data_model(
    user_input: UserInput, model: Model, settings: Mapping[str, Any], likelihoods: Mapping[str, Any]
) -> DataGeneratingModel | None:
    """Return the data-generating model of a configuration, or None if `likelihoods` has no mock."""
    mock_names = [name for name in get_mock_names(model) if name in likelihoods]
    if not mock_names:
        return None
    row_input, row_settings = build_row_input(user_input, model, settings, likelihoods)
    return DataGeneratingModel(row_input, mock_names, row_settings["unmodelled"])
