"""Base classes of the package's Cobaya samplers."""

from abc import abstractmethod
from inspect import get_annotations
from typing import Any

from cobaya.log import LoggedError

from cobaya_dali.cobaya_interface.evaluation.mpi_executor import MpiExecutor
from cobaya_dali.cobaya_interface.model.cobaya_internals import (
    QuietlySeededSampler,
    allow_changes_on_resume,
    get_current_run_output,
)
from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.cobaya_interface.runs.output_protection import (
    CHAIN_SUFFIX_PATTERN,
    get_output_prefix,
    protect_earlier_run,
    read_current_records,
)
from cobaya_dali.errors import InputError
from cobaya_dali.io.input_records import RECORD_AND_BACKUP_SUFFIX_PATTERN, write_input_records
from cobaya_dali.io.output_paths import get_output_path, list_output_suffixes, stage_outputs
from cobaya_dali.report.result import Result
from cobaya_dali.report.sweep.result import SweepResult
from cobaya_dali.version import __version__


class ReportingSampler(QuietlySeededSampler):
    """A sampler that produces one result, which only the root rank holds."""

    plots: bool | list[str]
    _result: Any = None

    def __init_subclass__(cls) -> None:
        # A rerun is rebuilt from its inputs and the cache, so any option may change.
        allow_changes_on_resume(cls, [*get_annotations(cls), "plots", "seed", "version"])

    @classmethod
    def get_modified_defaults(cls, defaults: dict[str, Any], input_options: Any = None) -> Any:
        """Protect an earlier run's records.

        This is the first hook in `cobaya.run`: it precedes all input validation and every dump.
        """
        protect_earlier_run(get_current_run_output(), cls._check_output_prefix)
        return defaults

    @classmethod
    def check_force_resume(cls, output: Any, info: Any = None) -> None:
        """Reject an output prefix that holds results of another kind, then run Cobaya's check."""
        # `get_sampler` has no earlier hook.
        protect_earlier_run(output, cls._check_output_prefix)
        if output:
            try:
                cls._check_output_prefix(get_output_prefix(output))
            except InputError as error:
                raise LoggedError(output.log, "%s", str(error)) from error
        super().check_force_resume(output, info)

    @classmethod
    @abstractmethod
    def _check_output_prefix(cls, prefix: str) -> None:
        """Raise an InputError if `prefix` has results that this sampler must not replace."""

    @classmethod
    def delete_output_files(cls, output: Any, info: Any = None) -> None:
        """Delete nothing under `-f`: the old results are replaced once the new ones are written."""

    def get_version(self) -> str:
        return __version__

    def samples(self, **kwargs: Any) -> Any:
        """Return the best estimate of the posterior as GetDist `MCSamples`, if there is one."""
        if not isinstance(self._result, Result):
            return None
        return next(iter(self._result.getdist().values()))

    def products(self, **kwargs: Any) -> dict[str, Any]:
        """Return {'result': Result, 'sample': MCSamples}."""
        return {"result": self._result, "sample": self.samples()}

    def _log_result(self, prefix: str | None) -> None:
        """Log the result as text, and its location if it was written under `prefix`."""
        if prefix is not None:
            self.log.info("Results are in %s", get_output_path(prefix, "*"))
        result = self._result
        text = result.format_text(self.plots) if isinstance(result, SweepResult) else repr(result)
        self.log.info("\n\n%s\n", text)


class FileSampler(ReportingSampler):
    """A sampler that processes saved files, on the root rank only."""

    def mpi_warning(self, *args: Any, **kwargs: Any) -> None:
        """Suppress Cobaya's warning that no parameter is sampled, which is expected here."""

    @classmethod
    def _check_output_prefix(cls, prefix: str) -> None:
        if list_output_suffixes(prefix, rf"(unconverged\.)?{CHAIN_SUFFIX_PATTERN}|sweep\.json"):
            raise InputError(
                f"output: {prefix} is the root of a chain or a sweep, whose .updated.yaml this job "
                "would replace. Remove `output`, and name the files to write under `results`."
            )

    @convert_to_logged_error
    def run(self) -> None:
        MpiExecutor(use_mpi=True).run_on_root(self._run_and_write_records)

    def _run_and_write_records(self) -> None:
        self._run_on_root()
        if self.output:
            records = read_current_records(self.output)
            prefix = get_output_prefix(self.output)
            with stage_outputs(prefix, RECORD_AND_BACKUP_SUFFIX_PATTERN) as staging_prefix:
                write_input_records(staging_prefix, records)

    @abstractmethod
    def _run_on_root(self) -> None:
        """Compute the result and write its files."""
