"""A full-shape galaxy power spectrum analysis in three components, with 5 + 7 parameters.

CAMB gives the linear P(k). velocileptors (Chen, Vlah, Castorina & White), which must be installed,
turns it into a table of one-loop Lagrangian bias terms. The likelihood combines that table with
the nuisance parameters. Lengths are in Mpc/h.

`python -m benchmarks.full_shape_reference` recomputes `REFERENCE_POSTERIOR`.
"""

import numpy as np
from cobaya import get_model
from cobaya.likelihood import Likelihood
from cobaya.theory import Theory
from scipy.interpolate import CubicSpline

# The survey is about the size of one of DESI's redshift bins of luminous red galaxies.
REDSHIFT = 0.7
# In (Mpc/h)^3.
VOLUME = 4e9
# The number density of galaxies, in (h/Mpc)^3.
DENSITY = 5e-4
# The monopole and the quadrupole are measured in bins of this width, from k = 0.02 to 0.2.
BIN_WIDTH = 0.005
# The centers of those bins.
K = 0.02 + BIN_WIDTH * (np.arange(36) + 0.5)
# The loop integrals read the linear spectrum here, and extrapolate it beyond.
LINEAR_K = np.geomspace(2e-4, 2, 400)
# These are velocileptors' columns without b3, the higher counterterms and the k^4 noise.
TABLE_COLUMNS = [*range(10), 12, 13, 16, 17]
# The k^2 mu^2 noise is in units of the shot noise times a satellite fraction times sigma_v^2.
SATELLITE_DISPERSION = 0.15 * 7.0**2
# These are the units of the two counterterms and the two stochastic terms.
LINEAR_UNITS = np.array([1, 1, 1 / DENSITY, SATELLITE_DISPERSION / DENSITY])

COSMOLOGY = {"H0": 67.4, "omch2": 0.12, "ombh2": 0.0222, "logA": 3.044, "ns": 0.965}
# b1 is Eulerian, and b2 and bs are Lagrangian.
NUISANCE = {
    "b1": 2.0,
    "b2": -0.5,
    "bs": 0.3,
    "alpha0": 5.0,
    "alpha2": -5.0,
    "sn0": 0.1,
    "sn2": -0.5,
}
FIDUCIAL = COSMOLOGY | NUISANCE
FLAT_PRIORS = {"H0": (50, 90), "omch2": (0.05, 0.25), "logA": (1.6, 4), "b1": (0.5, 4)}
# The (mean, standard deviation) of each Gaussian prior.
GAUSSIAN_PRIORS = {
    "ombh2": (0.0222, 0.00055),
    "ns": (0.965, 0.042),
    "b2": (0, 5),
    "bs": (0, 5),
    "alpha0": (0, 12.5),
    "alpha2": (0, 12.5),
    "sn0": (0, 2),
    "sn2": (0, 5),
}
# These are rough widths of the posterior, such as a user would give as proposals.
PROPOSALS = {
    "H0": 1,
    "omch2": 0.007,
    "ombh2": 0.0005,
    "logA": 0.1,
    "ns": 0.03,
    "b1": 0.1,
    "b2": 0.5,
    "bs": 0.5,
    "alpha0": 5,
    "alpha2": 5,
    "sn0": 0.2,
    "sn2": 1,
}

# The output of `full_shape_reference`, which describes the method, in the order of `FIDUCIAL`.
# fmt: off
REFERENCE_POSTERIOR = {
    "mean": [67.393, 0.11649, 0.022211, 3.0813, 0.96319,
             1.9468, -0.4539, 0.3942, 1.926, 0.520, 0.0675, -0.6538],
    "std": [1.248, 0.007937, 0.0005478, 0.1399, 0.03403,
            0.1389, 0.6817, 1.159, 11.60, 12.25, 0.3783, 1.018],
    "log_evidence": -26.222,
    "error": 0.0021,
    "gap": 0.0119,
    "chi2_error": [0.039, 0.125],
}
# fmt: on


class BiasTable(Theory):
    """The terms of the monopole and the quadrupole, with the Alcock-Paczynski distortion."""

    #: The fiducial c/H(z) and D_A(z) that turned redshifts into distances, or None for the true.
    fiducial_distances: list[float] | None = None

    def get_requirements(self):
        z = {"z": [REDSHIFT]}
        spectrum = {"k_max": 2, "nonlinear": False, "vars_pairs": [("delta_nonu", "delta_nonu")]}
        growth = {"fsigma8": z, "sigma8_z": z}
        background = {"Hubble": z, "angular_diameter_distance": z, "H0": None}
        return {"Pk_grid": z | spectrum} | growth | background

    def compute_distances(self):
        """Return c/H(z) and D_A(z), (2,)."""
        radial = 1 / self.provider.get_Hubble(REDSHIFT, units="1/Mpc")[0]
        transverse = self.provider.get_angular_diameter_distance(REDSHIFT)[0]
        return np.array([radial, transverse]) * self.provider.get_param("H0") / 100

    def calculate(self, state, want_derived=True, **_):
        from velocileptors.LPT.lpt_rsd_fftw import LPT_RSD

        h = self.provider.get_param("H0") / 100
        k, z, power = self.provider.get_Pk_grid(("delta_nonu", "delta_nonu"), nonlinear=False)
        redshift_index = np.argmin(abs(z - REDSHIFT))
        spline = CubicSpline(np.log(k / h), np.log(power[redshift_index] * h**3))
        growth_rate = (
            self.provider.get_fsigma8(REDSHIFT)[0] / self.provider.get_sigma8_z(REDSHIFT)[0]
        )
        distances = self.compute_distances()
        radial_dilation, transverse_dilation = distances / (self.fiducial_distances or distances)
        expansion = LPT_RSD(LINEAR_K, np.exp(spline(np.log(LINEAR_K))), kIR=0.2, threads=1)
        expansion.make_pltable(growth_rate, apar=radial_dilation, aperp=transverse_dilation, kv=K)
        state["bias_table"] = np.vstack([expansion.p0ktable, expansion.p2ktable])[:, TABLE_COLUMNS]

    def get_bias_table(self):
        """Return the table, (72, 14), whose rows are the monopole and then the quadrupole."""
        return self.current_state["bias_table"]


def compute_multipoles(table, b1, b2, bs, alpha0, alpha2, sn0, sn2):
    """Return the multipoles, (..., 72), from tables, (..., 72, 14), and parameters, (...)."""
    b = b1 - 1
    bias = [np.ones_like(b), b, b**2, b2, b * b2, b2**2, bs, b * bs, b2 * bs, bs**2]
    linear = [unit * value for unit, value in zip(LINEAR_UNITS, (alpha0, alpha2, sn0, sn2))]
    return np.einsum("...kt,t...->...k", table, np.array(bias + linear))


def compute_whitening_matrix(data):
    """Return the inverse Cholesky factor, (72, 72), of the Gaussian covariance of `data`, (72,)."""
    mu, weights = np.polynomial.legendre.leggauss(6)
    legendre = np.array([np.ones_like(mu), (3 * mu**2 - 1) / 2])
    power = data.reshape(2, -1).T @ legendre + 1 / DENSITY
    mode_counts = VOLUME * K**2 * BIN_WIDTH / (2 * np.pi**2)
    estimators = np.array([[1], [5]]) * legendre
    blocks = np.einsum("am,bm,m,km->abk", estimators, estimators, weights, power**2) / mode_counts
    covariance = np.block([[np.diag(block) for block in row] for row in blocks])
    return np.linalg.inv(np.linalg.cholesky(covariance))


class FullShape(Likelihood):
    """A Gaussian in the monopole and the quadrupole, without the `whitened_residuals` hook."""

    params = dict.fromkeys(NUISANCE)
    data: list[float] | None = None

    def initialize(self):
        if self.data is not None:
            self.observed = np.array(self.data)
            self.whitening_matrix = compute_whitening_matrix(self.observed)

    def get_requirements(self):
        return {"bias_table": None}

    def compute_residuals(self, params):
        """Return the whitened residuals, (72,), at the nuisance parameters."""
        predicted = compute_multipoles(self.provider.get_bias_table(), **params)
        return self.whitening_matrix @ (predicted - self.observed)

    def logp(self, _derived=None, **params):
        if self.data is None:
            return 0.0
        return -(self.compute_residuals(params) ** 2).sum() / 2


class FullShapeWithResiduals(FullShape):
    """The same likelihood, with the `whitened_residuals` hook."""

    def whitened_residuals(self, **params):
        """Return r, (72,), such that -2 logp = |r|^2."""
        return self.compute_residuals(params)


def build_full_shape_info(has_residuals=True):
    """Return a Cobaya input with noiseless data, and the residuals hook if `has_residuals`."""
    priors = {name: list(bounds) for name, bounds in FLAT_PRIORS.items()}
    for name, (mean, std) in GAUSSIAN_PRIORS.items():
        priors[name] = {"dist": "norm", "loc": mean, "scale": std}
    params = {
        name: {"prior": priors[name], "ref": value, "proposal": PROPOSALS[name]}
        for name, value in FIDUCIAL.items()
    }
    params["logA"]["drop"] = True
    params |= {"As": {"value": "lambda logA: 1e-10 * np.exp(logA)"}, "mnu": 0.06}
    theory = {"external": BiasTable}
    likelihood = {"external": FullShapeWithResiduals if has_residuals else FullShape}
    info = {
        "theory": {"camb": {"extra_args": {"num_massive_neutrinos": 1}}, "bias_table": theory},
        "likelihood": {"full_shape": likelihood},
        "params": params,
    }
    model = get_model(info | {"stop_at_error": True})
    model.loglike(FIDUCIAL)
    theory["fiducial_distances"] = model.theory["bias_table"].compute_distances().tolist()
    mock = compute_multipoles(model.provider.get_bias_table(), **NUISANCE)
    likelihood["data"] = mock.tolist()
    return info
