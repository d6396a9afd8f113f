"""The base class of likelihoods that expose their observables, and so have DALI tensors."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from cobaya import mpi
from cobaya.likelihood import Likelihood
from cobaya.model import Model

from cobaya_dali.cobaya_interface.model.component_errors import (
    convert_to_logged_error,
    require_no_shadowed_option,
)
from cobaya_dali.cobaya_interface.model.parameters import (
    build_model_priors,
    compute_reference_point,
    merge_fiducials,
    parse_sampled_values,
)
from cobaya_dali.errors import InputError, TheoryError
from cobaya_dali.numerics.arrays import Array, describe_point
from cobaya_dali.problem.measurements import Measurement
from cobaya_dali.report.figures.experiment import ExperimentPart


class Probe(Likelihood):
    """A likelihood in two parts: the theory's prediction, and its comparison with data.

    Subclasses define `observables` and `measurement`; the other hooks are optional. With a
    `fiducial`, the probe is a mock: its data are the model's prediction at that point.

    Attributes
    ----------
    cache_directory : Path or None
        Where `measurement` may store expensive results. A forecast sets it.
    fiducial_state : object
        The value that `read_fiducial` returned.
    nuisance_defaults : dict
        The mock's values of the parameters that `fiducial` may omit.
    """

    # No hook is named `get_*`, since Cobaya treats such a method as a product of the component.

    fiducial: dict[str, float] | None = None

    def observables(self, /, **params: float) -> Array:
        """Compute the prediction, shape (m,), from `self.provider` and the input parameters.

        Keep noise, sky fraction and cuts out of it, so that experiments can share it.
        """
        raise NotImplementedError

    def measurement(self, mock: Array | None) -> Measurement:
        """Return the data and their noise model.

        `mock` is the prediction at the fiducial, shape (m,), or None if there is no `fiducial`.
        """
        raise NotImplementedError

    def read_fiducial(self, /, **params: float) -> Any:
        """Return any further theory values needed at the fiducial, from `self.provider`.

        The result is stored as `self.fiducial_state`, which is None while a run times its first
        calls. A probe that overrides this method is never emulated.
        """

    @property
    def has_fiducial_state(self) -> bool:
        """Whether this is a mock that overrides `read_fiducial`."""
        return self.fiducial is not None and type(self).read_fiducial is not Probe.read_fiducial

    def count_observables(self) -> int:
        """Return the number of observables, or a lower bound, so that oversized runs fail early."""
        return 0

    def measurement_options(self) -> Collection[str]:
        """Return the options that `observables` does not read, which the cache key then omits."""
        return ()

    def suggest_start_point(self) -> dict[str, float]:
        """Return parameter values near the mode, from which to start the best-fit search."""
        return {}

    def require_independent(self, other: Probe) -> None:
        """Raise an InputError if this probe and `other` must not be combined in one posterior."""

    def require_distinct(self, likelihoods: Mapping[str, Any]) -> None:
        """Raise an InputError if this probe conflicts with any of the model's `likelihoods`.

        These include this probe, and likelihoods that are not probes.
        """

    def format_title(self) -> str:
        """Return the probe's name as the report page and the figures show it."""
        return self.get_name().removeprefix("cobaya_dali.")

    def describe_experiment(self, measurement: Measurement) -> list[ExperimentPart]:
        """Describe the resolved options, for the report page and the experiment figure."""
        return []

    def set_instance_defaults(self) -> None:
        super().set_instance_defaults()
        self._is_prediction_only = False
        # (measurement, fiducial state), keyed by `is_on_bounds`; see `_select_measurement`.
        self._measurement_cache: dict[bool, tuple[Measurement, Any]] = {}
        # The fiducial values that lie on a bound of their prior, by parameter name.
        self._fiducial_on_bounds: dict[str, float] = {}
        self.cache_directory: Path | None = None
        self.fiducial_state: Any = None
        self.nuisance_defaults: dict[str, float] = {}

    @convert_to_logged_error
    def initialize_with_provider(self, provider: Any) -> None:
        super().initialize_with_provider(provider)
        require_no_shadowed_option(self, provider)
        self._measurement_cache.clear()
        if self.fiducial is not None:
            point = compute_mock_point(provider.model)
            priors = build_model_priors(provider.model)
            offsets = priors.compute_bound_offset(point)
            self._fiducial_on_bounds = {
                name: value for name, value, offset in zip(priors.names, point, offsets) if offset
            }

    def calculate(
        self, state: dict[str, Any], want_derived: bool = True, /, **params: float
    ) -> bool:
        """Store the prediction in `state`, with the fiducial state that was used to compute it."""
        state["observables"] = self._compute_checked_observables(params)
        state["fiducial_state"] = self.fiducial_state
        return True

    @convert_to_logged_error
    def _compute_checked_observables(self, params: dict[str, float]) -> Array:
        """Return `observables` as a float array, shape (m,), rejecting complex or masked values."""
        values = self.observables(**params)
        if np.iscomplexobj(values) or np.ma.is_masked(values):
            raise InputError(
                f"{self.get_name()}.observables gave complex or masked numbers. Return real and "
                "imaginary parts as separate entries, and leave out those that are not measured."
            )
        return np.array(values, dtype=float, ndmin=1)

    @property
    def current_logp(self) -> float:
        """The log-likelihood at the current point.

        It is computed on demand, so that mock data can be predicted before a measurement exists.
        """
        if self._is_prediction_only:
            return 0.0
        state = self.current_state
        if "logp" not in state:
            measurement = self._select_measurement()
            # The first point is predicted before `read_fiducial` has run.
            if state["fiducial_state"] is not self.fiducial_state:
                self.calculate(state, **state["params"])
            state["logp"] = self._compute_data_logp(measurement, state["observables"])
        return float(state["logp"])

    def logp(self, _derived: Any = None, **params: float) -> float:
        measurement = self._select_measurement()
        return self._compute_data_logp(measurement, self._compute_checked_observables(params))

    @convert_to_logged_error
    def _select_measurement(self) -> Measurement:
        """Return the measurement for the current point, and set the matching `fiducial_state`.

        A theory can be discontinuous at a prior bound, as CAMB is at mnu = 0. A fiducial on a bound
        therefore means the limit from inside, except at points that are on the same bounds.
        """
        is_on_bounds = bool(self._fiducial_on_bounds) and all(
            self.provider.get_param(name) == value
            for name, value in self._fiducial_on_bounds.items()
        )
        if is_on_bounds not in self._measurement_cache:
            build = self._build_measurement_and_state
            # Under cobaya-run every rank reaches this line, but not every rank reaches a bound.
            is_collective = mpi.process_state and self.fiducial is not None and not is_on_bounds
            if is_collective:
                build = mpi.from_root(build)
            self._measurement_cache[is_on_bounds] = build(is_on_bounds)
        measurement, self.fiducial_state = self._measurement_cache[is_on_bounds]
        return measurement

    @convert_to_logged_error
    def _compute_data_logp(self, measurement: Measurement, observables: Array) -> float:
        """Return -chi2 / 2 of `observables`, shape (m,), or -inf if chi2 is NaN."""
        if measurement.data is not None:
            require_observable_count(self.get_name(), len(observables), len(measurement.data))
        chi2 = float(measurement.chi2(observables))
        return -np.inf if math.isnan(chi2) else -chi2 / 2

    def _build_measurement_and_state(self, is_on_bounds: bool) -> tuple[Measurement, Any]:
        """Return the measurement and the fiducial state, evaluating the model for a mock."""
        if self.fiducial is None:
            return self.measurement(None), None
        model = self.provider.model
        require_independent_probes(model)
        priors = build_model_priors(model)
        mock_point = compute_mock_point(model)
        current_point = self.provider.get_param(priors.names)
        if not is_on_bounds:
            mock_point = mock_point + priors.compute_bound_offset(mock_point)
        with disable_data_comparison(model):
            has_failed = np.isneginf(model.loglikes(mock_point, return_derived=False)).all()
            state = self.current_state
            if self.has_fiducial_state and not has_failed:
                self.fiducial_state = self.read_fiducial(**state["params"])
                self.calculate(state, **state["params"])
            mock = state["observables"]
            # Restore the point under evaluation, which every component still has cached.
            model.loglikes(current_point, return_derived=False)
        if has_failed or not np.isfinite(mock).all():
            location = describe_point(priors.names, mock_point)
            raise TheoryError(
                f"fiducial: the theory fails at {location}, so there are no mock data."
            )
        return self.measurement(mock), self.fiducial_state


def require_observable_count(name: str, predicted_count: int, data_count: int) -> None:
    """Reject a prediction of the wrong length, which NumPy might broadcast against the data."""
    if predicted_count != data_count:
        raise InputError(
            f"{name} predicts {predicted_count} observables, but its data hold {data_count}."
        )


def get_probes(model: Model) -> dict[str, Probe]:
    """Return the likelihoods of `model` that are probes, by name."""
    return {
        name: likelihood
        for name, likelihood in model.likelihood.items()
        if isinstance(likelihood, Probe)
    }


def require_independent_probes(model: Model) -> None:
    """Run every probe's `require_independent` and `require_distinct` checks."""
    for first, second in itertools.permutations(get_probes(model).values(), 2):
        first.require_independent(second)
    for probe in get_probes(model).values():
        probe.require_distinct(model.likelihood)


@contextmanager
def disable_data_comparison(model: Model) -> Iterator[None]:
    """Make the probes of `model` compute only their observables, and report a logp of zero."""
    for probe in get_probes(model).values():
        probe._is_prediction_only = True
    try:
        yield
    finally:
        for probe in get_probes(model).values():
            probe._is_prediction_only = False


def resolve_mock_fiducial(model: Model) -> dict[str, float]:
    """Return the mocks' values of the sampled parameters, validated and merged.

    A value in any mock's `fiducial` takes precedence over another mock's nuisance default.
    """
    priors = build_model_priors(model)
    fiducials = {}
    defaults = {}
    for name, probe in get_probes(model).items():
        if probe.fiducial is None:
            continue
        fiducials[name] = parse_sampled_values(model, priors, probe.fiducial, f"{name}.fiducial")
        required = [key for key in priors.names if probe in model.sampled_dependence.get(key, ())]
        omitted = [key for key in required if key not in fiducials[name]]
        missing = [key for key in omitted if key not in probe.nuisance_defaults]
        if missing:
            raise InputError(f"{name}.fiducial lacks {', '.join(missing)}: add a value for each.")
        defaults[name] = {key: probe.nuisance_defaults[key] for key in omitted}
    explicit_values = merge_fiducials(fiducials)
    for name, probe_defaults in defaults.items():
        fiducials[name] |= {
            key: value for key, value in probe_defaults.items() if key not in explicit_values
        }
        priors.require_within_bounds(fiducials[name], f"{name}.fiducial")
    return merge_fiducials(fiducials)


def compute_mock_point(model: Model) -> Array:
    """Return the point at which mock data are generated, shape (n,).

    Parameters on which no mock depends take their reference values.
    """
    priors = build_model_priors(model)
    fiducial = resolve_mock_fiducial(model)
    reference_values = zip(priors.names, compute_reference_point(model.prior, priors))
    return np.array([fiducial.get(name, value) for name, value in reference_values])
