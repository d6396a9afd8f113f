"""Errors that show an assumption of the set-up to be wrong. `run_with_retry` handles them."""


class SetupAssumptionError(Exception):
    """The set-up misclassified a component, so the forecast must restart with a correction."""

    def __init__(self, component_name: str) -> None:
        # Passing the name on lets the error be pickled, to travel between MPI ranks.
        super().__init__(component_name)
        self.component_name = component_name


class AdapterMismatchError(SetupAssumptionError):
    """A likelihood's adapter fails, or does not reproduce the likelihood's `logp`."""


class PartitionError(SetupAssumptionError):
    """A component of the fast block needs something of the theory that cannot be emulated."""
