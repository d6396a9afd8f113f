"""The cache is reused whenever it is valid, and invalidated whenever the theory changes."""

import errno
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from cobaya import LoggedError
from cobaya.likelihood import Likelihood
from support import (
    GAUSSIAN_DATA,
    MOCK_CMB,
    SECOND_TIER,
    build_decay_info,
    build_slow_info,
    build_toy_cmb_info,
    load_example_info,
    run_cobaya,
)

from cobaya_dali import forecast
from tests.reference.quadrature import integrate_moments

# A model with several kinds of hidden input, and with side effects that must not invalidate it.
MODEL_SOURCE = """
import numpy as np
import os, pandas
calls = []
OFFSETS = np.loadtxt("loaded_once.txt")
BINS = range(1, 2)
FRAME = pandas.DataFrame([[1, 3]], columns=["x", "y"])
SETTINGS = {"scale": 1.0, "calls": 0}

def model(a, factor=1.0):
    from helper import get_gain
    a = a * BINS[0] * FRAME["x"].item()
    calls.append(a)
    SETTINGS["calls"] += 1
    with open("log.txt", "a") as log:
        log.write("called")
    table = np.loadtxt("".join(["read_each_", "time.txt"]))
    table = table * float(os.environ.get("GAIN", 1))
    return a * factor * 1.0 * get_gain() * SETTINGS["scale"] * OFFSETS * table
"""


def forecast_user_model(*, reload=True):
    """Return the Fisher information and the number of theory calls for `user_model.model`."""
    if reload:
        for module_name in ("user_model", "helper"):
            sys.modules.pop(module_name, None)
        importlib.invalidate_caches()
        importlib.import_module("helper")
    likelihood = {"function": "user_model.model", "errors": 1, "fiducial": {"a": 1}}
    info = {"likelihood": {GAUSSIAN_DATA: likelihood}, "params": {"a": {"prior": [-50, 50]}}}
    result = forecast(info, cache="cache", check=False, steps={"a": 0.1})
    return pytest.approx(result.tensors.F.item()), result.theory_calls


def compute_cached_fisher(function):
    """Return the Fisher information of a function of `a`, using the shared cache."""
    return forecast(function, {"a": 1}, errors=1, cache="cache", check=False).tensors.F.item()


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text"),
    [
        ("user_model.py", "* 1.0 *", "* 3.0 *"),
        pytest.param("user_model.py", "factor=1.0", "factor=3.0", marks=SECOND_TIER),
        pytest.param("user_model.py", '"scale": 1.0', '"scale": 3.0', marks=SECOND_TIER),
        pytest.param("user_model.py", "range(1, 2)", "range(3, 4)", marks=SECOND_TIER),
        pytest.param("user_model.py", '["x", "y"]', '["y", "x"]', marks=SECOND_TIER),
        pytest.param("helper.py", "1", "3", marks=SECOND_TIER),
        pytest.param("loaded_once.txt", "1", "3", marks=SECOND_TIER),
        ("read_each_time.txt", "1", "3"),
    ],
)
def test_edit_of_code_or_data_invalidates_cache(file_name, old_text, new_text, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    contents = {
        "user_model.py": MODEL_SOURCE,
        "helper.py": "def get_gain(): return 1",
        "loaded_once.txt": "1",
        "read_each_time.txt": "1",
    }
    for path, text in contents.items():
        Path(path).write_text(text)
    # The stencil has three points, and the verification point is the fourth.
    assert forecast_user_model() == (1, 4)
    assert forecast_user_model(reload=False) == forecast_user_model() == (1, 0)
    Path(file_name).write_text(contents[file_name].replace(old_text, new_text))
    assert forecast_user_model() == (9, 4)
    Path(file_name).write_text(contents[file_name])
    assert forecast_user_model() == (1, 0)
    monkeypatch.setenv("GAIN", "2")
    assert forecast_user_model() == (4, 4)


def test_edit_that_vanishes_on_stencil_axes_invalidates_cache():
    def build_model(coupling):
        return lambda a, b, c: [a, b, c, a + coupling * a * b * c]

    fiducial = dict.fromkeys("abc", 0)
    settings = {"errors": 1, "cache": "cache", "check": False, "steps": dict.fromkeys("abc", 0.1)}
    call_counts = [
        forecast(build_model(coupling), fiducial, **settings).theory_calls for coupling in (0, 0, 1)
    ]
    assert call_counts == [11, 0, 11]


@pytest.mark.full
@pytest.mark.simulated_clock
def test_edit_far_from_fiducial_invalidates_cache():
    def build_model(extra_slope):
        return lambda a: a + extra_slope * np.clip(abs(a) - 1.5, 0, None)

    settings = {
        "errors": 1,
        "priors": {"a": [-9, 9]},
        "cache": "cache",
        "exact": True,
        "cheap": False,
    }
    results = [forecast(build_model(slope), {"a": 0}, **settings) for slope in (0, 9)]
    stds = [result.marginals["exact"]["a"].std for result in results]
    expected_std = integrate_moments(lambda a: build_model(9)(a) ** 2, [(-9, 9)], 4000)[1][0]
    assert stds == pytest.approx([1, expected_std], rel=0.03)


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize(
    ("axis", "sign"),
    [
        (0, 1),
        (0, -1),
        (1, 1),
        (1, -1),
    ],
)
def test_edit_in_any_posterior_tail_invalidates_cache(axis, sign):
    def build_model(slope):
        return lambda a, b: np.array([a, b]) * (1 + slope * max(sign * (a, b)[axis] - 1.2, 0))

    settings = {"errors": 1, "cache": "cache", "cheap": False, "tolerance": 0.1}
    first_count, rerun_count, edited_count = (
        forecast(build_model(slope), [0, 0], **settings).theory_calls for slope in (0, 0, 0.01)
    )
    assert rerun_count == 0
    assert edited_count >= 0.8 * first_count


@pytest.mark.full
@pytest.mark.simulated_clock
def test_resume_with_background_theory_makes_no_calls():
    info = load_example_info("hz_lcdm", plots=False)
    assert run_cobaya(info).theory_calls > 0
    assert run_cobaya(info, resume=True).theory_calls == 0


@pytest.mark.full
@pytest.mark.simulated_clock
def test_read_only_cache_is_reused_and_run_continues(monkeypatch):
    cached_count = forecast(build_slow_info(check=False), cache="cache").theory_calls

    def raise_read_only_error(*args, **kwargs):
        raise PermissionError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", raise_read_only_error)
    assert forecast(build_slow_info(check=False), cache="cache").theory_calls == 0
    uncached_count = forecast(build_slow_info()).theory_calls - cached_count
    assert 0 < forecast(build_slow_info(), cache="cache").theory_calls <= uncached_count + 2


def test_closures_and_callable_objects_with_different_state_share_no_entries():
    class ScaledModel:
        def __init__(self, factor):
            self.factor = np.array([factor])

        def __call__(self, a):
            return a * self.factor

    def build_closure(factor):
        return lambda a: a * factor

    for build_model in (ScaledModel, build_closure):
        fisher_values = [compute_cached_fisher(build_model(factor)) for factor in (1, 2)]
        assert fisher_values == pytest.approx([1, 4])


def test_constant_in_deeply_nested_closure_invalidates_cache():
    def build_nested_model(factor, depth):
        if not depth:
            return lambda a: a * factor
        inner_model = build_nested_model(factor, depth - 1)
        return lambda a: inner_model(a)

    fisher_values = [compute_cached_fisher(build_nested_model(factor, 30)) for factor in (1, 2)]
    assert fisher_values == pytest.approx([1, 4])


def test_constant_in_mutable_buffer_invalidates_cache():
    def build_model(factor):
        buffer = np.array([0.0, factor])

        def compute_prediction(a):
            buffer[0] = a
            return buffer[0] * buffer[1]

        return compute_prediction

    fisher_values = [compute_cached_fisher(build_model(factor)) for factor in (1, 2)]
    assert fisher_values == pytest.approx([1, 4])


def test_cache_key_includes_theory_options_and_version(monkeypatch):
    def count_calls(info):
        return forecast(info, cache="cache", steps={"a": 0.1, "b": 0.1}, check=False).theory_calls

    assert count_calls(build_slow_info()) == 7
    assert count_calls(build_slow_info()) == 0
    assert count_calls(build_slow_info({"sleep": 1e-6})) == 7
    monkeypatch.setattr(
        "tests.reference.toy_models.SlowTheory.get_version", lambda self: "2", raising=False
    )
    assert count_calls(build_slow_info()) == 7


def test_cache_key_excludes_noise_sky_fraction_cuts_and_priors():
    settings = {
        "cache": "cache",
        "check": False,
        "steps": dict.fromkeys(("amplitude", "tilt", "phase"), 0.01),
    }
    info = build_toy_cmb_info()
    assert forecast(info, **settings).theory_calls == 11
    info["likelihood"][MOCK_CMB] |= {
        "fsky": 0.1,
        "noise_uk_arcmin": 50,
        "ell_ranges": {"ee": [30, 400]},
    }
    info["params"]["tilt"] = {"prior": [-1, 1], "latex": "n"}
    assert forecast(info, **settings).theory_calls == 0


class TailPenaltyLikelihood(Likelihood):
    """A unit Gaussian in `a`, with a further penalty above `threshold + offset`."""

    params = {"a": None, "offset": None}
    threshold: float = 50

    def logp(self, a, offset, _derived=None):
        return -(a**2 + max(a - self.threshold - offset, 0) ** 2) / 2


def test_cache_key_includes_options_and_fixed_parameters_of_slow_likelihood():
    def count_calls(offset=0, **options):
        info = {
            "likelihood": {"penalty": {"external": TailPenaltyLikelihood, **options}},
            "params": {"a": {"prior": [-9, 9], "ref": 0}, "offset": offset},
        }
        return forecast(info, cache="cache", cheap=False, check=False).theory_calls

    # The penalty lies outside the prior, so no recomputed point could reveal these changes.
    uncached_count = count_calls()
    assert count_calls() == 0
    assert count_calls(threshold=60) == uncached_count
    assert count_calls(offset=1) == uncached_count
    assert count_calls(threshold=60) == 0


def test_truncated_entries_are_recomputed():
    first_result = run_cobaya(build_decay_info())
    # The oldest entry is the verification point, without which no other entry is reused.
    entry_paths = sorted(
        Path("chains/theory_cache").rglob("*.npz"), key=lambda path: path.stat().st_mtime_ns
    )
    for path in entry_paths[5:8]:
        path.write_bytes(path.read_bytes()[:-30])
    second_result = run_cobaya(build_decay_info(), force=True)
    assert second_result.theory_calls == 3
    assert second_result.marginals == first_result.marginals


def test_full_disk_raises_clear_error_and_preserves_earlier_results(monkeypatch):
    def write_until_disk_is_full(stream, *args, **kwargs):
        stream.write(b"1 2")
        raise OSError(errno.ENOSPC, "No space left on device")

    def read_result_files():
        return {
            path: path.read_bytes()
            for path in Path("chains").iterdir()
            if path.is_file() and path.suffix != ".dill_pickle" and "yaml" not in path.name
        }

    run_cobaya(build_decay_info())
    expected = read_result_files()
    monkeypatch.setattr(np, "savetxt", write_until_disk_is_full)
    with pytest.raises(LoggedError, match=r"Could not write .*run.1.txt: No space left"):
        run_cobaya(build_decay_info(seed=3), resume=True)
    assert read_result_files() == expected


def test_added_likelihood_needs_few_new_calls():
    info = build_slow_info()
    forecast(info, cache="cache")
    info["likelihood"][GAUSSIAN_DATA] = {
        "function": "lambda b: b",
        "errors": 0.02,
        "fiducial": {"b": 0.8},
    }
    assert forecast(info, cache="cache").theory_calls <= 12
