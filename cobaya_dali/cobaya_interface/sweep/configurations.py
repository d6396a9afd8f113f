"""Expand the `sweep` and `configurations` options into the likelihood entries of each row."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.user_input import UserInput
from cobaya_dali.errors import InputError
from cobaya_dali.io.path_redaction import strip_directories_distinctly
from cobaya_dali.report.sweep.row import CONFIGURATION_COLUMN

# The maximum number of rows of a sweep, over all its models, as the manual states.
MAX_CONFIGURATIONS = 1000
# The pseudo-option that includes or excludes a likelihood.
ENABLED_OPTION = "enabled"
# The keys of a likelihood's entry that a sweep may not vary.
_RESERVED_KEYS = ("version", "params", "fiducial")

# The changed options of each likelihood that a configuration uses.
type LikelihoodChanges = dict[str, dict[str, Any]]
# An axis of the grid: the likelihood's name, and the dotted path of its option.
type Axis = tuple[str, str]


@dataclass(frozen=True)
class Configuration:
    """One set of likelihoods and their options.

    Attributes
    ----------
    values : dict
        The configuration's label and grid values, by column name.
    likelihoods : dict
        Its `likelihood` block.
    """

    values: dict[str, Any]
    likelihoods: dict[str, dict[str, Any]]


def expand_configurations(
    named_configurations: Any, grid: Any, user_input: UserInput, model_count: int
) -> list[Configuration]:
    """Return each named configuration at each point of the grid, with the grid varying fastest.

    Parameters
    ----------
    named_configurations, grid : mapping or None
        The sampler's `configurations` and `sweep` options, not yet validated.
    model_count : int
        The number of entries in `models`, which multiplies the number of rows; 0 if it is unset.
    """
    likelihoods = user_input.completed_info["likelihood"]
    base_changes: dict[str | None, LikelihoodChanges] = {None: {name: {} for name in likelihoods}}
    if named_configurations:
        base_changes = _parse_named_configurations(named_configurations, likelihoods)
    axes = _parse_grid(options.default_to_empty(grid), likelihoods)
    row_count = max(model_count, 1) * len(base_changes) * math.prod(map(len, axes.values()))
    if row_count > MAX_CONFIGURATIONS:
        raise InputError(
            f"sweep: {row_count:,} configurations are over the limit of {MAX_CONFIGURATIONS}."
        )
    if not (named_configurations or axes or model_count):
        raise InputError("sweep names no option to vary.")

    column_names = _format_column_names(axes)
    # Row labels are written to every file of the sweep, so they must not contain directories.
    label_axes = map(strip_directories_distinctly, axes.values())
    grid_points = list(zip(itertools.product(*axes.values()), itertools.product(*label_axes)))
    configurations = []
    for label, changes in base_changes.items():
        for axis_values, label_values in grid_points:
            entries = _build_likelihood_block(user_input, changes, dict(zip(axes, axis_values)))
            row_values = {} if label is None else {CONFIGURATION_COLUMN: label}
            row_values.update(zip(column_names, label_values))
            configurations.append(Configuration(row_values, entries))
    return configurations


def _format_column_names(axes: Collection[Axis]) -> list[str]:
    """Return each axis's option path, prefixed with its likelihood's name if it is ambiguous."""
    paths = [path for _, path in axes]
    column_names = []
    for name, path in axes:
        is_ambiguous = path == ENABLED_OPTION or paths.count(path) > 1
        prefix = f"{name.removeprefix('cobaya_dali.')}."
        column_names.append(f"{prefix}{path}" if is_ambiguous else path)
    return column_names


def _build_likelihood_block(
    user_input: UserInput, base_changes: LikelihoodChanges, grid_point: Mapping[Axis, Any]
) -> dict[str, dict[str, Any]]:
    """Return the entry of each enabled likelihood. `grid_point` overrides `base_changes`."""
    entries = {}
    for name, option_changes in base_changes.items():
        grid_changes = {
            path: value for (likelihood, path), value in grid_point.items() if likelihood == name
        }
        changes = options.merge_nested(
            options.expand_dotted_keys(option_changes), options.expand_dotted_keys(grid_changes)
        )
        enabled = changes.pop(ENABLED_OPTION, True)
        if options.parse_boolean(enabled, f"sweep.{name}.{ENABLED_OPTION}"):
            entries[name] = user_input.build_entry("likelihood", name, changes, f"sweep.{name}")
    if not entries:
        raise InputError("sweep: one configuration has no likelihood enabled.")
    return entries


def _parse_named_configurations(
    named_configurations: Any, likelihoods: Mapping[str, Any]
) -> dict[str | None, LikelihoodChanges]:
    """Parse `configurations`, whose values list likelihoods or map them to changed options."""
    changes_by_label: dict[str | None, LikelihoodChanges] = {}
    definitions = options.parse_mapping(named_configurations, None, "configurations")
    for label, entries in definitions.items():
        option = f"configurations.{label}"
        if not isinstance(entries, Mapping):
            entries = dict.fromkeys(options.parse_names(entries or [], option))
        changes_by_label[str(label)] = {
            name: _parse_option_paths(
                options.default_to_empty(changes), likelihoods[name], f"{option}.{name}"
            )
            for name, changes in options.parse_mapping(entries, likelihoods, option).items()
        }
    return changes_by_label


def _parse_grid(grid: Any, likelihoods: Mapping[str, Any]) -> dict[Axis, list[Any]]:
    """Parse `sweep`, {likelihood: {option: [values]}}, into the values of each axis."""
    axes = {}
    for name, entries in options.parse_mapping(grid, likelihoods, "sweep").items():
        values_by_path = _parse_option_paths(entries, likelihoods[name], f"sweep.{name}")
        for path, values in values_by_path.items():
            if not isinstance(values, list | tuple | np.ndarray) or not len(values):
                raise InputError(f"sweep.{name}.{path} must be a list of values, not {values!r}.")
            axes[name, path] = values.tolist() if isinstance(values, np.ndarray) else list(values)
    return axes


def _parse_option_paths(changes: Any, entry: Mapping[str, Any], option: str) -> dict[str, Any]:
    """Return `changes` as a dict, after checking that each path starts at an option of `entry`."""
    allowed_names = [ENABLED_OPTION, *(key for key in entry if key not in _RESERVED_KEYS)]
    for path in options.parse_mapping(changes, None, option):
        options.parse_choice(str(path).partition(".")[0], allowed_names, option)
    return dict(changes)
