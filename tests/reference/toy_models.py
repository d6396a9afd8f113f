"""Toy theories and likelihoods for the tests, with their reference solutions."""

import os
import time
from pathlib import Path

import cobaya
import numpy as np
from cobaya.likelihood import Likelihood
from cobaya.theory import Theory
from simulated_clock import DEFAULT_SECONDS

import cobaya_dali
from tests.reference.quadrature import integrate_moments

DECAY_TIMES = np.linspace(0.1, 2, 12)
TOY_FIDUCIAL = {"amplitude": 1.0, "tilt": 0.0, "phase": 0.1}


def compute_decay(a, b):
    """Return a exp(-b t) at `DECAY_TIMES`."""
    return a * np.exp(-b * DECAY_TIMES)


# Data with errors of 0.05, and deterministic residuals of that size.
MEASURED_DECAY = compute_decay(1.05, 0.75) + 0.05 * np.sin(40 * DECAY_TIMES)


class SlowTheory(Theory):
    """Provides `compute_decay` as "curve", and appends each call to calls.log.

    Its options make it sleep or fail.
    """

    params = {"a": None, "b": None}
    # The cost of a call on the simulated clock.
    seconds_per_call: float = DEFAULT_SECONDS
    # A real delay in seconds, for tests that kill a job or run two at once.
    sleep: float = 0
    fail_on_rank: int = -1
    # On that rank, the number of calls before a MemoryError. None raises a LoggedError at once.
    calls_before_memory_error: int | None = None
    scale: float = 1

    def initialize(self):
        self._call_count = 0

    def calculate(self, state, want_derived=True, **params):
        with open("calls.log", "a") as log:
            log.write(f"{os.getpid()} {params['a']!r} {params['b']!r}\n")
        self._call_count += 1
        if cobaya.mpi.rank() == self.fail_on_rank:
            if self.calls_before_memory_error is None:
                raise cobaya.LoggedError(self.log, "this rank is broken")
            if self._call_count > self.calls_before_memory_error:
                raise MemoryError("this rank is out of memory")
        # Even sleep(0) yields the core, which is slow on a busy machine.
        if self.sleep:
            time.sleep(self.sleep)
        state["curve"] = self.scale * compute_decay(**params)
        state["derived"] = {"half_life": np.log(2) / params["b"]}

    def get_can_provide_params(self):
        return ["half_life"]

    def get_curve(self):
        return self.current_state["curve"]


class CurveProbe(cobaya_dali.Probe):
    """A mock of gain * curve + offset, which appends a line to mocks.log for each measurement."""

    error: float = 0.05

    def get_requirements(self):
        return {"curve": None}

    def get_can_support_params(self):
        return ["gain", "offset"]

    def observables(self, gain=1, offset=0):
        return gain * self.provider.get_curve() + offset

    def measurement(self, mock):
        with Path("mocks.log").open("a") as log:
            log.write("made\n")
        return cobaya_dali.Gaussian(mock, self.error)


def compute_plain_loglike(_self, gain=1.0, offset=0.0):
    """Return the log-likelihood of `MEASURED_DECAY`, as a Cobaya external function."""
    residuals = (gain * _self.provider.get_curve() + offset - MEASURED_DECAY) / 0.05
    return -(residuals**2).sum() / 2


class LoggedPidLikelihood(Likelihood):
    """Evaluates `compute_plain_loglike`, and appends the id of its process to pids.log."""

    seconds_per_call = 0.002

    def initialize(self):
        self.pid_log = open("pids.log", "a", buffering=1)  # noqa: SIM115

    def get_requirements(self):
        return {"curve": None}

    def logp(self, **params):
        print(os.getpid(), file=self.pid_log)
        return compute_plain_loglike(self)


def compute_measured_moments(compute_extra_chi2=lambda a, b: 0):
    """Return the means and standard deviations of a and b given `MEASURED_DECAY`, by quadrature."""

    def compute_chi2(a, b):
        residuals = (compute_decay(a[..., None], b[..., None]) - MEASURED_DECAY) / 0.05
        return (residuals**2).sum(-1) + compute_extra_chi2(a, b)

    return integrate_moments(compute_chi2, [(0.7, 1.4), (0.3, 1.2)], 300)


def compute_hessian(function, point, steps):
    """Return the Hessian of `function` at `point`, by central differences."""
    shifts = np.diag(steps)
    corner_signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]

    def sum_corners(first_shift, second_shift):
        return sum(
            i * j * function(point + i * first_shift + j * second_shift) for i, j in corner_signs
        )

    sums = [[sum_corners(column, row) for column in shifts] for row in shifts]
    return np.array(sums) / (4 * np.outer(steps, steps))


def compute_toy_spectra(lmax, amplitude=1.0, tilt=0.0, phase=0.0, lensing=1.0):
    """Return C_l from l = 0 to `lmax`, with the CMB's magnitudes and a few acoustic peaks."""
    ell = np.maximum(np.arange(lmax + 1.0), 1)
    envelope = amplitude * (ell / 100) ** tilt * np.exp(-ell / 900) / (ell * (ell + 1))
    angle = ell / 45 + phase
    tt = 2e4 * envelope * (1 + 0.3 * lensing * 0.2 + (0.4 - 0.05 * lensing) * np.cos(angle))
    ee = 100 * envelope * (1.2 + np.sin(angle) * 0.5) * ell / (ell + 200)
    return {
        "tt": tt,
        "ee": ee,
        "te": 0.55 * np.sin(angle + 1) * np.sqrt(tt * ee),
        "bb": lensing * amplitude**2 * 2e-6 / (1 + (ell / 600) ** 3) + 1e-3 * envelope,
        "pp": amplitude * (1 + tilt) * 1e-6 / ((ell + 3) ** 3 * (ell + 60) * (1 + ell / 300)),
    }


class ToyCMB(Theory):
    """Provides `compute_toy_spectra`, lensed and unlensed."""

    params = {"amplitude": None, "tilt": None, "phase": None}
    lmax: int = 400

    def calculate(self, state, want_derived=True, **params):
        state["Cl"] = compute_toy_spectra(self.lmax, **params)
        state["unlensed_Cl"] = compute_toy_spectra(self.lmax, lensing=0, **params)

    def get_Cl(self):
        return self.current_state["Cl"]

    def get_unlensed_Cl(self):
        return self.current_state["unlensed_Cl"]


class ScaledSpectra(Theory):
    """Provides CAMB's D_l for one cosmology, multiplied by the parameter `scale`."""

    params = {"scale": None}

    def initialize(self):
        import camb

        cosmology = {
            "H0": 67.3,
            "ombh2": 0.02237,
            "omch2": 0.12,
            "tau": 0.055,
            "As": 2.1e-9,
            "ns": 0.965,
        }
        camb_params = camb.set_params(lmax=2600, lens_potential_accuracy=0, **cosmology)
        spectra = camb.get_results(camb_params).get_cmb_power_spectra(lmax=2600, CMB_unit="muK")
        self.spectra = dict(zip(("tt", "ee", "bb", "te"), spectra["total"].T))
        self.spectra["pp"] = spectra["lens_potential"][:, 0]

    def get_Cl(self, ell_factor=False):
        assert ell_factor
        scale = self.current_state["params"]["scale"]
        return {name: scale * spectrum for name, spectrum in self.spectra.items()}
