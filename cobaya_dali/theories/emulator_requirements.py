"""Parsing of the standard products requested from a saved emulator, and checks against its file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from cobaya.theories.cosmo.boltzmannbase import BoltzmannBase

from cobaya_dali.cobaya_interface.model.provider_proxy import ProviderProxy
from cobaya_dali.cobaya_interface.model.standard_products import (
    CMB_SPECTRUM_PRODUCTS,
    REDSHIFT_PRODUCTS,
    REDSHIFT_TOLERANCE,
    TOTAL_MATTER_PAIR,
    is_close_to_any,
)
from cobaya_dali.numerics.arrays import Array

# Cobaya's Boltzmann codes accept these in a requirement, and return nothing for them.
PARITY_ODD_SPECTRA = ("bt", "be", "bp")


class RequirementParser(BoltzmannBase):
    """Cobaya's own parser of requirements, so that the emulator accepts what CAMB and CLASS do.

    `must_provide` takes any form of a requirement, and `requested` returns them all, merged and
    normalized.
    """

    extra_args: dict[str, Any] = {}


def require_stored_products(
    products: ProviderProxy, requests: Mapping[Any, Any], has_own_grid: bool
) -> None:
    """Raise unless `products` can satisfy all `requests` of a `RequirementParser`.

    If `has_own_grid`, the real theory chooses the redshifts of P(k), as CLASS does, so a requested
    redshift need only lie within their range.
    """
    for key, request in requests.items():
        match key:
            case "sigma_R", *pair:
                z, radii, _ = products.get_sigma_R(pair)
                _require_values(products, "sigma_R at R", request["R"], radii)
                _require_values(products, "sigma_R at z", request["z"], z)
            case "Pk_grid", nonlinear, *pair:
                k, z, _ = products.get_Pk_grid(pair, nonlinear)
                _require_power_options(products, request, k.max())
                redshifts = request["z"]
                if has_own_grid:
                    redshifts = redshifts[(redshifts < z.min()) | (redshifts > z.max())]
                _require_values(products, "Pk_grid at z", redshifts, z)
            case _ if key in CMB_SPECTRUM_PRODUCTS:
                _require_spectra(products, key, request)
            case _ if key in REDSHIFT_PRODUCTS:
                products.find_redshift_indices(
                    key, request.get("z", request.get("z_pairs")).astype(float)
                )


def _require_spectra(products: ProviderProxy, kind: str, request: Mapping[str, int]) -> None:
    # CLASS names a cross-spectrum in one order only, and accepts both in a requirement.
    spectrum_names = (*products.read_entry(kind), *PARITY_ODD_SPECTRA)
    accepted_names = {"".join(sorted(name)) for name in spectrum_names}
    stored_lmax = products.read_entry(f"{kind} limits")[0]
    for spectrum, lmax in request.items():
        if "".join(sorted(spectrum)) not in accepted_names:
            raise products.make_missing_error(f"{kind} {spectrum}")
        if lmax > stored_lmax:
            raise products.make_missing_error(
                f"the requested range: it has {kind} {spectrum} to l = {stored_lmax:.0f}, "
                f"not {lmax}"
            )


def _require_power_options(
    products: ProviderProxy, request: Mapping[str, Any], k_max: float
) -> None:
    if request["k_max"] > k_max * (1 + REDSHIFT_TOLERANCE):
        raise products.make_missing_error(
            f"the requested range: it has Pk_grid to k = {k_max:.3g}, "
            f"not k_max = {request['k_max']:g}"
        )
    for option in ("hubble_units", "k_hunit"):
        if request.get(option):
            raise products.make_missing_error(f"Pk_grid with {option}, which CAMB rejects too")


def _require_values(products: ProviderProxy, description: str, requested: Any, stored: Any) -> None:
    missing = requested[~is_close_to_any(requested, stored)]
    if len(missing):
        raise products.make_missing_error(f"{description} = {missing[0]:g}")


class RequestedProducts(ProviderProxy):
    """Products whose grids have only the requested redshifts and radii, as the real theory's do.

    A likelihood that requested one redshift may then read the first row.
    """

    #: The normalized requirements. Until they are set, grids are returned whole.
    requests: Mapping[Any, Any] = {}
    #: The redshifts at which P(k) is returned, or None for all stored ones.
    power_redshifts: Array | None = None

    def get_Pk_grid(self, var_pair: Any = TOTAL_MATTER_PAIR, nonlinear: bool = True) -> Any:
        k, z, power = super().get_Pk_grid(var_pair, nonlinear)
        if self.power_redshifts is None:
            return k, z, power
        redshift_mask = is_close_to_any(z, self.power_redshifts)
        return k, z[redshift_mask], power[redshift_mask]

    def get_sigma_R(self, var_pair: Any = TOTAL_MATTER_PAIR) -> Any:
        z, radii, sigma = super().get_sigma_R(var_pair)
        request = self.requests.get(("sigma_R", *sorted(var_pair)), {"z": z, "R": radii})
        redshift_mask = is_close_to_any(z, request["z"])
        radius_mask = is_close_to_any(radii, request["R"])
        return z[redshift_mask], radii[radius_mask], sigma[np.ix_(redshift_mask, radius_mask)]
