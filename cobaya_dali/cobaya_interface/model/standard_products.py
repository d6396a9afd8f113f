"""The products that Cobaya's Boltzmann codes provide, converted to entries of a record.

A standard product is stored once, in fixed units, so that any likelihood can request it in any
form. Other products are stored per call; see `provider_calls`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.model.record_entries import get_grid_entry_name
from cobaya_dali.io.cache.flat_record import POWER_GRID_PREFIX
from cobaya_dali.numerics.arrays import Array

CMB_SPECTRUM_PRODUCTS = ("Cl", "unlensed_Cl", "lensed_scal_Cl")
# The products that are functions of a redshift, or of a pair of redshifts.
REDSHIFT_PRODUCTS = (
    "Hubble",
    "Omega_b",
    "Omega_cdm",
    "Omega_nu_massive",
    "angular_diameter_distance",
    "angular_diameter_distance_2",
    "comoving_radial_distance",
    "fsigma8",
    "sigma8_z",
)
STANDARD_PRODUCTS = (
    *CMB_SPECTRUM_PRODUCTS,
    *REDSHIFT_PRODUCTS,
    "Pk_grid",
    "Pk_interpolator",
    "sigma_R",
)
# Cobaya's default `var_pair`, which selects the total matter power spectrum.
TOTAL_MATTER_PAIR = ("delta_tot", "delta_tot")
# The CMB temperature in kelvin that defines Cobaya's units FIRASK2 and FIRASmuK2.
FIRAS_TEMPERATURE = 2.7255
# The relative tolerance within which Cobaya treats two redshifts as equal.
REDSHIFT_TOLERANCE = 1e-5


def is_standard_product(theory: Any, requirement: str) -> bool:
    """Return whether `theory` provides `requirement` as Cobaya's Boltzmann codes do."""
    return requirement in STANDARD_PRODUCTS and hasattr(theory, "requested")


def get_standard_requests(theory: Any) -> Mapping[Any, Any]:
    """Return a Boltzmann code's normalized requests, or an empty mapping for another component."""
    return theory.requested() if hasattr(theory, "requested") else {}


def collect_standard_entries(theory: Any) -> dict[str, Any]:
    """Return the record entries of every requested standard product, at the current point."""
    entries: dict[str, Any] = {}
    requests = get_standard_requests(theory)
    for key in sorted(requests, key=str):
        request = requests[key]
        if key in CMB_SPECTRUM_PRODUCTS:
            entries |= _collect_spectrum_entries(theory, key, request)
        elif key in REDSHIFT_PRODUCTS:
            redshifts = np.array(request.get("z", request.get("z_pairs")), dtype=float)
            entries[key] = np.asarray(getattr(theory, f"get_{key}")(redshifts))
            entries[f"{key} z"] = redshifts
        elif isinstance(key, tuple) and key[0] == "Pk_grid":
            entry_name = get_grid_entry_name(POWER_GRID_PREFIX, *key[1:])
            entries[entry_name] = _read_power_grid(theory, var_pair=key[2:], nonlinear=key[1])
        elif isinstance(key, tuple) and key[0] == "sigma_R":
            grid = theory.get_sigma_R(var_pair=key[1:])
            entries[get_grid_entry_name(*key)] = _to_float_arrays(grid)
    return entries


def _collect_spectrum_entries(
    theory: Any, product: str, lmax_by_spectrum: Mapping[str, float]
) -> dict[str, Any]:
    """Return one kind of CMB spectra in FIRASmuK2, with their lmax and the CMB temperature."""
    derived = theory.current_state.get("derived_extra") or {}
    temperature = derived.get("TCMB", derived.get("T_cmb", FIRAS_TEMPERATURE))
    spectra = getattr(theory, f"get_{product}")(ell_factor=False, units="FIRASmuK2")
    # CAMB returns a few more multipoles than were requested, and their number varies.
    lmax = int(max(lmax_by_spectrum.values()))
    return {
        product: {name: spectra[name][: lmax + 1] for name in sorted(spectra)},
        f"{product} limits": (float(lmax), float(temperature)),
    }


def _read_power_grid(theory: Any, var_pair: tuple[str, ...], nonlinear: bool) -> tuple[Array, ...]:
    """Return (k, z, ln P) for an auto-spectrum, and (k, z, P) for a cross-spectrum."""
    k, z, power = theory.get_Pk_grid(var_pair=var_pair, nonlinear=nonlinear)
    if var_pair[0] == var_pair[1]:
        # Emulating the logarithm keeps an auto-spectrum positive.
        with np.errstate(divide="ignore", invalid="ignore"):
            power = np.log(power)
    return _to_float_arrays((k, z, power))


def _to_float_arrays(grid: tuple[Any, ...]) -> tuple[Array, ...]:
    return tuple(np.asarray(values, dtype=float) for values in grid)


def is_close_to_any(values: Any, candidates: Any) -> Array:
    """Return whether each of the redshifts or radii `values`, (n,), is one of `candidates`."""
    return np.isclose(np.ravel(values)[:, None], candidates, rtol=REDSHIFT_TOLERANCE).any(axis=1)


def collect_power_redshifts(requests: Mapping[Any, Any]) -> Array:
    """Return the redshifts at which CAMB tabulates P(k) for normalized `requests`.

    They are the redshifts of all products of the matter perturbations together. CAMB adds z = 0 if
    sigma8 is an input or a derived parameter.
    """
    redshifts = [np.empty(0)]
    for key, request in requests.items():
        product = key[0] if isinstance(key, tuple) else key
        if product in ("Pk_grid", "sigma_R", "sigma8_z", "fsigma8"):
            redshifts.append(request["z"])
    return np.concatenate(redshifts)
