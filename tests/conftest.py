import os
from pathlib import Path

# These must be set before NumPy is imported. Test workers and MPI ranks already use every core.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"

import pytest
from dill_compatibility import register_code_pickler
from hypothesis import HealthCheck, settings
from simulated_clock import use_simulated_clock

REPOSITORY_ROOT = Path(__file__).parents[1]

settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
register_code_pickler()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Run the first tier on the simulated clock. Unlike a fixture, this covers module fixtures."""
    is_first_tier = not (item.get_closest_marker("full") or item.get_closest_marker("slow"))
    if not (is_first_tier or item.get_closest_marker("simulated_clock")):
        return (yield)
    with use_simulated_clock():
        return (yield)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    """Make `tmp_path` the working directory and MockCMB's default cache directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cobaya_dali.likelihoods.mock_cmb.get_cache_path", lambda: tmp_path)


@pytest.fixture(scope="session")
def reference_data_directory():
    """The directory of third-party reference data, which this package does not distribute."""
    directory = Path(os.environ.get("COBAYA_DALI_DATA", REPOSITORY_ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("COBAYA_DALI_DATA does not name a directory of reference data")
    return directory
