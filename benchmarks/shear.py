"""A cosmic shear survey as a plain Cobaya likelihood on P(k), with 5 + 16 parameters."""

import numpy as np
from cobaya import get_model
from cobaya.likelihood import Likelihood

BIN_COUNT = 6
# The nodes of the Limber integral.
Z = np.linspace(0.02, 3, 40)
# The centers of the multipole bins.
ELL = np.geomspace(30, 2000, 12)
COSMOLOGY = {"omch2": 0.12, "ombh2": 0.0224, "H0": 67.4, "logA": 3.044, "ns": 0.965}
# The (mean, standard deviation) of each Gaussian prior. The mean is also the fiducial value.
NUISANCE_PRIORS = {
    **{f"shift{index}": (0.0, 0.005) for index in range(BIN_COUNT)},
    **{f"gain{index}": (0.0, 0.01) for index in range(BIN_COUNT)},
    "alignment": (0.7, 1.0),
    "alignment_slope": (0.0, 1.5),
    "feedback": (0.1, 0.1),
    "feedback_k": (3.0, 0.5),
}


class ShearLikelihood(Likelihood):
    """Limber spectra of six source bins, with shifts, gains, intrinsic alignments and feedback.

    Without `data`, ln L is zero, so that a model can be built to compute the mock.
    """

    params = dict.fromkeys(NUISANCE_PRIORS)
    data: list[float] | None = None
    fsky: float = 0.12

    def initialize(self):
        self.pairs = np.triu_indices(BIN_COUNT)
        if self.data is None:
            return
        self.observed = np.array(self.data).reshape(len(ELL), -1)
        a, b = self.pairs
        total = np.zeros((len(ELL), BIN_COUNT, BIN_COUNT))
        total[:, a, b] = self.observed
        total[:, b, a] = self.observed
        # Shape noise of 0.26, for 1.5 galaxies per square arcminute in each bin.
        total += np.eye(BIN_COUNT) * 0.26**2 / (1.5 * (10800 / np.pi) ** 2)
        direct_term = total[:, a][:, :, a] * total[:, b][:, :, b]
        exchange_term = total[:, a][:, :, b] * total[:, b][:, :, a]
        mode_counts = self.fsky * (2 * ELL + 1) * np.gradient(ELL)
        self.precision = np.linalg.inv((direct_term + exchange_term) / mode_counts[:, None, None])

    def get_requirements(self):
        return {
            "Pk_interpolator": {"z": np.linspace(0, 3, 16), "k_max": 5, "nonlinear": True},
            "comoving_radial_distance": {"z": Z},
            "Hubble": {"z": Z},
            "omegam": None,
            "H0": None,
        }

    def compute_spectra(self, **params):
        """Return the spectra, (multipoles, pairs of bins), for the current theory."""
        chi = self.provider.get_comoving_radial_distance(Z)
        hubble_rate = self.provider.get_Hubble(Z, units="1/Mpc")
        k = (ELL[:, None] + 0.5) / chi
        interpolator = self.provider.get_Pk_interpolator(extrap_kmax=100)
        power = interpolator.P(np.broadcast_to(Z, k.shape).ravel(), k.ravel(), grid=False)
        suppression = params["feedback"] * k**2 / (k**2 + params["feedback_k"] ** 2)
        power = power.reshape(k.shape) * (1 - suppression)

        shifts = np.array([params[f"shift{index}"] for index in range(BIN_COUNT)])
        centers = (np.linspace(0.35, 1.5, BIN_COUNT) + shifts)[:, None]
        sources = np.exp(-(((Z - centers) / (0.08 * (1 + centers))) ** 2) / 2)
        sources /= sources.sum(axis=1, keepdims=True)

        matter_density = params["omegam"] * (params["H0"] / 299792.458) ** 2
        lensing_efficiency = sources @ (1 - chi / chi[:, None]).clip(0)
        kernel = 1.5 * matter_density * (1 + Z) * chi * lensing_efficiency
        evolution = ((1 + Z) / 1.62) ** params["alignment_slope"]
        alignment = 0.0139 * params["alignment"] * params["omegam"] * (1 + Z) * evolution
        dz = Z[1] - Z[0]
        kernel -= alignment * sources * hubble_rate / dz
        kernel *= 1 + np.array([params[f"gain{index}"] for index in range(BIN_COUNT)])[:, None]
        a, b = self.pairs
        return power @ (kernel[a] * kernel[b] * dz / hubble_rate / chi**2).T

    def logp(self, _derived=None, **params):
        if self.data is None:
            return 0.0
        residuals = self.compute_spectra(**params) - self.observed
        return -np.einsum("la,lab,lb->", residuals, self.precision, residuals) / 2


def build_shear_info():
    """Return a Cobaya input with noiseless data, and Gaussian priors on ombh2, H0 and ns."""
    params = {
        "omch2": {"prior": [0.03, 0.4], "ref": 0.125, "proposal": 0.003},
        "ombh2": {"prior": {"dist": "norm", "loc": 0.0224, "scale": 0.0005}},
        "H0": {"prior": {"dist": "norm", "loc": 67.4, "scale": 3}},
        "logA": {"prior": [1.6, 4], "ref": 3.0, "proposal": 0.03, "drop": True},
        "As": {"value": "lambda logA: 1e-10 * np.exp(logA)"},
        "ns": {"prior": {"dist": "norm", "loc": 0.965, "scale": 0.03}},
        "sigma8": None,
    }
    for name, (mean, std) in NUISANCE_PRIORS.items():
        params[name] = {"prior": {"dist": "norm", "loc": mean, "scale": std}}
    info = {
        "theory": {"camb": {"extra_args": {"halofit_version": "takahashi"}}},
        "likelihood": {"shear": {"external": ShearLikelihood}},
        "params": params,
    }
    model = get_model(info)
    model.loglike(COSMOLOGY | {name: mean for name, (mean, _) in NUISANCE_PRIORS.items()})
    likelihood = model.likelihood["shear"]
    mock = likelihood.compute_spectra(**likelihood.current_state["params"])
    info["likelihood"]["shear"]["data"] = mock.ravel().tolist()
    return info
