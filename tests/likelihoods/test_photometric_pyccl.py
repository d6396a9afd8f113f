"""The spectra and the super-sample covariance of MockPhotometric, against pyccl."""

from itertools import product

import numpy as np
import pytest
from galaxy_support import (
    COSMOLOGY,
    LENS_DISTRIBUTIONS,
    PHOTOMETRIC,
    PHOTOMETRIC_ELL_MAX,
    PHOTOMETRIC_NOISE,
    PHOTOMETRIC_NUISANCE,
    SOURCE_DISTRIBUTIONS,
    Z,
    build_photometric_model,
    build_photometric_options,
    build_survey_info,
    compute_wick_covariance,
)
from scipy.interpolate import CubicSpline

from cobaya_dali import forecast
from cobaya_dali.cobaya_interface.model.standard_products import TOTAL_MATTER_PAIR
from cobaya_dali.physics.galaxies.angular_likelihood import unpack_spectra

ccl = pytest.importorskip("pyccl", reason="pyccl has no build for this version of Python")

# pyccl's names for Cobaya's density variables.
PYCCL_VARIABLES = {"delta_nonu": "delta_cb", "delta_tot": "delta_matter"}
# The lower triangle of two source fields and then two lens fields.
FIELD_PAIRS = [(row, column) for row in range(4) for column in range(row + 1)]


def build_pyccl_inputs(survey, omk=0.0, w=-1.0, wa=0.0):
    """Return pyccl's cosmology and tracers, which use its distances and CAMB's power spectra.

    In a curved model, pyccl's Limber integral has the radial distance where the transverse one
    belongs. Their ratio is put into the wavenumbers and into the windows of galaxies.
    """
    pairs = [TOTAL_MATTER_PAIR, ("delta_nonu", "delta_tot"), ("delta_nonu", "delta_nonu")]
    # The survey does not request the cross-spectrum, which CAMB computes here.
    request = {"z": [0], "k_max": 1, "nonlinear": [False, True], "vars_pairs": pairs}
    survey.model.add_requirements({"Pk_grid": request})
    survey.compute_chi2()
    provider = survey.model.provider
    tables = {}
    for (kind, nonlinear), pair in product((("pk_linear", False), ("pk_nonlin", True)), pairs):
        k, z, power = provider.get_Pk_grid(pair, nonlinear)
        radial = provider.get_comoving_radial_distance(z[1:]) / (1 + z[1:])
        ratios = np.concatenate([[1], radial / provider.get_angular_diameter_distance(z[1:])])
        ln_power = [
            CubicSpline(np.log(k), np.log(row))(np.log(k * ratio))
            for row, ratio in zip(power, ratios)
        ]
        table = tables.setdefault(kind, {"a": 1 / (1 + z[::-1]), "k": k})
        table[":".join(PYCCL_VARIABLES[variable] for variable in pair)] = np.exp(ln_power)[::-1]
    distance_ratio = CubicSpline(z, ratios)(Z)
    h = COSMOLOGY["H0"] / 100
    cosmology = ccl.CosmologyCalculator(
        Omega_c=COSMOLOGY["omch2"] / h**2,
        Omega_b=COSMOLOGY["ombh2"] / h**2,
        h=h,
        n_s=COSMOLOGY["ns"],
        A_s=COSMOLOGY["As"],
        m_nu=[COSMOLOGY["mnu"], 0, 0],
        Omega_k=omk,
        w0=w,
        wa=wa,
        **tables,
    )
    growth_factor = CubicSpline(z, provider.get_sigma8_z(z) / provider.get_sigma8_z(0))(Z)
    return cosmology, build_galaxy_tracers(cosmology, growth_factor, distance_ratio)


def build_galaxy_tracers(cosmology, growth_factor, distance_ratio):
    """Return the two shear and the two clustering tracers. Both arrays are tabulated on `Z`."""
    nuisance = PHOTOMETRIC_NUISANCE
    # pyccl has another constant for alignments, and a growth factor without neutrinos.
    alignment = nuisance["A_IA"] * ((1 + Z) / 1.5) ** nuisance["eta_IA"] * 0.0134 / 0.013877
    alignment *= distance_ratio * cosmology.growth_factor(1 / (1 + Z)) / growth_factor

    def shift_distribution(distribution, shift):
        return Z, CubicSpline(Z, distribution)((Z - shift).clip(0, Z[-1])).clip(0)

    tracers = []
    for number, distribution in enumerate(SOURCE_DISTRIBUTIONS, start=1):
        dndz = shift_distribution(distribution, nuisance[f"dz_source_{number}"])
        tracers.append(ccl.WeakLensingTracer(cosmology, dndz=dndz, ia_bias=(Z, alignment)))
    for number, distribution in enumerate(LENS_DISTRIBUTIONS, start=1):
        dndz = shift_distribution(distribution, nuisance[f"dz_lens_{number}"])
        bias = Z, distance_ratio * nuisance[f"b_{number}"]
        tracers.append(ccl.NumberCountsTracer(cosmology, has_rsd=False, dndz=dndz, bias=bias))
    return tracers


def build_cmb_lensing_tracer(cosmology):
    """Return pyccl's tracer if flat. Otherwise its kernel is up to 1% off, so build another."""
    if not cosmology["Omega_k"]:
        return ccl.CMBLensingTracer(cosmology, z_source=1090, n_samples=3000)
    a = 1 / (1 + Z)
    source_a = np.full(len(Z), 1 / 1091)
    chi = cosmology.comoving_radial_distance(a)
    lens_to_source = cosmology.angular_diameter_distance(a, source_a)
    kernel = 1.5 * cosmology["Omega_m"] * (cosmology["h"] / 2997.92458) ** 2 * chi / a
    kernel *= lens_to_source / cosmology.angular_diameter_distance(source_a)
    tracer = ccl.Tracer()
    tracer.add_tracer(cosmology, kernel=(chi, kernel), der_bessel=-1, der_angles=1)
    return tracer


def compute_pyccl_spectra(cosmology, tracers, ell):
    """Return the spectra, (l, n, n), without pyccl's curved-sky factors.

    The last four `tracers` are the survey's, and CMB lensing may precede them.
    """
    shear_factor = (ell + 0.5) ** 2 / np.sqrt((ell - 1.0) * ell * (ell + 1) * (ell + 2))
    field_factors = [
        (ell + 0.5) ** 2 / (ell * (ell + 1.0)),
        shear_factor * (1 + PHOTOMETRIC_NUISANCE["m_1"]),
        shear_factor * (1 + PHOTOMETRIC_NUISANCE["m_2"]),
        np.ones(len(ell)),
        np.ones(len(ell)),
    ]
    factors = np.array(field_factors[-len(tracers) :]).T
    variables = ["delta_matter"] * (len(tracers) - 2) + ["delta_cb"] * 2
    spectra = np.empty((len(ell), len(tracers), len(tracers)))
    for i, j in np.ndindex(len(tracers), len(tracers)):
        power_name = ":".join(sorted([variables[i], variables[j]]))
        spectra[:, i, j] = ccl.angular_cl(
            cosmology, tracers[i], tracers[j], ell, p_of_k_a=power_name
        )
    return spectra * factors[:, None] * factors[..., None]


@pytest.mark.parametrize(
    "extension",
    [
        {},
        pytest.param({"omk": 0.08, "w": -0.9, "wa": 0.2}, marks=pytest.mark.full),
        pytest.param({"omk": -0.05}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_all_spectra_match_pyccl(extension):
    survey = build_photometric_model({"super_sample": True}, has_cmb=True, **extension)
    cosmology, galaxy_tracers = build_pyccl_inputs(survey, **extension)
    tracers = [build_cmb_lensing_tracer(cosmology), *galaxy_tracers]
    nodes = np.flatnonzero(survey.likelihood._ell <= 1000)[::5]
    expected = compute_pyccl_spectra(cosmology, tracers, survey.likelihood._ell[nodes])
    actual = unpack_spectra(survey.data, 5)[nodes]
    # pyccl has no power beyond the survey's redshifts, which the CMB's auto-spectrum needs.
    expected[:, 0, 0] = actual[:, 0, 0]
    amplitudes = np.sqrt(np.diagonal(expected, axis1=1, axis2=2))
    # A spectrum between fields that barely overlap may pass through zero.
    scale = np.maximum(np.abs(expected), 0.1 * amplitudes[:, None] * amplitudes[..., None])
    np.testing.assert_allclose((actual - expected) / scale, 0, atol=0.003)


def compute_pyccl_super_sample_covariance(cosmology, tracers, ell, fsky):
    """Return the covariance, (pairs, l, pairs, l), of the spectra in `FIELD_PAIRS`."""
    mass_definition = ccl.halos.MassDef200m
    halo_model = ccl.halos.HMCalculator(
        mass_function="Tinker10", halo_bias="Tinker10", mass_def=mass_definition
    )
    concentration = ccl.halos.ConcentrationDuffy08(mass_def=mass_definition)
    profile = ccl.halos.HaloProfileNFW(mass_def=mass_definition, concentration=concentration)
    a = np.linspace(1 / 3.55, 1, 20)
    ln_k = np.linspace(-7, 4, 150)
    fine_a = np.linspace(a[0], 1, 300)
    disc_variance = fine_a, ccl.sigma2_B_disc(cosmology, fine_a, fsky=fsky)

    def compute_response(**options):
        trispectrum = ccl.halos.halomod_Tk3D_SSC_linear_bias(
            cosmology, halo_model, prof=profile, lk_arr=ln_k, a_arr=a, extrap_pk=True, **options
        )
        return trispectrum.get_spline_arrays()[3][0]

    biases = [1, 1, PHOTOMETRIC_NUISANCE["b_1"], PHOTOMETRIC_NUISANCE["b_2"]]
    matter_response = compute_response()
    responses = []
    for first, second in FIELD_PAIRS:
        response = matter_response
        if max(first, second) > 1:
            response = compute_response(
                bias1=biases[first],
                bias2=biases[second],
                is_number_counts1=first > 1,
                is_number_counts2=second > 1,
            )
        # The tracers include the biases already, so only their counter-terms are kept.
        responses.append(response / biases[first] / biases[second])

    pair_count = len(FIELD_PAIRS)
    covariance = np.zeros((pair_count, len(ell), pair_count, len(ell)))
    for p, q in np.ndindex(pair_count, pair_count):
        fields = FIELD_PAIRS[p] + FIELD_PAIRS[q]
        # pyccl rejects the two lens bins together, since they do not overlap.
        if {2, 3} <= set(fields):
            continue
        trispectrum = ccl.Tk3D(
            a_arr=a, lk_arr=ln_k, pk1_arr=responses[p], pk2_arr=responses[q], is_logt=False
        )
        covariance[p, :, q] = ccl.angular_cl_cov_SSC(
            cosmology,
            ell=ell,
            t_of_kk_a=trispectrum,
            sigma2_B=disc_variance,
            integration_method="spline",
            **{f"tracer{number}": tracers[field] for number, field in enumerate(fields, start=1)},
        ).T
    return covariance


def compute_errors(fisher):
    """Return the marginal errors of all parameters, followed by the conditional ones."""
    return np.concatenate([np.diag(np.linalg.inv(fisher)), 1 / np.diag(fisher)]) ** 0.5


@pytest.mark.full
def test_errors_with_super_sample_covariance_match_pyccl():
    fsky = 0.01
    sampled = ["As", "omch2", "b_1", "b_2"]
    survey = build_photometric_model({"super_sample": True, "fsky": fsky}, sampled)
    cosmology, tracers = build_pyccl_inputs(survey)
    ell = survey.likelihood._ell.astype(float)
    mode_counts = fsky * survey.likelihood._mode_counts
    total_spectra = compute_pyccl_spectra(cosmology, tracers, ell) + np.diag(PHOTOMETRIC_NOISE)
    blocks = [compute_wick_covariance(spectra, FIELD_PAIRS) for spectra in total_spectra]
    gaussian_covariance = np.einsum("lpq,lm->plqm", blocks, np.diag(1 / mode_counts))
    super_sample_covariance = compute_pyccl_super_sample_covariance(cosmology, tracers, ell, fsky)

    is_used = np.concatenate([ell <= PHOTOMETRIC_ELL_MAX[[*pair]].min() for pair in FIELD_PAIRS])
    jacobian = []
    for name in sampled:
        survey.compute_chi2(**{name: 1.001 * survey.fiducial[name]})
        difference = (survey.current_observables - survey.data).reshape(len(ell), -1)
        jacobian.append(difference.T.ravel()[is_used] / (0.001 * survey.fiducial[name]))

    def compute_expected_errors(covariance):
        matrix = covariance.reshape(len(is_used), -1)[is_used][:, is_used]
        return compute_errors(jacobian @ np.linalg.solve(matrix, np.transpose(jacobian)))

    expected = compute_expected_errors(gaussian_covariance + super_sample_covariance)
    # None selects the default, which includes the super-sample covariance.
    options = build_photometric_options(super_sample=None, fsky=fsky)
    info = build_survey_info({PHOTOMETRIC: options}, sampled, **PHOTOMETRIC_NUISANCE)
    actual = compute_errors(forecast(info, check=False).tensors.reordered(*sampled).F)
    np.testing.assert_allclose(actual, expected, rtol=0.05)
    assert (expected / compute_expected_errors(gaussian_covariance)).max() > 1.1
