"""Files written by commit d3ce8be load completely, and current files have all of their keys.

`release_0_3/generate.py` wrote the files, and recorded in `expected.json` what that code reported.
"""

import csv
import json
from pathlib import Path

import cobaya
import numpy as np
import pytest
from cobaya.yaml import yaml_load_file

from cobaya_dali import load_result, load_tensors
from cobaya_dali.io.chain_files.reader import read_chain
from cobaya_dali.io.formats.emulator_file import read_emulator_file, write_emulator_file
from cobaya_dali.io.formats.samples_file import read_samples_file, write_samples_file
from cobaya_dali.io.formats.tensor_file import read_tensor_file, write_tensor_file

RELEASE_DIRECTORY = Path(__file__).with_name("release_0_3")
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())
# Values that are recomputed from a file may differ between platforms by rounding errors.
RELATIVE_TOLERANCE = 1e-8
# The arrays of an archive that hold JSON text.
JSON_ARRAY_KEYS = ("description", "provenance", "structure")


def assert_result_matches(result, expected):
    assert result.verdict.fisher == expected["fisher_verdict"]
    assert result.verdict.best == expected["best"]
    assert list(result.verdict.reasons) == expected["reasons"]
    assert result.theory_calls == expected["theory_calls"]
    assert result.marginals.keys() == expected["marginals"].keys()
    for kind, marginals in expected["marginals"].items():
        for name, fields in marginals.items():
            marginal = result.marginals[kind][name]
            assert {field: getattr(marginal, field) for field in fields} == fields

    samples = result.getdist()[expected["best"]]
    sample_means = {name: samples.mean(name) for name in result.parameters}
    assert sample_means == pytest.approx(expected["sample_means"], rel=RELATIVE_TOLERANCE)
    assert_tensors_match(result.tensors, expected)


def assert_tensors_match(tensors, expected):
    assert tensors.errors() == pytest.approx(expected["fisher_errors"], rel=RELATIVE_TOLERANCE)
    chi2 = tensors.chi2([EXPECTED["point"]])[0]
    assert chi2 == pytest.approx(expected["dali_chi2"], rel=RELATIVE_TOLERANCE)


def test_released_forecast_loads_with_reported_values():
    assert_result_matches(load_result(RELEASE_DIRECTORY / "forecast"), EXPECTED["forecast"])


@pytest.mark.parametrize("label", EXPECTED["rows"])
def test_released_sweep_row_loads_with_reported_values(label):
    assert_result_matches(load_result(RELEASE_DIRECTORY / "grid", label), EXPECTED["rows"][label])


def test_released_tensors_load_with_reported_values():
    tensors = load_tensors(RELEASE_DIRECTORY / "forecast.tensors.npz")
    assert_tensors_match(tensors, EXPECTED["forecast"])
    assert tensors.labels["H0"] == "H_0"
    assert tensors.provenance["fixed"] == {"rdrag": 147.0}


def test_released_chain_loads_with_reported_means():
    chain = read_chain(RELEASE_DIRECTORY / "forecast", None)
    for name, expected_mean in EXPECTED["forecast"]["sample_means"].items():
        mean = np.average(chain.columns[name], weights=chain.weights)
        assert mean == pytest.approx(expected_mean, rel=RELATIVE_TOLERANCE)
    assert chain.bounds["H0"] == (50, 85)
    assert not chain.is_markov
    assert not chain.is_approximate


def test_released_emulator_reproduces_reported_loglike():
    info = yaml_load_file(str(RELEASE_DIRECTORY / "forecast.input.yaml"))
    theory = {"cobaya_dali.Emulator": {"file": str(RELEASE_DIRECTORY / "forecast.emulator.npz")}}
    model = cobaya.get_model(
        {"theory": theory, "likelihood": info["likelihood"], "params": info["params"]}
    )
    loglike = model.loglike(EXPECTED["point"])[0]
    assert loglike == pytest.approx(EXPECTED["emulated_loglike"], rel=RELATIVE_TOLERANCE)


@pytest.mark.parametrize(
    ("file_name", "read_file", "write_file"),
    [
        ("forecast.emulator.npz", read_emulator_file, write_emulator_file),
        ("forecast.samples.npz", read_samples_file, write_samples_file),
        ("forecast.tensors.npz", read_tensor_file, write_tensor_file),
    ],
)
def test_released_archive_round_trips_every_array(file_name, read_file, write_file):
    write_file(read_file(RELEASE_DIRECTORY / file_name), file_name)
    with np.load(RELEASE_DIRECTORY / file_name) as released, np.load(file_name) as rewritten:
        for key, expected in released.items():
            if expected.dtype.kind == "f":
                # The reader gives an emulator's empty `boundary` a second axis.
                np.testing.assert_allclose(
                    np.atleast_2d(rewritten[key]), np.atleast_2d(expected), rtol=1e-13, err_msg=key
                )
            else:
                np.testing.assert_array_equal(rewritten[key], expected, err_msg=key)


def collect_key_paths(value, parent=()):
    """Return the path of every key in nested dicts. The items of a list share its path."""
    paths = set()
    if isinstance(value, dict):
        for key, item in value.items():
            paths.add((*parent, key))
            paths |= collect_key_paths(item, (*parent, key))
    elif isinstance(value, list):
        for item in value:
            paths |= collect_key_paths(item, parent)
    return paths


def read_key_paths(path):
    """Return the keys of a JSON file or an archive, or the column names of a table."""
    if path.suffix == ".json":
        return collect_key_paths(json.loads(path.read_text()))
    if path.suffix == ".npz":
        with np.load(path) as archive:
            content = {
                key: json.loads(str(archive[key])) if key in JSON_ARRAY_KEYS else None
                for key in archive
            }
        return collect_key_paths(content)
    header = path.read_text().splitlines()[0]
    return set(next(csv.reader([header])) if path.suffix == ".csv" else header.split())


@pytest.mark.parametrize(
    ("prefix", "suffixes"),
    [
        ("forecast", ["summary.json", "tensors.npz", "samples.npz", "emulator.npz", "1.txt"]),
        pytest.param(
            "grid",
            [
                "sweep.json",
                "sweep.csv",
                "row1.summary.json",
                "row1.tensors.npz",
                "row1.samples.npz",
            ],
            marks=[pytest.mark.full, pytest.mark.simulated_clock],
        ),
    ],
)
def test_current_files_have_every_released_key(prefix, suffixes):
    cobaya.run(yaml_load_file(str(RELEASE_DIRECTORY / f"{prefix}.input.yaml")))
    for suffix in suffixes:
        path = Path(f"{prefix}.{suffix}")
        released_keys = read_key_paths(RELEASE_DIRECTORY / path)
        assert released_keys, path
        assert released_keys - read_key_paths(path) == set(), path
