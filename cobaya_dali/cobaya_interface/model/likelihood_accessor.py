"""Access to a likelihood's chi-square and observables at the current point."""

from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.model.adapters import find_adapter
from cobaya_dali.cobaya_interface.model.probe import Probe
from cobaya_dali.cobaya_interface.model.record_entries import (
    get_chi2_entry_name,
    get_observables_entry_name,
)
from cobaya_dali.cobaya_interface.model.setup_errors import AdapterMismatchError
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array

# The exceptions that an adapter raises on a likelihood whose internals differ from those assumed.
ADAPTER_EXCEPTIONS = (AttributeError, IndexError, KeyError, TypeError, ValueError)
# Likelihoods return ln L = -1e10, -1e30 and the like to reject a point. A chi-square from this
# value upwards is such a penalty if it is a round number.
MIN_PENALTY = 1e9
# A chi-square from this value upwards is always a penalty.
MIN_CERTAIN_PENALTY = 1e28


class LikelihoodAccessor:
    """Reads the results of one likelihood from its current state.

    Attributes
    ----------
    adapter : LikelihoodAdapter or None
        Supplies the observables of a likelihood that is not a `Probe`. It is reset to None after
        an AdapterMismatchError.
    """

    def __init__(self, name: str, likelihood: Any) -> None:
        self.name = name
        self.likelihood = likelihood
        self.is_probe = isinstance(likelihood, Probe)
        self.adapter = None if self.is_probe else find_adapter(likelihood)

    @property
    def has_observables(self) -> bool:
        """Whether the likelihood provides observables as well as its value."""
        return self.is_probe or self.adapter is not None

    def read_chi2(self) -> float:
        """Return the likelihood's -2 ln L, or infinity if that value is a rejection penalty."""
        try:
            chi2 = -2 * float(self.likelihood.current_logp)
        except TypeError as error:
            raise InputError(f"{self.name} must return a number for ln L: {error}") from error
        return np.inf if chi2 >= MIN_PENALTY and _is_penalty(chi2) else chi2

    def read_observables(self) -> Array:
        """Return the predicted observables, (m,)."""
        state = self.likelihood.current_state
        if self.adapter is None:
            observables = state["observables"]
            if observables.ndim != 1:
                raise InputError(
                    f"{self.name} must predict a vector, not shape {observables.shape}."
                )
            return observables
        # An adapter reads side effects of `logp`, which a cached state does not repeat. So its
        # result is kept in the state.
        if "adapted" not in state:
            try:
                observables = self.adapter.compute_observables(state["params"])
                state["adapted"] = np.array(observables, dtype=float)
            except ADAPTER_EXCEPTIONS as error:
                raise AdapterMismatchError(self.name) from error
        return state["adapted"]

    def read_entries(self) -> dict[str, Any]:
        """Return the likelihood's record entries. A probe's chi-square is not stored."""
        entries: dict[str, Any] = {}
        if not self.is_probe:
            entries[get_chi2_entry_name(self.name)] = self.read_chi2()
        if self.has_observables:
            entries[get_observables_entry_name(self.name)] = self.read_observables()
        return entries


def _is_penalty(chi2: float) -> bool:
    """Return whether a large chi-square is huge, or has at most two significant digits."""
    return chi2 >= MIN_CERTAIN_PENALTY or chi2 == float(f"{chi2:.1e}")
