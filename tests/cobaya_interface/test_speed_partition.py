"""The partition of components into slow and fast blocks, and the resulting call counts."""

import logging

import numpy as np
import pytest
from cobaya import get_model
from cobaya.likelihood import Likelihood
from cobaya.theory import Theory
from simulated_clock import advance_clock
from support import assert_moments, build_measured_info, read_logged_calls

from cobaya_dali import InputError, forecast
from tests.reference.quadrature import integrate_moments
from tests.reference.toy_models import (
    DECAY_TIMES,
    MEASURED_DECAY,
    compute_decay,
    compute_measured_moments,
)


class Foreground(Theory):
    params = {"level": None}

    def calculate(self, state, want_derived=True, level=0):
        state["foreground"] = level * DECAY_TIMES

    def get_foreground(self):
        return self.current_state["foreground"]


class SumLikelihood(Likelihood):
    call_count = 0

    def get_requirements(self):
        return {"curve": None, "foreground": None}

    def compute_residuals(self):
        return (self.provider.get_curve() + self.provider.get_foreground() - MEASURED_DECAY) / 0.05

    def logp(self, **params):
        SumLikelihood.call_count += 1
        return 7 - (self.compute_residuals() ** 2).sum() / 2


class LikelihoodWithHook(SumLikelihood):
    def whitened_residuals(self, **params):
        return self.compute_residuals()


class LikelihoodWithWrongHook(SumLikelihood):
    def whitened_residuals(self, **params):
        return 1.01 * self.compute_residuals()


def build_foreground_info(likelihood=SumLikelihood):
    info = build_measured_info(cheap=None)
    info["theory"] = {
        "tests.reference.toy_models.SlowTheory": {"seconds_per_call": 0.06},
        "foreground": Foreground,
    }
    info["likelihood"] = {"summed": likelihood}
    info["params"]["level"] = {"prior": {"dist": "norm", "loc": 0, "scale": 0.02}}
    return info


def compute_foreground_moments():
    def compute_chi2(a, b, level):
        residual = (
            compute_decay(a[..., None], b[..., None])
            + level[..., None] * DECAY_TIMES
            - MEASURED_DECAY
        )
        return ((residual / 0.05) ** 2).sum(-1) + (level / 0.02) ** 2

    return integrate_moments(compute_chi2, [(0.7, 1.4), (0.2, 1.5), (-0.1, 0.1)], 70)


@pytest.mark.parametrize(
    ("likelihood", "has_dali_tensors"),
    [(SumLikelihood, False), (LikelihoodWithHook, True), (LikelihoodWithWrongHook, False)],
)
def test_fast_theory_is_not_emulated_and_posterior_is_correct(likelihood, has_dali_tensors, caplog):
    SumLikelihood.call_count = 0
    with caplog.at_level(logging.INFO, "forecast"):
        result = forecast(build_foreground_info(likelihood))
    assert_moments(result, "exact", compute_foreground_moments(), 0.04, 0.03)
    assert caplog.messages[0].startswith("Slow, in a, b: tests.reference.toy_models.SlowTheory")
    assert "Live: foreground" in caplog.messages[0]
    assert result.tensors.H.any() == has_dali_tensors
    assert result.summary()["likelihood_calls"] == {"summed": SumLikelihood.call_count}
    assert SumLikelihood.call_count < 3000


@pytest.mark.full
@pytest.mark.simulated_clock
def test_emulate_option_overrides_partition(caplog):
    with caplog.at_level(logging.INFO, "forecast"):
        result = forecast(build_foreground_info(), emulate={"foreground": True})
    assert caplog.messages[0].startswith("Slow, in a, b, level:")
    # The foreground is linear, and must not degrade the shared kernel.
    assert_moments(result, "exact", compute_foreground_moments(), 0.04, 0.03)
    assert result.theory_calls < 100
    result = forecast(
        build_measured_info(cheap=None), emulate={"tests.reference.toy_models.SlowTheory": False}
    )
    assert_moments(result, "exact", compute_measured_moments(), 0.03, 0.02)
    assert result.summary()["exact"]["method"] == "direct"


@pytest.mark.parametrize(
    ("emulate", "message"),
    [({"sumed": True}, "sumed"), ({"summed": True, "foreground": False}, "cannot stay live")],
)
def test_invalid_emulate_option_is_rejected(emulate, message):
    with pytest.raises(InputError, match=message):
        forecast(build_foreground_info(), emulate=emulate)
    assert len(read_logged_calls()) <= 3


def test_slow_likelihood_with_constant_theory_is_emulated():
    def compute_loglike(_self, gain):
        advance_clock(0.005)
        return -(((gain * _self.provider.get_curve() - MEASURED_DECAY) / 0.05) ** 2).sum() / 2

    info = build_measured_info(cheap=None)
    info["theory"] = {"tests.reference.toy_models.SlowTheory": {"seconds_per_call": 0.3}}
    info["likelihood"]["plain"]["external"] = compute_loglike
    info["params"] = {"a": 1, "b": 0.8, "gain": {"prior": [0, 2]}}
    result = forecast(info)
    curve = compute_decay(1, 0.8)
    expected_mean = curve @ MEASURED_DECAY / (curve @ curve)
    expected_std = 0.05 / np.linalg.norm(curve)
    assert_moments(result, "exact", (expected_mean, expected_std), 0.03, 0.02)
    assert result.summary()["likelihood_calls"]["plain"] < 200
    assert len(read_logged_calls()) == 1


class StatefulTheory(Theory):
    params = {"a": None, "b": None}

    def calculate(self, state, want_derived=True, a=0, b=0):
        state["curve"] = compute_decay(a, b)
        self.last_b = b

    def get_curve(self):
        return self.current_state["curve"]


def test_likelihood_that_reads_theory_attributes_gets_current_values():
    def compute_constraint(_self):
        return -(((_self.provider.model.theory["code"].last_b - 0.78) / 0.05) ** 2) / 2

    info = build_measured_info()
    del info["params"]["half_life"]
    info["theory"] = {"code": StatefulTheory}
    info["likelihood"]["constraint"] = {"external": compute_constraint, "requires": {"curve": None}}
    expected = compute_measured_moments(lambda a, b: ((b - 0.78) / 0.05) ** 2)
    assert_moments(forecast(info), "exact", expected, 0.04, 0.03)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_camb_spectra_may_change_length_beyond_requested_lmax():
    def compute_band_loglike(_self):
        return -(((_self.provider.get_Cl(ell_factor=True)["pp"][100] / 1e-7 - 1) / 0.03) ** 2) / 2

    info = {
        "theory": {"camb": None},
        "likelihood": {
            "band": {"external": compute_band_loglike, "requires": {"Cl": {"pp": 2500}}}
        },
        "params": {"H0": {"prior": [45, 100]}, "ombh2": 0.022, "omch2": 0.12, "As": 2e-9},
    }
    model = get_model(info)
    lengths = set()
    for H0 in (60, 90):
        model.loglike([H0])
        lengths.add(len(model.provider.get_Cl()["pp"]))
    result = forecast(info, {"H0": 75}, steps={"H0": 15}, check=False)
    assert len(lengths) == 2
    assert result.theory_calls <= 4
