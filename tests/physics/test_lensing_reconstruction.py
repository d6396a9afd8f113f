"""The lensing reconstruction noise, compared with explicit sums over 3j symbols."""

from math import factorial, prod, sqrt

import numpy as np
import pytest
from support import MOCK_CMB, build_toy_cmb_info

from cobaya_dali import forecast
from cobaya_dali.physics.cmb.lensing_reconstruction import ESTIMATORS, Reconstruction
from tests.reference.toy_models import compute_toy_spectra

LMAX = 24
SPECTRA = compute_toy_spectra(LMAX)
NOISE = dict.fromkeys(("tt", "ee", "bb"), np.full(LMAX + 1, 1e-3))
TOTAL_POWER = {name: spectrum + NOISE.get(name, 0) for name, spectrum in SPECTRA.items()}
TOTAL_POWER["et"] = SPECTRA["te"]


def multiply_factorials(*values):
    return prod(map(factorial, values))


def compute_wigner_3j(j1, j2, j3, m1, m2, m3):
    """Evaluate the 3j symbol with Racah's formula."""
    triangle = multiply_factorials(j1 + j2 - j3, j1 - j2 + j3, j2 + j3 - j1)
    triangle /= factorial(j1 + j2 + j3 + 1)
    first_k = max(0, j2 - j3 - m1, j1 - j3 + m2)
    last_k = min(j1 + j2 - j3, j1 - m1, j2 + m2)
    total = 0.0
    for k in range(first_k, last_k + 1):
        total += (-1) ** k / multiply_factorials(
            k, j3 - j2 + k + m1, j3 - j1 + k - m2, j1 + j2 - j3 - k, j1 - k - m1, j2 - k + m2
        )
    norm = sqrt(
        triangle * multiply_factorials(j1 + m1, j1 - m1, j2 + m2, j2 - m2, j3 + m3, j3 - m3)
    )
    return (-1) ** (j1 - j2 - m3) * total * norm


def compute_coupling(spin, l1, L, l2):
    """Return F^s of Okamoto & Hu (2003)."""
    norm = sqrt((2 * L + 1) * (2 * l1 + 1) * (2 * l2 + 1) / (16 * np.pi))
    gradient_factor = L * (L + 1) + l2 * (l2 + 1) - l1 * (l1 + 1)
    return gradient_factor * norm * compute_wigner_3j(l1, L, l2, spin, 0, -spin)


def compute_response(estimator, l1, L, l2):
    """Return f of Okamoto & Hu (2003). It is zero for the wrong parity of l1 + L + l2."""
    has_b_mode = estimator[1] == "b"
    if (l1 + L + l2) % 2 != has_b_mode:
        return 0.0
    first_spin, second_spin = (0 if field == "t" else 2 for field in estimator)
    spectrum = SPECTRA[estimator.replace("b", "e")]
    response = spectrum[l1] * compute_coupling(second_spin, l2, L, l1)
    if not has_b_mode:
        response += spectrum[l2] * compute_coupling(first_spin, l1, L, l2)
    return response


def list_triangles(L, first_range, second_range):
    """Return the pairs (l1, l2) in two inclusive ranges that form a triangle with L."""
    return [
        (l1, l2)
        for l1 in range(first_range[0], first_range[1] + 1)
        for l2 in range(second_range[0], second_range[1] + 1)
        if abs(l1 - L) <= l2 <= l1 + L
    ]


def get_power(fields, ell):
    return TOTAL_POWER[fields][ell] if fields in TOTAL_POWER else 0


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_estimator_noise_matches_sum_over_triangles(estimator):
    ell_ranges = {"t": (3, 18), "e": (2, LMAX), "b": (2, LMAX)}
    reconstruction = Reconstruction((estimator,), ell_ranges["t"], ell_ranges["e"], "quadratic")
    noise = reconstruction.compute_noise(SPECTRA, SPECTRA, NOISE)["mv"]
    x, y = estimator
    for L in (2, 7, LMAX):
        information = sum(
            compute_response(estimator, l1, L, l2) ** 2
            / (get_power(x + x, l1) * get_power(y + y, l2))
            for l1, l2 in list_triangles(L, ell_ranges[x], ell_ranges[y])
        )
        assert noise[L] == pytest.approx((2 * L + 1) * (1 + (x == y)) / information, rel=1e-7)


def compute_minimum_variance_noise(L):
    """Combine all estimators with the covariance that Wick's theorem gives."""
    triangles = list_triangles(L, (2, LMAX), (2, LMAX))
    weights = {}
    responses = np.zeros(len(ESTIMATORS))
    for index, (x, y) in enumerate(ESTIMATORS):
        for l1, l2 in triangles:
            response = compute_response(x + y, l1, L, l2)
            weights[x, y, l1, l2] = response / (get_power(x + x, l1) * get_power(y + y, l2))
            responses[index] += weights[x, y, l1, l2] * response

    def compute_covariance(x, y, u, v):
        total = 0
        for l1, l2 in triangles:
            direct = weights[u, v, l1, l2] * get_power(x + u, l1) * get_power(y + v, l2)
            crossed = weights[u, v, l2, l1] * get_power(x + v, l1) * get_power(y + u, l2)
            total += weights[x, y, l1, l2] * (direct + crossed)
        return total

    covariance = [
        [compute_covariance(*row, *column) for column in ESTIMATORS] for row in ESTIMATORS
    ]
    return (2 * L + 1) / (responses @ np.linalg.solve(covariance, responses))


def test_minimum_variance_noise_matches_wick_covariance():
    # With a negligible potential, the delensing iteration changes nothing.
    lensed = SPECTRA | {"pp": 1e-30 * SPECTRA["pp"]}
    reconstruction = Reconstruction(ESTIMATORS, (2, LMAX), (2, LMAX), "minimum_variance")
    noise = reconstruction.compute_noise(lensed, SPECTRA, NOISE)["mv"]
    for L in (2, 7, LMAX):
        assert noise[L] == pytest.approx(compute_minimum_variance_noise(L), rel=1e-6)


def test_iterative_noise_is_below_quadratic_and_is_cached(tmp_path, monkeypatch):
    def compute_noise(method):
        info = build_toy_cmb_info(lensing_noise=method, noise_uk_arcmin=0.1, beam_arcmin=1)
        info["likelihood"][MOCK_CMB]["ell_ranges"]["pp"] = [2, 200]
        return forecast(info, check=False, cache=tmp_path).spectra().noise["pp"][2:200]

    iterative_noise = compute_noise("iterative")
    assert (iterative_noise < compute_noise("quadratic")).all()
    monkeypatch.setattr(Reconstruction, "compute_noise", None)
    np.testing.assert_array_equal(compute_noise("iterative"), iterative_noise)
