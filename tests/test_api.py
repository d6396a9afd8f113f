"""Python values and Cobaya parameters are interpreted correctly, or rejected by name."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from cobaya import LoggedError, get_model
from support import GAUSSIAN_DATA, SECOND_TIER, assert_moments, build_decay_info, load_example_info

import cobaya_dali
from cobaya_dali import InputError, Tensors, forecast
from tests.reference.toy_models import DECAY_TIMES, compute_decay

X = np.linspace(1, 2, 6)
MASK = np.arange(6) >= 4
COVARIANCE = 0.01 * (np.eye(6) + 0.3)


def apply_mask(values):
    return np.ma.array(np.where(MASK, np.nan, values), mask=MASK)


@pytest.mark.parametrize("is_correlated", [pytest.param(False, marks=SECOND_TIER), True])
@pytest.mark.parametrize("masked_input", ["data", "prediction", "mock", "noise"])
def test_masked_entries_are_excluded(masked_input, is_correlated):
    covariance = COVARIANCE if is_correlated else np.diag(np.diag(COVARIANCE))
    noise = {"covariance": covariance} if is_correlated else {"errors": np.diag(covariance) ** 0.5}
    if masked_input == "noise":
        mask = MASK | MASK[:, None] if is_correlated else MASK
        noise = {name: np.ma.array(value, mask=mask) for name, value in noise.items()}
    data = {"data": apply_mask(2 * X), "mock": None}.get(masked_input, 2 * X + 50 * MASK)
    convert = apply_mask if masked_input in ("prediction", "mock") else np.asarray
    result = forecast(lambda a: convert(a * X), {"a": 2}, data=data, **noise)
    sigma = (X[:4] @ np.linalg.solve(covariance[:4, :4], X[:4])) ** -0.5
    assert_moments(result, "fisher", (2, sigma), 1e-4, 1e-4)
    assert_moments(result, "exact", (2, sigma), 0.03, 0.03)


@pytest.mark.parametrize("is_measured", [False, True])
@pytest.mark.parametrize(
    "noise", [{"errors": 0.1}, {"errors": [0.1] * 6}, {"covariance": 0.01 * np.eye(6)}]
)
def test_imaginary_parts_contribute_to_fisher_matrix(noise, is_measured):
    def compute_wave(phase):
        return X * np.exp(1j * phase)

    data = compute_wave(0.3) if is_measured else None
    result = forecast(
        compute_wave, {"phase": 0.3}, data=data, priors={"phase": [-1, 1]}, check=False, **noise
    )
    assert_moments(result, "fisher", (0.3, 0.1 / np.linalg.norm(X)), 1e-4, 1e-4)


def test_complex_values_are_rejected_where_real_values_are_required():
    with pytest.raises(InputError, match="complex"):
        forecast(lambda a: a * X * 1j, {"a": 1}, data=X, errors=1)
    with pytest.raises(InputError, match="complex"):
        Tensors.from_arrays(["a"], [0], np.array([[1 + 1j]]))


def test_fiducials_are_compared_in_units_of_sigma():
    def build_tensors(value, sigma):
        return Tensors.from_arrays(["a"], [value], [[sigma**-2]])

    assert (build_tensors(0, 1) + build_tensors(1e-9, 1)).errors()["a"] == pytest.approx(0.5**0.5)
    for sigmas in ((3e-5, 1), (1, 3e-5)):
        with pytest.raises(InputError, match="fiducial of a differs"):
            build_tensors(1.04, sigmas[0]) + build_tensors(1.04005, sigmas[1])


def test_fiducial_accepts_array_and_cache_accepts_true():
    result = forecast(compute_decay, np.array([1, 0.8]), errors=0.05, cache=True, check=False)
    assert result.tensors.fiducial.tolist() == [1, 0.8]
    assert Path("theory_cache").is_dir()
    for option in ("priors", "steps"):
        with pytest.raises(InputError, match=f"{option} must be a mapping"):
            forecast(compute_decay, [1, 0.8], errors=0.05, **{option: np.ones(2)})


def test_reserved_argument_names_and_string_speed_are_accepted():
    info = build_decay_info()
    info["likelihood"][GAUSSIAN_DATA] = {
        "function": lambda state, want_derived: [state, 2 * want_derived],
        "fiducial": {"state": 1, "want_derived": 1},
        "errors": 0.1,
        "speed": "fast",
    }
    info["params"] = {name: {"prior": [0, 2]} for name in ("state", "want_derived")}
    assert_moments(forecast(info), "exact", (1, [0.1, 0.05]), 0.03, 0.03)


def test_vector_parameters_are_supported_unless_derived():
    info = build_decay_info()
    info["likelihood"][GAUSSIAN_DATA]["function"] = lambda both, times: (
        both[0] * np.exp(-both[1] * times)
    )
    info["params"] = {name: entry | {"drop": True} for name, entry in info["params"].items()}
    info["params"] |= {
        "both": {"value": "lambda a, b: [a, b]", "derived": False},
        "times": {"value": lambda: DECAY_TIMES, "derived": False},
    }
    expected = forecast(build_decay_info(), check=False).tensors.F
    np.testing.assert_allclose(forecast(info, check=False).tensors.F, expected, rtol=1e-6)
    info["params"]["both"]["derived"] = True
    with pytest.raises(InputError, match="both"):
        forecast(info)


def test_derived_parameter_may_use_chi2_of_likelihood_type():
    info = build_decay_info()
    info["likelihood"][GAUSSIAN_DATA]["type"] = "decay"
    info["params"]["half"] = {"derived": "lambda chi2__decay: chi2__decay / 2"}
    assert forecast(info).marginals["exact"]["half"].mean == pytest.approx(1, rel=0.05)


def test_forecast_emits_no_numpy_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = forecast(lambda a: np.log(a * X), {"a": 1}, errors=0.5, priors={"a": [-5, 5]})
        assert "Fisher" in repr(result)
        assert result.summary()["exact"]["converged"]
    assert issubclass(cobaya_dali.TheoryError, cobaya_dali.ForecastError)


def test_background_uses_a_sampled_baryon_density():
    def compute_sound_horizon(theory, **params):
        info = {"theory": {"cobaya_dali.Background": theory}, "likelihood": {"one": None}}
        info["params"] = {"H0": 68, "omegam": 0.3, "rdrag": None, **params}
        return get_model(info).logposterior(dict.fromkeys(params, 0.03)).derived[0]

    sampled = compute_sound_horizon(None, ombh2={"prior": [0.01, 0.04]})
    assert sampled == compute_sound_horizon({"ombh2": 0.03})
    assert sampled / compute_sound_horizon(None) == pytest.approx((0.03 / 0.02225) ** -0.12807)


def test_parameter_shadowed_by_option_is_rejected():
    info = load_example_info("bao_lcdm")
    fiducial = {"H0": 68, "omegam": 0.3}
    info["likelihood"] = {
        "cobaya_dali.MockBAO": {"fiducial": fiducial, "errors_percent": 1},
        "one": None,
    }
    info["params"]["errors_percent"] = {"prior": [0.5, 2]}
    with pytest.raises(LoggedError, match="errors_percent is in `params`"):
        get_model(info)


def test_job_exceeding_memory_limit_is_rejected_early(monkeypatch):
    monkeypatch.setattr("cobaya_dali.numerics.memory.get_memory_limit", lambda: 0.7e9)
    calls = []
    with pytest.raises(InputError, match=r"needs about 0\.\d GB .* limit here is 0\.7 GB"):
        forecast(lambda a, b: calls.append(a) or np.full(500_000, a + b), [1, 1], errors=1)
    assert len(calls) <= 2
