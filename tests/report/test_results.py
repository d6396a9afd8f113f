"""Saving, loading, printing and overlaying of results, including those of sweeps."""

import contextlib
import json
import logging
import pickle
import re
import shutil
import subprocess
from pathlib import Path

import cobaya
import getdist
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from support import (
    FORECAST_SAMPLER,
    GAUSSIAN_DATA,
    MOCK_CMB,
    SECOND_TIER,
    build_decay_info,
    build_slow_info,
    build_toy_cmb_info,
    read_summary,
    run_cobaya,
)

import cobaya_dali
from cobaya_dali import InputError, forecast, load_result, overlay
from cobaya_dali.report.figures.style import COLOR_CYCLE, POSTERIOR_COLORS
from cobaya_dali.report.text.summary_view import SummaryView

RELEASE_0_1_DIRECTORY = Path(__file__).with_name("release_0_1")


def build_mass_info(**settings):
    """Return the input for two Gaussian surveys of mnu and nnu, with mnu at its prior bound."""

    def build_survey(error):
        options = {"function": "lambda mnu, nnu: [mnu, nnu + mnu]", "errors": error}
        return {"class": GAUSSIAN_DATA, "fiducial": {"mnu": 0, "nnu": 3}, **options}

    return {
        "likelihood": {"wide": build_survey(0.4), "deep": build_survey(0.3)},
        "params": {"mnu": {"prior": [0, 5]}, "nnu": {"prior": [0, 6]}},
        "sampler": {FORECAST_SAMPLER: {"plots": False, **settings}},
        "output": "chains/run",
    }


@pytest.fixture(scope="module")
def shared_mass_run(tmp_path_factory):
    """The directory and the result of one forecast of `build_mass_info()`."""
    directory = tmp_path_factory.mktemp("mass")
    with contextlib.chdir(directory):
        return directory, run_cobaya(build_mass_info())


@pytest.fixture
def mass_result(shared_mass_run, tmp_path):
    """That result, with a copy of its files under chains/run in the working directory."""
    directory, result = shared_mass_run
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    return result


@pytest.fixture(scope="module")
def unchecked_result():
    return forecast(build_decay_info(), check=False)


@pytest.fixture(scope="module")
def unchecked_results_by_error():
    return {str(error): forecast(build_decay_info(error), check=False) for error in (0.01, 0.03)}


def test_text_and_page_start_with_verdict_and_limits(mass_result):
    verdict, reason, _, titles, mass, species = repr(mass_result).splitlines()[:6]
    assert verdict == "The Fisher forecast is invalid. Quote the exact posterior."
    assert "+1.3" in reason and "mean of mnu" in reason and "95% limits" in titles
    assert float(mass.split("<")[-1]) == pytest.approx(1.96 * 0.24, rel=0.02)
    assert re.fullmatch(r"nnu( +2\.8\d (\+- |\+[\d.]+ -)[\d.]+){2} *", species)
    page = Path("chains/run.report.html").read_text()
    assert page.index(verdict) < page.index("&lt; 0.4") < page.index("slice test")
    assert "<svg" in page and "arXiv:2211.06534" in page and not re.search("<script|<link", page)


def test_getdist_reads_same_limits_and_standard_labels_from_chain(mass_result):
    exact = mass_result.marginals["exact"]["mnu"]
    stored = getdist.loadMCSamples("chains/run").getMargeStats().parWithName("mnu")
    assert stored.limits[1].upper == pytest.approx(exact.upper95, rel=1e-6)
    assert stored.label == r"\Sigma m_\nu\,[\mathrm{eV}]"


def test_resumed_run_reproduces_marginals(mass_result):
    resumed = run_cobaya(build_mass_info(), resume=True)
    assert resumed.marginals["exact"]["mnu"] == mass_result.marginals["exact"]["mnu"]


def get_fill_colors(figure):
    """Return the RGB color of each filled 68% region in the corner panel, in drawing order."""
    panel = next(axes for axes in figure.axes if axes.get_xlabel() and axes.get_ylabel())
    inner_regions = [patch for patch in panel.patches if patch.get_fill()][1::2]
    return [region.get_facecolor()[:3] for region in inner_regions]


@pytest.mark.parametrize(("check", "best"), [(True, "exact"), (False, "fisher")])
def test_only_best_posterior_is_filled(check, best):
    result = forecast(build_decay_info(0.01), check=check)
    assert result.verdict.best == best
    np.testing.assert_allclose(
        get_fill_colors(result.plot()), [to_rgb(POSTERIOR_COLORS[best])], atol=0.01
    )


def test_result_survives_saving_loading_and_pickling(mass_result):
    loaded = pickle.loads(pickle.dumps(load_result("chains/run")))
    assert loaded.summary() == read_summary() and repr(loaded) == repr(mass_result)
    assert (loaded.marginals, loaded.verdict) == (mass_result.marginals, mass_result.verdict)
    np.testing.assert_array_equal(loaded.tensors.H, mass_result.tensors.H)
    for kind in ("exact", "dali"):
        np.testing.assert_array_equal(
            loaded.getdist()[kind].samples, mass_result.getdist()[kind].samples
        )
    loaded.save("again")
    assert Path("again.staircase.pdf").exists() and load_result("again").summary() == read_summary()


def test_result_of_release_0_1_is_migrated():
    result = load_result(RELEASE_0_1_DIRECTORY / "hz")
    stored = read_summary(RELEASE_0_1_DIRECTORY / "hz")
    for kind, entries in stored["marginals"].items():
        for name, entry in entries.items():
            assert entry.items() <= result.marginals[kind][name].to_entry().items()
    exact = result.marginals["exact"]["H0"]
    assert exact.upper95 - exact.lower95 == pytest.approx(2 * 1.96 * exact.std, rel=0.1)
    assert result.tensors.errors()["H0"] == pytest.approx(3.078, rel=1e-3)
    overlay({"old": result}).save("both")
    result.save("new")
    assert load_result("new").marginals == result.marginals


@pytest.mark.parametrize(
    ("suffix", "corrupt", "message"),
    [
        ("summary.json", lambda content: content[:99], "damaged"),
        ("summary.json", lambda content: content.replace(b'version": 1', b'version": 9'), "newer"),
        ("summary.json", lambda _: b"[1]", "must be a mapping"),
        ("samples.npz", lambda content: content[:999], "damaged"),
    ],
)
def test_corrupt_result_file_raises_input_error(unchecked_result, suffix, corrupt, message):
    unchecked_result.save("run", plots=False)
    path = Path(f"run.{suffix}")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_result("run")


CONFIGURATIONS = {
    "Wide": ["wide"],
    "+ deep & $5_x": ["wide", "deep"],
    "Half": {"deep": {"errors": 0.15}},
}


@pytest.mark.full
@pytest.mark.simulated_clock
def test_named_configurations_write_one_figure_and_one_table():
    sweep_result = run_cobaya(build_mass_info(configurations=CONFIGURATIONS, plots=True))
    for (label, result), sigma in zip(sweep_result.results.items(), (0.4, 0.24, 0.15)):
        assert result.marginals["exact"]["mnu"].upper95 == pytest.approx(1.96 * sigma, rel=0.03)
        assert load_result("chains/run", label).marginals == result.marginals
    assert [row["exact_limit_mnu"] for row in sweep_result.records()] == ["upper"] * 3
    table = Path("chains/run.table.tex").read_text()
    assert r"+ deep \& \$5\_x" in table and re.search(r"\$< 0\.7\d\d\$ \(95\\%\)", table)
    assert Path("chains/run.triangle.pdf").exists()
    with pytest.raises(InputError, match="is a sweep"):
        load_result("chains/run")
    run_cobaya(build_mass_info(configurations={"Wide": "wide"}), resume=True)
    assert not list(Path("chains").glob("run.row[23]*")) + list(Path("chains").glob("*.pdf"))


@pytest.mark.usefixtures("mass_result")
def test_overlay_sampler_combines_saved_runs():
    unchecked_info = build_mass_info(check=False)
    unchecked_info["params"]["nnu"]["latex"] = r"\textrm{N}"
    forecast(unchecked_info).save("quick", plots=False)
    options = {"runs": {"A": "chains/run", "B": "quick"}, "results": "paper/figure"}
    cobaya.run({"likelihood": {"one": None}, "sampler": {"cobaya_dali.Overlay": options}})
    assert {path.name for path in Path("paper").iterdir()} == {
        f"figure.{suffix}" for suffix in ("triangle.pdf", "triangle.png", "table.tex")
    }
    table = Path("paper/figure.table.tex").read_text()
    assert "B (DALI, not checked)" in table and r"$\textrm{N}$" in table
    with pytest.raises(InputError, match="another run"):
        overlay({"A": "chains/run"}).save("quick")
    with pytest.raises(InputError, match="Did you mean 'mnu'"):
        overlay({"A": "chains/run"}, ["mnuu"])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
def test_latex_table_with_special_characters_compiles():
    info = build_mass_info()
    info["params"]["nnu"]["latex"] = r"\input{x}^~ #&%"
    overlay({"<a> \\b ~^#_{ ΛCDM + Σm": forecast(info)}).save("t")
    Path("paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{t.table}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, stdin=subprocess.DEVNULL)


def test_progress_log_reports_stage_call_counts_and_remaining_time(monkeypatch, caplog):
    monkeypatch.setattr("cobaya_dali.numerics.progress.SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO):
        result = cobaya_dali.forecast(build_slow_info())
    pattern = r"\d (\D+): (\d+) theory calls and (\d+) likelihood evaluations so far; about \d+ s"
    lines = re.findall(pattern, caplog.text)
    stages = list(dict.fromkeys(stage for stage, *_ in lines))
    expected_stages = [
        "Starting",
        "Derivatives",
        "Sampling DALI",
        "Sampling the posterior",
        "Searching for further peaks",
    ]
    assert stages == expected_stages[-len(stages) :]
    assert len(stages) > 3
    assert int(lines[-1][1]) == result.theory_calls
    evaluation_count = result.summary()["likelihood_calls"]["tests.reference.toy_models.CurveProbe"]
    assert int(lines[-1][2]) == pytest.approx(evaluation_count, rel=0.05)


def test_sweep_index_maps_labels_to_row_prefixes():
    run_cobaya(build_mass_info(sweep={"deep": {"errors": [0.1, 0.2]}}))
    rows = json.loads(Path("chains/run.sweep.json").read_text())["rows"]
    assert rows == {"errors = 0.1": "row1", "errors = 0.2": "row2"}


@pytest.mark.parametrize(
    ("grade", "entries", "is_advice_replaced"),
    [
        ("valid", {}, True),
        ("invalid", {}, False),
        ("invalid", {"exact": {"converged": True}}, True),
        ("valid", {"exact": {"converged": False}}, False),
    ],
)
def test_biased_headline_replaces_only_advice_to_quote_limits(grade, entries, is_advice_replaced):
    verdict = {"fisher": grade, "reasons": ["Reason.", "Advice."], "dali_trusted": True}
    summary = {"verdict": verdict, **entries}
    assert SummaryView(summary).format_headline().endswith("Advice.")
    headline = SummaryView(summary | {"bias": {}}).format_headline()
    assert headline.endswith("biased fit." if is_advice_replaced else "Advice.")


def test_failed_checks_are_listed_first():
    result = forecast(build_decay_info(0.4), check=False)
    titles, groups = zip(*result.summary_view.group_checks())
    assert titles[0] == "Failed" and titles[-1].startswith("Passed")
    assert any("slice test fails" in line for line in groups[0])
    assert {line for group in groups for line in group} > set(result.verdict.evidence)


@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
def test_overlay_legend_overlaps_no_panel_and_stays_inside_figure(
    unchecked_results_by_error, names
):
    result = unchecked_results_by_error["0.03"]
    labels = [f"Planck + DESI + Union3, in model {number}" for number in range(6)]
    figure = overlay(dict.fromkeys(labels, result), names).plot()
    legend = figure.legends[0].get_window_extent()
    assert not any(legend.overlaps(axes.bbox) for axes in figure.axes)
    assert legend.x1 <= figure.bbox.x1


def test_greek_letters_in_label_are_converted_to_latex(unchecked_result):
    table = overlay({"ΛCDM + Σm": unchecked_result}).to_latex()
    assert r"$\Lambda$CDM + $\Sigma$m" in table and table.isascii()


def test_narrower_contour_is_drawn_above_wider_one(unchecked_results_by_error):
    results = unchecked_results_by_error
    figure = overlay(results).plot()
    np.testing.assert_allclose(
        get_fill_colors(figure), [*map(to_rgb, COLOR_CYCLE[1::-1])], atol=0.01
    )
    assert [text.get_text()[:4] for text in figure.legends[0].get_texts()] == list(results)


@pytest.mark.parametrize(
    ("option", "values", "title"),
    [
        ("ell_ranges.tt", [[2, 100], [2, 300]], "ell_ranges.tt, up to"),
        pytest.param("ell_ranges.tt", [[2, 100], [30, 300]], "ell_ranges.tt", marks=SECOND_TIER),
        ("knees", [{}, {"t": {"ell": 50, "slope": -2}, "p": {"ell": 90, "slope": -1}}], "knees"),
    ],
)
def test_sweep_axis_formats_structured_values_without_brackets(option, values, title):
    figure = cobaya_dali.sweep(
        build_toy_cmb_info(), {MOCK_CMB: {option: values}}, check=False
    ).plot(["tilt"])
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert axes.get_xlabel() == title
    assert not set("[]{}") & set("".join(tick.get_text() for tick in axes.get_xticklabels()))
