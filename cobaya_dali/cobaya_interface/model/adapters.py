"""Adapters that expose the observables of external likelihoods, so that those get DALI tensors.

An adapter is chosen by the likelihood's class, and may not describe a subclass. It is therefore
used only while its chi-square matches the likelihood's `logp` up to a constant.

Any likelihood can supply its observables through a method `whitened_residuals(**params)`. That
takes the parameters of `logp`, and returns a vector r with -2 logp = |r|^2 + constant.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from cobaya.likelihoods.base_classes import BAO, DES, SN, CMBlikes, PlanckPlikLite
from scipy import linalg, sparse

from cobaya_dali.cobaya_interface.model.cobaya_internals import QUADRATIC_FORM_ATTRIBUTE
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.measurements import Gaussian, ProjectedGaussian

# The constant in the distance modulus, mu = 5 log10(d_L / Mpc) + 25.
DISTANCE_MODULUS_OFFSET = 25


@dataclass(frozen=True)
class LikelihoodAdapter:
    """A likelihood expressed as m observables and a Gaussian measurement of them.

    Attributes
    ----------
    compute_observables : callable
        Maps the likelihood's parameters to the observables, (m,). Call it immediately after `logp`
        has run at the same point in this process, since it may return what `logp` computed. A hit
        in Cobaya's cache of states does not run `logp`.
    build_measurement : callable
        Maps m to a picklable measurement. It needs no earlier call of `logp` or
        `compute_observables`.
    """

    compute_observables: Callable[[Mapping[str, Any]], Array]
    build_measurement: Callable[[int], Gaussian]


def find_adapter(likelihood: Any) -> LikelihoodAdapter | None:
    """Return an adapter if `likelihood` is of a known Gaussian kind, and otherwise None.

    Some adapters wrap a method of `likelihood` to record its calls, which changes no result.
    """
    if callable(getattr(likelihood, "whitened_residuals", None)):
        return _adapt_whitened_residuals(likelihood)
    try:
        if isinstance(likelihood, BAO) and not (likelihood.prob_dist or likelihood.grid_file):
            return _adapt_bao(likelihood)
        if isinstance(likelihood, SN) and not (
            likelihood.alphabeta_covmat or likelihood.marginalize or likelihood.twoscriptmfit
        ):
            return _adapt_supernovae(likelihood)
        if isinstance(likelihood, PlanckPlikLite):
            return _adapt_plik_lite(likelihood)
        if isinstance(likelihood, CMBlikes):
            if likelihood.like_approx == "gaussian" and likelihood.binned:
                return _adapt_gaussian_band_powers(likelihood)
            if likelihood.like_approx == "HL" and likelihood.binned:
                return _adapt_hamimeche_lewis(likelihood)
        if isinstance(likelihood, DES):
            return _adapt_des(likelihood)
        if _is_mflike(likelihood):
            return _adapt_mflike(likelihood)
    except AttributeError:
        # A subclass may initialize itself without the attributes that the adapter reads.
        return None
    return None


class _MethodRecorder:
    """Wraps a method, and keeps the positional arguments and the result of its last call."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        self._last_call: tuple[tuple[Any, ...], Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A call that raises must not leave the previous call's result behind.
        self._last_call = None
        result = self._method(*args, **kwargs)
        self._last_call = (args, result)
        return result

    def get_last_call(self) -> tuple[tuple[Any, ...], Any]:
        """Return the arguments and the result, or raise ValueError if no call has completed."""
        if self._last_call is None:
            raise ValueError("The likelihood did not call the method that its adapter records.")
        return self._last_call

    def copy_result(self) -> Array:
        """Return a copy of the last result, since the likelihood may overwrite the original."""
        return np.array(self.get_last_call()[1], dtype=float)


def _install_recorder(likelihood: Any, method_name: str) -> _MethodRecorder:
    """Wrap a method of this instance in a recorder, unless an earlier adapter has done so."""
    method = getattr(likelihood, method_name)
    if not isinstance(method, _MethodRecorder):
        method = _MethodRecorder(method)
        setattr(likelihood, method_name, method)
    return method


class _CholeskyGaussian(Gaussian):
    """A Gaussian that is whitened by the Cholesky factor of its (m, m) `precision`."""

    def __init__(self, data: Array, precision: Array) -> None:
        self.data = data
        self._root = linalg.cholesky((precision + precision.T) / 2, overwrite_a=True)


def _build_gaussian(data: Array, precision: Array) -> Gaussian:
    """Return the Gaussian about `data`, (m,), diagonalizing `precision` only if it is singular."""
    try:
        return _CholeskyGaussian(data, precision)
    except linalg.LinAlgError:
        return ProjectedGaussian(data, precision)


def _adapt_whitened_residuals(likelihood: Any) -> LikelihoodAdapter:
    """Use the result of the likelihood's `whitened_residuals` as the observables."""

    def compute_observables(params: Mapping[str, Any]) -> Array:
        return np.array(likelihood.whitened_residuals(**params), dtype=float).ravel()

    return LikelihoodAdapter(compute_observables, lambda size: Gaussian(np.zeros(size), errors=1))


def _adapt_bao(likelihood: Any) -> LikelihoodAdapter:
    """Use the distance ratios as the observables. They need no earlier call of `logp`."""
    redshifts = likelihood.data["z"].to_numpy()
    quantities = likelihood.data["observable"].to_numpy()
    rows_by_quantity = {name: np.flatnonzero(quantities == name) for name in set(quantities)}
    data = likelihood.data["value"].to_numpy(dtype=float)
    precision = np.atleast_2d(likelihood.invcov)

    def compute_observables(_: Mapping[str, Any]) -> Array:
        observables = np.empty(len(redshifts))
        for quantity, rows in rows_by_quantity.items():
            observables[rows] = likelihood.theory_fun(redshifts[rows], quantity)
        return observables

    return LikelihoodAdapter(compute_observables, lambda _: ProjectedGaussian(data, precision))


def _adapt_supernovae(likelihood: Any) -> LikelihoodAdapter:
    """Use the predicted magnitudes as the observables."""
    precision = likelihood.invcov
    is_calibrator = getattr(likelihood, "is_calibrator", None)

    def compute_observables(params: Mapping[str, Any]) -> Array:
        distances = likelihood.provider.get_angular_diameter_distance(likelihood.zcmb)
        magnitudes = 5 * np.log10((1 + likelihood.zhel) * (1 + likelihood.zcmb) * distances)
        if is_calibrator is not None:
            calibrator_moduli = likelihood.ceph_dist[is_calibrator]
            magnitudes[is_calibrator] = calibrator_moduli - DISTANCE_MODULUS_OFFSET
        offset = params["Mb"] + DISTANCE_MODULUS_OFFSET if likelihood.use_abs_mag else 0
        return magnitudes + offset

    def build_measurement(_: int) -> ProjectedGaussian:
        # Older samples marginalize over the absolute magnitude in logp; newer ones in invcov.
        if likelihood.use_abs_mag or type(likelihood).alpha_beta_logp is not SN.alpha_beta_logp:
            return ProjectedGaussian(likelihood.mag, precision)
        row_sums = precision.sum(axis=1)
        marginalized_precision = precision - np.outer(row_sums, row_sums) / row_sums.sum()
        return ProjectedGaussian(likelihood.mag, marginalized_precision)

    return LikelihoodAdapter(compute_observables, build_measurement)


def _adapt_plik_lite(likelihood: Any) -> LikelihoodAdapter:
    """Use the calibrated band powers of Planck's plik_lite as the observables."""
    ell = np.arange(len(likelihood.weights))
    ell_count = 1 + max(likelihood.blmax[bins].max(initial=0) for bins in likelihood.used_bins)
    windows = {}
    for name, bins in zip(("tt", "te", "ee"), likelihood.used_bins):
        if len(bins):
            in_bin = (ell >= likelihood.blmin[bins, None]) & (ell <= likelihood.blmax[bins, None])
            windows[name] = sparse.csr_array(likelihood.weights * in_bin)[:, :ell_count]

    def compute_observables(params: Mapping[str, Any]) -> Array:
        spectra = likelihood.provider.get_Cl(ell_factor=True)
        band_powers = [window @ spectra[name][:ell_count] for name, window in windows.items()]
        return np.concatenate(band_powers) / params[likelihood.calibration_param] ** 2

    return LikelihoodAdapter(
        compute_observables, lambda _: _build_gaussian(likelihood.X_data, likelihood.invcov)
    )


def _adapt_gaussian_band_powers(likelihood: Any) -> LikelihoodAdapter:
    """Use the band powers of a Gaussian CMBlikes, with foregrounds, as the observables."""
    band_powers = np.empty((likelihood.nbins_used, likelihood.ncl))
    for bin_index, row in enumerate(band_powers):
        noise = 0 if likelihood.cl_noise is None else likelihood.noise_matrix[bin_index]
        likelihood.matrix_to_elements(likelihood.bandpower_matrix[bin_index] - noise, row)
    data = band_powers[:, likelihood.cl_used_index].ravel()
    precision = likelihood.covinv
    recorder = _install_recorder(likelihood, "get_binned_map_cls")

    def compute_observables(_: Mapping[str, Any]) -> Array:
        return recorder.copy_result()[: likelihood.nbins_used, likelihood.cl_used_index].ravel()

    return LikelihoodAdapter(compute_observables, lambda _: _build_gaussian(data, precision))


def _adapt_hamimeche_lewis(likelihood: Any) -> LikelihoodAdapter:
    """Use the transformed band powers X_g of a CMBlikes as the observables.

    In the approximation of Hamimeche & Lewis (2008, arXiv:0801.0554), X_g is Gaussian about zero.
    Cobaya adds no other term: it leaves any prior on the calibration to the `params` block.
    """
    precision = likelihood.covinv
    quadratic_form_recorder = _install_recorder(likelihood, QUADRATIC_FORM_ATTRIBUTE)
    logp_recorder = _install_recorder(likelihood, "log_likelihood")

    def compute_observables(_: Mapping[str, Any]) -> Array:
        # Where the transform fails, the likelihood returns before it reaches the quadratic form.
        if not np.isfinite(logp_recorder.copy_result()):
            return np.full(len(precision), np.nan)
        arguments = quadratic_form_recorder.get_last_call()[0]
        return np.array(arguments[1], dtype=float)

    return LikelihoodAdapter(
        compute_observables, lambda _: _build_gaussian(np.zeros(len(precision)), precision)
    )


def _adapt_des(likelihood: Any) -> LikelihoodAdapter:
    """Use the correlation functions that pass DES's scale cuts as the observables."""
    return _adapt_method(likelihood, "make_vector", likelihood.data_vector, likelihood.covinv)


def _is_mflike(likelihood: Any) -> bool:
    """Return whether `likelihood` is one of mflike's, without importing that optional package."""
    module = sys.modules.get("mflike.mflike")
    return module is not None and isinstance(likelihood, module._MFLike)


def _adapt_mflike(likelihood: Any) -> LikelihoodAdapter:
    """Use mflike's band powers, with foregrounds and systematics, as the observables."""
    return _adapt_method(likelihood, "_get_power_spectra", likelihood.data_vec, likelihood.inv_cov)


def _adapt_method(
    likelihood: Any, method_name: str, data: Array, precision: Array
) -> LikelihoodAdapter:
    """Use the return value of a method that `logp` calls as the prediction for `data`."""
    recorder = _install_recorder(likelihood, method_name)
    return LikelihoodAdapter(
        lambda _: recorder.copy_result(), lambda _: _build_gaussian(data, precision)
    )
