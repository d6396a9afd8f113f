"""The exceptions whose messages are addressed to users."""


class ForecastError(Exception):
    """The forecast cannot continue. The message gives the cause and the remedy."""


class InputError(ForecastError, ValueError):
    """An option, array or file is invalid."""


class DegeneracyError(ForecastError):
    """The Fisher matrix is singular. `parameters` has the names of the degenerate parameters."""

    def __init__(self, message: str, parameters: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.parameters = parameters


class TheoryError(ForecastError):
    """The theory failed at a point that the derivatives require."""


class BudgetError(ForecastError):
    """A stage requires more theory calls than remain under `max_calls`."""
