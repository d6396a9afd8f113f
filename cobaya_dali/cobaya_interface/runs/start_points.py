"""The points at which a forecast starts, and at which it generates its mock data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from cobaya.model import Model

from cobaya_dali.cobaya_interface.evaluation.profiling import StartCandidates
from cobaya_dali.cobaya_interface.model.parameters import (
    compute_reference_point,
    parse_sampled_values,
)
from cobaya_dali.cobaya_interface.model.probe import get_probes, resolve_mock_fiducial
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.priors import Priors

# If the model fails at its reference point, this many other points are tried. Empirical.
FALLBACK_START_COUNT = 20
# Those points lie within this many trial steps of the reference point. Empirical.
FALLBACK_START_RADIUS = 100


@dataclass(frozen=True)
class FiducialPoints:
    """The fiducial values of a model's sampled parameters. Every array has shape (n,).

    Attributes
    ----------
    nominal : array
        The start point as the input gives it, clipped to the priors' bounds.
    start : array
        `nominal`, moved just inside any bound on which it lies.
    mock : array
        The fiducial of the mock likelihoods, moved in the same way.
    mocked_mask : bool array
        The parameters that a mock's fiducial sets.
    free_mask : bool array
        The parameters that no fiducial sets, which will be fitted.
    """

    nominal: Array
    start: Array
    mock: Array
    mocked_mask: Array
    free_mask: Array


def resolve_fiducial_points(model: Model, priors: Priors, fiducial_option: Any) -> FiducialPoints:
    """Combine the sources of fiducial values.

    In decreasing precedence, they are the sampler's `fiducial` option, the mocks' fiducials, the
    probes' suggestions and the model's reference point.
    """
    names = priors.names
    mock_values = resolve_mock_fiducial(model)
    option_values = {}
    if fiducial_option is not None:
        option_values = parse_sampled_values(model, priors, fiducial_option, "fiducial")
    mocked_mask = np.array([name in mock_values for name in names], dtype=bool)
    free_mask = np.array([name not in option_values for name in names], dtype=bool) & ~mocked_mask
    if fiducial_option is not None and free_mask.any():
        missing = ", ".join(np.array(names)[free_mask])
        raise InputError(f"fiducial lacks {missing}: add a value for each, or remove fiducial.")

    values = dict(zip(names, compute_reference_point(model.prior, priors)))
    for probe in get_probes(model).values():
        values.update(probe.suggest_start_point())
    values.update(mock_values)
    values.update(option_values)
    nominal = np.array([values[name] for name in names]).clip(priors.lower, priors.upper)
    mock = np.array([mock_values.get(name, value) for name, value in zip(names, nominal)])
    return FiducialPoints(
        nominal=nominal,
        start=nominal + priors.compute_bound_offset(nominal),
        mock=mock + priors.compute_bound_offset(mock),
        mocked_mask=mocked_mask,
        free_mask=free_mask,
    )


def build_start_candidates(
    fiducial: FiducialPoints, priors: Priors, trial_steps: Array, fixed_steps: Array
) -> StartCandidates:
    """Return the fiducial start, followed by fallbacks that differ in the free parameters.

    `fixed_steps`, (n,), has the steps that the user has set, and NaN for the others.
    """
    fallbacks = priors.sample_latin_hypercube(
        FALLBACK_START_COUNT if fiducial.free_mask.any() else 0,
        fiducial.start,
        FALLBACK_START_RADIUS * trial_steps,
        np.random.default_rng(0),
    )
    points = np.vstack([fiducial.start, np.where(fiducial.free_mask, fallbacks, fiducial.start)])
    return StartCandidates(points, np.where(np.isnan(fixed_steps), trial_steps, fixed_steps))
