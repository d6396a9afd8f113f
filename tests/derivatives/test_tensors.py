"""The identities of tensor algebra, and tensor files."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cobaya_dali import InputError, Tensors, forecast, from_fisherlens, load_tensors, save_tensors
from tests.reference.toy_models import DECAY_TIMES, compute_decay

SEEDS = st.integers(0, 10**6)
FIDUCIAL = {"a": 1.0, "b": -2.0, "c": 0.5, "d": 3.0}
DECAY_FIDUCIAL = {"a": 1, "b": 0.8}


@pytest.fixture(scope="module")
def triplet_tensors():
    return forecast(compute_decay, DECAY_FIDUCIAL, errors=0.1, order="triplet").tensors


def build_random_tensors(seed, names="abc"):
    """Return the doublet of 20 observables with random derivatives."""
    rng = np.random.default_rng(seed)
    size = len(names)
    first_derivatives = rng.normal(size=(size, 20))
    second_derivatives = rng.normal(size=(size, size, 20))
    second_derivatives += second_derivatives.transpose(1, 0, 2)
    return Tensors.from_arrays(
        list(names),
        [FIDUCIAL[name] for name in names],
        first_derivatives @ first_derivatives.T,
        second_derivatives @ first_derivatives.T,
        np.einsum("abi,cdi->abcd", second_derivatives, second_derivatives),
        gradient=rng.normal(size=size),
    )


def compute_chi2(tensors, point):
    return tensors.chi2(np.array([[point[name] for name in tensors.parameters]]))[0]


def draw_point(seed):
    return dict(zip(FIDUCIAL, np.random.default_rng(seed).normal(size=4)))


@given(SEEDS)
def test_chi2_matches_ryan_equation_3(seed):
    tensors = build_random_tensors(seed)
    point = draw_point(seed)
    offset = np.array([point[name] for name in "abc"]) - tensors.fiducial
    expected = (
        tensors.gradient @ offset
        + tensors.F @ offset @ offset / 2
        + tensors.G @ offset @ offset @ offset / 2
        + tensors.H @ offset @ offset @ offset @ offset / 8
    )
    assert compute_chi2(tensors, point) == pytest.approx(2 * expected)


@given(SEEDS)
def test_sum_matches_parameters_by_name(seed):
    first = build_random_tensors(seed)
    second = build_random_tensors(seed + 1, "db").truncated("fisher")
    point = draw_point(seed)
    expected = compute_chi2(first, point) + compute_chi2(second, point)
    assert compute_chi2(first + second, point) == pytest.approx(expected)
    np.testing.assert_allclose((second + first).reordered(*"abcd").H, (first + second).H)
    np.testing.assert_allclose((first + first).G, first.scaled(2).G)


@given(SEEDS, st.permutations("abc"))
def test_fixing_renaming_and_reordering_preserve_chi2(seed, names):
    tensors = build_random_tensors(seed)
    point = draw_point(seed)
    expected = compute_chi2(tensors, point)
    assert compute_chi2(tensors.reordered(*names), point) == pytest.approx(expected)
    renamed_point = point | {"z": point["a"]}
    assert compute_chi2(tensors.renamed(a="z"), renamed_point) == pytest.approx(expected)
    fixed_name = names[0]
    expected_fixed = compute_chi2(tensors, point | {fixed_name: FIDUCIAL[fixed_name]})
    assert compute_chi2(tensors.fixed(fixed_name), point) == pytest.approx(expected_fixed)


@given(SEEDS)
def test_marginalization_preserves_remaining_covariance_and_mean(seed):
    tensors = build_random_tensors(seed).truncated("fisher")
    marginal = tensors.marginalised("b")
    np.testing.assert_allclose(marginal.covariance(), tensors.covariance()[::2, ::2])
    expected_shift = (tensors.covariance() @ tensors.gradient)[::2]
    np.testing.assert_allclose(marginal.covariance() @ marginal.gradient, expected_shift)
    fisher = marginal.F
    assert tensors.figure_of_merit("a", "c") == pytest.approx(np.sqrt(np.linalg.det(fisher)))
    expected_correlation = -fisher[0, 1] / np.sqrt(fisher[0, 0] * fisher[1, 1])
    assert marginal.correlations()[0, 1] == pytest.approx(expected_correlation)


@given(SEEDS)
def test_gaussian_priors_add_their_chi2(seed):
    tensors = build_random_tensors(seed)
    point = draw_point(seed)
    prior_chi2 = ((point["a"] - 1) / 0.5) ** 2 + ((point["c"] - 2) ** 2 - 1.5**2) / 3**2
    expected = compute_chi2(tensors, point) + prior_chi2
    assert compute_chi2(tensors.with_priors(a=0.5, c=(2, 3)), point) == pytest.approx(expected)


@given(SEEDS)
def test_inverse_transformation_restores_tensors(seed):
    tensors = build_random_tensors(seed)
    transformed = tensors.transformed({"u": 0.0}, a=lambda u, c: np.exp(u) * 2 * c)
    restored = transformed.transformed({"a": 1.0}, u=lambda a, c: np.log(a / (2 * c)))
    assert restored.parameters == tensors.parameters
    np.testing.assert_allclose(restored.gram, tensors.gram, atol=1e-4 * np.abs(tensors.gram).max())


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize("order", ["doublet", "triplet"])
def test_transformation_matches_forecast_in_new_variables(order):
    original = forecast(
        lambda As, b: compute_decay(As * 1e9, b), {"As": 2e-9, "b": 0.8}, errors=0.1, order=order
    ).tensors
    fiducial = {"logA": np.log(20), "b": 0.8}
    expected = forecast(
        lambda logA, b: compute_decay(0.1 * np.exp(logA), b), fiducial, errors=0.1, order=order
    ).tensors
    transformed = original.transformed({"logA": np.log(20)}, As=lambda logA: 1e-10 * np.exp(logA))
    np.testing.assert_allclose(transformed.gram, expected.gram, rtol=2e-3)


def test_bias_equals_shift_of_best_fit():
    data_shift = 1e-4 * DECAY_TIMES
    bias = forecast(compute_decay, DECAY_FIDUCIAL, errors=0.01).bias(data_shift)
    data = compute_decay(1, 0.8) + data_shift
    marginals = forecast(compute_decay, DECAY_FIDUCIAL, errors=0.01, data=data).marginals["fisher"]
    mean_shifts = [marginals["a"].mean - 1, marginals["b"].mean - 0.8]
    assert mean_shifts == pytest.approx(list(bias.values()), rel=0.01)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda tensors: tensors.marginalised("a"), "no closed form"),
        (
            lambda tensors: tensors + Tensors.from_arrays(["a"], [1.1], [[1]]),
            "fiducial of a differs",
        ),
        (lambda tensors: tensors.fixed("aa"), "Did you mean 'a'"),
        (lambda tensors: tensors.renamed(a="b"), "b is repeated"),
        (lambda tensors: tensors.reordered("a", "b"), "lacks c"),
        (lambda tensors: tensors.truncated("triplet"), "no triplet terms"),
        (lambda tensors: tensors.transformed({"u": 1}, a=lambda u: 2 * u), "gives a = 2"),
    ],
)
def test_invalid_operation_raises_specific_error(operation, message):
    with pytest.raises(InputError, match=message):
        operation(build_random_tensors(0))


@pytest.mark.parametrize(
    ("names", "arrays", "message"),
    [
        ("ab", [np.ones((2, 3))], "not square"),
        ("ab", [[[1, 0.5], [0.1, 1]]], "not symmetric"),
        ("ab", [[[1, 2], [2, 1]]], "negative eigenvalue"),
        ("ab", [np.eye(3)], "2 parameter names"),
        ("abc", [np.eye(3), np.ones((3, 3, 3))], "lacks H"),
    ],
)
def test_invalid_arrays_raise_specific_error(names, arrays, message):
    with pytest.raises(InputError, match=message):
        Tensors.from_arrays(list(names), [0] * len(names), *arrays)


@pytest.mark.parametrize("order", ["fisher", "doublet", "triplet"])
def test_tensor_file_round_trips(order, triplet_tensors):
    tensors = triplet_tensors.truncated(order)
    save_tensors(tensors, "new directory/tensors.npz")
    loaded = load_tensors("new directory/tensors.npz")
    np.testing.assert_allclose(loaded.gram, tensors.gram, rtol=1e-14)
    assert loaded.parameters == tensors.parameters
    assert loaded.provenance == tensors.provenance


def test_format_version_1_loads():
    metadata = {"format_version": 1, "parameters": ["x"], "labels": ["x_0"], "provenance": "{}"}
    arrays = {"fiducial": [1.0], "gradient": [0.5], "F": [[4.0]], "G": [[[2.0]]], "H": [[[[1.0]]]]}
    np.savez("tensors.npz", **arrays, **metadata)
    assert load_tensors("tensors.npz").chi2(np.array([[3.0]])) == pytest.approx(2 + 16 + 16 + 4)


def test_corrupt_and_newer_files_are_rejected():
    save_tensors(build_random_tensors(0), "tensors.npz")
    contents = Path("tensors.npz").read_bytes()
    np.savez("newer.npz", **dict(np.load("tensors.npz")) | {"format_version": 2})
    np.savez("pickled.npz", parameters=np.array([{}]), fiducial=[0], F=[[1]])
    Path("truncated.npz").write_bytes(contents[:-40])
    corrupted = bytearray(contents)
    corrupted[-700] ^= 1
    Path("flipped.npz").write_bytes(corrupted)
    Path("fisher.pkl").write_bytes(pickle.dumps({}))
    expected_messages = {
        "newer.npz": "newer than",
        "absent.npz": "No such file",
        "fisher.pkl": "is a pickle",
        "pickled.npz": "damaged",
        "truncated.npz": "damaged",
        "flipped.npz": "damaged",
    }
    for file_name, message in expected_messages.items():
        with pytest.raises(InputError, match=message):
            load_tensors(file_name)


def test_fisherlens_dictionary_is_scaled_by_sky_fraction():
    tensors = build_random_tensors(0)
    results = {
        "fisherGaussian": {0: {"lensed": tensors.F}},
        "DALI3Gaussian": {0: {"lensed": tensors.G}},
        "DALI4Gaussian": {0: {"lensed": tensors.H}},
        "cosmoParams": ["a", "b", "c"],
        "cosmoFid": FIDUCIAL,
    }
    np.testing.assert_allclose(from_fisherlens(results, 0, "lensed", 0.6).gram, 0.6 * tensors.gram)
    with pytest.raises(InputError, match="Did you mean 'lensed'"):
        from_fisherlens(results, 0, "lenzed", 0.6)
