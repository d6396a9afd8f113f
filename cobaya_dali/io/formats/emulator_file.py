"""The .emulator.npz format. Its keys are fixed, and independent of the names of Python fields."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali.errors import InputError
from cobaya_dali.io.archives import read_archive, require_format_version, write_archive
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.surrogates.emulator import TheoryEmulator, ValidatedEmulator
from cobaya_dali.surrogates.emulator_kernel import EmulatorKernel
from cobaya_dali.surrogates.trust_region import TrustRegion, WhiteningTransform

# Version 1 stored a single constraint of the feasibility boundary, as a vector, and had fewer keys
# in its description.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class StoredEmulator:
    """An emulator of a theory block, with the metadata that it needs to replace that block.

    Attributes
    ----------
    parameters : list of str
        The sampled parameters that are the emulator's inputs.
    structure : str
        The structure of its outputs, as in `FlatRecord`.
    description : dict
        JSON values:

        - `inputs` are the theory's inputs at the point `probe`, and `fixed` names the constants.
        - `mean`, `spread` and `periods` describe the posterior and periodicity of `parameters`.
        - The theory would also accept the parameters in `accepted`, those that start with one of
          `prefixes`, and, if it is `agnostic`, all that no other component claims. Version 1 lacks
          this information, so for that version `known` lists the forecast's parameters.
        - `requests` has digests of the options of each product that is stored as a provider call.
          `offered` lists the theory's standard products, and `provides` is its option of that name.
        - `own_redshifts` is true if the theory returns P(k) on a redshift grid that it chooses.
        - `sensitivity` is that of the data on which the emulator was validated, or zero if no
          likelihood read its outputs.
        - `provenance` has the date, the versions and the theory block.
    """

    validated_emulator: ValidatedEmulator
    parameters: list[str]
    structure: str
    description: dict[str, Any]

    def unwrap_point(self, values: Sequence[float] | Array) -> Array:
        """Return `values`, (parameter_count,), with periodic ones in the validated period."""
        point = np.array(values, dtype=float)
        for axis, lower, period in self._validated_periods:
            point[axis] = lower + (point[axis] - lower) % period
        return point

    @cached_property
    def _validated_periods(self) -> list[tuple[int, float, float]]:
        """Each periodic parameter's axis, and the start and length of its validated period.

        That period is centered on the anchor points of the trust region.
        """
        emulator = self.validated_emulator.emulator
        whitening = emulator.whitening
        periods = []
        for name, period in self.description["periods"].items():
            axis = self.parameters.index(name)
            offsets = emulator.trust_region.anchor_points @ whitening.inverse_matrix[:, axis]
            anchor_values = whitening.center[axis] + offsets
            lower = (anchor_values.min() + anchor_values.max() - period) / 2
            periods.append((axis, lower, period))
        return periods


def write_emulator_file(stored: StoredEmulator, path: str | Path) -> None:
    """Write an emulator file in the current format version, replacing it atomically."""
    emulator = stored.validated_emulator.emulator
    arrays = {
        "format_version": FORMAT_VERSION,
        "parameters": json.dumps(stored.parameters),
        "structure": stored.structure,
        "description": json.dumps(stored.description),
        "error_scale": stored.validated_emulator.error_scale,
        "error_limit": stored.validated_emulator.max_chi2_error,
        "centre": emulator.whitening.center,
        "inward": emulator.whitening.matrix,
        "axes": emulator.kernel.parameter_axes,
        "metrics": emulator.kernel.metrics,
        "weights": emulator.kernel.weights,
        "tested": emulator.trust_region.anchor_points,
        "radius": emulator.trust_region.radius,
        "boundary": emulator.trust_region.feasibility_boundary,
        "points": emulator.training_points,
        "noise": emulator.noise_variances,
        "origin": emulator.taylor_origin,
        "base": emulator.base_outputs,
        "table": emulator.coefficients,
        "logs": emulator.log_mask,
    }
    write_archive(path, arrays)


def read_emulator_file(path: str | Path) -> StoredEmulator:
    """Read an emulator file of the current format version or an earlier one."""
    arrays = read_archive(path)
    try:
        require_format_version(arrays, FORMAT_VERSION)
        validated_emulator = _build_emulator(arrays)
        description = json.loads(str(arrays["description"]))
        if arrays["format_version"] == 1:
            description = _migrate_description(description, validated_emulator)
        parameters = json.loads(str(arrays["parameters"]))
        return StoredEmulator(validated_emulator, parameters, str(arrays["structure"]), description)
    except KeyError as error:
        raise InputError(f"{path} is not a .emulator.npz file: it lacks {error}.") from error
    except InputError as error:
        raise InputError(f"Cannot use the emulator file {path}: {error}") from error


def _build_emulator(arrays: dict[str, Array]) -> ValidatedEmulator:
    """Build the emulator from a file's arrays. Raises KeyError if one is missing."""
    emulator = TheoryEmulator(
        whitening=WhiteningTransform(arrays["centre"], arrays["inward"]),
        kernel=EmulatorKernel(arrays["axes"], arrays["metrics"], arrays["weights"]),
        trust_region=TrustRegion(
            arrays["tested"], float(arrays["radius"]), np.atleast_2d(arrays["boundary"])
        ),
        training_points=arrays["points"],
        noise_variances=arrays["noise"],
        taylor_origin=arrays["origin"],
        base_outputs=arrays["base"],
        coefficients=arrays["table"],
        log_mask=arrays["logs"],
    )
    return ValidatedEmulator(emulator, float(arrays["error_scale"]), float(arrays["error_limit"]))


def _migrate_description(
    description: dict[str, Any], validated_emulator: ValidatedEmulator
) -> dict[str, Any]:
    """Return a description of version 1 with the keys that it lacks, inferred where possible."""
    provenance = description["provenance"]
    return description | {
        "known": [*description["inputs"], *description["probe"], *provenance["fixed"]],
        "accepted": [],
        "prefixes": [],
        "agnostic": False,
        "provides": [],
        "periods": {},
        "own_redshifts": "classy" in provenance["theory"],
        # An error of e standard deviations changes chi-square by about 2 e.
        "sensitivity": validated_emulator.error_scale / 2,
    }
