"""Run one forecast for each model and configuration, all with one cache of theory calls."""

import logging
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from cobaya.model import Model

from cobaya_dali.cobaya_interface.evaluation.mpi_executor import MpiExecutor
from cobaya_dali.cobaya_interface.model.user_input import UserInput
from cobaya_dali.cobaya_interface.runs.model_forecast import ModelForecast
from cobaya_dali.cobaya_interface.runs.model_variants import (
    ModelVariant,
    TheoryEvaluations,
)
from cobaya_dali.cobaya_interface.runs.provenance import build_forecast_provenance
from cobaya_dali.cobaya_interface.sweep.nesting_checks import NestingChecks
from cobaya_dali.cobaya_interface.sweep.row_definitions import iterate_rows
from cobaya_dali.errors import DegeneracyError
from cobaya_dali.io.cache.disk_cache import DiskCache, compute_digest
from cobaya_dali.io.formats.emulator_file import StoredEmulator
from cobaya_dali.report.sweep.result import SweepResult
from cobaya_dali.report.sweep.row import MODEL_COLUMN, SweepRow, format_row_label
from cobaya_dali.sampling.sampler import SamplerConfig

log = logging.getLogger("forecast")

# The number of samples that all rows keep in total, which bounds the size of a sweep's result.
TOTAL_SAMPLE_COUNT = 300_000
# The number of samples that a row keeps however many rows there are.
MIN_ROW_SAMPLE_COUNT = 2000
# A cheaper sampler for the DALI posterior, of which a sweep reports only the widths.
DALI_SAMPLER_CONFIG = SamplerConfig(
    precision=0.005, batch_size=2048, max_draws=100_000, tuning_rounds=12
)
# These products change neither a theory's accuracy nor its cost, so every row requests those of
# all rows. Rows that differ only in them then share their theory calls.
BACKGROUND_PRODUCTS = ("Hubble", "angular_diameter_distance", "comoving_radial_distance")
# The task that makes every MPI rank build the next row's forecast.
_BEGIN_ROW_TASK = "begin row"

# (theory name, product name, options). The options are None for a derived parameter.
type TheoryRequest = tuple[str, str, Any]


class ModelSweep:
    """The forecasts that the `sweep`, `configurations` and `models` options define.

    Construction validates every row's input and makes no theory call. `run` makes the forecasts.

    Parameters
    ----------
    user_input : UserInput
        The input with every likelihood.
    model : Model
        The model of `user_input`.
    settings : mapping
        The options of the Forecast sampler.
    cache : DiskCache or None
        With None, the rows share a temporary cache.

    Attributes
    ----------
    parameters : list of str
        The parameters that at least one row reports.
    """

    def __init__(
        self,
        user_input: UserInput,
        model: Model,
        settings: Mapping[str, Any],
        cache: DiskCache | None,
        executor: MpiExecutor,
    ) -> None:
        self._executor = executor
        self._cache_directory = None if cache is None else cache.root
        # Shared between the rows' caches, so that each namespace is verified only once.
        self._verified_namespaces: set[Path] = set()
        self._rows = list(iterate_rows(user_input, model, settings))
        self.parameters: list[str] = []
        self._parameter_counts: list[int] = []
        self._background_requests: dict[str, TheoryRequest] = {}
        for row in self._rows:
            forecast = self._build_forecast(row.variant, row.variant.user_input.build_model(), None)
            for request in _list_background_requests(forecast.model):
                self._background_requests[compute_digest(request)] = request
            self._parameter_counts.append(len(forecast.priors))
            self.parameters += [name for name in forecast.parameters if name not in self.parameters]
        seed = forecast.settings.seed
        self._provenance = build_forecast_provenance(model, seed, settings["unmodelled"])
        executor.register_tasks({_BEGIN_ROW_TASK: self._begin_row})

    def run(self) -> SweepResult:
        """Run every row's forecast. Call this on the root rank only."""
        row_count = len(self._rows)
        finished_rows: dict[int, SweepRow] = {}
        theory_call_count = 0
        evaluations_by_model: dict[str, TheoryEvaluations] = {}
        checks = NestingChecks([row.values for row in self._rows], self._parameter_counts)
        with ExitStack() as stack:
            cache_directory = self._cache_directory
            if cache_directory is None:
                cache_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for number, index in enumerate(self._order_rows(checks), start=1):
                self._executor.broadcast_task(_BEGIN_ROW_TASK, (index, cache_directory))
                forecast = self._forecast
                values = self._rows[index].values
                self._report_progress(number, values)
                forecast.shared_evaluations = [
                    evaluations
                    for label, evaluations in evaluations_by_model.items()
                    if label != values.get(MODEL_COLUMN)
                ]
                finished_rows[index] = self._run_row(values)
                if MODEL_COLUMN in values and finished_rows[index].result:
                    checks.add_forecast(index, forecast)
                    evaluations_by_model[values[MODEL_COLUMN]] = (
                        TheoryEvaluations.from_partitioned_model(forecast.partitioned_model)
                    )
                theory_call_count += forecast.theory_call_count
        rows = [
            replace(finished_rows[index], nesting=checks.get_nesting(index))
            for index in range(row_count)
        ]
        return SweepResult(rows, self._provenance, theory_call_count)

    def export_emulator(self) -> StoredEmulator | None:
        """Return the emulator of the row that ran last."""
        return self._forecast.export_emulator()

    def _build_forecast(
        self, variant: ModelVariant, model: Model, cache: DiskCache | None
    ) -> ModelForecast:
        return ModelForecast(
            variant.user_input, model, variant.settings, cache, self._executor, variant.shared_data
        )

    def _begin_row(self, message: tuple[int, Path]) -> None:
        """Build one row's forecast on this rank, replacing the previous one to limit memory."""
        index, cache_directory = message
        variant = self._rows[index].variant
        model = variant.user_input.build_model()
        cache = DiskCache(cache_directory, self._verified_namespaces)
        for theory_name, product, request_options in self._background_requests.values():
            theory = model.theory[theory_name]
            theory.must_provide(**{product: request_options and dict(request_options)})
            if request_options is None:
                model.requires_derived.add(product)
                model.provider.requirement_providers[product] = theory.get_provider()
        self._forecast = self._build_forecast(variant, model, cache)

    def _order_rows(self, checks: NestingChecks) -> list[int]:
        """Return the row indices in execution order, grouped by model.

        Each model's middle row runs first, so that its other rows can reuse those evaluations.
        """
        indices_by_model: dict[Any, list[int]] = {}
        for index, row in enumerate(self._rows):
            indices_by_model.setdefault(row.values.get(MODEL_COLUMN), []).append(index)
        # A smaller model must precede the baseline model, which checks whether it is nested.
        groups = sorted(
            indices_by_model.values(),
            key=lambda indices: not any(map(checks.has_fewer_parameters, indices)),
        )
        order = []
        for indices in groups:
            middle = indices[len(indices) // 2]
            order.append(middle)
            order += [index for index in indices if index != middle]
        return order

    def _report_progress(self, number: int, values: Mapping[str, Any]) -> None:
        """Log the start of forecast `number`, counted from 1, and label its progress messages."""
        row_count = len(self._rows)
        log.info("Forecast %d of %d: %s.", number, row_count, format_row_label(values))
        progress = self._forecast.progress
        progress.prefix = f"Forecast {number} of {row_count}. "
        progress.remaining_forecast_count = row_count - number

    def _run_row(self, values: dict[str, Any]) -> SweepRow:
        """Run the current forecast. A degenerate row records the error instead of a result."""
        try:
            result = self._forecast.run(DALI_SAMPLER_CONFIG)
        except DegeneracyError as error:
            return SweepRow(values, None, str(error))
        sample_count = max(TOTAL_SAMPLE_COUNT // len(self._rows), MIN_ROW_SAMPLE_COUNT)
        return SweepRow(values, result.thin_samples(sample_count))


def _list_background_requests(model: Model) -> list[TheoryRequest]:
    """Return the requests of `model` for BACKGROUND_PRODUCTS and for derived parameters."""
    requests = []
    for theory_name, theory in model.theory.items():
        # Only Boltzmann codes have `requested`.
        for product, request_options in getattr(theory, "requested", dict)().items():
            is_derived = request_options is None and product in model.requires_derived
            if product in BACKGROUND_PRODUCTS or is_derived:
                requests.append((theory_name, product, request_options))
    return requests
