"""Small galaxy surveys on real CAMB, for the photometric and the spectroscopic tests."""

import numpy as np
from cobaya import get_model
from support import MOCK_CMB

from cobaya_dali.cobaya_interface.model.probe import resolve_mock_fiducial

PHOTOMETRIC = "cobaya_dali.MockPhotometric"
SPECTROSCOPIC = "cobaya_dali.MockSpectroscopic"
COSMOLOGY = {"H0": 70.0, "ombh2": 0.0225, "omch2": 0.115, "ns": 0.97, "As": 2.1e-9, "mnu": 0.06}
CAMB_THEORY = {"camb": {"extra_args": {"halofit_version": "takahashi", "dark_energy_model": "ppf"}}}
# CLASS's names for the parameters of `COSMOLOGY`, where they differ from CAMB's.
CLASS_NAMES = {"ombh2": "omega_b", "omch2": "omega_cdm", "ns": "n_s", "As": "A_s", "mnu": "m_ncdm"}
# CLASS's settings for one massive and two massless neutrinos.
CLASS_NEUTRINOS = {"N_ncdm": 1, "N_ur": 2.0308}

# The redshifts at which the distributions are tabulated.
Z = np.linspace(0, 2.5, 501)
SOURCE_DISTRIBUTIONS = np.array(
    [Z * np.exp(-(((Z - mean) / width) ** 2) / 2) for mean, width in [(0.5, 0.15), (1.1, 0.3)]]
)
# A narrow bin, and one with steep edges.
LENS_DISTRIBUTIONS = np.array(
    [np.exp(-(((Z - 0.35) / 0.04) ** 2) / 2), np.exp(-(((Z - 0.7) / 0.1) ** 8))]
)
PHOTOMETRIC_NUISANCE = {
    "b_1": 1.3,
    "b_2": 1.7,
    "m_1": 0.02,
    "m_2": -0.03,
    "A_IA": 0.9,
    "eta_IA": 1.2,
    "dz_source_1": 0.02,
    "dz_source_2": -0.03,
    "dz_lens_1": 0.01,
    "dz_lens_2": -0.004,
}
# The noise spectrum and the last multipole of each field in `build_photometric_options`.
PHOTOMETRIC_NOISE = (np.pi / 10800) ** 2 * np.array([0.28**2 / 3, 0.28**2 / 4, 2, 2])
PHOTOMETRIC_ELL_MAX = np.array([2000, 2000, 300, 600])
# The white noise of the CMB lensing map.
CONVERGENCE_NOISE = 3e-8
CMB_LENSING_OPTIONS = {
    "fsky": 0.06,
    "noise_uk_arcmin": 8,
    "beam_arcmin": 2,
    "ell_ranges": {"pp": [50, 1000]},
    "lensing_noise": {"file": "nlkk.txt", "column": 2, "convention": "convergence"},
}


def build_photometric_options(**overrides):
    """Write the n(z) tables of two source and two lens bins, and return the survey's options."""
    np.savetxt("sources.txt", np.column_stack([Z, SOURCE_DISTRIBUTIONS.T]))
    np.savetxt("lenses.txt", np.column_stack([Z, LENS_DISTRIBUTIONS.T]))
    options = {
        "fsky": 0.1,
        "ell_min": 30,
        "shape_noise": 0.28,
        "alignment_pivot": 0.5,
        "sources": {"file": "sources.txt", "density": [3, 4], "ell_max": 2000},
        "lenses": {"file": "lenses.txt", "density": 0.5, "ell_max": [300, 600]},
        "super_sample": False,
    }
    return options | overrides


def build_survey_info(likelihoods, sampled=(), theory=CAMB_THEORY, **values):
    """Return a Cobaya input whose fiducial is `COSMOLOGY` updated with `values`.

    The parameters named in `sampled` get flat priors about the fiducial, and the rest are fixed.
    """
    values = COSMOLOGY | values
    params = dict(values)
    for name in sampled:
        if name in COSMOLOGY:
            params[name] = {"prior": [0.7 * values[name], 1.3 * values[name]]}
        else:
            params[name] = {"prior": [values[name] - 1, values[name] + 1]}
    mock_options = {"fiducial": {name: values[name] for name in sampled}}
    entries = {name: mock_options | options for name, options in likelihoods.items()}
    return {"theory": theory, "likelihood": entries, "params": params}


def convert_to_class(info, **extra_args):
    """Return `info` with CLASS as its theory, configured with these `extra_args`."""
    params = {CLASS_NAMES.get(name, name): entry for name, entry in info["params"].items()}
    theory = {"classy": {"stop_at_error": True, "extra_args": CLASS_NEUTRINOS | extra_args}}
    return info | {"theory": theory, "params": params}


class FiducialModel:
    """A Cobaya model evaluated at its fiducial, with the mock `data` of one likelihood."""

    def __init__(self, info, likelihood_name):
        self.model = get_model(info)
        self.likelihood = self.model.likelihood[likelihood_name]
        self.fiducial = resolve_mock_fiducial(self.model)
        self.model.loglike(self.fiducial)
        self.data = self.current_observables

    @property
    def current_observables(self):
        """The likelihood's observables at the latest point."""
        return self.likelihood.current_state["observables"]

    def compute_chi2(self, **changes):
        """Return the likelihood's chi-square at the fiducial updated with `changes`."""
        self.model.loglike(self.fiducial | changes)
        return -2 * self.likelihood.current_logp


def build_photometric_model(options, sampled=(), *, has_cmb=False, **values):
    """Return the small photometric survey with these `options`, optionally with CMB lensing."""
    likelihoods = {PHOTOMETRIC: build_photometric_options(**options)}
    if has_cmb:
        ell = np.arange(2, 3001)
        np.savetxt("nlkk.txt", np.column_stack([ell, np.full(len(ell), CONVERGENCE_NOISE)]))
        likelihoods[PHOTOMETRIC]["cmb"] = "MockCMB"
        fiducial = {name: COSMOLOGY[name] for name in sampled if name in COSMOLOGY}
        likelihoods[MOCK_CMB] = CMB_LENSING_OPTIONS | {"fiducial": fiducial}
    info = build_survey_info(likelihoods, sampled, **PHOTOMETRIC_NUISANCE | values)
    return FiducialModel(info, PHOTOMETRIC)


def compute_wick_covariance(spectra, pairs):
    """Return one mode's covariance of the entries `pairs` of `spectra`, (n, n), with noise."""
    return np.array(
        [
            [spectra[a, c] * spectra[b, d] + spectra[a, d] * spectra[b, c] for c, d in pairs]
            for a, b in pairs
        ]
    )
