"""A forecast for a Cobaya model: its set-up, its run and its `Result`."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from cobaya.model import Model

from cobaya_dali.cobaya_interface.evaluation.cache_keys import drop_incidental_options
from cobaya_dali.cobaya_interface.evaluation.cache_verification import look_up_cache, open_cache
from cobaya_dali.cobaya_interface.evaluation.measurement_setup import (
    ProblemBuilder,
    build_measurements,
    compress_measurements,
)
from cobaya_dali.cobaya_interface.evaluation.mpi_executor import MpiExecutor
from cobaya_dali.cobaya_interface.evaluation.partition import SpeedPartition
from cobaya_dali.cobaya_interface.evaluation.partitioned_model import (
    PartitionedModel,
    initialize_model,
    partition_model,
)
from cobaya_dali.cobaya_interface.evaluation.profiling import profile_components
from cobaya_dali.cobaya_interface.evaluation.runtime import ModelRuntime, parse_emulate_option
from cobaya_dali.cobaya_interface.evaluation.warm_start import WarmStart, open_warm_start
from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.cobaya_interface.model.parameters import (
    build_model_priors,
    get_proposal_widths,
    list_reported_parameters,
)
from cobaya_dali.cobaya_interface.model.probe import get_probes, require_independent_probes
from cobaya_dali.cobaya_interface.model.user_input import UserInput
from cobaya_dali.cobaya_interface.runs.emulator_export import export_forecast_emulator
from cobaya_dali.cobaya_interface.runs.forecast_result import CompletedRun, build_result
from cobaya_dali.cobaya_interface.runs.mock_data import (
    DataGeneratingModel,
    MockData,
    get_fiducial_inputs,
    get_mock_names,
    require_same_shapes,
)
from cobaya_dali.cobaya_interface.runs.model_variants import SharedData, TheoryEvaluations
from cobaya_dali.cobaya_interface.runs.provenance import build_forecast_provenance
from cobaya_dali.cobaya_interface.runs.start_points import (
    build_start_candidates,
    resolve_fiducial_points,
)
from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.derivatives.trial_steps import guess_trial_steps
from cobaya_dali.errors import InputError
from cobaya_dali.io.cache.disk_cache import DiskCache, compute_digest
from cobaya_dali.io.formats.emulator_file import StoredEmulator
from cobaya_dali.numerics.blas import limit_blas_threads
from cobaya_dali.numerics.progress import ProgressReporter
from cobaya_dali.pipeline.bias import ParameterBias, run_biased_forecast
from cobaya_dali.pipeline.expansion_point import ForecastStart
from cobaya_dali.pipeline.forecast import run_forecast
from cobaya_dali.pipeline.nesting import ModelFit
from cobaya_dali.problem.costs import EvaluationCosts
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.settings import Settings
from cobaya_dali.report.result import Result
from cobaya_dali.report.summary.figure_of_merit import parse_merit_pair
from cobaya_dali.report.summary.parameter_selection import parse_parameter_names
from cobaya_dali.sampling.sampler import FINAL_SAMPLER_CONFIG, SamplerConfig

log = logging.getLogger("forecast")

# A `max_calls` below this is too small to sample a theory directly, however cheap it is. Empirical.
MIN_DIRECT_SAMPLING_CALLS = 2_000_000


@dataclass(frozen=True)
class PreparedRun:
    """The results of the set-up. In `settings`, `cheap` has been resolved to True or False."""

    problem_builder: ProblemBuilder
    start: ForecastStart
    settings: Settings
    warm_start: WarmStart | None


class ModelForecast:
    """One model's forecast. Construction validates the input and makes no theory call.

    Every rank constructs one, and only the root calls its methods.

    Parameters
    ----------
    user_input : UserInput
        The input from which `model` was built.
    options : mapping
        The options of Forecast.yaml.
    shared_data : SharedData, optional
        What this model has in common with the others of a comparison.
    priors : Priors, optional
        Replaces the model's priors, which cannot be improper.

    Attributes
    ----------
    parameters : list of str
        The sampled and derived parameters to report.
    shared_evaluations : list of TheoryEvaluations
        The theory calls of other models, which may be points of this one.
    """

    def __init__(
        self,
        user_input: UserInput,
        model: Model,
        options: Mapping[str, Any],
        cache: DiskCache | None,
        executor: MpiExecutor,
        shared_data: SharedData | None = None,
        priors: Priors | None = None,
    ) -> None:
        require_independent_probes(model)
        self.model = model
        self.priors = priors or build_model_priors(model)
        self.shared_evaluations: list[TheoryEvaluations] = []
        self._info = user_input.completed_info
        self._cache_directory = None if cache is None else cache.root
        self._shared_data = shared_data
        self._unmodelled = options["unmodelled"]
        self._fiducial = resolve_fiducial_points(model, self.priors, options["fiducial"])
        self._data_model = self._choose_data_model(user_input)
        self.parameters = list_reported_parameters(model)
        self._merit_pair = parse_merit_pair(
            options["figure_of_merit"], self.parameters, self.priors.names
        )
        self._trial_steps = guess_trial_steps(
            self.priors, self._fiducial.nominal, get_proposal_widths(model)
        )
        components = ComponentGraph(model)
        if not components.likelihood_names:
            raise InputError("There is no likelihood to forecast: add one to the likelihood block.")
        emulate_flags = parse_emulate_option(components, options["emulate"])
        self.settings = _parse_settings(options, components, self.priors, self.parameters)
        # This raises if the steps do not fit inside the priors.
        Stencil.from_priors(
            self.priors,
            self._fiducial.start,
            np.nan_to_num(self.settings.steps),
            max(self.settings.order, 2),
        )
        self._start_candidates = build_start_candidates(
            self._fiducial, self.priors, self._trial_steps, self.settings.steps
        )
        self._runtime = ModelRuntime(
            components, self.priors, executor, emulate_flags, self.settings.max_calls
        )
        self._cache_lookup = look_up_cache(self._runtime, self._info, cache)
        self._mock_data: MockData | None = None
        self._completed_run: CompletedRun | None = None

    @property
    def progress(self) -> ProgressReporter:
        """The reporter of this forecast's progress."""
        return self._runtime.progress

    @property
    def partitioned_model(self) -> PartitionedModel:
        """The model of the completed run, with its store of theory evaluations."""
        assert self._completed_run is not None, "run() has not completed."
        return self._completed_run.model

    @property
    def theory_call_count(self) -> int:
        """The number of new theory calls so far, including those that generated mock data."""
        mock_call_count = self._mock_data.call_count if self._mock_data else 0
        return self._runtime.budget.new_evaluation_count + mock_call_count

    def run(self, sampler_config: SamplerConfig = FINAL_SAMPLER_CONFIG) -> Result:
        """Run the forecast. `sampler_config` applies to the samples of the DALI posterior."""
        # A mode search visits points at which models overflow, and such a point simply fails.
        with np.errstate(all="ignore"), limit_blas_threads():
            completed_run = self._runtime.run_with_retry(partial(self._run_attempt, sampler_config))
        self._completed_run = completed_run
        # The figures need the memory.
        self._runtime.components.clear_cached_states()
        return build_result(
            completed_run,
            self._fiducial,
            true_values=None if self._data_model is None else self._data_model.true_values,
            merit_pair=self._merit_pair,
            theory_call_count=self.theory_call_count,
            provenance=self._build_provenance(),
        )

    def get_fit(self) -> ModelFit | None:
        """Return the best fit of the completed run with its chi-square, if there is one."""
        if self._completed_run is None:
            return None
        return ModelFit.from_forecast(self._completed_run.output)

    def export_emulator(self) -> StoredEmulator | None:
        """Return the completed run's emulator of the theory block, if there is one."""
        run = self._completed_run
        if run is None:
            return None
        return export_forecast_emulator(run.model, run.output, self._build_provenance)

    def prepare_run(self) -> PreparedRun:
        """Run the stages of the set-up, and load the points of other models and earlier runs."""
        model = self._set_up_model()
        costs = _override_costs(model.partition, self.settings)
        settings = replace(self.settings, cheap=not costs.is_emulation_worthwhile)

        if self._data_model is not None and self._mock_data is None:
            self._mock_data = self._data_model.generate_data(self._cache_directory)
        mock_data = self._mock_data
        mock_point = np.where(self._fiducial.mocked_mask, self._fiducial.mock, model.start_point)
        fiducial_states = mock_data.fiducial_states if mock_data else {}
        measurements = build_measurements(model, mock_point, self._cache_directory, fiducial_states)
        if mock_data is not None:
            require_same_shapes(mock_data.observables, measurements.mock_observables)

        samples_directly = settings.cheap and settings.exact
        # Compressed observables cannot be compared with those of another model.
        is_standalone = mock_data is None and self._shared_data is None
        if is_standalone and not samples_directly:
            measurements = compress_measurements(model, measurements)
        required_bytes = settings.require_capacity(
            measurements.max_vector_size,
            0 if samples_directly else len(model.partition.slow_indices),
            compressed=measurements.is_compressed,
        )
        log.info(
            "This needs about %.1f GB of memory, beside the theory's own.", required_bytes / 1e9
        )

        for evaluations in self.shared_evaluations:
            for point, record in evaluations.iterate_shared_points(model):
                model.preload_record(point, record)
                model.cache.store_record(point, record)
        distributions = self._shared_data.distributions if self._shared_data else {}
        builder = ProblemBuilder(model, measurements, costs, self._trial_steps, distributions)
        start, warm_start = self._load_warm_start(builder)
        return PreparedRun(builder, start, settings, warm_start)

    def _choose_data_model(self, user_input: UserInput) -> DataGeneratingModel | None:
        """Return the source of the mock data, or None if that is this model at its fiducial."""
        data_model = self._shared_data and self._shared_data.data_model
        if self._unmodelled is not None:
            mock_names = get_mock_names(self.model)
            return data_model or DataGeneratingModel(user_input, mock_names, self._unmodelled)
        if data_model and data_model.true_values != get_fiducial_inputs(self.model):
            return data_model
        return None

    def _set_up_model(self) -> PartitionedModel:
        """Profile and partition the model, open the cache, and evaluate the start point."""
        runtime = self._runtime
        lookup = self._cache_lookup
        candidates = self._start_candidates
        profile = profile_components(
            runtime,
            candidates,
            has_cache=lookup.disk_cache is not None,
            latest_namespace=next(iter(lookup.namespaces), None),
        )
        partition = partition_model(runtime, profile)
        cache = open_cache(runtime, lookup, profile, partition, candidates.points[0])
        return initialize_model(runtime, profile, partition, cache, candidates.points)

    def _load_warm_start(self, builder: ProblemBuilder) -> tuple[ForecastStart, WarmStart | None]:
        """Preload an earlier run's points into the store, and return the start that uses them."""
        model = builder.model
        free_mask = self._fiducial.free_mask
        slow_indices = model.partition.slow_indices
        start = ForecastStart(model.start_point, free_mask)
        if model.cache.namespace is None or not len(slow_indices):
            return start, None
        fixed_center = None if free_mask[slow_indices].any() else model.start_point[slow_indices]
        run_key = self._compute_run_key(builder)
        warm_start = open_warm_start(model.cache.namespace, run_key, fixed_center)
        has_all_points = True
        for point in warm_start.get_points(self.priors.names):
            record = model.cache.load_record(point)
            if record is None:
                has_all_points = False
            else:
                model.preload_record(point, record)
        return warm_start.extend_start(start, has_all_points=has_all_points), warm_start

    def _compute_run_key(self, builder: ProblemBuilder) -> str:
        """Return a digest of everything that determines which points this run evaluates.

        The chi-square at the start point represents the likelihoods' code and data.
        """
        start_point = builder.model.start_point
        blocks = [
            drop_incidental_options(self._info.get(block))
            for block in ("likelihood", "params", "prior")
        ]
        start_chi2 = builder.build_problem().compute_chi2(start_point[None])[0]
        return compute_digest(
            [
                blocks,
                self._unmodelled,
                self._data_model and self._data_model.true_values,
                (self.priors.lower, self.priors.upper, self.priors.width),
                start_point,
                self._fiducial.free_mask,
                self.settings.steps,
                self.settings.order,
                f"{start_chi2:.6g}",
            ]
        )

    def _run_attempt(self, sampler_config: SamplerConfig) -> CompletedRun:
        """Set up and run the forecast once. A SetupAssumptionError ends the attempt."""
        prepared = self.prepare_run()
        builder = prepared.problem_builder
        settings = prepared.settings
        start = prepared.start
        all_free_start = replace(start, is_free=np.ones_like(start.is_free))
        mock_data = self._mock_data
        problem = builder.build_problem(mock_data.measurements if mock_data else {})
        biases: dict[str, ParameterBias] = {}
        if mock_data is None:
            output = run_forecast(problem, start, settings, sampler_config)
        elif self._unmodelled is None:
            # Another model generated the data, so this one's best fit is not its fiducial.
            start = all_free_start
            output = run_forecast(problem, start, settings, sampler_config)
        else:
            data_shifts = {
                name: true_observables - builder.measurements.mock_observables[name]
                for name, true_observables in mock_data.observables.items()
            }
            unbiased_problem = builder.build_problem()
            if self._shared_data is not None and not (settings.check or settings.exact):
                # Delta chi-square needs the biased minimum, which the fiducial's tensors can miss.
                start = all_free_start
            output, biases = run_biased_forecast(
                unbiased_problem, problem, data_shifts, start, settings, sampler_config
            )
        if prepared.warm_start is not None:
            next_start = output.to_warm_start(start, problem)
            points = builder.model.store.get_points()
            prepared.warm_start.save_final_state(self.priors.names, points, next_start)
        return CompletedRun(builder.model, output, biases)

    def _build_provenance(self) -> dict[str, Any]:
        return build_forecast_provenance(self.model, self.settings.seed, self._unmodelled)


def _parse_settings(
    options: Mapping[str, Any],
    components: ComponentGraph,
    priors: Priors,
    reported_names: Sequence[str],
) -> Settings:
    """Parse the sampler's options, and check that the longest probe fits in memory."""
    theory_parameters = components.get_sampled_parameters(components.theory_names)
    settings = Settings.from_options(options, priors.names, len(theory_parameters))
    profiled_names: Sequence[str] = ()
    if options["profiles"]:
        if not settings.exact:
            raise InputError("profiles need the exact posterior, so leave `check` and `exact` on.")
        profiled_names = parse_parameter_names(options["profiles"], reported_names, "profiles")
    settings = replace(settings, profiles=tuple(profiled_names))
    probes = get_probes(components.model).values()
    max_observable_count = max((probe.count_observables() for probe in probes), default=0)
    settings.require_capacity(max_observable_count, compressed=True)
    return settings


def _override_costs(partition: SpeedPartition, settings: Settings) -> EvaluationCosts:
    """Return the profiled costs, adjusted so that the options `cheap` and `max_calls` hold."""
    if settings.cheap is False or settings.max_calls < MIN_DIRECT_SAMPLING_CALLS:
        return replace(partition.costs, slow_seconds=math.inf if partition.slow_parameters else 0)
    if settings.cheap:
        return replace(partition.costs, slow_seconds=0)
    return partition.costs
