"""The validated options of a forecast, and its size limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.memory import require_memory
from cobaya_dali.numerics.monomials import EXPANSION_ORDERS

# Size limit for each expansion order. Beyond that of order 2, only the Fisher matrix is computed.
MAX_PARAMETERS_BY_ORDER = {1: 256, 2: 64, 3: 14}
# Size limit on stencil points times observables, which is 1.2 GB in double precision.
MAX_STENCIL_VALUES = 150_000_000
# Theory calls allowed for the exact posterior, beyond the derivatives, if `max_calls` is not set.
DEFAULT_EXTRA_CALLS = 800
# Empirical: a typical run takes this many calls beyond the derivatives, times (slow_count + 1).
EXTRA_CALLS_PER_SLOW_PARAMETER = 6
# Measured at peak memory: copies of each point's observables while taking derivatives.
DERIVATIVE_COPIES = 4
# Measured at peak memory: copies of each point's observables while fitting the emulator.
EMULATOR_COPIES = 9
# Compressed observables are stored once, plus this many temporary vectors.
TEMPORARY_VECTOR_COUNT = 40


@dataclass(frozen=True)
class Settings:
    """The validated options of the sampler, which Forecast.yaml documents.

    Attributes
    ----------
    steps : (n,) array
        The finite-difference steps, with NaN for those to be selected automatically.
    order : int
        A value of EXPANSION_ORDERS.
    cheap : bool or None
        None until the theory has been timed, unless the user set it.
    max_calls : float
        Infinite if the user set no limit.
    """

    steps: Array
    order: int
    check: bool
    exact: bool
    cheap: bool | None
    max_calls: float
    tolerance: float
    seed: int
    profiles: tuple[str, ...] = ()

    @classmethod
    def from_options(
        cls, sampler_options: Mapping[str, Any], names: Sequence[str], slow_count: int
    ) -> Settings:
        """Validate the options, for sampled parameters `names` with at least `slow_count` slow."""
        order_name = options.parse_choice(sampler_options["order"], ("doublet", "triplet"), "order")
        order = EXPANSION_ORDERS[order_name]
        if order == 2 and len(names) > MAX_PARAMETERS_BY_ORDER[2]:
            order = 1
        require_parameter_count(len(names), order)

        user_steps = options.default_to_empty(sampler_options["steps"])
        steps = options.parse_number_mapping(user_steps, names, "steps", above=0)
        check = options.parse_boolean(sampler_options["check"], "check")
        exact = check
        if sampler_options["exact"] is not None:
            exact = options.parse_boolean(sampler_options["exact"], "exact")
        cheap = None
        if sampler_options["cheap"] is not None:
            cheap = options.parse_boolean(sampler_options["cheap"], "cheap")
        max_calls = math.inf
        if sampler_options["max_calls"] is not None:
            max_calls = options.parse_integer(
                sampler_options["max_calls"], "max_calls", minimum=slow_count + 2
            )
        tolerance = options.parse_number(
            sampler_options["tolerance"], "tolerance", minimum=0.005, maximum=0.3
        )
        return cls(
            steps=np.array([steps.get(name, np.nan) for name in names]),
            order=order,
            check=check,
            exact=exact,
            cheap=cheap,
            max_calls=max_calls,
            tolerance=tolerance,
            seed=options.parse_integer(sampler_options["seed"] or 0, "seed"),
        )

    def require_capacity(
        self, observable_count: int, slow_count: int = 0, *, compressed: bool
    ) -> float:
        """Return the bytes required, or raise an InputError if the observables do not fit.

        `slow_count` is the number of parameters in which the observables are emulated.
        `compressed` is true if they are stored by a `CompressedGaussian`.
        """
        parameter_count = len(self.steps)
        point_count = max(
            count_stencil_points(parameter_count, self.order), 2 * parameter_count + 1
        )
        max_observables = MAX_STENCIL_VALUES // point_count
        if observable_count > max_observables:
            raise InputError(
                f"With {parameter_count} parameters the limit is {max_observables:,} observables, "
                f"not {observable_count:,}. Bin or compress them, or fix some parameters."
            )
        derivative_points = point_count + parameter_count + 6
        emulator_points = 0
        if slow_count and (self.check or self.exact):
            extra_calls = EXTRA_CALLS_PER_SLOW_PARAMETER * (slow_count + 1)
            emulator_points = count_stencil_points(slow_count, 2) + extra_calls
        if compressed:
            vector_count = max(derivative_points, emulator_points) + TEMPORARY_VECTOR_COUNT
        else:
            vector_count = max(
                DERIVATIVE_COPIES * derivative_points, EMULATOR_COPIES * emulator_points
            )
        return require_memory(parameter_count, vector_count, observable_count)


def require_parameter_count(parameter_count: int, order: int) -> None:
    """Raise an InputError unless an expansion of `order` supports `parameter_count` parameters."""
    max_parameters = MAX_PARAMETERS_BY_ORDER[order]
    if not 0 < parameter_count <= max_parameters:
        raise InputError(
            f"A {list(EXPANSION_ORDERS)[order - 1]} forecast takes 1 to {max_parameters} sampled "
            f"parameters, not {parameter_count}. Parameters with a prior are the sampled ones."
        )


def count_stencil_points(parameter_count: int, order: int) -> int:
    """Return the number of theory calls that all derivatives up to `order` require."""
    return math.comb(parameter_count + order, order)
