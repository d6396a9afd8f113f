"""Shareable files contain file names, and no directories."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import FORECAST_SAMPLER, GAUSSIAN_DATA, build_decay_info, run_cobaya

from cobaya_dali import compare, load_result, save_tensors
from cobaya_dali.io.path_redaction import strip_directories, strip_directories_distinctly

PRIVATE_DIRECTORY = "private directory"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("/home/a user/data (new).txt", "data (new).txt"),
        ("/home/user/chains/", "chains"),
        ("~/data/n.txt", "n.txt"),
        ("../../user/n", "n"),
        ("data/user/n.txt", "n.txt"),
        (r"C:\Users\me\n.txt", "n.txt"),
        (Path("chains/run"), "run"),
        ("lambda a, b: a /b/a * load('/home/a user/n.txt')", "lambda a, b: a /b/a * load('n.txt')"),
        ("cannot open /home/user/n.txt, so it failed", "cannot open n.txt, so it failed"),
        ({"/a/n.txt": [("/b/m.txt", 1)]}, {"n.txt": [("m.txt", 1)]}),
    ],
)
def test_directories_are_removed(value, expected):
    assert strip_directories(value) == expected
    assert strip_directories(expected) == expected


@pytest.mark.parametrize(
    "text", ["km/s/Mpc", "D_M / r_d", "1/0.5", "https://arxiv.org/abs/1", r"\Omega_m/\sigma_8"]
)
def test_other_text_is_unchanged(text):
    assert strip_directories(text) == text


def test_colliding_file_names_are_numbered():
    values = ["/a/n.txt", "/b/n.txt", "/a/m.txt", 1]
    assert strip_directories_distinctly(values) == ["n.txt (1)", "n.txt (2)", "m.txt", 1]


def read_shared_text(pattern):
    """Return the text in the matching files, except Cobaya's own records of the input."""
    texts = []
    for path in Path().glob(pattern):
        if path.suffix == ".npz":
            texts += [str(array) for array in np.load(path).values() if array.dtype.kind == "U"]
        elif path.is_file() and ".yaml" not in path.suffixes:
            texts.append(path.read_text(errors="replace"))
    return "\n".join(texts)


def test_forecast_and_comparison_hold_only_file_names(tmp_path):
    directory = tmp_path / PRIVATE_DIRECTORY
    directory.mkdir()
    data_file = directory / "rates.txt"
    data_file.write_text("0.1 72 2\n0.5 90 3\n1.0 120 4\n1.5 160 6\n")
    theory = {"cobaya_dali.Background": {"python_path": str(directory)}}
    info = {
        "theory": theory,
        "likelihood": {"cobaya_dali.Chronometers": {"data_file": str(data_file)}},
        "params": {"H0": {"prior": [50, 90]}, "omegam": 0.3},
        "sampler": {FORECAST_SAMPLER: {"plots": False, "cheap": False}},
        "output": str(directory / "run"),
    }
    run_cobaya(info)
    assert (directory / "run.emulator.npz").exists()
    comparison = compare(directory / "run.tensors.npz", str(directory / "run"))
    comparison.save(directory / "run_compare", plots=False)
    text = read_shared_text(f"{PRIVATE_DIRECTORY}/run*")
    assert PRIVATE_DIRECTORY not in text
    assert tmp_path.name not in text
    provenance = comparison.summary()["provenance"]
    assert (provenance["tensors"], provenance["chain"]) == ("run.tensors.npz", "run")
    options = provenance["tensors_made_by"]["likelihood"]["cobaya_dali.Chronometers"]
    assert options["data_file"] == "rates.txt"


def test_sweep_over_files_holds_only_file_names(tmp_path):
    paths = [tmp_path / PRIVATE_DIRECTORY / survey / "errors.txt" for survey in ("deep", "wide")]
    for path, error in zip(paths, (0.05, 0.1)):
        path.parent.mkdir(parents=True)
        np.savetxt(path, np.full(12, error))
    grid = {GAUSSIAN_DATA: {"errors": [str(path) for path in paths]}}
    results = run_cobaya(build_decay_info(check=False, sweep=grid)).results
    assert list(results) == ["errors = errors.txt (1)", "errors = errors.txt (2)"]
    deep_error, wide_error = (result.tensors.errors()["a"] for result in results.values())
    assert wide_error == pytest.approx(2 * deep_error, rel=1e-3)
    text = read_shared_text("chains/run.*")
    assert "errors.txt" in text
    assert PRIVATE_DIRECTORY not in text


def test_directories_are_removed_when_released_result_is_saved_again():
    shutil.copytree(Path(__file__).parents[1] / "report" / "release_0_1", "old")
    summary = json.loads(Path("old/hz.summary.json").read_text())
    summary["provenance"]["chain"] = f"/{PRIVATE_DIRECTORY}/chain"
    Path("old/hz.summary.json").write_text(json.dumps(summary))
    result = load_result("old/hz")
    result.tensors.provenance["source"] = f"/{PRIVATE_DIRECTORY}/source.txt"
    result.save("new", plots=False)
    save_tensors(result.tensors, "new.copy.npz")
    text = read_shared_text("new.*")
    assert "source.txt" in text
    assert PRIVATE_DIRECTORY not in text
