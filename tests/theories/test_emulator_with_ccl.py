"""A saved emulator with pyccl, which consumes CAMB's products and provides an object."""

from pathlib import Path

import numpy as np
import pytest
from cobaya import Likelihood, Theory, get_model
from support import FORECAST_SAMPLER, run_cobaya

from cobaya_dali.io.cache.flat_record import RecordSchema
from cobaya_dali.io.formats.emulator_file import read_emulator_file

pyccl = pytest.importorskip("pyccl", reason="pyccl has no build for this version of Python")

POWER_REDSHIFTS = np.linspace(0, 3, 16)
DISTANCE_REDSHIFTS = np.linspace(0, 3, 120)
ELL = np.geomspace(50, 1500, 12)
FIDUCIAL = {"omch2": 0.12, "logA": 3.04, "H0": 68, "m": 0}


class CclTheory(Theory):
    def get_requirements(self):
        return {
            "Pk_grid": {"z": POWER_REDSHIFTS, "k_max": 5, "nonlinear": True},
            "Hubble": {"z": DISTANCE_REDSHIFTS},
            "comoving_radial_distance": {"z": DISTANCE_REDSHIFTS},
            "omegam": None,
        }

    def calculate(self, state, want_derived=True, **params):
        k, z, power = self.provider.get_Pk_grid()
        rates = self.provider.get_Hubble(DISTANCE_REDSHIFTS)
        background = {
            "a": 1 / (1 + DISTANCE_REDSHIFTS[::-1]),
            "chi": self.provider.get_comoving_radial_distance(DISTANCE_REDSHIFTS)[::-1],
            "h_over_h0": rates[::-1] / rates[0],
        }
        state["cosmology"] = pyccl.CosmologyCalculator(
            Omega_c=params["omegam"] - 0.05,
            Omega_b=0.05,
            h=rates[0] / 100,
            n_s=0.96,
            sigma8=0.8,
            background=background,
            pk_nonlin={"a": 1 / (1 + z[::-1]), "k": k, "delta_matter:delta_matter": power[::-1]},
        )

    def get_cosmology(self):
        return self.current_state["cosmology"]


class ShearLikelihood(Likelihood):
    params = {"m": None}
    data: list | None = None

    def get_requirements(self):
        return {"cosmology": None}

    def compute_spectra(self):
        cosmology = self.provider.get_cosmology()
        z = np.linspace(0, 2.5, 100)
        distributions = [np.exp(-(((z - center) / 0.25) ** 2)) for center in (0.5, 1.1)]
        near, far = (
            pyccl.WeakLensingTracer(cosmology, dndz=(z, distribution))
            for distribution in distributions
        )
        return np.ravel([cosmology.angular_cl(tracer, far, ELL) for tracer in (near, far)])

    def logp(self, m, **_):
        residuals = (1 + m) ** 2 * self.compute_spectra() / (self.data or 1) - 1
        return -((residuals / 0.03) ** 2).sum() / 2


def build_shear_info():
    info = {
        "theory": {"camb": None, "ccl": CclTheory},
        "likelihood": {"shear": {"external": ShearLikelihood}},
        "params": {
            "omch2": {"prior": [0.05, 0.25], "ref": 0.12},
            "logA": {"prior": [2, 4], "ref": 3.04, "drop": True},
            "As": {"value": "lambda logA: 1e-10 * np.exp(logA)", "derived": False},
            "H0": {"prior": {"dist": "norm", "loc": 68, "scale": 2}},
            "m": {"prior": {"dist": "norm", "loc": 0, "scale": 0.01}},
            "ombh2": 0.0224,
        },
    }
    model = get_model(info)
    model.loglike(FIDUCIAL)
    info["likelihood"]["shear"]["data"] = model.likelihood["shear"].compute_spectra().tolist()
    return info


@pytest.mark.full
def test_file_stores_only_camb_products_and_reproduces_chi2():
    info = build_shear_info()
    result = run_cobaya(
        info | {"sampler": {FORECAST_SAMPLER: {"plots": False}}, "output": "chains/run"}
    )
    path = Path("chains/run.emulator.npz")
    stored = read_emulator_file(path)
    assert set(stored.parameters) == {"omch2", "logA", "H0"}
    products = ("Hubble", "comoving_radial_distance", "get_Pk_grid", "parameter omegam")
    assert all(entry.startswith(products) for entry in RecordSchema(stored.structure).columns)

    theory = {"cobaya_dali.Emulator": {"file": str(path)}, "ccl": CclTheory}
    real_model = get_model(info)
    emulated_model = get_model(info | {"theory": theory})
    samples = result.samples.chains["exact"].to_weighted_samples(result.parameters)
    points = samples.resample_rows(12, np.random.default_rng(0)).points
    chi2_errors = [
        2 * (emulated_model.loglike(point)[0] - real_model.loglike(point)[0]) for point in points
    ]
    assert np.std(chi2_errors) < 0.1
