"""The DALI likelihood checks a model against the provenance of its tensors."""

import shutil
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import cobaya
import numpy as np
import pytest
from cobaya import LoggedError
from support import GAUSSIAN_DATA

from cobaya_dali import BAO, InputError, Tensors, forecast, load_tensors, save_tensors, sweep
from cobaya_dali.cobaya_interface.runs.content_digest import compute_content_digest

DALI = "cobaya_dali.DALI"
CHRONOMETERS = "cobaya_dali.Chronometers"
THEORY = {"cobaya_dali.Background": None}
PARAMS = {"H0": {"prior": [50, 85]}, "omegam": {"prior": [0.1, 0.7]}}
UNIFORM_PARAMS = {"a": {"prior": [-5, 5]}}
RELEASED_FILE = Path(__file__).parents[1] / "report" / "release_0_1" / "hz.tensors.npz"


def compute_tensors(likelihood, params, **blocks):
    return forecast({"likelihood": likelihood, "params": params, **blocks}, check=False).tensors


@cache
def get_bao_tensors(**fixed):
    return compute_tensors({"cobaya_dali.BAO": None}, PARAMS | fixed, theory=THEORY)


def build_dali_entry(tensors, **options):
    return {"class": DALI, "tensors": tensors, **options}


def compute_loglike(likelihood, params, **blocks):
    """Return the log-likelihood at the medians of the priors."""
    model = cobaya.get_model({"likelihood": likelihood, "params": params, **blocks})
    return model.loglike([pdf.median() for pdf in model.prior.pdf], return_derived=False)


def compute_background_loglike(likelihood, **params):
    return compute_loglike(likelihood, PARAMS | params, theory=THEORY)


def get_warnings(caplog):
    """Return the warnings of the likelihood named `stored`."""
    records = [record for record in caplog.records if record.levelname == "WARNING"]
    return [record.getMessage() for record in records if record.name == "stored"]


def build_linear_entry(**options):
    """Return a likelihood entry that measures the parameter `a` directly."""
    return {
        "class": GAUSSIAN_DATA,
        "function": "lambda a: [a]",
        "errors": 0.5,
        "data": [0],
    } | options


@pytest.mark.parametrize(
    "other",
    [
        {"cobaya_dali.BAO": None},
        {"cobaya_dali.likelihoods.bao.BAO": {"speed": 1}},
        {"alias": {"class": "cobaya_dali.BAO"}},
        {"alias": BAO},
        {"copy": build_dali_entry("bao.npz", order="fisher")},
    ],
)
@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_likelihood_counted_twice_is_rejected(other, has_fingerprints):
    tensors = get_bao_tensors()
    if not has_fingerprints:
        tensors = replace(tensors, provenance={"likelihood": tensors.provenance["likelihood"]})
    save_tensors(tensors, "bao.npz")
    with pytest.raises(LoggedError, match="counted twice"):
        compute_background_loglike({"stored": build_dali_entry("bao.npz")} | other)


def test_provenance_survives_algebra_and_further_forecasts():
    bao = get_bao_tensors()
    chronometers = compute_tensors({CHRONOMETERS: None}, PARAMS, theory=THEORY)
    nested = compute_tensors(
        {"stored": build_dali_entry(bao), CHRONOMETERS: None}, PARAMS, theory=THEORY
    )
    total = bao + replace(chronometers, fiducial=bao.fiducial)
    for tensors in (nested, total, bao.scaled(0.5).truncated("fisher")):
        save_tensors(tensors, "t.npz")
        with pytest.raises(LoggedError, match=r"BAO in the tensors of stored and .* counted twice"):
            compute_background_loglike(
                {"stored": build_dali_entry("t.npz"), "cobaya_dali.BAO": None}
            )
    with pytest.raises(LoggedError, match="counted twice"):
        compute_background_loglike({"stored": build_dali_entry(total + bao)})


def test_forecast_rejects_double_counting_and_sweep_accepts_alternatives():
    likelihood = {"line": build_linear_entry()}
    likelihood["stored"] = build_dali_entry(compute_tensors(likelihood, UNIFORM_PARAMS))
    info = {"likelihood": likelihood, "params": UNIFORM_PARAMS}
    with pytest.raises(InputError, match="counted twice"):
        forecast(info)
    results = sweep(info, configurations={"x": ["line"], "y": ["stored"]}, check=False).results
    errors = [result.marginals["fisher"]["a"].std for result in results.values()]
    assert errors == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"errors": 0.4}),
        ({}, {"data": [0.1]}),
        ({}, {"function": "lambda a: [2 * a]"}),
        ({"function": lambda a: [a + 1]}, {"function": lambda a: [a - 1]}),
        ({"data": None, "fiducial": {"a": 0}}, {}),
        ({"data": "x/data.txt"}, {"data": "y/data.txt"}),
        (
            {"function": "lambda a: [a] * 50", "data": np.zeros(50)},
            {"function": "lambda a: [a] * 50", "data": np.ones(50)},
        ),
    ],
)
def test_same_class_with_other_data_is_accepted(first, second, caplog):
    for directory, value in (("x", "0"), ("y", "1")):
        Path(directory).mkdir()
        Path(directory, "data.txt").write_text(value)
    stored = {
        "stored": build_dali_entry(
            compute_tensors({"line": build_linear_entry(**first)}, UNIFORM_PARAMS)
        )
    }
    other = {"line": build_linear_entry(**second)}
    expected = compute_loglike(stored, UNIFORM_PARAMS) + compute_loglike(other, UNIFORM_PARAMS)
    assert compute_loglike(stored | other, UNIFORM_PARAMS) == pytest.approx(expected)
    assert not any("twice" in warning for warning in get_warnings(caplog))
    with pytest.raises(LoggedError, match="counted twice"):
        compute_loglike(stored | {"alias": build_linear_entry(**first)}, UNIFORM_PARAMS)


def test_copied_data_file_external_function_and_plain_matrix_are_recognized():
    Path("data.txt").write_text("0.2")
    shutil.copy("data.txt", "copy.txt")
    from_file = compute_tensors({"line": build_linear_entry(data="data.txt")}, UNIFORM_PARAMS)
    from_function = compute_tensors({"line": "lambda a: -a**2"}, UNIFORM_PARAMS)
    matrix = Tensors.from_arrays(["a"], [0], [[4]])
    for tensors, other in (
        (from_file, build_linear_entry(data="copy.txt")),
        (from_function, "lambda a: -a**2"),
        (matrix, build_dali_entry(matrix)),
    ):
        with pytest.raises(LoggedError, match="counted twice"):
            compute_loglike({"stored": build_dali_entry(tensors), "other": other}, UNIFORM_PARAMS)


def test_scaled_tensors_of_same_mock_only_warn(caplog):
    mock = {"line": build_linear_entry(data=None, fiducial={"a": 1})}
    stored = {"stored": build_dali_entry(compute_tensors(mock, UNIFORM_PARAMS).scaled(0.5))}
    assert compute_loglike(stored | mock, UNIFORM_PARAMS) == pytest.approx(-3)
    assert any("may hold the same data" in warning for warning in get_warnings(caplog))


def test_content_digest_distinguishes_closures_and_handles_cycles():
    def build_model(times):
        return lambda a: a * times

    cycle = {}
    cycle["self"] = cycle
    values = [build_model(np.ones(3)), build_model(np.ones(4)), partial(max, 1), partial(max, 2)]
    assert len({compute_content_digest(value) for value in [*values, cycle]}) == 5
    assert compute_content_digest(build_model([1, 1, 1])) == compute_content_digest(values[0])


@pytest.mark.parametrize("fixed", [{"w": -1}, {}])
@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"w": {"prior": [-2, 0]}}, "is now sampled"),
        ({"x": {"prior": [0, 2], "drop": True}, "w": "lambda x: -x"}, "is now sampled"),
        ({"w": -0.9}, "is -0.9 in this input"),
    ],
)
def test_change_of_fixed_parameter_is_rejected(fixed, params, message):
    tensors = get_bao_tensors(**fixed)
    with pytest.raises(LoggedError, match=f"w was fixed at -1.0 .* but {message}"):
        compute_background_loglike(
            {"stored": build_dali_entry(tensors), CHRONOMETERS: None}, **params
        )
    independent_likelihood = {
        "stored": build_dali_entry(tensors, independent_of="w"),
        CHRONOMETERS: None,
    }
    assert np.isfinite(compute_background_loglike(independent_likelihood, **params))


def test_fixed_value_is_compared_with_defaults_lambdas_and_other_tensors():
    likelihood = {"stored": build_dali_entry(get_bao_tensors(w=-0.9)), CHRONOMETERS: None}
    expected = compute_background_loglike(likelihood, w=-0.9)
    as_lambda = {"x": {"value": 0.9, "drop": True}, "w": "lambda x: -x"}
    assert compute_background_loglike(likelihood, **as_lambda) == expected
    with pytest.raises(LoggedError, match=r"is -1\.0 in this input"):
        compute_background_loglike(likelihood)
    likelihood[CHRONOMETERS] = build_dali_entry(
        compute_tensors({CHRONOMETERS: None}, PARAMS | {"w": -1}, theory=THEORY)
    )
    with pytest.raises(LoggedError, match=r"is -1\.0 in the tensors of"):
        compute_loglike(likelihood, PARAMS)


def test_fixing_is_recorded_and_marginalizing_is_not():
    tensors = Tensors.from_arrays(["a", "b"], [0, 1], [[2, 1], [1, 2]])
    params = UNIFORM_PARAMS | {"b": {"prior": [-1, 1]}}
    other = {"other": "lambda b: -b**2"}
    assert (
        compute_loglike({"stored": build_dali_entry(tensors.marginalised("b"))} | other, params)
        == 0
    )
    with pytest.raises(LoggedError, match=r"b was fixed at 1\.0"):
        compute_loglike({"stored": build_dali_entry(tensors.fixed("b"))} | other, params)


def test_file_records_the_verdict_and_the_priors():
    priors = {"a": {"dist": "norm", "loc": 1, "scale": 2}, "b": [0, np.inf]}
    result = forecast(lambda a, b: [a, b], {"a": 1, "b": 1}, errors=0.1, priors=priors)
    result.save("run", plots=False)
    provenance = load_tensors("run.tensors.npz").provenance
    assert provenance["verdict"] == {"fisher": "valid", "dali_trusted": True}
    assert provenance["priors"] == {"a": priors["a"], "b": {"min": 0}}


@pytest.mark.parametrize(
    ("verdict", "order", "expected"),
    [
        ({"fisher": "invalid", "dali_trusted": False}, None, ["DALI was not trusted"]),
        ({"fisher": "invalid", "dali_trusted": True}, None, []),
        ({"fisher": "invalid", "dali_trusted": True}, "fisher", ["found Fisher invalid"]),
    ],
)
def test_verdict_is_reported_at_loading(verdict, order, expected, caplog):
    tensors = replace(get_bao_tensors(), provenance={"verdict": verdict})
    caplog.clear()
    compute_loglike({"stored": build_dali_entry(tensors, order=order)}, PARAMS)
    warnings = get_warnings(caplog)
    assert len(warnings) == len(expected)
    assert all(text in warning for text, warning in zip(expected, warnings))


def test_missing_priors_are_reported_at_loading(caplog):
    params = {"a": {"prior": {"dist": "norm", "loc": 0, "scale": 2}}, "b": {"prior": [0, 1]}}
    joint = {"link": "lambda a, b: -(a - b)**2"}
    line = build_linear_entry(function="lambda a, b: [a, b]", data=[0.5, 0.5])
    tensors = compute_tensors({"line": line}, params, prior=joint)

    def get_prior_warnings(tensors, params, **blocks):
        caplog.clear()
        compute_loglike({"stored": build_dali_entry(tensors)}, params, **blocks)
        return [warning for warning in get_warnings(caplog) if "prior" in warning]

    assert not get_prior_warnings(tensors, params, prior=joint)
    (warning,) = get_prior_warnings(tensors, params)
    assert "prior link, on a, b, is missing" in warning
    warning_a, warning_b, _ = get_prior_warnings(
        tensors, UNIFORM_PARAMS | {"b": {"prior": [-1, 1]}}
    )
    assert "prior on a, {'dist': 'norm', 'loc': 0.0, 'scale': 2.0}, is missing" in warning_a
    assert "prior on b" in warning_b
    assert "wider range" in warning_b
    assert not get_prior_warnings(tensors.with_priors(a=2), params | UNIFORM_PARAMS, prior=joint)
    (warning,) = get_prior_warnings(tensors.with_priors(a=2), params, prior=joint)
    assert "count it twice" in warning


def test_file_of_an_earlier_release_is_used_and_checked():
    tensors = load_tensors(RELEASED_FILE)
    point = dict(zip(tensors.parameters, tensors.fiducial.tolist()))
    assert compute_loglike({"stored": build_dali_entry(str(RELEASED_FILE))}, point) == 0
    with pytest.raises(LoggedError, match="counted twice"):
        compute_loglike(
            {"stored": build_dali_entry(str(RELEASED_FILE)), CHRONOMETERS: None},
            point,
            theory=THEORY,
        )
