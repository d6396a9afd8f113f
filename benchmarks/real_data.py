"""Third-party likelihoods: calls, CPU time, and errors against a reference posterior or CAMB."""

import functools
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
from cobaya import Likelihood
from cobaya.component import get_component_class
from cobaya.yaml import yaml_load_file

from benchmarks import full_shape
from benchmarks.shear import build_shear_info
from benchmarks.timing import (
    DATA_DIRECTORY,
    PACKAGES_PATH,
    print_row,
    read_run_summary,
    run_cobaya_process,
)
from tests.reference.example_inputs import (
    FORECAST_COMPONENT,
    VALIDATION_DRAW_COUNT,
    compute_chain_chi2_errors,
    load_forecast_example,
)
from tests.reference.real_data_results import PLANCK_DESI_MOMENTS

# The inputs and reference posteriors of the expensive likelihoods.
CASES_DIRECTORY = Path(os.environ.get("COBAYA_DALI_CASES", DATA_DIRECTORY.parent / "cases"))
OUTPUT_DIRECTORY = "real"
OUTPUT_PREFIX = f"{OUTPUT_DIRECTORY}/run"
# Entries of `params` that change the w0-wa model of planck_desi.yaml.
LCDM_PARAMS = {"w": -1, "wa": 0}
SAMPLED_MNU = {"prior": [0, 5], "ref": 0.06, "proposal": 0.02}
SAMPLED_NNU = {"prior": [0.05, 10], "ref": 3.044, "proposal": 0.05}
SAMPLED_OMK = {"prior": [-0.3, 0.3], "ref": 0, "proposal": 0.001}


def _build_planck_info(param_changes, has_desi=True):
    info = load_forecast_example("planck_desi") | {"packages_path": PACKAGES_PATH}
    info["params"] |= param_changes
    if not has_desi:
        del info["likelihood"]["bao.desi_dr2"]
    return info


@functools.cache
def _measure_camb_seconds():
    """Return the CPU time of one call of CAMB to l = 2500, which is the unit of cost."""
    import camb

    durations = []
    for omch2 in np.linspace(0.118, 0.122, 7):
        camb_params = camb.set_params(
            H0=67, ombh2=0.0224, omch2=omch2, lmax=2500, lens_potential_accuracy=1
        )
        start = time.process_time()
        camb.get_results(camb_params)
        durations.append(time.process_time() - start)
    return np.median(durations)


def _format_moment_errors(marginals, reference_moments):
    """Describe the largest errors of `marginals` against {name: (mean, std)}."""
    mean_errors = []
    width_errors = []
    for name, (mean, std) in reference_moments.items():
        mean_errors.append(abs(marginals[name]["mean"] - mean) / std)
        width_errors.append(abs(marginals[name]["std"] / std - 1))
    return f"off by {max(mean_errors):.3f} sigma, {max(width_errors):.1%}"


def _run_and_report(label, info, target, reference_moments=None, **settings):
    """Run `info` through cobaya-run from an empty cache, and print its cost and its error.

    The error is against `reference_moments`, {name: (mean, std)}, or else against the chi-square of
    the real theory. `settings` are added to those of the sampler.
    """
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    info_settings = (info.get("sampler") or {}).get(FORECAST_COMPONENT) or {}
    sampler = {FORECAST_COMPONENT: info_settings | settings | {"plots": False}}
    seconds = run_cobaya_process(info | {"output": OUTPUT_PREFIX, "sampler": sampler}).cpu_seconds
    summary = read_run_summary(OUTPUT_PREFIX)
    best_kind = summary["verdict"]["best"]
    if reference_moments is None:
        _, chi2_errors = compute_chain_chi2_errors(info, OUTPUT_PREFIX, VALIDATION_DRAW_COUNT)
        error = f"chi-square rms {chi2_errors.std():.3f}"
    else:
        error = _format_moment_errors(summary["marginals"][best_kind], reference_moments)
    stated_error = "stated {mean_error:.3f} sigma, {width_error:.1%}".format(**summary["exact"])
    calls = f"{summary['theory_calls']} + {max(summary['likelihood_calls'].values())} calls"
    cost = f"{calls}, {seconds:.0f} s = {seconds / _measure_camb_seconds():.0f} of CAMB"
    print_row(f"{label} ({best_kind}): {stated_error}", cost, error, target)


def benchmark_planck():
    """Run Planck's plik_lite and lensing likelihoods, alone and with DESI."""
    _run_and_report("LCDM", _build_planck_info(LCDM_PARAMS, has_desi=False), "80 + 3,000 calls")
    _run_and_report(
        "w0-wa with DESI", _build_planck_info({}), "80 + 3,000 calls, 130", PLANCK_DESI_MOMENTS
    )


def benchmark_extensions():
    """Run other models of eight parameters on the same data."""
    sampled_w = load_forecast_example("planck_desi")["params"]["w"]
    for label, param_changes in {
        "mnu and Neff": {"mnu": SAMPLED_MNU, "nnu": SAMPLED_NNU},
        "mnu and curvature": {"mnu": SAMPLED_MNU, "omk": SAMPLED_OMK},
        "w and Neff": {"w": sampled_w, "nnu": SAMPLED_NNU},
    }.items():
        info = _build_planck_info(LCDM_PARAMS | param_changes)
        _run_and_report(label, info, "80 + 3,000 calls, 130")


def benchmark_costly_likelihoods():
    """Run Planck's low multipoles, BICEP/Keck, mflike and DES, from COBAYA_DALI_CASES."""
    references = json.loads((CASES_DIRECTORY / "truth.json").read_text())
    for name, target in {
        "planck_low_ell": "3,000 evaluations, 200",
        "bicep_keck": "3,000 evaluations, 250",
        "mflike": "4,000 evaluations, 500",
        "des_shear": "8,000 evaluations, 1,500",
    }.items():
        info = yaml_load_file(str(CASES_DIRECTORY / f"{name}.yaml"))
        info["packages_path"] = PACKAGES_PATH
        _run_and_report(name, info, target, references[name]["marginals"])


class LogpOnlyWrapper(Likelihood):
    """A wrapper that exposes only `logp` of the likelihood class named by `wrapped`."""

    wrapped: str = ""

    @classmethod
    def get_modified_defaults(cls, defaults, input_options):
        wrapped_class = get_component_class(input_options["wrapped"], "likelihood")
        return defaults | {"params": wrapped_class.get_defaults().get("params") or {}}

    def initialize(self):
        wrapped_class = get_component_class(self.wrapped, "likelihood")
        self._likelihood = wrapped_class(packages_path=self.packages_path)

    def get_requirements(self):
        return self._likelihood.get_requirements()

    def logp(self, **params):
        self._likelihood.provider = self.provider
        return self._likelihood.logp(**params)


def benchmark_logp_only():
    """Run likelihoods without residuals: Planck with DESI, and shear in 5 + 16 parameters."""
    info = _build_planck_info({})
    info["likelihood"] = {
        f"value{index}": {"class": "benchmarks.real_data.LogpOnlyWrapper", "wrapped": name}
        for index, name in enumerate(info["likelihood"])
    }
    _run_and_report("Planck and DESI", info, "6,000 evaluations", PLANCK_DESI_MOMENTS)
    info = build_shear_info()
    data = info["likelihood"]["shear"]["data"]
    info["likelihood"] = {"benchmarks.shear.ShearLikelihood": {"data": data}}
    _run_and_report("shear", info, "15,000 evaluations")


def benchmark_full_shape():
    """Run galaxy power spectrum multipoles from a perturbation code, in 5 + 7 parameters."""
    info = full_shape.build_full_shape_info()
    # A YAML file cannot hold a class, so refer to each by its import path.
    for entry in (info["theory"]["bias_table"], info["likelihood"]["full_shape"]):
        entry["class"] = f"benchmarks.full_shape.{entry.pop('external').__name__}"
    reference = full_shape.REFERENCE_POSTERIOR
    reference_moments = dict(zip(full_shape.FIDUCIAL, zip(reference["mean"], reference["std"])))
    _run_and_report("full shape", info, "1,500", reference_moments, tolerance=0.06)
