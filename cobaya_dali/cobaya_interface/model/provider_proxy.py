"""A replacement for a theory behind Cobaya's provider, which serves products from a vector."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from cobaya.theories.cosmo.boltzmannbase import BoltzmannBase, H_units_conv_factor
from scipy.spatial import KDTree

from cobaya_dali.cobaya_interface.model.provider_calls import ProviderCall
from cobaya_dali.cobaya_interface.model.record_entries import (
    CALL_ENTRY_PREFIX,
    get_grid_entry_name,
    get_parameter_entry_name,
)
from cobaya_dali.cobaya_interface.model.standard_products import (
    CMB_SPECTRUM_PRODUCTS,
    FIRAS_TEMPERATURE,
    REDSHIFT_TOLERANCE,
    TOTAL_MATTER_PAIR,
    collect_power_redshifts,
    get_standard_requests,
    is_close_to_any,
)
from cobaya_dali.errors import InputError
from cobaya_dali.io.cache.flat_record import POWER_GRID_PREFIX, RecordSchema
from cobaya_dali.numerics.arrays import Array

# An error message lists at most this many missing redshifts.
MAX_LISTED_REDSHIFTS = 6


class MissingProductError(InputError):
    """A likelihood requested a product that the record does not contain."""


class ProviderProxy:
    """Serves a theory's products from a flat vector of exact or emulated outputs.

    Every attribute whose name starts with `get_` is a product's getter, so no other method may have
    that prefix.

    Parameters
    ----------
    schema : RecordSchema
        Locates each entry in the vector.
    get_state : callable
        Returns the current point's state dictionary, which has the vector under "outputs".
    make_error : callable
        Maps a message to the exception to raise for a missing product.
    """

    # Cobaya's `get_Pk_interpolator` reads `log` and `current_state`.
    log = logging.getLogger("emulator")

    def __init__(
        self,
        schema: RecordSchema,
        get_state: Callable[[], dict[Any, Any]],
        make_error: Callable[[str], Exception] = MissingProductError,
    ) -> None:
        self.schema = schema
        self._get_state = get_state
        self._make_error = make_error
        self._ell_factors: dict[tuple, Array] = {}
        self._redshift_indices: dict[tuple, Array] = {}
        # Recorded calls take precedence, since a user's theory may give a product of a standard
        # name in a different form.
        for entry_name in schema.columns:
            if entry_name.startswith(CALL_ENTRY_PREFIX):
                method = entry_name.split()[1]
                setattr(self, method, partial(self._replay_call, method))

    @property
    def current_state(self) -> dict[Any, Any]:
        """The current point's state, in which Cobaya caches its interpolators of P(k)."""
        return self._get_state()

    def make_missing_error(self, description: str) -> Exception:
        """Return the exception for a request for the product that `description` names."""
        return self._make_error(
            f"The emulator does not hold {description}. Run cobaya_dali.Forecast on these "
            "likelihoods and parameters with the real theory, and use its emulator."
        )

    def read_entry(self, entry_name: str, description: str = "") -> Any:
        """Return one entry at the current point. `description` names it in an error message."""
        if entry_name not in self.schema.columns:
            raise self.make_missing_error(description or entry_name)
        return self.schema.extract_entry(entry_name, self._get_state()["outputs"])

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """Create and memoize the getter of a product."""
        if not method.startswith("get_"):
            raise AttributeError(method)
        product = method.removeprefix("get_")
        if product not in self.schema.columns:
            getter = partial(self._replay_call, method)
        elif product in CMB_SPECTRUM_PRODUCTS:
            getter = partial(self._read_spectra, product)
        else:
            getter = partial(self._read_redshift_product, product)
        setattr(self, method, getter)
        return getter

    def get_param(self, name: str) -> Any:
        """Return a derived parameter."""
        return self.read_entry(get_parameter_entry_name(name), name)

    def get_Pk_grid(self, var_pair: Any = TOTAL_MATTER_PAIR, nonlinear: bool = True) -> Any:
        """Return (k, z, P), as Cobaya's Boltzmann codes do."""
        entry_name = get_grid_entry_name(POWER_GRID_PREFIX, bool(nonlinear), *sorted(var_pair))
        linearity = "nonlinear" if nonlinear else "linear"
        description = f"the {linearity} Pk_grid of {', '.join(var_pair)}"
        k, z, power = self.read_entry(entry_name, description)
        is_auto_spectrum = len(set(var_pair)) == 1
        return k, z, np.exp(power) if is_auto_spectrum else power

    get_Pk_interpolator = BoltzmannBase.get_Pk_interpolator

    def get_sigma_R(self, var_pair: Any = TOTAL_MATTER_PAIR) -> Any:
        """Return (z, R, sigma), as Cobaya's Boltzmann codes do."""
        return self.read_entry(get_grid_entry_name("sigma_R", *sorted(var_pair)))

    def find_redshift_indices(self, product: str, redshifts: Array) -> Array:
        """Return the index in `product`'s entry of each redshift, or pair of redshifts.

        The index is -1 for a pair in descending order. A missing redshift raises an error.
        """
        stored = self.read_entry(f"{product} z", product)
        has_pairs = stored.ndim == 2
        stored = stored.reshape(len(stored), -1)
        requested = redshifts.reshape(-1, 2 if has_pairs else 1)
        indices = KDTree(stored).query(requested)[1]
        is_descending = requested[:, 0] > requested[:, -1]
        is_stored = np.isclose(stored[indices], requested, rtol=REDSHIFT_TOLERANCE).all(axis=1)
        missing = requested[~is_stored & ~is_descending]
        if len(missing):
            listing = ", ".join(f"{z:g}" for z in missing.ravel()[:MAX_LISTED_REDSHIFTS])
            raise self.make_missing_error(f"{product} at z = {listing}")
        shape = redshifts.shape[: redshifts.ndim - has_pairs] or (1,)
        return np.where(is_descending, -1, indices).reshape(shape)

    def _replay_call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        entry_name = ProviderCall(method, args, kwargs).entry_name
        return self.read_entry(entry_name, f"{method} with those arguments")

    def _read_spectra(
        self, product: str, ell_factor: bool = False, units: str = "FIRASmuK2"
    ) -> dict[str, Array]:
        """Return CMB spectra. The options are those of Cobaya's `get_Cl`."""
        spectra = self.read_entry(product)
        if not ell_factor and units == "FIRASmuK2":
            return spectra
        temperature = self.read_entry(f"{product} limits")[1]
        unit_ratio = _compute_unit_ratio(units, temperature)
        for name in spectra.keys() - {"ell"}:
            # Each "p" in the name is a factor of the lensing potential, which is dimensionless.
            potential_count = name.count("p")
            # Cobaya applies no factor of ell to the potential in CLASS's unlensed spectra.
            if ell_factor and not (potential_count and product == "unlensed_Cl"):
                key = (product, name)
                if key not in self._ell_factors:
                    ell = np.arange(len(spectra[name]), dtype=float)
                    exponent = 1 + potential_count / 2
                    self._ell_factors[key] = (ell * (ell + 1)) ** exponent / (2 * np.pi)
                spectra[name] *= self._ell_factors[key]
            if unit_ratio != 1:
                spectra[name] *= unit_ratio ** (2 - potential_count)
        return spectra

    def _read_redshift_product(
        self, product: str, z: Any = None, units: str = "km/s/Mpc", z_pairs: Any = None
    ) -> Array:
        """Return a function of redshift. The options are those of Cobaya's getters."""
        redshifts = np.array(z if z_pairs is None else z_pairs, dtype=float, ndmin=1)
        key = (product, redshifts.shape, redshifts.tobytes())
        if key not in self._redshift_indices:
            self._redshift_indices[key] = self.find_redshift_indices(product, redshifts)
        indices = self._redshift_indices[key]
        values = self._get_state()["outputs"][self.schema.columns[product]][indices]
        if product == "Hubble" and units != "km/s/Mpc":
            values *= H_units_conv_factor[units] / H_units_conv_factor["km/s/Mpc"]
        # The distance for a pair of redshifts in descending order is zero.
        return np.where(indices < 0, 0.0, values) if product.endswith("_2") else values


def _compute_unit_ratio(units: str, temperature: float) -> float:
    """Return the factor that converts a CMB amplitude from FIRASmuK2's unit to that of `units`."""
    if units == "FIRASmuK2":
        return 1
    scales = {"1": 1, "muK2": 1e6 * temperature, "K2": temperature, "FIRASK2": FIRAS_TEMPERATURE}
    return scales[units] / (1e6 * FIRAS_TEMPERATURE)


def has_custom_redshift_grid(theory: Any, proxy: ProviderProxy) -> bool:
    """Return whether `theory` chooses the redshifts of P(k) itself, as CLASS does.

    `proxy` serves the theory's stored products.
    """
    requests = get_standard_requests(theory)
    for key, request in requests.items():
        if isinstance(key, tuple) and key[0] == "Pk_grid":
            stored = proxy.get_Pk_grid(var_pair=key[2:], nonlinear=key[1])[1]
            requested = np.append(collect_power_redshifts(requests), 0.0)
            if not is_close_to_any(request["z"], stored).all():
                return True
            if not is_close_to_any(stored, requested).all():
                return True
    return False
