"""Write the files in this directory, and record in expected.json what their writer reported.

Run this in an empty directory, with a checkout of commit d3ce8be on PYTHONPATH. It patches module
constants of that commit, so it does not run with later code.
"""

import importlib
import json
from dataclasses import asdict
from pathlib import Path

import cobaya

# A released chain has 30,000 rows. Fewer rows keep the files small, and the format is the same.
CHAIN_ROW_COUNT = 400
MODEL = {
    "theory": {"cobaya_dali.Background": None},
    "likelihood": {"cobaya_dali.Chronometers": None, "cobaya_dali.BAO": None},
    "params": {
        "H0": {"prior": {"min": 50, "max": 85}, "latex": "H_0"},
        "omegam": {"prior": {"min": 0.1, "max": 0.7}},
        "rdrag": 147.0,
    },
}
FORECAST_OPTIONS = {"cheap": False, "profiles": ["omegam"]}
SWEEP_OPTIONS = {"sweep": {"cobaya_dali.BAO": {"enabled": [True, False]}}}
EMULATOR_POINT = [68.5, 0.31]


def run_forecast(prefix, options):
    sampler = {"cobaya_dali.Forecast": {"plots": False, "cache": False, **options}}
    return cobaya.run(MODEL | {"sampler": sampler, "output": prefix})[1].products()["result"]


def describe_result(result):
    samples = result.getdist()[result.verdict.best]
    return {
        "fisher_verdict": result.verdict.fisher,
        "reasons": list(result.verdict.reasons),
        "best": result.verdict.best,
        "theory_calls": result.theory_calls,
        "marginals": {
            kind: {name: asdict(marginal) for name, marginal in marginals.items()}
            for kind, marginals in result.marginals.items()
        },
        "sample_means": {name: samples.mean(name) for name in result.parameters},
        "fisher_errors": result.tensors.errors(),
        "dali_chi2": float(result.tensors.chi2([EMULATOR_POINT])[0]),
    }


def main():
    for module_name in ("core.marginals", "core.posterior.loop"):
        importlib.import_module(f"cobaya_dali.{module_name}").CHAIN_ROWS = CHAIN_ROW_COUNT
    forecast = run_forecast("forecast", FORECAST_OPTIONS)
    sweep = run_forecast("grid", SWEEP_OPTIONS)
    theory = {"cobaya_dali.Emulator": {"file": "forecast.emulator.npz"}}
    emulated_model = cobaya.get_model(MODEL | {"theory": theory})
    expected = {
        "point": EMULATOR_POINT,
        "emulated_loglike": float(emulated_model.loglike(EMULATOR_POINT)[0]),
        "forecast": describe_result(forecast),
        "rows": {label: describe_result(result) for label, result in sweep.results.items()},
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
