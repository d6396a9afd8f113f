"""The Compare sampler."""

import os

from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.cobaya_interface.runs.chain_comparison import compare
from cobaya_dali.errors import InputError
from cobaya_dali.io.formats.tensor_io import load_tensors
from cobaya_dali.io.output_paths import (
    REPORT_SUFFIX_PATTERN,
    get_output_path,
    require_no_other_outputs,
)
from cobaya_dali.report.summary.parameter_selection import parse_plots_option
from cobaya_dali.samplers.base import FileSampler


class Compare(FileSampler):
    """Scans precomputed tensors, and compares a finished chain with Fisher and DALI."""

    tensors: str
    kind: str | None
    chain: str | None
    burn_in: float | None
    results: str | None

    @convert_to_logged_error
    def initialize(self) -> None:
        self.supports_periodic_params = True
        parameters = load_tensors(self.tensors, kind=self.kind).parameters
        self.plots = parse_plots_option(self.plots, parameters)
        self._prefix = self._choose_results_prefix()
        require_no_other_outputs(self._prefix, REPORT_SUFFIX_PATTERN)

    def _choose_results_prefix(self) -> str:
        """Return `results`, or by default CHAIN_compare, or TENSORS_scan if there is no chain."""
        tensors_root = str(self.tensors).removesuffix(".npz")
        tensors_root = tensors_root.removesuffix("tensors").removesuffix(".")
        root = tensors_root if self.chain is None else str(self.chain)
        suffix = "scan" if self.chain is None else "compare"
        separator = "_" if os.path.basename(root) else ""
        prefix = str(self.results or root + separator + suffix)
        input_roots = (self.chain or tensors_root, tensors_root)
        if any(_is_same_prefix(prefix, input_root) for input_root in input_roots):
            raise InputError(
                f"results: {prefix} is the root of the chain or the tensors, whose report would "
                "be overwritten. Choose another prefix."
            )
        return prefix

    def _run_on_root(self) -> None:
        sampled = self.model.parameterization.sampled_params_info()
        priors = {name: entry["prior"] for name, entry in sampled.items()}
        self._result = compare(
            self.tensors,
            self.chain,
            priors=priors,
            joint_priors=self.model.info().get("prior"),
            burn_in=self.burn_in,
            seed=self.seed or 0,
            kind=self.kind,
            periodic=[name for name, entry in sampled.items() if entry.get("periodic")],
        )
        self._result.save(self._prefix, self.plots)
        self._log_result(self._prefix)


def _is_same_prefix(first: str, second: str) -> bool:
    """Return whether two prefixes give the same file for an arbitrary suffix."""
    return get_output_path(first, "x").resolve() == get_output_path(second, "x").resolve()
