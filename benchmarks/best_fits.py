"""The best fits of several models and data sets, against Cobaya's minimizer."""

import copy
import shutil

import cobaya
import numpy as np

import cobaya_dali
from benchmarks.timing import PACKAGES_PATH, print_row, run_cobaya_process, time_call
from tests.reference.example_inputs import FORECAST_COMPONENT, load_forecast_example


def _minimize_with_cobaya(info, configuration, model_params, result):
    """Return the minimum chi-square, including the Gaussian priors on tau and A_planck.

    `configuration` is a label in `configurations`, and `model_params` a value in `models`. The
    minimizer starts at the posterior mean of `result`.
    """
    likelihood_names = info["sampler"][FORECAST_COMPONENT]["configurations"][configuration]
    params = copy.deepcopy(info["params"]) | (model_params or {})
    params["A_planck"] = {"prior": {"dist": "norm", "loc": 1, "scale": 0.0025}}
    samples = result.getdist()[result.verdict.best]
    for name in result.parameters:
        params[name]["ref"] = samples.mean(name)
    minimizer_options = {
        "best_of": 1,
        "override_bobyqa": {"rhoend": 0.02},
        "seed": 0,
        "covmat": samples.cov(list(result.parameters)),
        "covmat_params": result.parameters,
    }
    minimizer_info = {block: info[block] for block in ("theory", "prior", "packages_path")}
    minimizer_info["params"] = params
    minimizer_info["likelihood"] = {name: info["likelihood"][name] for name in likelihood_names}
    minimizer_info["sampler"] = {"minimize": minimizer_options}
    _, minimizer = cobaya.run(minimizer_info)
    minimum = minimizer.products()["minimum"]
    priors = {name: params[name]["prior"] for name in ("tau", "A_planck")}
    pulls = [(minimum[name] - prior["loc"]) / prior["scale"] for name, prior in priors.items()]
    return minimum["chi2"] + np.sum(np.square(pulls))


def benchmark_minima():
    """Fit three models to three data sets, and compare each best fit with Cobaya's minimizer."""
    info = load_forecast_example("dark_energy_models")
    info |= {"packages_path": PACKAGES_PATH, "output": "models/run"}
    shutil.rmtree("models", ignore_errors=True)
    print_row("the whole run", f"{run_cobaya_process(info).cpu_seconds:.0f} s", target="300 s")
    settings = info["sampler"][FORECAST_COMPONENT]
    for configuration in settings["configurations"]:
        baseline = None
        for model_name, model_params in settings["models"].items():
            label = f"{configuration}, {model_name}"
            result = cobaya_dali.load_result(info["output"], row=label)
            chi2 = result.summary_view.min_chi2
            peer_chi2, seconds = time_call(
                _minimize_with_cobaya, info, configuration, model_params, result
            )
            # Differences are relative to the first model.
            if baseline is None:
                baseline = chi2, peer_chi2
            print_row(
                label,
                f"{chi2:.2f} ({chi2 - baseline[0]:+.2f})",
                f"{peer_chi2:.2f} ({peer_chi2 - baseline[1]:+.2f}), {seconds:.0f} s",
                "0.15",
            )
