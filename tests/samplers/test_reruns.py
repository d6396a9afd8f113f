"""A rerun replaces the earlier results and their records only when it has finished."""

import contextlib
import shutil
from pathlib import Path

import cobaya
import pytest
from cobaya import LoggedError
from cobaya.yaml import yaml_load_file
from support import FORECAST_SAMPLER, GAUSSIAN_DATA, build_decay_info, run_cobaya

from tests.reference.toy_models import compute_decay

COMPARE = "cobaya_dali.Compare"
OVERLAY = "cobaya_dali.Overlay"


def read_files(prefix="run"):
    return {path.name: path.read_bytes() for path in Path("chains").glob(f"{prefix}.*")}


def build_file_job(sampler, output, **options):
    defaults = {
        COMPARE: {"tensors": "chains/run.tensors.npz", "plots": False},
        OVERLAY: {"runs": {"first": "chains/run"}},
    }
    settings = defaults[sampler] | {"results": "chains/report"} | options
    return {"likelihood": {"one": None}, "sampler": {sampler: settings}, "output": output}


@pytest.fixture(scope="module")
def finished_run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished_run")
    with contextlib.chdir(directory):
        run_cobaya(build_decay_info(check=False))
    return directory


@pytest.fixture
def earlier_files(finished_run_directory, tmp_path):
    """Copy a finished run to the test's working directory, and return its files' contents."""
    shutil.copytree(finished_run_directory, tmp_path, dirs_exist_ok=True)
    return read_files()


@pytest.mark.parametrize("flags", [{"force": True}, {"resume": True, "allow_changes": True}, {}])
def test_invalid_input_keeps_the_earlier_run(flags, earlier_files):
    likelihood = build_decay_info()["likelihood"][GAUSSIAN_DATA]
    invalid_inputs = [
        build_decay_info(profiles=["aa"]),
        build_decay_info(profils=["a"]),
        build_decay_info(error=-1),
        build_decay_info() | {"likelihood": {GAUSSIAN_DATA: likelihood | {"erors": 1}}},
        build_decay_info() | {"likelihood": {"cobaya_dali.GausianData": likelihood}},
        build_decay_info() | {"theory": {"no_such_theory": None}},
        build_decay_info() | {"params": {"a": {"prior": [0, 3]}}},
    ]
    for info in invalid_inputs:
        with pytest.raises(LoggedError):
            run_cobaya(info, **flags)
        assert read_files() == earlier_files
    chain = cobaya.load_samples("chains/run", combined=True)
    assert chain.mean()[0] == pytest.approx(1, abs=0.02)


def test_earlier_run_is_intact_while_the_rerun_computes(earlier_files):
    snapshots = []

    def predict_then_interrupt(a, b):
        files = read_files()
        snapshots.append({name: files[name] for name in files if not name.endswith(".locked")})
        if len(snapshots) == 4:
            raise KeyboardInterrupt
        return compute_decay(a, b)

    info = build_decay_info()
    info["likelihood"][GAUSSIAN_DATA]["function"] = predict_then_interrupt
    with pytest.raises(KeyboardInterrupt):
        run_cobaya(info, force=True)
    assert [*snapshots, read_files()] == [earlier_files] * 5


def test_test_flag_keeps_the_earlier_run_and_writes_records_only_on_a_new_prefix(earlier_files):
    try:
        cobaya.run(build_decay_info(0.1), force=True, test=True)
        cobaya.run(build_decay_info(0.1) | {"output": "chains/new"}, test=True)
    finally:
        cobaya.mpi.set_mpi_disabled(False)
    assert read_files() == earlier_files
    assert set(read_files("new")) == {"new.input.yaml", "new.updated.yaml"}


@pytest.mark.parametrize("prefix", ["chains/run", "chains/"])
def test_finished_rerun_replaces_the_records(prefix):
    first = build_decay_info(check=False) | {"output": prefix}
    first["likelihood"][GAUSSIAN_DATA]["function"] = lambda a, b: compute_decay(a, b)
    run_cobaya(first)
    assert list(Path("chains").glob("*.dill_pickle"))
    run_cobaya(build_decay_info(0.1, check=False) | {"output": prefix}, force=True)
    assert not list(Path("chains").glob("*dill_pickle*"))
    for kind in ("input", "updated"):
        path = Path(f"{prefix}.{kind}.yaml".replace("/.", "/"))
        assert yaml_load_file(str(path))["likelihood"][GAUSSIAN_DATA]["errors"] == 0.1
        assert Path(f"{path}.bak").read_bytes() == path.read_bytes()


def test_rerun_needs_a_flag_and_resume_needs_the_same_model(earlier_files):
    with pytest.raises(LoggedError, match="Delete the previous output"):
        run_cobaya(build_decay_info(check=False))
    with pytest.raises(LoggedError, match="not compatible"):
        run_cobaya(build_decay_info(0.1, check=False), resume=True)
    assert read_files() == earlier_files


@pytest.mark.parametrize("flags", [{}, {"resume": True}, {"resume": True, "allow_changes": True}])
def test_records_of_another_sampler_are_not_overwritten(flags):
    cobaya.run(build_decay_info() | {"sampler": {"evaluate": {"override": {"a": 1, "b": 1}}}})
    expected = read_files()
    with pytest.raises(LoggedError, match="another sampler"):
        run_cobaya(build_decay_info(), **flags)
    assert read_files() == expected


def test_backups_are_not_restored_over_chain_of_another_sampler(earlier_files):
    evaluate = {"evaluate": {"override": {"a": 1, "b": 1}}}
    cobaya.run(build_decay_info() | {"sampler": evaluate}, force=True)
    with pytest.raises(LoggedError, match="another sampler"):
        run_cobaya(build_decay_info(), force=True)
    assert FORECAST_SAMPLER.encode() not in read_files().get("run.updated.yaml", b"")


@pytest.mark.parametrize("sampler", [COMPARE, OVERLAY])
def test_file_sampler_rejects_chain_prefix_as_output(sampler, earlier_files):
    with pytest.raises(LoggedError, match="Remove `output`"):
        cobaya.run(build_file_job(sampler, "chains/run"), force=True)
    assert read_files() == earlier_files


@pytest.mark.parametrize("sampler", [COMPARE, OVERLAY])
def test_file_sampler_keeps_its_results_until_a_rerun_finishes(sampler, earlier_files):
    cobaya.run(build_file_job(sampler, "chains/report"))
    expected = read_files("report")
    with pytest.raises(LoggedError):
        cobaya.run(build_file_job(sampler, "chains/report", misspelt=1), force=True)
    assert read_files("report") == expected
    cobaya.run(build_file_job(sampler, "chains/report", seed=7), force=True)
    assert b"seed: 7" in read_files("report")["report.updated.yaml"]
