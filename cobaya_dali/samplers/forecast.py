"""The Forecast sampler."""

import os
import re
from pathlib import Path
from typing import Any

from cobaya.yaml import yaml_dump

from cobaya_dali import options
from cobaya_dali.cobaya_interface.evaluation.mpi_executor import MpiExecutor
from cobaya_dali.cobaya_interface.model.cobaya_internals import get_current_run_input
from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.cobaya_interface.model.user_input import UserInput
from cobaya_dali.cobaya_interface.runs.chain_export import write_chain_files
from cobaya_dali.cobaya_interface.runs.model_forecast import ModelForecast
from cobaya_dali.cobaya_interface.runs.output_protection import (
    get_output_prefix,
    read_current_records,
)
from cobaya_dali.cobaya_interface.sweep.model_sweep import ModelSweep
from cobaya_dali.errors import InputError
from cobaya_dali.io.atomic import write_text
from cobaya_dali.io.cache.disk_cache import DiskCache
from cobaya_dali.io.chain_files.metadata import FORECAST_SAMPLER_NAME, require_no_other_chain
from cobaya_dali.io.formats.emulator_file import write_emulator_file
from cobaya_dali.io.input_records import RECORD_AND_BACKUP_SUFFIX_PATTERN, write_input_records
from cobaya_dali.io.output_paths import OUTPUT_SUFFIX_PATTERN, get_output_path, stage_outputs
from cobaya_dali.report.output_errors import log_output_errors
from cobaya_dali.report.result import Result
from cobaya_dali.report.summary.parameter_selection import parse_plots_option
from cobaya_dali.samplers.base import ReportingSampler

# The name of the cache directory, unless the `cache` option gives a path.
DEFAULT_CACHE_DIRECTORY = "theory_cache"


class Forecast(ReportingSampler):
    """A Fisher forecast, whether it can be trusted, and a better posterior where it cannot."""

    fiducial: dict[str, float] | None
    steps: dict[str, float] | None
    order: str
    check: bool
    exact: bool | None
    cheap: bool | None
    emulate: dict[str, bool] | None
    max_calls: int | None
    tolerance: float
    sweep: dict[str, dict[str, list[Any]]] | None
    configurations: dict[str, Any] | None
    models: dict[str, Any] | None
    figure_of_merit: list[str] | bool | None
    profiles: list[str] | str | None
    unmodelled: dict[str, Any] | None
    cache: str | bool | None
    sampler_type: str

    @convert_to_logged_error
    def initialize(self) -> None:
        self._executor = MpiExecutor(use_mpi=True)
        self.supports_periodic_params = True
        is_sweep = bool(self.sweep or self.configurations or self.models)
        info = get_current_run_input()
        if info is None:
            if is_sweep or self.unmodelled is not None:
                raise InputError(
                    "sweep, configurations, models and unmodelled need the whole input, which a "
                    "model does not keep. Use cobaya-run, cobaya.run or cobaya_dali.sweep."
                )
            info = self.model.info()
        output_directory = Path(self.output.folder) if self.output else None
        cache = open_cache_from_option(self.cache, output_directory)
        job_class = ModelSweep if is_sweep else ModelForecast
        self._job = job_class(UserInput(info), self.model, vars(self), cache, self._executor)
        self.plots = parse_plots_option(self.plots, self._job.parameters)

    @convert_to_logged_error
    def run(self) -> None:
        self._executor.run_on_root(self._run_on_root)

    def _run_on_root(self) -> None:
        """Run the forecast or sweep, then replace the previous output files with the new ones."""
        if not self.output:
            self._result = self._job.run()
            self._log_result(None)
            return
        prefix = get_output_prefix(self.output)
        # Read the records now: a second job with -f deletes them before it detects the lock.
        records = read_current_records(self.output)
        self._result = self._job.run()
        replaced_pattern = f"{OUTPUT_SUFFIX_PATTERN}|{RECORD_AND_BACKUP_SUFFIX_PATTERN}"
        with stage_outputs(prefix, replaced_pattern) as staging_prefix:
            write_input_records(staging_prefix, records)
            if isinstance(self._result, Result):
                self._write_chains(staging_prefix)
            with log_output_errors("emulator"):
                emulator = self._job.export_emulator()
                if emulator is not None:
                    write_emulator_file(emulator, get_output_path(staging_prefix, "emulator.npz"))
            self._result.write_files(staging_prefix, self.plots)
        self._log_result(prefix)

    def _write_chains(self, prefix: str) -> None:
        """Write the best posterior's chain under `prefix`, and DALI's under PREFIX.dali.

        An unconverged posterior goes under PREFIX.unconverged instead, so that it is not mistaken
        for a validated one.
        """
        posteriors = self._result.outcome.posteriors
        best_suffix = "unconverged" if posteriors.best_kind == "unconverged" else ""
        for suffix, kind in ((best_suffix, posteriors.best_kind), ("dali", "dali")):
            root = get_output_path(prefix, suffix) if suffix else prefix
            write_chain_files(root, self.model, posteriors.chains[kind], kind, self._result.samples)
            if suffix:
                # Cobaya's `post` copies this record, which marks its chains as approximate too.
                sampler_info = self.info() | {"exact": False}
                info = self.model.info() | {"sampler": {FORECAST_SAMPLER_NAME: sampler_info}}
                with log_output_errors(f"record of the {suffix} chain"):
                    write_text(get_output_path(root, "updated.yaml"), yaml_dump(info))

    @classmethod
    def _check_output_prefix(cls, prefix: str) -> None:
        require_no_other_chain(prefix)

    @classmethod
    def output_files_regexps(
        cls, output: Any, info: Any = None, minimal: bool = False
    ) -> list[Any]:
        """Return the pattern of the result files. If any exists, Cobaya requires `-f` or `-r`."""
        return [(re.compile(f"{output.prefix_regexp_str}({OUTPUT_SUFFIX_PATTERN})$"), None)]


def open_cache_from_option(cache_option: Any, parent_directory: Path | None) -> DiskCache | None:
    """Return the cache that the `cache` option selects, or None if there is none.

    A path is used directly. True or None selects DEFAULT_CACHE_DIRECTORY in `parent_directory`,
    provided that `parent_directory` is not None.
    """
    if isinstance(cache_option, str | os.PathLike):
        return DiskCache(Path(cache_option).expanduser())
    is_enabled = cache_option is None or options.parse_boolean(cache_option, "cache")
    if not is_enabled or parent_directory is None:
        return None
    return DiskCache(parent_directory / DEFAULT_CACHE_DIRECTORY)
