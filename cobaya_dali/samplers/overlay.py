"""The Overlay sampler."""

from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.errors import InputError
from cobaya_dali.report.overlay import overlay
from cobaya_dali.samplers.base import FileSampler


class Overlay(FileSampler):
    """Puts finished forecasts into one triangle plot and one LaTeX table."""

    runs: dict[str, str]
    parameters: list[str] | None
    figure_of_merit: list[str] | None
    results: str

    @convert_to_logged_error
    def initialize(self) -> None:
        if not self.results:
            raise InputError("results is missing: give the prefix of the files to write.")
        self._result = overlay(self.runs, self.parameters, self.figure_of_merit)

    def _run_on_root(self) -> None:
        self._result.save(str(self.results))
        self._log_result(str(self.results))
