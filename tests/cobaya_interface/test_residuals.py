"""Adapters that capture what a likelihood computes, and the `whitened_residuals` hook."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from cobaya import get_model
from cobaya.likelihood import Likelihood
from cobaya.likelihoods.base_classes import DES
from cobaya.theory import Theory

from cobaya_dali.cobaya_interface.model.adapters import find_adapter

# The two chi-squares are one quadratic form summed in two ways, so they differ by rounding alone.
# This fraction of chi-square is the machine precision times a condition number of about 1e6.
ROUNDING_TOLERANCE = 1e-10
# The points of a test span at least this much chi-square, so that no constant could pass.
MIN_CHI2_RANGE = 1.0


class PowerLawSpectra(Theory):
    """Smooth positive CMB spectra of realistic amplitude, which need no Boltzmann code."""

    params = {"scale": None}

    def get_Cl(self, ell_factor=False):
        shape = self.current_state["params"]["scale"] / (1 + (np.arange(9002) / 1000) ** 4)
        amplitudes = {"tt": 2000, "te": 30, "ee": 20, "bb": 0.01, "pp": 1e-7}
        return {name: amplitude * shape for name, amplitude in amplitudes.items()}


class DecayLikelihood(Likelihood):
    """An exponential decay with a normalising constant, which defines `whitened_residuals`."""

    params = {"height": {"prior": [0, 5]}, "rate": {"prior": [0, 5]}}

    def whitened_residuals(self, height, rate):
        times = np.arange(5)
        return (height * np.exp(-rate * times) - np.exp(-times)) / 0.1

    def logp(self, _derived=None, **params):
        return 7 - (self.whitened_residuals(**params) ** 2).sum() / 2


def build_cmb_model(name, options, data_directory, theory=None, params=None):
    """Return a model of one CMB likelihood on the power laws."""
    return get_model(
        {
            "theory": {"spectra": PowerLawSpectra, **(theory or {})},
            "likelihood": {name: options},
            "params": {"scale": {"prior": [0.5, 1.5]}, **(params or {})},
            "packages_path": str(data_directory / "cobaya_packages"),
            "stop_at_error": True,
        }
    )


@pytest.fixture(scope="module")
def bicep_keck(reference_data_directory):
    maps = {"maps_use": ["BK15_95_B", "BK15_150_B", "P353_B"], "use_min": 2, "use_max": 6}
    options = {"dataset_file": "syn.dataset", "dataset_params": maps}
    return build_cmb_model("bicep_keck_2018", options, reference_data_directory)


def draw_prior_points(model, count=4):
    """Return seeded draws from the prior, (count, n)."""
    return model.prior.sample(count, random_state=np.random.default_rng(0))


def evaluate_with_adapter(model, adapter, point):
    """Run the one likelihood at `point`, and return its -2 logp and the adapter's observables."""
    (likelihood,) = model.likelihood.values()
    stock_chi2 = -2 * model.loglike(point, return_derived=False, cached=False)
    return stock_chi2, adapter.compute_observables(likelihood.current_state["params"])


def assert_adapter_matches_likelihood(model, points, expensive_method=None):
    """Check the adapter's chi-square, and that `expensive_method` runs once per point."""
    (likelihood,) = model.likelihood.values()
    calls = []
    adapter = find_adapter(likelihood)
    with pytest.MonkeyPatch.context() as patch:
        if expensive_method:
            method = getattr(likelihood, expensive_method)

            def count_call(*arguments, **keywords):
                calls.append(expensive_method)
                return method(*arguments, **keywords)

            patch.setattr(likelihood, expensive_method, count_call)
        evaluations = [evaluate_with_adapter(model, adapter, point) for point in points]
    stock_chi2, vectors = map(np.array, zip(*evaluations))
    measurement = pickle.loads(pickle.dumps(adapter.build_measurement(vectors.shape[1])))
    adapter_chi2 = measurement.chi2(vectors)
    assert np.ptp(stock_chi2) > MIN_CHI2_RANGE
    assert np.ptp(stock_chi2 - adapter_chi2) < ROUNDING_TOLERANCE * adapter_chi2.max()
    if expensive_method:
        assert len(calls) == len(points)


@pytest.mark.parametrize(
    "name", ["des_y1.shear", pytest.param("des_y1.joint", marks=pytest.mark.full)]
)
def test_des_adapter_matches_likelihood(name, reference_data_directory):
    cosmology = {"H0": 69, "ombh2": 0.0222, "omch2": 0.11, "ns": 0.96, "As": 2.1e-9, "mnu": 0}
    accuracy = {"halofit_version": "takahashi", "num_massive_neutrinos": 0}
    model = get_model(
        {
            "theory": {"camb": {"extra_args": accuracy}},
            "likelihood": {name: None},
            "params": cosmology,
            "packages_path": str(reference_data_directory / "cobaya_packages"),
        }
    )
    assert_adapter_matches_likelihood(model, draw_prior_points(model, 3), "get_theory")


@pytest.mark.parametrize(
    ("name", "foreground", "spectra"),
    [("TTTEEE", "BandpowerForeground", ["TT", "TE", "ET", "EE"]), ("EE", "EEForeground", ["EE"])],
)
def test_mflike_adapter_matches_likelihood(name, foreground, spectra, reference_data_directory):
    pytest.importorskip("mflike")
    scales = {spectrum: [30, 1500] for spectrum in spectra}
    cuts = {"polarizations": spectra, "scales": scales, "symmetrize": False}
    model = build_cmb_model(
        f"mflike.{name}",
        {"input_file": "syn.fits", "defaults": cuts},
        reference_data_directory,
        theory={f"mflike.{foreground}": None},
    )
    assert_adapter_matches_likelihood(model, draw_prior_points(model), "get_modified_theory")


@pytest.mark.full
def test_adapter_lookup_does_not_import_mflike():
    script = "import sys; from cobaya_dali.cobaya_interface.model.adapters import find_adapter\n"
    script += "assert find_adapter(object()) is None and 'mflike' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_gaussian_band_power_adapter_matches_likelihood(reference_data_directory):
    model = build_cmb_model("planck_2018_lensing.native", None, reference_data_directory)
    assert_adapter_matches_likelihood(model, draw_prior_points(model), "get_theory_map_cls")


def test_hamimeche_lewis_adapter_matches_likelihood(bicep_keck):
    assert_adapter_matches_likelihood(
        bicep_keck, draw_prior_points(bicep_keck), "get_theory_map_cls"
    )


def test_failed_transform_gives_nan_instead_of_stale_observables(bicep_keck, monkeypatch):
    def raise_error(*_):
        raise np.linalg.LinAlgError

    (likelihood,) = bicep_keck.likelihood.values()
    adapter = find_adapter(likelihood)
    first, second = draw_prior_points(bicep_keck, 2)
    assert np.isfinite(evaluate_with_adapter(bicep_keck, adapter, first)[1]).all()
    monkeypatch.setattr(likelihood, "transform", raise_error)
    stock_chi2, vector = evaluate_with_adapter(bicep_keck, adapter, second)
    assert stock_chi2 == np.inf
    assert np.isnan(vector).all()


def test_two_adapters_of_one_instance_share_its_wrapper(bicep_keck):
    (likelihood,) = bicep_keck.likelihood.values()
    first = find_adapter(likelihood)
    wrapper = likelihood.log_likelihood
    second = find_adapter(likelihood)
    assert likelihood.log_likelihood is wrapper
    vector = evaluate_with_adapter(bicep_keck, first, draw_prior_points(bicep_keck)[0])[1]
    np.testing.assert_array_equal(
        second.compute_observables(likelihood.current_state["params"]), vector
    )


def build_minimal_des(precision):
    """Return a DES likelihood that has data and a precision, (m, m), and has never run."""
    likelihood = DES.__new__(DES)
    likelihood.data_vector = np.ones(len(precision))
    likelihood.covinv = np.array(precision, dtype=float)
    return likelihood


@pytest.mark.parametrize("precision", [[[2, 1], [1, 3]], [[1, -1], [-1, 1]], [[1e14, 0], [0, 1]]])
def test_measurement_is_built_from_singular_or_ill_conditioned_precision(precision):
    measurement = find_adapter(build_minimal_des(precision)).build_measurement(2)
    residuals = np.array([[0, 2], [1, -3]])
    expected = [residual @ precision @ residual for residual in residuals]
    assert measurement.chi2(1 + residuals) == pytest.approx(expected, rel=ROUNDING_TOLERANCE)


def test_compute_observables_raises_if_nothing_was_recorded():
    with pytest.raises(ValueError, match="did not call"):
        find_adapter(build_minimal_des(np.eye(2))).compute_observables({})


def test_whitened_residuals_hook_matches_likelihood():
    model = get_model({"likelihood": {"decay": DecayLikelihood}})
    assert_adapter_matches_likelihood(model, draw_prior_points(model))


def test_whitened_residuals_hook_takes_precedence_over_stock_adapter():
    likelihood = build_minimal_des(np.eye(2))
    likelihood.whitened_residuals = lambda shift: [shift, 1, 2]
    adapter = find_adapter(likelihood)
    assert adapter.build_measurement(3).chi2(adapter.compute_observables({"shift": 2})) == 9
