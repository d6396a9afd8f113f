"""The data-generating model: the user's input, with `unmodelled` applied, at its own fiducial.

It is built only from the input and has a separate theory instance, so the data do not depend on
any fitted model.
"""

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cobaya.log import LoggedError
from cobaya.model import Model

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph, compute_input_values
from cobaya_dali.cobaya_interface.model.parameters import build_model_priors
from cobaya_dali.cobaya_interface.model.probe import Probe, compute_mock_point, get_probes
from cobaya_dali.cobaya_interface.model.user_input import UserInput
from cobaya_dali.cobaya_interface.runs.input_changes import apply_parameter_changes
from cobaya_dali.errors import InputError, TheoryError
from cobaya_dali.log_filters import suppress_logging
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.measurements import Measurement

log = logging.getLogger("forecast")

# The blocks of the input that `unmodelled` may change.
UNMODELLED_BLOCKS = ("params", "likelihood", "theory")
# Observables that agree to this relative tolerance differ only by rounding.
IDENTITY_TOLERANCE = 1e-12
# Options that locate code or configure Cobaya, and so need not change the observables.
ADMINISTRATIVE_OPTIONS = ("python_path", "speed", "stop_at_error")

# A likelihood's name, followed by the keys that lead to one of its nested options.
type OptionPath = tuple[str, ...]


@dataclass(frozen=True)
class MockData:
    """The data of every mock likelihood, by name.

    Attributes
    ----------
    observables : dict of (m,) arrays
    measurements : dict
        Those observables, with the noise that the fitted likelihoods assume.
    fiducial_states : dict
        The results of `Probe.read_fiducial`, such as the coordinates of P(k).
    call_count : int
        The number of theory calls used to generate the data.
    """

    observables: dict[str, Array]
    measurements: dict[str, Measurement]
    fiducial_states: dict[str, Any]
    call_count: int


class DataGeneratingModel:
    """The `user_input` with the `unmodelled` option, which may be None, applied to it.

    `mock_names` are the likelihoods that have a fiducial. Construction checks the option and makes
    no theory call.

    Attributes
    ----------
    true_values : dict
        Every input parameter at the fiducial.
    """

    def __init__(self, user_input: UserInput, mock_names: Sequence[str], unmodelled: Any) -> None:
        changes = options.parse_mapping(
            options.default_to_empty(unmodelled), UNMODELLED_BLOCKS, "unmodelled"
        )
        self._mock_names = mock_names
        if unmodelled is not None:
            _require_mocks(mock_names, list(user_input.copy_block("likelihood")))
        theory_changes = options.parse_mapping(
            changes.get("theory", {}), user_input.copy_block("theory"), "unmodelled.theory"
        )
        likelihood_changes = options.parse_mapping(
            changes.get("likelihood", {}), mock_names, "unmodelled.likelihood"
        )
        values = options.parse_number_mapping(changes.get("params", {}), None, "unmodelled.params")
        base_input = _apply_option_changes(user_input, "theory", theory_changes)
        self._true_input = _apply_true_values(base_input, values, mock_names)
        self._likelihood_changes: dict[OptionPath, Any] = {}
        for name, entry in likelihood_changes.items():
            entry = options.parse_mapping(entry, None, f"unmodelled.likelihood.{name}")
            self._likelihood_changes.update(_flatten_options(entry, (name,)))
        model = self._build_model(self._likelihood_changes)
        self.true_values = get_fiducial_inputs(model)
        # The unchanged likelihood options, at the true cosmology, define the noise and coordinates.
        # They may reject a parameter that only a changed likelihood introduces.
        declared_names = set(base_input.copy_block("params"))
        excluded = _get_exclusive_inputs(model, likelihood_changes) - declared_names
        values = {name: value for name, value in values.items() if name not in excluded}
        self._analysis_input = _apply_true_values(base_input, values, mock_names)

    def generate_data(self, cache_directory: Path | None) -> MockData:
        """Generate the mock data. Probes may store expensive results in `cache_directory`."""
        analysis_model = self._analysis_input.build_model()
        unchanged = self._compute_observables(analysis_model)
        observables = unchanged
        call_count = 1
        if self._likelihood_changes:
            observables = self._compute_observables(self._build_model(self._likelihood_changes))
            require_same_shapes(observables, unchanged)
            call_count += 1 + self._require_signal_changes(observables, unchanged)
        measurements = {}
        states = {}
        for name, data in observables.items():
            probe = analysis_model.likelihood[name]
            probe.cache_directory = cache_directory
            measurements[name] = probe.measurement(data).with_noise_at(data)
            if probe.has_fiducial_state:
                states[name] = probe.fiducial_state
        return MockData(observables, measurements, states, call_count)

    def _build_model(self, likelihood_changes: Mapping[OptionPath, Any]) -> Model:
        """Build the model with the true theory and parameters, and `likelihood_changes`."""
        by_likelihood: dict[str, dict[str, Any]] = {}
        for (name, *keys), value in likelihood_changes.items():
            by_likelihood.setdefault(name, {})[".".join(keys)] = value
        return _apply_option_changes(self._true_input, "likelihood", by_likelihood).build_model()

    def _compute_observables(self, model: Model) -> dict[str, Array]:
        """Return each mock's observables, (m,), at the fiducial of `model`."""
        components = ComponentGraph(model)
        inputs = components.set_current_point(_compute_fiducial_point(model))
        for name in components.include_upstream(self._mock_names):
            failure = components.calculate(name, inputs, strict=True)
            if failure:
                raise TheoryError(f"The model of the mock data fails at its fiducial: {failure}")
        observables = {name: _read_observables(model.likelihood[name]) for name in self._mock_names}
        if not all(np.isfinite(values).all() for values in observables.values()):
            raise TheoryError("The model of the mock data is not finite at its fiducial.")
        return observables

    def _require_signal_changes(
        self, changed: Mapping[str, Array], unchanged: Mapping[str, Array]
    ) -> int:
        """Reject a change that does not affect the signal, whose bias would be reported as zero.

        `changed` and `unchanged` are the observables with all likelihood changes and with none.
        Each change is omitted in turn. Returns the number of theory calls used.
        """
        call_count = 0
        for path, value in self._likelihood_changes.items():
            name, option, *_ = path
            fitted_value = _get_option(self._analysis_input.completed_info["likelihood"], path)
            if option in ADMINISTRATIVE_OPTIONS or _is_equal(fitted_value, value):
                continue
            model = self._build_model_without(path)
            reference = unchanged
            if model is not None:
                reference = self._compute_observables(model)
                call_count += 1
            if _is_same_signal(reference[name], changed[name]):
                raise InputError(
                    f"unmodelled.likelihood.{'.'.join(path)} does not change the signal of {name}: "
                    "it sets only the noise or sky area, or `params` or `fiducial` overrides it. "
                    "Remove it, or compare its values with `sweep`."
                )
        return call_count

    def _build_model_without(self, path: OptionPath) -> Model | None:
        """Return the model without the change at `path`, or None if no change is left.

        If the remaining changes are invalid without it, the enclosing option is omitted too.
        """
        changes = self._likelihood_changes
        remaining = {key: value for key, value in changes.items() if key[: len(path)] != path}
        if not remaining:
            return None
        with contextlib.suppress(InputError, LoggedError), suppress_logging(logging.ERROR):
            return self._build_model(remaining)
        return self._build_model_without(path[:-1])


def get_mock_names(model: Model) -> list[str]:
    """Return the names of the likelihoods whose data are generated at a fiducial."""
    return [name for name, probe in get_probes(model).items() if probe.fiducial is not None]


def get_fiducial_inputs(model: Model) -> dict[str, Any]:
    """Return every input parameter of `model` at the point where its mock data are made."""
    return dict(compute_input_values(model, _compute_fiducial_point(model)))


def require_same_shapes(generated: Mapping[str, Array], fitted: Mapping[str, Array]) -> None:
    """Reject mock data whose number of observables differs from that of the fitted model."""
    for name, values in generated.items():
        if values.shape != fitted[name].shape:
            raise InputError(
                f"unmodelled changes what {name} measures: the mock data have {values.size} "
                f"observables, but the fitted model has {fitted[name].size}. Give both models the "
                "same channels, multipoles and redshifts."
            )


def _compute_fiducial_point(model: Model) -> list[float]:
    """Return the point of the mock data, moved just inside any prior bound that it lies on."""
    point = compute_mock_point(model)
    offset = build_model_priors(model).compute_bound_offset(point)
    return (point + offset).tolist()


def _read_observables(probe: Probe) -> Array:
    """Return a mock's observables, (m,), while the provider is at the fiducial."""
    state = probe.current_state
    if probe.has_fiducial_state:
        probe.fiducial_state = probe.read_fiducial(**state["params"])
        probe.calculate(state, **state["params"])
    return state["observables"]


def _require_mocks(mock_names: Sequence[str], likelihood_names: Sequence[str]) -> None:
    """Reject `unmodelled` if there is no mock, and warn about likelihoods that it ignores."""
    if not mock_names:
        raise InputError("unmodelled changes mock data, but no likelihood has a fiducial.")
    measured = [name for name in likelihood_names if name not in mock_names]
    if measured:
        log.warning(
            "unmodelled changes only mock data, so it does not affect %s.", ", ".join(measured)
        )


def _get_exclusive_inputs(model: Model, likelihood_names: Collection[str]) -> set[str]:
    """Return the input parameters of `likelihood_names` that no other component takes."""
    likelihoods = [model.likelihood[name] for name in likelihood_names]
    inputs = {name for likelihood in likelihoods for name in likelihood.input_params}
    for component in model.components:
        if component not in likelihoods:
            inputs.difference_update(component.input_params)
    return inputs


def _apply_true_values(
    user_input: UserInput, values: Mapping[str, float], mock_names: Sequence[str]
) -> UserInput:
    """Return the input with the parameters of `unmodelled.params` fixed at their true values."""
    entries = user_input.completed_info["params"]
    sampled = [name for name in values if "prior" in entries.get(name, {})]
    if sampled:
        raise InputError(
            f"unmodelled.params: {', '.join(sampled)} is fitted, so give it in `fiducial`."
        )
    return apply_parameter_changes(user_input, values, mock_names, {})


def _apply_option_changes(
    user_input: UserInput, block: str, changes: Mapping[str, Any]
) -> UserInput:
    """Return the input with `changes`, {component: {option: value}}, applied to `block`."""
    entries = user_input.copy_block(block)
    for name, entry in changes.items():
        entries[name] = user_input.build_entry(block, name, entry, f"unmodelled.{block}.{name}")
    return user_input.with_blocks(**{block: entries})


def _flatten_options(
    entries: Mapping[str, Any], prefix: OptionPath
) -> Iterator[tuple[OptionPath, Any]]:
    """Yield the path and value of each leaf of nested options, whose keys may be dotted."""
    for key, value in entries.items():
        path = (*prefix, *str(key).split("."))
        # A fiducial is one point, so it is replaced entirely.
        if isinstance(value, Mapping) and value and key != "fiducial":
            yield from _flatten_options(value, path)
        else:
            yield path, value


def _is_same_signal(first: Array, second: Array) -> bool:
    """Return whether two vectors of observables agree to IDENTITY_TOLERANCE."""
    if first.shape != second.shape:
        return False
    return np.allclose(first, second, rtol=IDENTITY_TOLERANCE, atol=0)


def _is_equal(first: Any, second: Any) -> bool:
    """Return whether two option values, which may be sequences or arrays, are equal."""
    return np.array_equal(np.array(first, dtype=object), np.array(second, dtype=object))


def _get_option(entries: Any, path: OptionPath) -> Any:
    """Return the value at `path` in nested mappings, or None if it is absent."""
    for key in path:
        entries = entries.get(key) if isinstance(entries, Mapping) else None
    return entries
