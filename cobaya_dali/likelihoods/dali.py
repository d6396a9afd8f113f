"""A likelihood from precomputed tensors."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.cobaya_interface.model.parameters import build_model_priors
from cobaya_dali.cobaya_interface.model.probe import Probe
from cobaya_dali.cobaya_interface.runs import tensor_checks
from cobaya_dali.derivatives.provenance import extend_provenance, iterate_records
from cobaya_dali.derivatives.tensors import Tensors
from cobaya_dali.io.cache.disk_cache import compute_digest
from cobaya_dali.io.formats.tensor_io import load_tensors
from cobaya_dali.io.path_redaction import strip_directories
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.measurements import Measurement, SumOfSquares


class DALI(Probe):
    """The Fisher, doublet or triplet approximation of a likelihood. It needs no theory code."""

    tensors: str | Path | Tensors
    kind: str | None
    order: str | None
    independent_of: list[str] | str | None
    _unchecked_model: Any = None

    @convert_to_logged_error
    def initialize(self) -> None:
        tensors = load_tensors(self.tensors, self.fiducial, self.kind)
        # `fiducial` only supplies what the file lacks. Left set, it would request a mock.
        self.fiducial = None
        self._tensors = tensors if self.order is None else tensors.truncated(self.order)
        independent_names = options.parse_names(self.independent_of or (), "independent_of")
        #: Other DALI likelihoods are checked against this, and a forecast records it.
        self.tensor_provenance = extend_provenance(
            _get_provenance(tensors), "independent_of", *independent_names
        )
        self._issued_warnings: set[str] = set()
        order = self._tensors.order
        self._log_new_warnings(tensor_checks.list_verdict_warnings(self.tensor_provenance, order))
        gram_factor, signs = self._tensors.factor
        parameter_count = len(self._tensors.parameters)
        # One product gives the whitened observables and, in the last row, the linear term.
        self._matrix = np.vstack([gram_factor, np.zeros(gram_factor.shape[1])])
        self._matrix[-1, :parameter_count] = 2 * self._tensors.gradient
        # The extra coordinate has a constant offset of 1, which pads monomials of lower degree.
        self._origin = np.append(self._tensors.fiducial, 0.0)
        self._factor_indices = tuple(self._tensors.basis.factors)
        self._measurement = SumOfSquares(signs)

    def initialize_with_provider(self, provider: Any) -> None:
        super().initialize_with_provider(provider)
        self._unchecked_model = provider.model
        priors = build_model_priors(provider.model)
        periods = dict(zip(priors.names, priors.periods.tolist()))
        self._periods = {
            axis: periods[name]
            for axis, name in enumerate(self._tensors.parameters)
            if math.isfinite(periods.get(name, math.inf))
        }
        self._log_new_warnings(
            tensor_checks.list_prior_warnings(self.tensor_provenance, provider.model)
        )

    def require_distinct(self, likelihoods: Mapping[str, Any]) -> None:
        self._check_model()

    def _check_model(self) -> None:
        """Check the model against the provenance, before the first forecast or evaluation.

        The check is deferred because a sweep's input may list likelihoods that no row combines.
        """
        model = self._unchecked_model
        if model is None:
            return
        provenance = self.tensor_provenance
        tensor_checks.require_same_fixed_parameters(provenance, self._tensors.parameters, model)
        self._log_new_warnings(
            tensor_checks.check_double_counting(self.get_name(), provenance, model)
        )
        self._unchecked_model = None

    def _log_new_warnings(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self._issued_warnings:
                self._issued_warnings.add(warning)
                self.mpi_warning("%s", warning)

    def get_requirements(self) -> list[str]:
        return list(self._tensors.parameters)

    def suggest_start_point(self) -> dict[str, float]:
        return dict(zip(self._tensors.parameters, self._tensors.fiducial))

    def observables(self, **params: float) -> Array:
        """Return the whitened Taylor expansion at `params`, followed by the linear term."""
        offsets = [*map(params.__getitem__, self._tensors.parameters), 1.0] - self._origin
        for axis, period in self._periods.items():
            offsets[axis] = math.remainder(offsets[axis], period)
        monomials = offsets[self._factor_indices[0]]
        for indices in self._factor_indices[1:]:
            monomials *= offsets[indices]
        return self._matrix.dot(monomials)

    def measurement(self, mock: Array | None) -> Measurement:
        self._check_model()
        return self._measurement


def _get_provenance(tensors: Tensors) -> dict[str, Any]:
    """Return the provenance of `tensors`. Another code's matrix is identified by a digest."""
    provenance = strip_directories(tensors.provenance)
    if any("likelihood" in record for record in iterate_records(provenance)):
        return provenance
    digest = compute_digest([tensors.parameters, tensors.fiducial, tensors.F])
    return provenance | {"likelihood": {"the matrix": {"digest": digest}}}
