"""The Python interface: forecasts and sweeps that need no YAML input and no output files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cobaya.log import LoggedError
from cobaya.model import Model

from cobaya_dali import options
from cobaya_dali.cobaya_interface.evaluation.mpi_executor import MpiExecutor
from cobaya_dali.cobaya_interface.model.parameters import parse_priors
from cobaya_dali.cobaya_interface.model.user_input import UserInput
from cobaya_dali.cobaya_interface.runs.model_forecast import ModelForecast
from cobaya_dali.cobaya_interface.sweep.model_sweep import ModelSweep
from cobaya_dali.errors import ForecastError, InputError
from cobaya_dali.io.cache.disk_cache import DiskCache
from cobaya_dali.io.chain_files.metadata import FORECAST_SAMPLER_NAME
from cobaya_dali.likelihoods.common.user_functions import UserFunction, collect_parameter_names
from cobaya_dali.problem.priors import Priors
from cobaya_dali.report.result import Result
from cobaya_dali.report.sweep.result import SweepResult
from cobaya_dali.samplers.forecast import Forecast, open_cache_from_option

# Options of the Forecast sampler that `forecast` and `sweep` do not accept in `**settings`.
_SAMPLER_ONLY_OPTIONS = ("sweep", "configurations", "models", "plots", "sampler_type", "version")
# Cobaya requires finite bounds. A function's real priors are passed to the forecast separately.
_PLACEHOLDER_BOUND = 1e300


class _JobArguments(NamedTuple):
    """The leading arguments of both `ModelForecast` and `ModelSweep`."""

    user_input: UserInput
    model: Model
    settings: dict[str, Any]
    cache: DiskCache | None
    executor: MpiExecutor


def forecast(
    model: Callable[..., Any] | Mapping[str, Any],
    fiducial: Mapping[str, float] | Sequence[float] | None = None,
    *,
    errors: Any = None,
    covariance: Any = None,
    data: Any = None,
    priors: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Result:
    """Compute Fisher, DALI and the verdict for a function or a Cobaya input dictionary.

    Parameters
    ----------
    model : function or mapping
        A function's named arguments are the parameters, and it returns a vector of observables.
    fiducial : mapping, or values in the order of a function's arguments, optional
        The point at which mock data are generated. With `data`, the start of the best-fit search.
    errors, covariance, data : arrays, optional
        For a function with m observables: their standard deviations, shape (m,), or covariance,
        shape (m, m), and their measured values, shape (m,). Without `data`, mock data are used.
        The noise may also be a function of the parameters.
    priors : mapping, optional
        For a function, in Cobaya's notation: [min, max] or {"dist": "norm", "loc": 0, "scale": 1}.
        Parameters without a prior are unbounded.
    **settings
        Options of the Forecast sampler, such as `steps`, `exact`, `order`, `cache` and `seed`.

    Raises
    ------
    ForecastError
        With a message that states the cause and how to correct it.
    """
    with _unwrap_logged_errors():
        if not callable(model):
            if any(value is not None for value in (errors, covariance, data, priors)):
                raise InputError(
                    "errors, covariance, data and priors apply only if model is a function. "
                    "Set them inside the Cobaya dictionary."
                )
            if fiducial is not None:
                settings = {"fiducial": fiducial} | settings
            return ModelForecast(*_build_job_arguments(model, settings)).run()
        data_options = {"errors": errors, "covariance": covariance, "data": data}
        info, parsed_priors = _build_function_input(
            model, fiducial, data_options, options.default_to_empty(priors)
        )
        return ModelForecast(*_build_job_arguments(info, settings), priors=parsed_priors).run()


def sweep(
    info: Mapping[str, Any],
    grid: Mapping[str, Any] | None = None,
    configurations: Mapping[str, Any] | None = None,
    models: Mapping[str, Any] | None = None,
    **settings: Any,
) -> SweepResult:
    """Run forecasts for several variants of a Cobaya input, sharing theory calls between them.

    If `grid`, `configurations` and `models` are all None, those in the `sampler` block are used.

    Parameters
    ----------
    info : mapping
        A Cobaya input dictionary.
    grid : mapping, optional
        {likelihood: {option: [values]}}
    configurations : mapping, optional
        {label: [likelihoods]}
    models : mapping, optional
        {label: changes to params}
    **settings
        Options of the Forecast sampler, as for `forecast`.
    """
    with _unwrap_logged_errors():
        arguments = _build_job_arguments(info, settings)
        sweep_options = {"sweep": grid, "configurations": configurations, "models": models}
        if any(value is not None for value in sweep_options.values()):
            arguments.settings.update(sweep_options)
        return ModelSweep(*arguments).run()


def _build_job_arguments(info: Mapping[str, Any], settings: Mapping[str, Any]) -> _JobArguments:
    """Build the model and the cache. `settings` override the `sampler` block of `info`."""
    info = options.parse_mapping(info, None, "The model", required=["likelihood"])
    defaults = Forecast.get_defaults()
    sampler_block = info.pop("sampler", None) or {}
    input_settings = options.parse_mapping(
        sampler_block.get(FORECAST_SAMPLER_NAME) or {}, defaults, FORECAST_SAMPLER_NAME
    )
    allowed_names = [name for name in defaults if name not in _SAMPLER_ONLY_OPTIONS]
    keyword_settings = options.parse_mapping(settings, allowed_names, "forecast")
    merged_settings = defaults | input_settings | keyword_settings
    user_input = UserInput(info)
    cache = open_cache_from_option(merged_settings["cache"] or False, Path())
    model = user_input.build_model()
    return _JobArguments(user_input, model, merged_settings, cache, MpiExecutor(use_mpi=False))


def _build_function_input(
    function: Callable[..., Any],
    fiducial: Any,
    data_options: dict[str, Any],
    prior_definitions: Mapping[str, Any],
) -> tuple[dict[str, Any], Priors]:
    """Return a Cobaya input for `function`, and its priors, which may be unbounded.

    `data_options` holds `errors`, `covariance` and `data`. An argument with a default value is
    sampled only if `fiducial` or `prior_definitions` names it.
    """
    functions = [
        UserFunction(value) for value in (function, *data_options.values()) if callable(value)
    ]
    required_names, optional_names = collect_parameter_names(*functions)
    all_names = [*required_names, *optional_names]
    has_data = data_options["data"] is not None
    prior_definitions = options.parse_mapping(prior_definitions, all_names, "priors")
    if isinstance(fiducial, np.ndarray | list | tuple):
        values = options.parse_array(fiducial, "fiducial").tolist()
        if len(values) not in (len(required_names), len(all_names)):
            raise InputError(f"fiducial needs a value for each of {', '.join(required_names)}.")
        fiducial = dict(zip(all_names, values))
    # With measured data, the best-fit search can start from the median of a prior instead.
    mandatory_names = [
        name for name in required_names if not (has_data and name in prior_definitions)
    ]
    fiducial_values = options.parse_number_mapping(
        options.default_to_empty(fiducial), all_names, "fiducial", required=mandatory_names
    )
    sampled_names = [
        name for name in all_names if name in fiducial_values or name in prior_definitions
    ]
    priors = parse_priors(sampled_names, prior_definitions)
    priors.require_within_bounds(fiducial_values, "fiducial")
    start_values = dict(zip(priors.names, priors.median)) | fiducial_values
    params = {
        name: {"prior": [-_PLACEHOLDER_BOUND, _PLACEHOLDER_BOUND], "ref": value}
        for name, value in start_values.items()
    }
    mock_fiducial = None if has_data else fiducial_values
    likelihood = {"function": function, **data_options, "fiducial": mock_fiducial}
    return {"likelihood": {"cobaya_dali.GaussianData": likelihood}, "params": params}, priors


@contextmanager
def _unwrap_logged_errors() -> Iterator[None]:
    """Raise a Cobaya LoggedError as the ForecastError that caused it, or else as an InputError."""
    try:
        yield
    except LoggedError as error:
        if isinstance(error.__cause__, ForecastError):
            raise error.__cause__ from None
        raise InputError(str(error)) from error
