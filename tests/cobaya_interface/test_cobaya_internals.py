"""The private names of Cobaya that the package uses. A failure here means that Cobaya changed."""

import logging
from pathlib import Path

import cobaya
import pytest
from cobaya import LoggedError, get_model
from cobaya.likelihoods.base_classes import CMBlikes
from support import build_slow_info

from cobaya_dali.cobaya_interface.model import cobaya_internals as internals


@pytest.fixture
def model():
    info = build_slow_info()
    return get_model({block: info[block] for block in ("theory", "likelihood", "params")})


def test_component_order_and_dependencies(model):
    theory = model.theory["tests.reference.toy_models.SlowTheory"]
    likelihood = model.likelihood["tests.reference.toy_models.CurveProbe"]
    assert internals.get_component_order(model) == [theory, likelihood]
    assert internals.get_upstream_components(model, likelihood) == {theory}
    assert internals.get_indirect_inputs(model, likelihood) == {"a", "b"}
    assert not internals.get_indirect_inputs(model, theory)


def test_getter_reads_current_state_and_raises_without_one(model):
    internals.set_current_state(model.theory["tests.reference.toy_models.SlowTheory"], {"curve": 7})
    assert model.provider.get_curve() == 7
    internals.set_current_state(model.theory["tests.reference.toy_models.SlowTheory"], None)
    with pytest.raises(LoggedError):
        model.provider.get_curve()


class InputRecordingSampler(internals.QuietlySeededSampler):
    depth: int = 1

    def initialize(self):
        self.run_input = internals.get_current_run_input()

    def run(self):
        self.output.check_lock()

    @classmethod
    def output_files_regexps(cls, output, info=None, minimal=False):
        return [(output.prefix_regexp_str + "input", None)]


def run_recording_sampler(**options):
    info = {
        "likelihood": {"plain": "lambda a: -a * a"},
        "params": {"a": {"prior": [0, 1]}},
        "sampler": {"test_cobaya_internals.InputRecordingSampler": options},
        "output": "chains/run",
    }
    return info, cobaya.run(info, resume=True)[1]


def test_sampler_reads_original_input_and_logs_no_seed_warning(caplog):
    with caplog.at_level(logging.WARNING):
        info, sampler = run_recording_sampler(seed=3)
    assert info.items() <= sampler.run_input.items()
    assert "SEEDED" not in caplog.text
    assert internals.get_current_run_input() is None


def test_only_allowed_options_may_change_on_resume():
    run_recording_sampler(depth=1)
    with pytest.raises(LoggedError, match="not compatible"):
        run_recording_sampler(depth=2)
    internals.allow_changes_on_resume(InputRecordingSampler, ["depth"])
    assert run_recording_sampler(depth=2)[1].depth == 2


class RedirectingSampler(internals.QuietlySeededSampler):
    @classmethod
    def get_modified_defaults(cls, defaults, input_options=None):
        internals.redirect_records(internals.get_current_run_output(), "redirected")
        return defaults


def test_records_are_redirected_before_first_dump():
    Path("redirected").mkdir()
    info = {
        "likelihood": {"plain": lambda a: -a * a},
        "params": {"a": {"prior": [0, 1]}},
        "sampler": {"test_cobaya_internals.RedirectingSampler": None},
        "output": "chains/run",
    }
    cobaya.run(info)
    file_names = {path.name for path in Path("redirected").iterdir()}
    assert file_names == {"run.input.yaml", "run.updated.yaml", "run.updated.dill_pickle"}
    assert not list(Path("chains").iterdir())
    assert internals.get_current_run_output() is None


def test_cmblikes_has_quadratic_form_attribute():
    assert hasattr(CMBlikes, internals.QUADRATIC_FORM_ATTRIBUTE)
