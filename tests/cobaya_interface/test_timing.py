"""Profiling of a model's components, on the simulated clock."""

import logging
import time

import pytest
from simulated_clock import advance_clock
from support import build_slow_info

from cobaya_dali import Forecast
from cobaya_dali.cobaya_interface.evaluation.mpi_executor import MpiExecutor
from cobaya_dali.cobaya_interface.model.user_input import UserInput
from cobaya_dali.cobaya_interface.runs.model_forecast import ModelForecast
from tests.reference.toy_models import compute_decay


def log_partition(caplog, info):
    """Run only the set-up of a forecast, and return its log line about the partition."""
    user_input = UserInput(info)
    options = Forecast.get_defaults()
    executor = MpiExecutor(use_mpi=False)
    job = ModelForecast(user_input, user_input.build_model(), options, None, executor)
    with caplog.at_level(logging.INFO, "forecast"):
        job.prepare_run()
    return caplog.messages[0]


def build_function_info(predict):
    data = compute_decay(1, 0.8)
    likelihood = {
        "class": "cobaya_dali.GaussianData",
        "function": predict,
        "data": data,
        "errors": 0.05,
    }
    params = {"a": {"prior": [0, 2], "ref": 1}, "b": {"prior": [0, 2], "ref": 0.8}}
    return {"likelihood": {"decay": likelihood}, "params": params}


def test_real_time_does_not_affect_simulated_clock(caplog):
    def predict_after_delay(a, b):
        time.sleep(0.002)
        return compute_decay(a, b)

    assert "(0.01 ms)" in log_partition(caplog, build_function_info(predict_after_delay))


def test_profiled_time_equals_declared_time(caplog):
    info = build_slow_info({"seconds_per_call": 0.7})
    assert "tests.reference.toy_models.SlowTheory (0.7 s)" in log_partition(caplog, info)


@pytest.mark.parametrize("warm_up_call_count", [1, 2, 3])
def test_profiled_time_excludes_warm_up_calls(warm_up_call_count, caplog):
    delays = [0.01] * warm_up_call_count

    def predict_with_warm_up(a, b):
        if delays:
            advance_clock(delays.pop())
        return compute_decay(a, b)

    assert "(0.01 ms)" in log_partition(caplog, build_function_info(predict_with_warm_up))
    assert not delays
