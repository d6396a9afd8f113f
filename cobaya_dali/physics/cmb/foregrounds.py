"""Foreground models, as sums of terms D_l M(nu, nu') in CMB uK^2.

D_l = l (l + 1) C_l / 2 pi, and M is a matrix over channel pairs. The spectral energy distributions
(SEDs) and templates come from fgspectra. B modes follow Wolz et al. (arXiv:2302.04276), and the
small-scale defaults are the test values of LAT_MFLike.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import numpy as np
from fgspectra import frequency

from cobaya_dali.numerics.arrays import Array

# A spectrum's name, D_l with shape (ell_count,), and M with shape (channel_count, channel_count).
type ForegroundTerm = tuple[str, Array, Array]
type ParameterValues = Mapping[str, float]

# The frequency at which small-scale amplitudes are defined, as in LAT_MFLike.
PIVOT_GHZ = 150.0
# The multipole at which they are defined.
PIVOT_ELL = 3000
# The multipole at which Galactic B-mode amplitudes are defined, as in Wolz et al.
B_MODE_PIVOT_ELL = 80
# A_dust_BB and A_sync_BB on the cleanest fraction of the sky. The first entry of each is the
# parameter's default, and the others are Planck's (arXiv:1801.04945, Table 1; arXiv:1807.06208).
DUST_AMPLITUDE_BY_FSKY: dict[float, float] = {0.37: 28, 0.42: 37, 0.52: 64, 0.62: 101, 0.71: 167}
SYNCHROTRON_AMPLITUDE_BY_FSKY = {0.1: 1.6, 0.78: 2.9}


def _memoize_sed(sed: Any) -> Callable[..., Array]:
    """Wrap an fgspectra SED in a cache, because most calls repeat the same arguments."""

    @lru_cache(maxsize=8)
    def evaluate_sed(frequency_bytes: bytes, **parameters: float) -> Array:
        return sed.eval(nu=np.frombuffer(frequency_bytes), **parameters)

    return lambda nu, **parameters: evaluate_sed(nu.tobytes(), **parameters)


_compute_blackbody_sed = _memoize_sed(frequency.ModifiedBlackBody())
_compute_power_law_sed = _memoize_sed(frequency.PowerLaw())
_compute_thermal_sz_sed = _memoize_sed(frequency.ThermalSZ())


class Foreground:
    """One component of the sky. Subclass it, and list the class in MockCMB's `foregrounds`."""

    #: The component's parameters, each with the value that it has unless it is in `params`.
    defaults: dict[str, float] = {}

    def terms(self, ell: Array, ghz: Array, values: ParameterValues) -> Iterator[ForegroundTerm]:
        """Yield (spectrum, D_l, matrix) for each term D_l * matrix, in CMB uK^2.

        Parameters
        ----------
        ell : (ell_count,) array
            The multipoles. D_l has the same shape.
        ghz : (channel_count,) array
            The frequencies in GHz. The matrix has shape (channel_count, channel_count).
        values : mapping
            The parameter values, including those of `defaults`.
        """
        raise NotImplementedError


@cache
def _load_template(name: str) -> Array:
    """Return fgspectra's template `name` as D_l from l = 0, normalized to 1 at `PIVOT_ELL`."""
    ell, spectrum = np.loadtxt(str(files("fgspectra") / "data" / f"cl_{name}.dat"), unpack=True)
    template = np.zeros(int(ell.max()) + 1)
    template[ell.astype(int)] = spectrum
    return template / template[PIVOT_ELL]


def _evaluate_template(name: str, ell: Array) -> Array:
    """Return the template at `ell`. It is constant beyond the end of its table."""
    return _load_template(name).take(ell, mode="clip")


def _build_auto_matrix(sed: Array) -> Array:
    """Return M = f(nu) f(nu') for one component with the SED f."""
    return sed[:, None] * sed


def _build_cross_matrix(first_sed: Array, second_sed: Array) -> Array:
    """Return M = f(nu) g(nu') + g(nu) f(nu') for two components with the SEDs f and g."""
    return first_sed[:, None] * second_sed + second_sed[:, None] * first_sed


def _compute_dust_b_modes(ell: Array, ghz: Array, values: ParameterValues) -> tuple[Array, Array]:
    """Return the dust's D_l^BB at 353 GHz, and its SED relative to that frequency."""
    sed = _compute_blackbody_sed(nu=ghz, nu_0=353.0, temp=20.0, beta=values["beta_dust"])
    return values["A_dust_BB"] * (ell / B_MODE_PIVOT_ELL) ** values["alpha_dust"], sed


def _compute_synchrotron_shape(
    ell: Array, ghz: Array, values: ParameterValues
) -> tuple[Array, Array]:
    """Return the synchrotron's D_l for unit amplitude, and its SED relative to 23 GHz."""
    sed = _compute_power_law_sed(nu=ghz, nu_0=23.0, beta=values["beta_sync"])
    return (ell / B_MODE_PIVOT_ELL) ** values["alpha_sync"], sed


def _compute_cib_sed(ghz: Array, beta: float) -> Array:
    return _compute_blackbody_sed(nu=ghz, nu_0=PIVOT_GHZ, temp=9.6, beta=beta)


def _compute_poisson_shape(ell: Array) -> Array:
    """Return D_l of a constant C_l, normalized to 1 at `PIVOT_ELL`."""
    return ell * (ell + 1.0) / (PIVOT_ELL * (PIVOT_ELL + 1))


def _compute_decorrelation_terms(
    terms: Iterator[ForegroundTerm], ghz: Array, delta: float, pivot_ratio: float
) -> Iterator[ForegroundTerm]:
    """Yield the negative terms by which decorrelation between frequencies changes `terms`.

    The correlation is delta^[ln^2(nu / nu') / ln^2(pivot_ratio)], as in BBPower. That sums all
    moments of a spectral index with a Gaussian distribution over the sky.
    """
    exponent = (np.log(ghz[:, None] / ghz) / np.log(pivot_ratio)) ** 2
    correlation_change = delta**exponent - 1
    for name, spectrum, matrix in terms:
        yield name, spectrum, matrix * correlation_change


def compute_galaxy_scales(fsky: float) -> dict[str, float]:
    """Return the power of dust and synchrotron on a fraction `fsky`, relative to the defaults."""
    tables = {"dust": DUST_AMPLITUDE_BY_FSKY, "synchrotron": SYNCHROTRON_AMPLITUDE_BY_FSKY}
    scales = {}
    for name, table in tables.items():
        log_amplitudes = np.log(list(table.values()))
        log_amplitude = np.interp(fsky, list(table), log_amplitudes)
        scales[name] = float(np.exp(log_amplitude - log_amplitudes[0]))
    return scales


class Dust(Foreground):
    """Galactic dust: a modified blackbody, and a power law in l.

    The BB amplitude is D_l at 353 GHz and l = 80. The others are at 150 GHz and l = 500.
    """

    defaults = {
        "A_dust_BB": 28,
        "alpha_dust": -0.16,
        "beta_dust": 1.54,
        "A_dust_TT": 2.8,
        "A_dust_TE": 0.1,
        "A_dust_EE": 0.1,
        "beta_dust_TE": 1.5,
        "alpha_dust_TT": -0.6,
        "alpha_dust_EE": -0.4,
    }

    def terms(self, ell: Array, ghz: Array, values: ParameterValues) -> Iterator[ForegroundTerm]:
        b_mode_spectrum, b_mode_sed = _compute_dust_b_modes(ell, ghz, values)
        yield "bb", b_mode_spectrum, _build_auto_matrix(b_mode_sed)
        sed = _compute_blackbody_sed(nu=ghz, nu_0=PIVOT_GHZ, temp=19.6, beta=values["beta_dust_TE"])
        matrix = _build_auto_matrix(sed)
        temperature_shape = (ell / 500) ** values["alpha_dust_TT"]
        polarization_shape = (ell / 500) ** values["alpha_dust_EE"]
        yield "tt", values["A_dust_TT"] * temperature_shape, matrix
        yield "te", values["A_dust_TE"] * polarization_shape, matrix
        yield "ee", values["A_dust_EE"] * polarization_shape, matrix


class Synchrotron(Foreground):
    """Polarized Galactic synchrotron: power laws in frequency and in l, the same for EE and BB.

    The amplitudes are D_l at 23 GHz and l = 80.
    """

    defaults = {"A_sync_BB": 1.6, "A_sync_EE": 3.2, "alpha_sync": -0.93, "beta_sync": -3}

    def terms(self, ell: Array, ghz: Array, values: ParameterValues) -> Iterator[ForegroundTerm]:
        shape, sed = _compute_synchrotron_shape(ell, ghz, values)
        yield "bb", values["A_sync_BB"] * shape, _build_auto_matrix(sed)
        yield "ee", values["A_sync_EE"] * shape, _build_auto_matrix(sed)


class DustSynchrotron(Foreground):
    """The B-mode correlation of dust and synchrotron: D_l = rho sqrt(D_l^dust D_l^sync)."""

    defaults = {"rho_dust_sync": 0}

    def terms(self, ell: Array, ghz: Array, values: ParameterValues) -> Iterator[ForegroundTerm]:
        dust_spectrum, dust_sed = _compute_dust_b_modes(ell, ghz, values)
        synchrotron_shape, synchrotron_sed = _compute_synchrotron_shape(ell, ghz, values)
        synchrotron_spectrum = values["A_sync_BB"] * synchrotron_shape
        spectrum = values["rho_dust_sync"] * np.sqrt(dust_spectrum * synchrotron_spectrum)
        yield "bb", spectrum, _build_cross_matrix(dust_sed, synchrotron_sed)


class DustDecorrelation(Foreground):
    """The frequency decorrelation of dust. `delta_dust` is the correlation of 217 and 353 GHz.

    The default corresponds to a standard deviation of 0.2 in the spectral index.
    """

    defaults = {"delta_dust": 0.995}

    def terms(self, ell: Array, ghz: Array, values: ParameterValues) -> Iterator[ForegroundTerm]:
        dust_terms = Dust().terms(ell, ghz, values)
        return _compute_decorrelation_terms(dust_terms, ghz, values["delta_dust"], 217 / 353)


class SynchrotronDecorrelation(Foreground):
    """The frequency decorrelation of synchrotron. `delta_sync` is the correlation of 23 and 33 GHz.

    The default corresponds to a standard deviation of 0.2 in the spectral index.
    """

    defaults = {"delta_sync": 0.997}

    def terms(self, ell: Array, ghz: Array, values: ParameterValues) -> Iterator[ForegroundTerm]:
        synchrotron_terms = Synchrotron().terms(ell, ghz, values)
        return _compute_decorrelation_terms(synchrotron_terms, ghz, values["delta_sync"], 23 / 33)


class ThermalSZ(Foreground):
    """The thermal Sunyaev-Zel'dovich effect."""

    defaults = {"a_tSZ": 3.3}

    def terms(self, ell: Array, ghz: Array, values: ParameterValues) -> Iterator[ForegroundTerm]:
        spectrum = values["a_tSZ"] * _evaluate_template("tsz_150_bat", ell)
        yield "tt", spectrum, _build_auto_matrix(_compute_thermal_sz_sed(nu=ghz, nu_0=PIVOT_GHZ))


class KineticSZ(Foreground):
    """The kinetic Sunyaev-Zel'dovich effect, which has the SED of the CMB."""

    defaults = {"a_kSZ": 1.6}

    def terms(self, ell: Array, ghz: Array, values: ParameterValues) -> Iterator[ForegroundTerm]:
        spectrum = values["a_kSZ"] * _evaluate_template("ksz_bat", ell)
        yield "tt", spectrum, np.ones((len(ghz), len(ghz)))


class CIB(Foreground):
    """The cosmic infrared background, with a clustered (`a_c`) and a Poisson (`a_p`) term."""

    defaults = {"a_c": 4.9, "beta_c": 2.2, "a_p": 6.9, "beta_p": 2.2}

    def terms(self, ell: Array, ghz: Array, values: ParameterValues) -> Iterator[ForegroundTerm]:
        clustered_spectrum = values["a_c"] * _evaluate_template("cib_Choi2020", ell)
        yield "tt", clustered_spectrum, _build_auto_matrix(_compute_cib_sed(ghz, values["beta_c"]))
        poisson_spectrum = values["a_p"] * _compute_poisson_shape(ell)
        yield "tt", poisson_spectrum, _build_auto_matrix(_compute_cib_sed(ghz, values["beta_p"]))


class ThermalSZCIB(Foreground):
    """The correlation of the thermal SZ effect and the CIB, of amplitude -xi sqrt(a_tSZ a_c)."""

    defaults = {"xi": 0.1}

    def terms(self, ell: Array, ghz: Array, values: ParameterValues) -> Iterator[ForegroundTerm]:
        amplitude = -values["xi"] * np.sqrt(values["a_tSZ"] * values["a_c"])
        sz_sed = _compute_thermal_sz_sed(nu=ghz, nu_0=PIVOT_GHZ)
        matrix = _build_cross_matrix(sz_sed, _compute_cib_sed(ghz, values["beta_c"]))
        yield "tt", amplitude * _evaluate_template("sz_x_cib", ell), matrix


class Radio(Foreground):
    """Unresolved radio sources, with a Poisson spectrum and a power law in frequency."""

    defaults = {"a_s": 3.1, "beta_s": -2.5}

    def terms(self, ell: Array, ghz: Array, values: ParameterValues) -> Iterator[ForegroundTerm]:
        sed = _compute_power_law_sed(nu=ghz, nu_0=PIVOT_GHZ, beta=values["beta_s"])
        yield "tt", values["a_s"] * _compute_poisson_shape(ell), _build_auto_matrix(sed)


# The names that the `foregrounds` option accepts.
FOREGROUND_CLASSES = {
    "dust": Dust,
    "synchrotron": Synchrotron,
    "dust_decorrelation": DustDecorrelation,
    "synchrotron_decorrelation": SynchrotronDecorrelation,
    "tsz": ThermalSZ,
    "ksz": KineticSZ,
    "cib": CIB,
    "radio": Radio,
}
# The parameters that the `galaxy_scale` option multiplies.
GALACTIC_AMPLITUDES = {
    "dust": ("A_dust_BB", "A_dust_TT", "A_dust_TE", "A_dust_EE"),
    "synchrotron": ("A_sync_BB", "A_sync_EE"),
}
# The component that each decorrelation modifies, and therefore requires.
DECORRELATED_COMPONENTS = {DustDecorrelation: "dust", SynchrotronDecorrelation: "synchrotron"}
# Each cross-correlation is added automatically when both of its components are present.
CORRELATED_FOREGROUNDS = {DustSynchrotron: {Dust, Synchrotron}, ThermalSZCIB: {ThermalSZ, CIB}}
