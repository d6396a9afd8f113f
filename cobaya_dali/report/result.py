"""The user-facing result of a forecast or a comparison."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cobaya_dali import options
from cobaya_dali.derivatives.expansion import TaylorExpansion
from cobaya_dali.derivatives.tensors import Tensors
from cobaya_dali.errors import InputError
from cobaya_dali.io.atomic import write_text
from cobaya_dali.io.formats.curves_file import Curves, write_curves
from cobaya_dali.io.formats.matrices import write_covmat
from cobaya_dali.io.formats.samples_file import NamedSamples, StoredPosteriors, write_samples_file
from cobaya_dali.io.formats.tensor_file import write_tensor_file
from cobaya_dali.io.output_paths import (
    FORECAST_SUFFIX_PATTERN,
    REPORT_SUFFIX_PATTERN,
    get_output_path,
    require_no_other_outputs,
    stage_outputs,
)
from cobaya_dali.io.path_redaction import strip_directories
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.cmb.lensed_likelihood import LensedSpectra
from cobaya_dali.physics.cmb.spectra import CMBSpectra
from cobaya_dali.pipeline.output import Assessment
from cobaya_dali.problem.compression import CompressedGaussian
from cobaya_dali.problem.measurements import IndependentMeasurements, Measurement
from cobaya_dali.problem.problem import LikelihoodTerm
from cobaya_dali.report.figures.experiment import draw_experiment_figure
from cobaya_dali.report.figures.profiles import draw_profile_figure
from cobaya_dali.report.figures.saving import save_figure
from cobaya_dali.report.output_errors import log_output_errors
from cobaya_dali.report.summary.entries import build_summary
from cobaya_dali.report.summary.marginals import Marginal
from cobaya_dali.report.summary.parameter_selection import parse_plots_option
from cobaya_dali.report.summary.samples import (
    ParameterMetadata,
    build_getdist_objects,
    collect_samples,
)
from cobaya_dali.report.summary.tensor_provenance import record_verdict_and_priors
from cobaya_dali.report.text.constraints import LATEX
from cobaya_dali.report.text.page import render_result_page
from cobaya_dali.report.text.summary_view import SummaryView
from cobaya_dali.report.text.tables import format_latex_table
from cobaya_dali.verdict.assessment import Verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from cobaya_dali.report.figures.diagnostics import Spectra

# Two summaries that agree in these entries come from the same run.
RUN_IDENTITY_KEYS = ("provenance", "fiducial", "dali")


@dataclass(repr=False, eq=False)
class Result:
    """The marginals, DALI diagnostics and verdict of a run. Print it for the limits to quote.

    Attributes
    ----------
    summary_view : SummaryView
        The content of the .summary.json file.
    samples : StoredPosteriors
        The content of the .samples.npz file.
    tensors : Tensors or None
        The expansion of the likelihood, without priors. A loaded comparison has none.
    outcome, expansion : optional
        The pipeline's assessment and the derivatives of the observables. A loaded result has
        neither.
    compute_fisher : callable, optional
        From finite-difference steps, (n,), to the Fisher matrix, (n, n). It calls the model, and
        so is neither saved nor pickled.
    curves : sequence of Curves
        The signal and noise of the mock experiments.
    """

    summary_view: SummaryView
    samples: StoredPosteriors
    tensors: Tensors | None
    outcome: Assessment | None = None
    expansion: TaylorExpansion | None = None
    compute_fisher: Callable[[Array], Array] | None = None
    curves: Sequence[Curves] = ()

    @classmethod
    def from_outcome(
        cls,
        outcome: Assessment,
        tensors: Tensors,
        metadata: ParameterMetadata,
        **extra_entries: Any,
    ) -> Result:
        """Summarize a finished run. Each of `extra_entries` is stored under its keyword."""
        samples = collect_samples(outcome, metadata)
        summary = build_summary(
            outcome, samples, tensors.fiducial, metadata.merit_pair, extra_entries
        )
        result = cls(SummaryView(strip_directories(summary)), samples, tensors, outcome)
        if result._is_forecast:
            result.tensors = record_verdict_and_priors(tensors, outcome)
        return result

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, compute_fisher=None))

    def __repr__(self) -> str:
        return str(self.summary_view)

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the sampled parameters."""
        return tuple(self.summary_view.summary["parameters"])

    @property
    def verdict(self) -> Verdict:
        """The grade of the Fisher forecast, with its reasons."""
        return self.summary_view.verdict

    @property
    def marginals(self) -> dict[str, dict[str, Marginal]]:
        """The marginals, as {'fisher' | 'fisher_bounded' | 'dali' | 'exact': {name: Marginal}}.

        An exact posterior that has not converged has the key 'unconverged' instead, and the
        check's estimate has 'checked'. `verdict.best` is the key of the best estimate.
        """
        return self.summary_view.marginals

    @property
    def theory_calls(self) -> int:
        """The number of new points at which this run evaluated a slow component."""
        return self.summary_view.summary["theory_calls"]

    @property
    def labels(self) -> Mapping[str, str]:
        """The user's LaTeX labels, by parameter name."""
        return self.samples.labels

    @property
    def _is_forecast(self) -> bool:
        """Whether the run computed derivatives, as opposed to comparing stored tensors."""
        return "steps" in self.summary_view.summary

    def thin_samples(self, max_samples: int) -> Result:
        """Return a small copy, with at most `max_samples` samples of only the best posterior.

        The copy has no `outcome`, `expansion` or `compute_fisher`.
        """
        best_kind, chain = next(iter(self.samples.chains.items()))
        thinned = chain.to_weighted_samples(chain.columns).thin_rows(max_samples)
        columns = dict(zip(chain.columns, thinned.points.T))
        samples = replace(self.samples, chains={best_kind: NamedSamples(columns, thinned.weights)})
        return Result(self.summary_view, samples, self.tensors, curves=self.curves)

    def summary(self) -> dict[str, Any]:
        """Return a copy of the content of the .summary.json file."""
        return copy.deepcopy(dict(self.summary_view.summary))

    def getdist(self) -> dict[str, Any]:
        """Return GetDist objects by kind, best first, to pass to `triangle_plot` as a list."""
        return build_getdist_objects(self.samples, self.parameters, self.summary_view.titles)

    def bias(self, shift: Any, likelihood: str | None = None) -> dict[str, float]:
        """Return the Fisher estimate of each parameter's bias if the data are offset.

        Parameters
        ----------
        shift : array, (m,)
            The offset of each observable of the likelihood.
        likelihood : str, optional
            The name of that likelihood, if there are several.
        """
        expansion = self._get_expansion("bias")
        term = _select_term(expansion, likelihood, Measurement)
        shift = options.parse_array(shift, "shift")
        measurement = term.measurement
        if isinstance(measurement, CompressedGaussian):
            observable_count = len(measurement.uncompressed.data)
        else:
            observable_count = len(expansion.central_values[term.columns])
        if shift.shape != (observable_count,):
            raise InputError(
                f"shift has shape {shift.shape}, but there are {observable_count} observables."
            )
        assert self.outcome is not None
        if isinstance(measurement, CompressedGaussian):
            shift = measurement.project_difference(shift)
        covariance = self.outcome.diagnostics.posterior.covariance
        biases = covariance @ expansion.compute_bias_vector(term, shift)
        return dict(zip(self.parameters, biases.tolist()))

    def spectra(self, likelihood: str | None = None) -> Spectra:
        """Return a MockCMB's fiducial spectra, noise and derivatives, with methods to plot them.

        `likelihood` is the name of that likelihood, if there are several.
        """
        from cobaya_dali.report.figures.diagnostics import Spectra

        expansion = self._get_expansion("spectra")
        measurement_types = CMBSpectra | LensedSpectra | IndependentMeasurements
        term = _select_term(expansion, likelihood, measurement_types)
        if isinstance(term.measurement, IndependentMeasurements):
            # The first part of a combination is the ground-based experiment.
            start = term.columns.start
            columns = slice(start, start + term.measurement.sizes[0])
            term = replace(term, columns=columns, measurement=term.measurement.parts[0])
        return Spectra.from_term(expansion, term, self.parameters, self.labels)

    def plot(self, parameters: Sequence[str] | None = None) -> Figure:
        """Draw the staircase figure: marginals below the diagonal, and slices above it."""
        from cobaya_dali.report.figures.staircase import draw_staircase_figure

        return draw_staircase_figure(self.summary_view, self.samples, parameters)

    def plot_profiles(self) -> Figure:
        """Draw each profile likelihood beside the marginal posterior."""
        entries = self.summary_view.summary.get("profiles")
        if not entries:
            raise InputError("This result has no profiles. List parameters under `profiles`.")
        return draw_profile_figure(entries, self.samples)

    def plot_experiment(self) -> Figure:
        """Draw the signal, noise and foregrounds of the mock experiments."""
        if not self.curves:
            raise InputError("This result has no mock CMB experiment or galaxy survey to show.")
        return draw_experiment_figure(self.curves)

    def plot_steps(self, factors: Sequence[float] = (0.25, 0.5, 1, 2, 4)) -> Figure:
        """Plot the change in the Fisher errors when all steps are scaled by each of `factors`.

        Each factor costs 2n theory calls for n parameters.
        """
        from cobaya_dali.report.figures.diagnostics import draw_step_figure

        steps = abs(self._get_expansion("plot_steps").stencil.steps)
        if self.compute_fisher is None:
            raise InputError(
                "plot_steps() needs the model, which a pickled or copied Result lacks. "
                "Call it on the Result returned by forecast()."
            )
        return draw_step_figure(self.compute_fisher, self.parameters, steps, factors, self.labels)

    def save(self, prefix: str | Path, plots: bool | Sequence[str] = True) -> None:
        """Write every file but the chains and the emulator under `prefix`.

        `plots` is False for no figures, or a list of the parameters to plot.
        """
        suffix_pattern = FORECAST_SUFFIX_PATTERN if self._is_forecast else REPORT_SUFFIX_PATTERN
        if not self._is_saved_under(prefix):
            require_no_other_outputs(prefix, suffix_pattern)
        plots = parse_plots_option(plots, self.marginals["fisher"])
        with stage_outputs(prefix, suffix_pattern) as staging_prefix:
            self.write_files(staging_prefix, plots)

    def write_files(self, prefix: str, plots: bool | Sequence[str]) -> None:
        """Write the files of `save` directly, with no staging and no check for existing files."""
        self.write_data_files(prefix)
        if self._is_forecast and self.samples.chains:
            with log_output_errors("covariance matrix"):
                covariance = self.samples.compute_covariance(self.parameters)
                write_covmat(covariance, self.parameters, get_output_path(prefix, "covmat"))
        images = self._write_figures(prefix, None if plots is True else plots) if plots else {}
        with log_output_errors("table"):
            table = self.summary_view.build_limit_table(LATEX)
            latex = format_latex_table(table, self.labels, self.marginals[self.verdict.best])
            write_text(get_output_path(prefix, "table.tex"), latex)
        with log_output_errors("page"):
            page = render_result_page(Path(prefix).name, self.summary_view, self.labels, images)
            write_text(get_output_path(prefix, "report.html"), page)

    def write_data_files(self, prefix: str | Path) -> None:
        """Write the files that `load_result` reads."""
        if self._is_forecast and self.tensors is not None:
            write_tensor_file(self.tensors, get_output_path(prefix, "tensors.npz"))
        if self.curves:
            write_curves(self.curves, get_output_path(prefix, "experiment.csv"))
        write_samples_file(self.samples, get_output_path(prefix, "samples.npz"))
        text = json.dumps(self.summary_view.summary, indent=2)
        write_text(get_output_path(prefix, "summary.json"), text + "\n")

    def _write_figures(self, prefix: str, parameters: Sequence[str] | None) -> dict[str, bytes]:
        """Write each figure that applies, and return the PNG of each by its file suffix."""
        images = {}
        with log_output_errors("figure"):
            figure = self.plot(parameters)
            images["staircase"] = save_figure(figure, get_output_path(prefix, "staircase"))
        if "profiles" in self.summary_view.summary:
            with log_output_errors("figure of the profiles"):
                figure = self.plot_profiles()
                images["profiles"] = save_figure(figure, get_output_path(prefix, "profiles"))
        if self.curves:
            with log_output_errors("figure of the experiment"):
                figure = self.plot_experiment()
                images["experiment"] = save_figure(figure, get_output_path(prefix, "experiment"))
        return images

    def _is_saved_under(self, prefix: str | Path) -> bool:
        """Return whether the summary under `prefix` comes from the same run as this result."""
        try:
            content = get_output_path(prefix, "summary.json").read_bytes()
            stored_summary = strip_directories(json.loads(content))
        except OSError, ValueError:
            return False
        summary = self.summary_view.summary
        return all(stored_summary.get(key) == summary.get(key) for key in RUN_IDENTITY_KEYS)

    def _get_expansion(self, method_name: str) -> TaylorExpansion:
        """Return `expansion`, or raise an error that says that `method_name` requires it."""
        if self.expansion is None:
            raise InputError(
                f"{method_name}() needs the observables' derivatives, which this Result lacks. "
                "Call it on the Result returned by forecast()."
            )
        return self.expansion


def _select_term(
    expansion: TaylorExpansion, name: str | None, measurement_type: Any
) -> LikelihoodTerm:
    """Return the term called `name`, or by default the only one with that type of measurement."""
    terms = {
        term.name: term
        for term in expansion.terms
        if isinstance(term.measurement, measurement_type) and not term.is_logp_only
    }
    default_name = next(iter(terms)) if len(terms) == 1 else None
    return terms[options.parse_choice(name or default_name, terms, "likelihood")]
