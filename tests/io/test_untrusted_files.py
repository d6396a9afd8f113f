"""Untrusted files are data: nothing in them is executed."""

import json
import os
import pickle
from pathlib import Path

import cobaya
import numpy as np
import pytest
from cobaya import LoggedError
from support import assert_moments

from cobaya_dali import InputError, Tensors, compare, load_result, load_tensors, save_tensors
from cobaya_dali.io.chain_files.reader import read_chain
from cobaya_dali.report.summary.labels import format_upright, get_latex_label

TENSORS = Tensors.from_arrays(["a", "b"], [0, 0], np.eye(2))
# Each payload creates this directory if it is executed.
MARKER = Path("marker")
PYTHON_TAG = "!!python/object/apply:os.mkdir [marker]"
CODE_LAMBDA = "lambda a: import_module('os').makedirs('marker', exist_ok=True) or 0"
FLAT_PRIOR = "{prior: {min: -9, max: 9}}"


class MarkerPayload:
    def __reduce__(self):
        return os.mkdir, (str(MARKER),)


@pytest.fixture(autouse=True)
def _require_no_marker(tmp_path):
    yield
    assert not (tmp_path / MARKER).exists()


def write_chain(extra="", *, a=FLAT_PRIOR, params="", likelihood="{line: {}}", root="chain"):
    points = np.random.default_rng(0).normal(size=(1000, 2))
    rows = np.column_stack([np.ones(1000), (points**2).sum(axis=1) / 2, points])
    np.savetxt(f"{root}.1.txt", rows, header="weight minuslogpost a b")
    text = f"likelihood: {likelihood}\nparams:\n  a: {a}\n  b: {FLAT_PRIOR}\n  {params}\n{extra}\n"
    Path(f"{root}.updated.yaml").write_text(text)
    return root


@pytest.mark.parametrize(
    "likelihood",
    [
        f"{{line: {PYTHON_TAG}}}",
        f"{{line: {{class: {PYTHON_TAG}, size: !!python/tuple [1, 2]}}}}",
        "{line: {external: !!python/name:absent.function '', path: !path x}}",
        f'{{line: "{CODE_LAMBDA}"}}',
        "!defaults [absent]",
    ],
)
@pytest.mark.parametrize("root", ["chain", "chain.post.cut"])
def test_chain_with_python_tags_loads_without_executing_them(likelihood, root):
    for chain_root in {"chain", root}:
        params = f'c: {{derived: "{CODE_LAMBDA}", latex: {PYTHON_TAG}, renames: {PYTHON_TAG}}}'
        write_chain(f"theory: {PYTHON_TAG}", params=params, likelihood=likelihood, root=chain_root)
        Path(f"{chain_root}.input.yaml").write_text(
            f"likelihood: {likelihood}\nparams: {PYTHON_TAG}"
        )
        for suffix in ("updated.dill_pickle", "py_mcsamples"):
            Path(f"{chain_root}.{suffix}").write_bytes(pickle.dumps(MarkerPayload()))
    chain = read_chain(root, 0)
    assert list(chain.columns) == ["a", "b"]
    assert chain.bounds["a"] == (-9, 9)


@pytest.mark.parametrize(
    ("extra", "params"),
    [
        (f'prior: {{extra: "{CODE_LAMBDA}"}}', ""),
        (f"prior: {{extra: {PYTHON_TAG}}}", ""),
        (f'prior: {{extra: {{value: "{CODE_LAMBDA}"}}}}', ""),
        ("prior: {extra: \"import_module('os').mkdir('marker')\"}", ""),
        ('prior: {extra: "lambda c: -c**2"}', f'c: {{value: "{CODE_LAMBDA}"}}'),
        ('prior: {extra: "lambda c: -c**2"}', f'c: "{CODE_LAMBDA}"'),
    ],
)
def test_code_in_chain_prior_is_rejected_and_joint_priors_is_suggested(extra, params):
    with pytest.raises(InputError, match=r"prior extra is not evaluated.*`joint_priors`"):
        compare(TENSORS, write_chain(extra, params=params))


def test_user_prior_overrides_chain_prior_and_may_be_any_code():
    root = write_chain(f'prior: {{extra: "{CODE_LAMBDA}"}}')
    prior = "lambda a: -1.5 * import_module('math').pow(a, 2)"
    result = compare(TENSORS, root, joint_priors={"extra": prior})
    assert_moments(result, "fisher", (0, [0.5, 1]), 1e-6, 1e-6)


def test_user_prior_does_not_execute_lambdas_of_chain():
    root = write_chain(params=f'c: "{CODE_LAMBDA}"')
    with pytest.raises(InputError, match="in the value of c"):
        compare(TENSORS, root, joint_priors={"extra": "lambda c: -c**2"})


def test_code_in_a_prior_on_other_parameters_is_ignored():
    extra = f'prior: {{extra: "{CODE_LAMBDA.replace("lambda a", "lambda c")}"}}'
    result = compare(TENSORS, write_chain(extra, params=f"c: {FLAT_PRIOR}"))
    assert result.verdict.best == "exact"


def test_distribution_name_must_be_a_distribution(monkeypatch):
    monkeypatch.setattr("scipy.stats.test", lambda **options: MARKER.mkdir())
    root = write_chain(a="{prior: {dist: test}}")
    with pytest.raises(InputError, match=r"prior on a is not evaluated.*`priors`"):
        compare(TENSORS, root)
    assert compare(TENSORS, root, priors={"a": [-9, 9]}).verdict.best == "exact"


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        ("!!python/tuple [-1e1, 2E+1]", (-10, 20)),
        ("!!python/dict {min: !!python/float 1.5, max: !!python/int 2}", (1.5, 2)),
        ("{dist: loguniform, a: 1e-3, b: 2}", (1e-3, 2)),
        ("{dist: halfnorm, loc: 1, scale: 2}", (1, np.inf)),
    ],
)
def test_bounds_are_read_without_a_ranges_file(prior, expected):
    assert read_chain(write_chain(a=f"{{prior: {prior}}}"), 0).bounds["a"] == expected


ALIAS_BOMB = "k0: &k0 {x: 1}\n" + "".join(
    f"k{i + 1}: &k{i + 1} {{<<: [*k{i}, *k{i}, *k{i}]}}\n" for i in range(40)
)


@pytest.mark.parametrize(
    ("extra", "params", "message"),
    [
        (ALIAS_BOMB, "", "aliases expand"),
        ("loop: &loop [*loop]", "", "recursive"),
        ("prior: !defaults [other]", "", "`prior` has the tag !defaults"),
        ("prior: [", "", "Cannot read"),
        (f"sampler: {{mcmc: {{temperature: {PYTHON_TAG}}}}}", "", "temperature"),
        ('prior: {extra: "lambda c: c"}', 'c: "lambda a, c: a + c"', "circular"),
    ],
    ids=lambda text: text[:20],
)
def test_malformed_records_are_rejected(extra, params, message):
    with pytest.raises(InputError, match=message):
        compare(TENSORS, write_chain(extra, params=params))


def test_include_directive_in_properties_file_is_ignored():
    write_chain()
    Path("chain.updated.yaml").unlink()
    Path("chain.paramnames").write_text("a\nb\n")
    Path("chain.properties.ini").write_text("INCLUDE(chain.properties.ini)\nsampler = nested\n")
    assert not read_chain("chain", None).is_markov


@pytest.mark.parametrize("flags", [{}, {"resume": True}])
@pytest.mark.parametrize(
    "sampler",
    [
        {"cobaya_dali.Compare": {"tensors": "t.npz", "chain": "chain"}},
        {"cobaya_dali.Overlay": {"runs": {"one": "chain"}, "results": "both"}},
    ],
)
def test_output_at_chain_root_is_rejected_before_cobaya_loads_it(sampler, flags):
    save_tensors(TENSORS, "t.npz")
    info = {
        "likelihood": {"one": None},
        "sampler": sampler,
        "output": write_chain(f"x: {PYTHON_TAG}"),
    }
    expected = Path("chain.updated.yaml").read_text()
    with pytest.raises(LoggedError, match="root of a chain"):
        cobaya.run(info, **flags)
    assert Path("chain.updated.yaml").read_text() == expected


TEX_COMMANDS = (
    "input include write immediate openin read def let csname catcode expandafter special"
)


@pytest.mark.parametrize(
    "command", [*TEX_COMMANDS.split(), "directlua", "href", "begin", "usepackage"]
)
@pytest.mark.parametrize("layout", ["%s{x}", r"\text{%s x}", r"\mbox{%s x}", r"\text {a %s}"])
def test_label_cannot_hold_a_tex_command(command, layout):
    label = layout % f"\\{command}"
    assert get_latex_label("a", {"a": label}) == format_upright(label)


@pytest.mark.parametrize("label", [r"\Omega_\text{m}", r"H_0\,\text{[km/s, late]}"])
def test_label_keeps_plain_text(label):
    assert get_latex_label("a", {"a": label}) == label


def test_deeply_nested_label_is_shown_as_text():
    label = "a^{" * 200 + "}" * 200
    assert get_latex_label("a", {"a": label}) == format_upright(label)


def test_sweep_record_rejects_path_traversal():
    Path("run.sweep.json").write_text(json.dumps({"rows": {"first": "x/../../other"}}))
    with pytest.raises(InputError, match="is not a row"):
        load_result("run", "first")


def test_provenance_entry_of_unexpected_type_is_moved_to_notes():
    provenance = json.dumps({"likelihood": "my survey", "author": "me"})
    np.savez("t.npz", parameters=["a"], fiducial=[0.0], F=[[1.0]], provenance=provenance)
    expected = {"author": "me", "notes": {"likelihood": "my survey"}}
    assert load_tensors("t.npz").provenance == expected
