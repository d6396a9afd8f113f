"""The CMB experiments and the neutrino mass forecasts of Ryan et al. (arXiv:2211.06534)."""

import functools
import time

import numpy as np

import cobaya_dali
from cobaya_dali.physics.cmb.instrument import Channel
from tests.reference.example_inputs import FORECAST_COMPONENT, load_forecast_example

# The order of the columns of CAMB's spectra.
CAMB_SPECTRUM_COLUMNS = ("tt", "ee", "bb", "te")
# (experiment, with BAO, fiducial mnu): the paper's Fisher error, then its DALI and its exact
# (mean, lower error, upper error), all in meV.
TABLE_IV = {
    ("a", False, 60): (60, (66, 55, 27), (70, 57, 30)),
    ("a", True, 60): (27, (59, 25, 25), (60, 27, 27)),
    ("a", False, 200): (41, (200, 38, 43), (200, 39, 45)),
    ("b", False, 60): (54, (64, 49, 30), (65, 53, 29)),
    ("b", True, 60): (25, (59, 24, 24), (60, 24, 28)),
    ("b", False, 200): (32, (200, 30, 34), (200, 29, 34)),
}


@functools.cache
def compute_fiducial_spectra(lmax=5000):
    """Return the lensed and unlensed C_l for Table II, and the CPU seconds of one CAMB call."""
    import camb

    info = load_forecast_example("experiment_b")
    fiducial = info["likelihood"]["cobaya_dali.MockCMB"]["fiducial"]
    # Only the second call is timed, since the first includes CAMB's initialization.
    for _ in range(2):
        start = time.process_time()
        camb_params = camb.set_params(lmax=lmax, lens_potential_accuracy=4, **fiducial)
        results = camb.get_results(camb_params)
        seconds = time.process_time() - start
    spectra = results.get_cmb_power_spectra(lmax=lmax, CMB_unit="muK", raw_cl=True)
    lensed = dict(zip(CAMB_SPECTRUM_COLUMNS, spectra["total"].T.copy()))
    lensed["pp"] = spectra["lens_potential"][:, 0].copy()
    unlensed = dict(zip(CAMB_SPECTRUM_COLUMNS, spectra["unlensed_total"].T.copy()))
    return lensed, unlensed, seconds


def compute_instrument_noise(noise_uk_arcmin, lmax=5000):
    """Return the noise spectra for this temperature noise level and a beam of 1.4 arcminutes."""
    noise = Channel(noise_uk_arcmin, 1.4).compute_noise(lmax)
    return {"tt": noise, "ee": 2 * noise, "bb": 2 * noise}


def run_table_iv_row(experiment, has_bao, mnu_mev, cache):
    """Run the forecast for one key of `TABLE_IV`, with automatic steps and this theory `cache`."""
    info = load_forecast_example("experiment_b_bao" if has_bao else "experiment_b")
    del info["sampler"][FORECAST_COMPONENT]["steps"]
    info["likelihood"]["cobaya_dali.MockCMB"]["preset"] = f"experiment_{experiment}"
    for options in info["likelihood"].values():
        options["fiducial"]["mnu"] = mnu_mev / 1000
    return cobaya_dali.forecast(info, cache=cache)


def get_interval_mev(marginal):
    """Return (mean, lower error, upper error) at 68% in meV, for a `marginal` in eV."""
    lower_error = marginal.mean - marginal.lower68
    upper_error = marginal.upper68 - marginal.mean
    return 1000 * np.array([marginal.mean, lower_error, upper_error])
