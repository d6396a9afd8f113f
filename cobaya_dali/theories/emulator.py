"""A Cobaya theory that serves a forecast's saved emulator."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cobaya.log import LoggedError
from cobaya.theory import Theory
from cobaya.tools import deepcopy_where_possible

from cobaya_dali.cobaya_interface.model.provider_proxy import ProviderProxy
from cobaya_dali.cobaya_interface.model.record_entries import get_parameter_entry_name
from cobaya_dali.cobaya_interface.model.standard_products import (
    STANDARD_PRODUCTS,
    collect_power_redshifts,
)
from cobaya_dali.errors import ForecastError, InputError
from cobaya_dali.io.cache.disk_cache import compute_digest
from cobaya_dali.io.cache.flat_record import RecordSchema
from cobaya_dali.io.formats.emulator_file import read_emulator_file
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.theories.accuracy_monitor import AccuracyMonitor
from cobaya_dali.theories.emulator_inputs import require_no_new_input, require_same_inputs
from cobaya_dali.theories.emulator_requirements import (
    RequestedProducts,
    RequirementParser,
    require_stored_products,
)
from cobaya_dali.theories.trust_region_monitor import TrustRegionMonitor
from cobaya_dali.version import __version__


class EmulatorError(LoggedError, ForecastError):
    """A fatal error of the emulator. Neither Cobaya nor a forecast treats it as a failed point."""


class Emulator(Theory):
    """Provides the products and derived parameters of a forecast's theories, from its `file`."""

    file: str

    def initialize(self) -> None:
        with self._convert_errors():
            if not self.file:
                raise InputError("file: must be the path of a .emulator.npz that Forecast wrote.")
            self._stored = read_emulator_file(Path(self.file).expanduser())
            if not self._stored.validated_emulator.max_chi2_error:
                raise InputError(
                    f"{self.file} has no tested region, since its forecast had `check: false`. "
                    "Run that forecast again without it."
                )
        self._schema = RecordSchema(self._stored.structure)
        self._override_state: dict[str, Any] = {}
        self._parser = RequirementParser(name=self.get_name())
        self._requested_parameters: set[str] = set()
        self._products = RequestedProducts(
            self._schema,
            lambda: self._override_state or self.current_state,
            partial(EmulatorError, self.log, "%s"),
        )
        self.provides = getattr(self, "provides", None) or self._stored.description["provides"]

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """Re-raise any `ForecastError` in the block as an `EmulatorError`, which stops the run."""
        try:
            yield
        except EmulatorError:
            raise
        except ForecastError as error:
            raise EmulatorError(self.log, "%s", str(error)) from error

    @contextmanager
    def _override_outputs(self, outputs: Array) -> Iterator[None]:
        """Provide the products of `outputs`, (m,), in the block, instead of the current point's."""
        self._override_state = {"outputs": outputs}
        try:
            yield
        finally:
            self._override_state = {}

    def get_version(self) -> str:
        return __version__

    def get_provider(self) -> ProviderProxy:
        return self._products

    def get_can_support_params(self) -> list[str]:
        # Claim every parameter that the real theory would, so that Cobaya assigns the same ones.
        return [*self._stored.description["inputs"], *self._stored.description["accepted"]]

    def get_allow_agnostic(self) -> bool:
        return self._stored.description["agnostic"]

    def get_can_provide_params(self) -> list[str]:
        split_names = [entry_name.split(" ", 1) for entry_name in self._schema.columns]
        return [parts[1] for parts in split_names if parts[0] == "parameter"]

    def get_can_provide_methods(self) -> dict[str, Any]:
        # Offer all of the theory's standard products, so that an error can name what is missing.
        description = self._stored.description
        offered = {*description.get("offered", STANDARD_PRODUCTS), *description["requests"]}
        return dict.fromkeys(offered - set(self.get_can_provide_params()))

    def must_provide(self, **requirements: Any) -> None:
        super().must_provide(**requirements)
        description = self._stored.description
        for name, options in requirements.items():
            if name in description["requests"]:
                if compute_digest(options or None) not in description["requests"][name]:
                    raise self._products.make_missing_error(f"{name} with the options {options}")
            elif name in self.get_can_provide_params():
                self._requested_parameters.add(name)
            elif name in STANDARD_PRODUCTS:
                # The parser removes entries from the options that it is given.
                self._parser.must_provide(**{name: deepcopy_where_possible(options)})
            else:
                raise self._products.make_missing_error(name)
        self._select_requested_products()

    def _select_requested_products(self) -> None:
        """Raise for a requirement that is not stored, and restrict the grids to those requested."""
        description = self._stored.description
        requests = self._parser.requested()
        stored_products = ProviderProxy(
            self._schema,
            lambda: {"outputs": self._stored.validated_emulator.emulator.base_outputs},
            partial(EmulatorError, self.log, "%s"),
        )
        require_stored_products(stored_products, requests, description["own_redshifts"])
        self._products.requests = requests
        if not description["own_redshifts"]:
            redshifts = collect_power_redshifts(requests)
            if "sigma8" in {*description["inputs"], *self._requested_parameters}:
                redshifts = np.append(redshifts, 0.0)
            self._products.power_redshifts = redshifts

    def initialize_with_provider(self, provider: Any) -> None:
        super().initialize_with_provider(provider)
        with self._convert_errors():
            require_no_new_input(self._stored, provider.model, list(self.input_params))
            require_same_inputs(self._stored, provider.model.parameterization)
        self._region_monitor = TrustRegionMonitor(self._stored, provider, self.log)
        self._accuracy_monitor = AccuracyMonitor(self._stored, self, self._override_outputs)

    def calculate(self, state: dict[str, Any], want_derived: bool = True, **params: float) -> bool:
        stored = self._stored
        point = stored.unwrap_point([self.provider.params[name] for name in stored.parameters])
        predictive_std = stored.validated_emulator.predict_std(point)
        with self._convert_errors():
            if np.isinf(predictive_std):
                self._region_monitor.record_rejected_point(point)
                return False
            if not self._region_monitor.is_evaluating:
                self._region_monitor.record_accepted_point()
                self._accuracy_monitor.record_point(point, predictive_std)
        outputs = stored.validated_emulator.emulator(point[None])[0]
        state["outputs"] = outputs
        state["derived"] = {
            name: float(self._schema.extract_entry(get_parameter_entry_name(name), outputs))
            for name in self.output_params
        }
        return True

    def __exit__(self, exception_type: Any, *exception_info: Any) -> None:
        super().__exit__(exception_type, *exception_info)
        # Also check after a sampler's error, which the trust region may have caused. An
        # EmulatorError has already stated its cause.
        if exception_type is not EmulatorError:
            with self._convert_errors():
                self._region_monitor.check_finished_run()
                self._accuracy_monitor.check_accuracy()
