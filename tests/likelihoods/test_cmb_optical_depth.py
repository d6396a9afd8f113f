"""A preset's measurement of tau is combined with another only if `tau_error` is explicit."""

import pytest
from cobaya import LoggedError, get_model
from support import MOCK_CMB

from cobaya_dali import InputError, forecast, sweep
from cobaya_dali.cobaya_interface.model.probe import require_independent_probes
from tests.reference.toy_models import TOY_FIDUCIAL, ToyCMB

NORMAL_PRIOR = {"dist": "norm", "loc": 0.06, "scale": 0.007}
TRUNCATED_PRIOR = {"dist": "truncnorm", "loc": 0.06, "scale": 0.007, "a": -3, "b": 20}
EXPERIMENT = {
    "class": MOCK_CMB,
    "preset": "planck_2018",
    "foregrounds": [],
    "lensing_covariance": False,
    "ell_ranges": {"tt": [30, 300]},
    "fiducial": {"tau": 0.06},
}
LOW_ELL_EE = {"external": lambda _self: 0.0, "requires": {"Cl": {"ee": 29}}}
MOCK_LOW_ELL_EE = EXPERIMENT | {"preset": "litebird", "ell_ranges": {"ee": [2, 29]}}


class TauIndependentCMB(ToyCMB):
    """Accepts tau but ignores it, so that only direct measurements constrain it."""

    def get_can_support_params(self):
        return ["tau"]

    def calculate(self, state, want_derived=True, tau=0, **params):
        super().calculate(state, **params)


def build_info(tau_prior=(0.01, 0.8), prior=None, other=None, **options):
    info = {
        "theory": {"toy": {"external": TauIndependentCMB, "lmax": 5000}},
        "likelihood": {"cmb": EXPERIMENT | options},
        "params": TOY_FIDUCIAL | {"tau": {"prior": tau_prior}},
    }
    if prior:
        info["prior"] = {"extra": prior}
    if other:
        info["likelihood"]["other"] = other
    return info


def compute_tau_error(info):
    return forecast(info, check=False).marginals["fisher"]["tau"].std


@pytest.mark.parametrize(
    ("arguments", "source"),
    [
        ({"tau_prior": NORMAL_PRIOR}, "params.tau"),
        ({"tau_prior": TRUNCATED_PRIOR}, "params.tau"),
        ({"tau_prior": {"dist": "halfnorm", "loc": 0.05, "scale": 0.02}}, "params.tau"),
        ({"tau_prior": {"dist": "lognorm", "s": 0.1, "scale": 0.06}}, "params.tau"),
        ({"tau_prior": NORMAL_PRIOR, "preset": "planck_so"}, "params.tau"),
        ({"prior": "lambda tau: stats.norm.logpdf(tau, 0.054, 0.007)"}, "prior.extra"),
        ({"prior": "lambda tau: -((tau - 0.054) / 0.007) ** 2 if tau > 0.04 else -1e30"}, "extra"),
        ({"other": "lambda tau: -((tau - 0.054) / 0.007) ** 2 / 2"}, "likelihood other"),
        ({"other": LOW_ELL_EE}, "likelihood other"),
        ({"other": MOCK_LOW_ELL_EE}, "likelihood other"),
    ],
)
def test_second_measurement_of_tau_is_rejected_unless_tau_error_is_set(arguments, source):
    with pytest.raises(InputError, match=f"{source} would count that twice"):
        forecast(build_info(**arguments))
    for tau_error in (False, 0.0086):
        require_independent_probes(get_model(build_info(**arguments, tau_error=tau_error)))


def test_prior_on_input_of_tau_lambda_is_rejected():
    info = build_info(fiducial={"percent": 6})
    info["params"]["percent"] = {"prior": {"dist": "norm", "loc": 6, "scale": 0.7}, "drop": True}
    info["params"]["tau"] = "lambda percent: percent / 100"
    with pytest.raises(InputError, match=r"params\.percent"):
        forecast(info)


def test_second_measurement_is_rejected_without_forecast_sampler():
    with pytest.raises(LoggedError, match="twice"):
        get_model(build_info(NORMAL_PRIOR)).loglike({"tau": 0.06})


def test_conflict_check_does_not_change_first_evaluated_point():
    model = get_model(build_info(prior="lambda tau: -np.log(tau)"))
    two_sigma_point = {"tau": 0.06 + 2 * 0.0086}
    assert model.logposterior(two_sigma_point).loglike == pytest.approx(-2)


@pytest.mark.parametrize(
    "arguments",
    [
        {"tau_prior": {"dist": "loguniform", "a": 0.01, "b": 0.8}},
        pytest.param(
            {"prior": "lambda tau: 0 if 0.02 < tau < 0.3 else -np.inf"}, marks=pytest.mark.full
        ),
        {"prior": "lambda tau: 0 if tau > 0.02 else -1e30"},
        pytest.param({"prior": "lambda tau: -np.log(tau)"}, marks=pytest.mark.full),
        {"other": LOW_ELL_EE | {"requires": {"Cl": {"tt": 29}}}},
    ],
)
@pytest.mark.simulated_clock
def test_bounds_and_unrelated_likelihoods_are_accepted(arguments):
    assert compute_tau_error(build_info(**arguments)) == pytest.approx(0.0086, rel=0.02)


@pytest.mark.parametrize("preset", ["planck_2018", "planck_so"])
@pytest.mark.parametrize(("tau_error", "expected"), [(False, 0.007), (0.007, 0.007 / 2**0.5)])
def test_explicit_tau_error_overrides_preset(preset, tau_error, expected):
    info = build_info(NORMAL_PRIOR, preset=preset, tau_error=tau_error)
    if preset == "planck_so":
        info["likelihood"]["cmb"]["satellite"] = {"ell_ranges": {"tt": [2, 300]}}
    assert compute_tau_error(info) == pytest.approx(expected, rel=1e-3)


def test_likelihood_outside_sweep_configuration_does_not_conflict():
    info = build_info(other=MOCK_LOW_ELL_EE)
    result = sweep(info, configurations={"alone": ["cmb"]}, check=False).results["alone"]
    assert result.marginals["fisher"]["tau"].std == pytest.approx(0.0086, rel=1e-3)
