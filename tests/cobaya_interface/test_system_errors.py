"""A system error ends the job, and is never treated as zero likelihood."""

import errno
import itertools
from concurrent.futures.process import BrokenProcessPool
from subprocess import CalledProcessError

import pytest
from support import build_measured_info, build_slow_info

from cobaya_dali import forecast
from cobaya_dali.cobaya_interface.model.system_errors import is_system_error
from tests.reference import toy_models
from tests.reference.toy_models import compute_plain_loglike


def chain_errors(error, **attributes):
    for name, value in attributes.items():
        setattr(error, name, value)
    return error


def raise_once(function, error, call_index):
    """Return `function`, but raising `error` in place of the call with that index."""
    counter = itertools.count()

    def wrapper(*args, **kwargs):
        if next(counter) == call_index:
            raise error
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), True),
        (OSError(errno.ESTALE, "Stale file handle"), True),
        (BrokenProcessPool(), True),
        (CalledProcessError(-9, "solver"), True),
        (ExceptionGroup("workers", [ValueError(), MemoryError()]), True),
        (chain_errors(RuntimeError(), __cause__=MemoryError()), True),
        (chain_errors(ValueError(), __context__=FileNotFoundError()), False),
        (CalledProcessError(1, "solver"), False),
        (OverflowError(), False),
    ],
)
def test_errors_are_classified(error, expected):
    assert is_system_error(error) == expected


@pytest.mark.parametrize("error_type", [MemoryError, OSError])
@pytest.mark.parametrize(
    ("cheap", "call_index"), [(False, 0), (False, 3), (False, 20), (True, 2000)]
)
def test_system_error_in_a_theory_ends_the_job(error_type, cheap, call_index, monkeypatch):
    failing_decay = raise_once(toy_models.compute_decay, error_type("injected"), call_index)
    monkeypatch.setattr(toy_models, "compute_decay", failing_decay)
    with pytest.raises(error_type, match="injected"):
        forecast(build_slow_info(cheap=cheap))


# Call 1 verifies the outputs of the provider proxy.
@pytest.mark.parametrize("call_index", [0, 1, 2, 15])
@pytest.mark.parametrize("is_emulated", [False, True])
def test_system_error_in_a_likelihood_ends_the_job(is_emulated, call_index):
    failing_loglike = raise_once(compute_plain_loglike, MemoryError("injected"), call_index)
    info = build_measured_info(emulate={"plain": is_emulated})
    info["likelihood"]["plain"]["external"] = lambda _self: failing_loglike(_self)
    with pytest.raises(MemoryError, match="injected"):
        forecast(info)


def test_system_error_is_not_cached(monkeypatch):
    expected = forecast(build_slow_info(), cache="clean")
    failing_decay = raise_once(toy_models.compute_decay, MemoryError(), 20)
    monkeypatch.setattr(toy_models, "compute_decay", failing_decay)
    with pytest.raises(MemoryError):
        forecast(build_slow_info(), cache="interrupted")
    resumed = forecast(build_slow_info(), cache="interrupted")
    assert resumed.marginals == expected.marginals
    assert resumed.theory_calls == expected.theory_calls - 20
