"""A clock that advances by each component's declared cost, so that no test depends on the CPU.

A test component declares its cost as `seconds_per_call`, and a plain function calls
`advance_clock`. As a script, this is `cobaya-run` under the simulated clock.
"""

from contextlib import contextmanager

import pytest
from cobaya.run import run_script

from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.numerics import clock

# Far below CHEAP_CALL_SECONDS. It is not zero, which would mean that a component never reruns.
DEFAULT_SECONDS = 1e-5
# The cost of a Boltzmann code that computes only the background.
BACKGROUND_SECONDS = 2e-3
# Typical costs of real components, by class name.
SECONDS_BY_CLASS = {
    "CambTransfers": 0.15,
    "CAMB": 0.05,
    "classy": 1.0,
    "MockPhotometric": 5e-3,
    "MockSpectroscopic": 2e-3,
}

_elapsed_seconds = 0.0


def advance_clock(seconds):
    """Add `seconds` to the simulated time, without sleeping."""
    global _elapsed_seconds
    _elapsed_seconds += seconds


def get_declared_seconds(component):
    """Return the simulated duration of one call of a Cobaya component."""
    if not getattr(component, "needs_perts", True):
        return BACKGROUND_SECONDS
    default_seconds = SECONDS_BY_CLASS.get(type(component).__name__, DEFAULT_SECONDS)
    return getattr(component, "seconds_per_call", default_seconds)


@contextmanager
def use_simulated_clock():
    """Replace the package's clock. It restarts at zero, so test order cannot change rounding."""
    global _elapsed_seconds
    _elapsed_seconds = 0.0
    calculate = ComponentGraph.calculate

    def calculate_and_advance(self, name, *args, **kwargs):
        advance_clock(get_declared_seconds(self.by_name[name]))
        return calculate(self, name, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clock, "get_seconds", lambda: _elapsed_seconds)
        patch.setattr(ComponentGraph, "calculate", calculate_and_advance)
        yield


if __name__ == "__main__":
    # Test components import this module by name, and must advance the clock that is installed.
    import simulated_clock

    with simulated_clock.use_simulated_clock():
        run_script()
