"""The interpreter for lambdas in untrusted files."""

import numpy as np
import pytest
from scipy import stats

from cobaya_dali import InputError
from cobaya_dali.io.arithmetic import compile_arithmetic

POINTS = [(0.3, 1.2), (1.7, 0.4), (-0.6, 2.5)]


@pytest.mark.parametrize(
    "body",
    [
        "-0.5 * ((a - 0.1) / 2e-1) ** 2 - b % 2 + b // 2",
        "0 if 0 < a <= b else -np.inf",
        "0 if a > 0 and not b > 1 or a < -0.5 else float('-inf')",
        "np.where((a > 0) & (b < 1) | (a < 0), -np.log(b), -1e30)",
        "-(a > 0) - (b > 0) + np.log(a > 0)",
        "-np.log(np.sqrt(2 * np.pi) * b) - np.exp(abs(a)) + max(a, b) - min([a, b]) + pow(b, a)",
        "stats.norm.logpdf(a + 1.6 * b, loc=9.5, scale=3)",
        "stats.norm(0.2, scale=3).logpdf(a)",
        "stats.truncnorm.logpdf(a, -1, 3, loc=0.1, scale=0.5) + np.log(stats.gamma(2).pdf(b))",
        "stats.multivariate_normal.logpdf((a, b), mean=[0, 1], cov=[[1, 0.3], [0.3, 2]])",
        "stats.multivariate_normal([0, 1], np.diag([1, 4])).logpdf([a, b])",
        "-np.array([a, b]).T @ np.linalg.inv(np.array([[2, 1], [1, 3]])) @ np.array([a, b])",
        "-np.array([a, b]).dot([1, 2]) - np.sum(np.square([a, b])) + [a, b][1]",
    ],
)
def test_common_priors_match_python(body):
    source = f"lambda a, b: {body}"
    expected = eval(source, {"np": np, "stats": stats})
    function = compile_arithmetic(source)
    for a, b in POINTS:
        with np.errstate(divide="ignore"):
            assert function(a=a, b=b) == pytest.approx(float(expected(a, b)), rel=1e-13)


def test_default_arguments_can_be_overridden():
    function = compile_arithmetic("lambda a, mean=-1, std=2 * 2: (a - mean) / std")
    assert function(a=1) == 0.5
    assert function(a=1, std=1) == 2


@pytest.mark.parametrize(
    "source",
    [
        "import_module('os').getcwd",
        "(open('marker', 'w'), lambda a: 0)[1]",
        "lambda a: open('marker', 'w')",
        "lambda a=open('marker', 'w'): 0",
        "lambda a, *, b=open('marker', 'w'): 0",
        "lambda a: np.save('marker', a)",
        "lambda a: np.load(a)",
        "lambda a: a.__class__",
        "lambda a: np.log.__call__(a)",
        "lambda a: stats.test.logpdf(a)",
        "lambda a: stats.norm.rvs(size=1e12)",
        "lambda a: stats.levy_stable.logpdf(a, 1, 0)",
        "lambda a: np.log(*[a])",
        "lambda a: np.log(**a)",
        "lambda a: (lambda f: f(f))(a)",
        "lambda a: sum(x for x in [a])",
        "lambda a: f'{a}'",
        "lambda a: (b := a)",
        "lambda a: 1 << 99",
        "lambda a: undefined",
        "lambda a, a: a",
        "lambda a: a +",
        "lambda a: " + "9" * 400,
        "lambda a: " + "-" * 900 + "a",
        "lambda a: " + "-" * 9000 + "a",
        "lambda a: np" + ".a" * 4000,
        "lambda a: " + "a + " * 9000 + "a",
    ],
    ids=lambda source: source[:40],
)
def test_non_arithmetic_or_oversized_source_is_rejected(source):
    with pytest.raises(InputError):
        compile_arithmetic(source)


def test_integer_and_array_sizes_are_bounded():
    assert compile_arithmetic("lambda: 9 ** 9 ** 9 ** 9")() == np.inf
    assert compile_arithmetic("lambda: np.sum([1] * 10 ** 12)")() == 1e12
    for source in ("lambda: np.sum([[[1]]])", "lambda: np.sum(np.array(1, ndmin=9))"):
        with pytest.raises(InputError, match="cannot be evaluated"):
            compile_arithmetic(source)()
