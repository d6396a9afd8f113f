"""Reconstruct the priors of an existing chain as functions of the tensors' parameters.

The user's definitions are evaluated as Cobaya does. A chain's are untrusted, and are only
interpreted as plain arithmetic.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from cobaya.log import LoggedError
from cobaya.tools import get_external_function

from cobaya_dali.errors import InputError
from cobaya_dali.io.arithmetic import compile_arithmetic, get_lambda_arguments
from cobaya_dali.io.chain_files.reader import StoredChain
from cobaya_dali.io.scipy_distributions import require_plain_prior
from cobaya_dali.numerics.arrays import Array, BatchFunction

# The nesting depth at which parameter definitions are treated as circular. Real inputs nest two or
# three deep.
MAX_DEFINITION_DEPTH = 50


def get_fixed_values(params: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Return the constants of a chain's `params`, by name and by each of their `renames`."""
    return {
        alias: entry["value"]
        for name, entry in params.items()
        if isinstance(entry.get("value"), int | float)
        for alias in (name, *entry["renames"])
    }


def get_chain_prior(chain: StoredChain, column: str) -> Any:
    """Return the one-dimensional prior of a chain's `column`, in Cobaya's notation."""
    prior = chain.info.get("params", {}).get(column, {}).get("prior")
    if not prior:
        return chain.bounds.get(column, (-np.inf, np.inf))
    try:
        require_plain_prior(prior)
    except InputError as error:
        raise InputError(
            f"chain: its prior on {column} is not evaluated, because {error}. Give that prior in "
            "`priors`, or under `params` in the input of Compare."
        ) from error
    return prior


def build_joint_priors(
    user_priors: Mapping[str, Any], chain_info: Mapping[str, Any], columns: Sequence[str]
) -> tuple[dict[str, BatchFunction], list[str]]:
    """Return the chi-square, (k, n) -> (k,), of each `prior:` entry that `columns` determine.

    Also return the names of the entries that need further parameters, or that Cobaya could not
    record. An entry that involves none of `columns` is in neither. `user_priors` replace the
    entries of the same name in `chain_info`.
    """
    functions: dict[str, BatchFunction] = {}
    incomplete = []
    for name, definition in {**chain_info.get("prior", {}), **user_priors}.items():
        program = _PriorProgram(chain_info.get("params", {}), columns)
        if name in user_priors:
            program.add_step(None, _load_user_function(name, definition))
        elif definition is True:
            # Cobaya writes `true` in place of a Python function.
            incomplete.append(name)
            continue
        else:
            program.add_untrusted_step(None, definition)
        is_unrelated = bool(program.inputs) and program.inputs.isdisjoint(columns)
        if is_unrelated and not program.has_unknown_inputs:
            continue
        if program.errors:
            raise InputError(
                f"chain: the prior {name} is not evaluated, because {program.errors[0]}. A chain's "
                f"files may only hold plain arithmetic. Give {name} as a function of the sampled "
                "parameters in `joint_priors`, or under `prior` in the input of Compare."
            )
        if program.inputs <= set(columns):
            functions[name] = partial(_compute_chi2, program)
        else:
            incomplete.append(name)
    return functions, incomplete


def _load_user_function(name: str, definition: Any) -> Callable[..., float]:
    """Return the log-prior function of a trusted `definition`: a number, string or callable."""
    if isinstance(definition, int | float) and not isinstance(definition, bool):
        return lambda: definition
    try:
        return get_external_function(definition, name)
    except LoggedError as error:
        raise InputError(f"joint_priors.{name}: {error}") from error


@dataclass
class _PriorProgram:
    """The steps that compute one prior from the sampled values, each evaluated once per point.

    Attributes
    ----------
    params : mapping
        The chain's `params` block.
    columns : sequence of str
        The parameters whose values a point supplies.
    steps : dict
        The function and argument names of each parameter that the chain defines, in dependency
        order. The last key, None, is the prior itself.
    inputs : set of str
        The sampled parameters that the steps read.
    errors : list of str
        The reason for each rejected definition.
    has_unknown_inputs : bool
        Whether the arguments of a rejected definition could not be determined.
    """

    params: Mapping[str, Mapping[str, Any]]
    columns: Sequence[str]
    steps: dict[str | None, tuple[Callable[..., float], list[str]]] = field(default_factory=dict)
    inputs: set[str] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)
    has_unknown_inputs: bool = False

    def add_step(self, target: str | None, function: Callable[..., float], depth: int = 0) -> None:
        """Append `function`, after the steps that compute its arguments."""
        parameter_names = {*self.columns, *self.params}
        arguments = [
            argument.name
            for argument in inspect.signature(function).parameters.values()
            if argument.name in parameter_names or argument.default is argument.empty
        ]
        self._add_arguments(arguments, depth)
        self.steps[target] = (function, arguments)

    def add_untrusted_step(self, target: str | None, definition: Any, depth: int = 0) -> None:
        """Append a number or a lambda from the chain's files, or record why it is rejected."""
        if isinstance(definition, int | float) and not isinstance(definition, bool):
            self.add_step(target, lambda: definition, depth)
            return
        source = definition if isinstance(definition, str) else "None"
        try:
            function = compile_arithmetic(source)
        except InputError as error:
            self.errors.append(f"in the value of {target}, {error}" if target else str(error))
            # A rejected lambda is harmless if it does not depend on the tensors' parameters.
            arguments = get_lambda_arguments(source)
            self.has_unknown_inputs |= arguments is None
            self.steps[target] = (lambda: np.nan, [])
            self._add_arguments(arguments or [], depth)
        else:
            self.add_step(target, function, depth)

    def _add_arguments(self, names: Sequence[str], depth: int) -> None:
        """Record each of `names` as an input, or append the steps that compute it."""
        if depth > MAX_DEFINITION_DEPTH:
            raise InputError(
                f"chain: the definition of {', '.join(names)} in `params` is circular."
            )
        for name in names:
            definition = self.params.get(name, {}).get("value")
            if name in self.columns or definition is None:
                self.inputs.add(name)
            elif definition is True:
                # A Python function, which Cobaya could not record, may depend on any column.
                self.inputs.update([name, *self.columns])
            elif name not in self.steps:
                self.add_untrusted_step(name, definition, depth + 1)

    def compute_logp(self, point: Sequence[float]) -> float:
        """Return the log-prior at `point`, (n,), whose order is that of `columns`."""
        values: dict[str | None, float] = dict(zip(self.columns, point))
        for target, (function, arguments) in self.steps.items():
            values[target] = function(**{name: values[name] for name in arguments})
        return values[None]


def _compute_chi2(program: _PriorProgram, points: Array) -> Array:
    """Return -2 logp, shape (k,), at `points`, shape (k, n). NaN becomes infinity."""
    logp = np.array([program.compute_logp(point) for point in points.tolist()], dtype=float)
    return np.where(np.isnan(logp), np.inf, -2 * logp)
