"""User-supplied data and noise, from files or arrays, which may be masked or complex."""

import os
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.probe import require_observable_count
from cobaya_dali.errors import InputError
from cobaya_dali.io.tables.columns import require_standard_deviations
from cobaya_dali.io.tables.lines import NUMBER_PATTERN
from cobaya_dali.io.tables.table import LAYOUT_SAMPLE_BYTES, read_numeric_table, read_table
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.measurements import Gaussian


class Observations:
    """A Gaussian over real numbers, and the conversion of predictions to those numbers.

    An entry that is masked in any input is omitted. A complex entry becomes two, its real and
    imaginary parts, each with that entry's noise. The first prediction can extend the mask or
    make a mock complex, which rebuilds `gaussian`.
    """

    def __init__(self, data: Any, errors: Any, covariance: Any) -> None:
        self._data = _parse_vector(data, "data")
        self._errors = _parse_vector(errors, "errors")
        self._covariance = covariance
        self._first_prediction_mask: Any = None
        # True once a prediction has shown that real vectors need no conversion.
        self._is_passthrough = False
        self._is_complex = np.iscomplexobj(self._data)
        # Building it now validates the noise before any theory call.
        self._build_gaussian(np.zeros(1, dtype=bool))

    @property
    def _component_count(self) -> int:
        """The number of real values for each entry."""
        return 2 if self._is_complex else 1

    def _build_gaussian(self, prediction_mask: Array) -> None:
        """Set `gaussian`, without the entries that the inputs or `prediction_mask` mask."""
        errors = self._errors
        covariance = self._covariance
        if covariance is not None:
            covariance = _parse_array_or_path(covariance, "covariance")
        if np.iscomplexobj(errors) or np.iscomplexobj(covariance):
            raise InputError("Noise cannot be complex: give that of the real and imaginary parts.")
        vectors = {"data": self._data, "errors": errors}
        if covariance is not None:
            vectors["covariance"] = covariance.diagonal() if covariance.ndim == 2 else covariance
        vectors = {option: vector for option, vector in vectors.items() if vector is not None}
        self._entry_count = _find_common_length(vectors)
        mask = prediction_mask
        for vector in vectors.values():
            mask = mask | np.ma.getmaskarray(vector).reshape(len(vector), -1).any(axis=1)
        self._is_used = ~mask

        if errors is not None:
            if len(errors) != 1:
                errors = errors[self._is_used].repeat(self._component_count)
            errors = np.asarray(errors)
        if covariance is not None and (mask.any() or self._is_complex):
            covariance = self._convert_covariance(covariance, self._is_used)
        # Zeros are a placeholder for a mock.
        data = np.zeros(len(mask)) if self._data is None else np.asarray(self._data)
        self.gaussian = Gaussian(self._convert_vector(data), errors, covariance, overwrite=True)

    def _convert_vector(self, values: Array) -> Array:
        """Drop the masked entries, and interleave real and imaginary parts if they are complex."""
        if not self._is_used.all():
            values = values[self._is_used]
        return np.ascontiguousarray(values, complex).view(float) if self._is_complex else values

    def _convert_covariance(self, covariance: Array, is_used: Array) -> Array:
        """Return the covariance of the vector that `_convert_vector` returns."""
        return np.kron(covariance[np.ix_(is_used, is_used)], np.eye(self._component_count))

    def convert_prediction(self, prediction: Any) -> Array:
        """Return the real numbers to compare with the data: one or two for each unmasked entry."""
        if self._is_passthrough and type(prediction) is np.ndarray and prediction.dtype == float:
            expected_count = self._entry_count or prediction.size
            require_observable_count("function", prediction.size, expected_count)
            return prediction
        values = np.atleast_1d(prediction)
        mask = np.ma.getmask(prediction)
        if self._entry_count is not None:
            require_observable_count("function", len(values), self._entry_count)
        is_first_prediction = self._first_prediction_mask is None
        if is_first_prediction:
            self._first_prediction_mask = mask
            is_complex_mock = self._data is None and values.dtype.kind == "c"
            if is_complex_mock or mask.any():
                self._is_complex |= is_complex_mock
                self._build_gaussian(np.ma.getmaskarray(values))
        if (self._first_prediction_mask & ~mask).any():
            raise InputError("function masks other entries at other points; keep its mask fixed.")
        if mask is not np.ma.nomask:
            values = np.where(mask, np.nan, np.ma.getdata(values))
        if values.dtype.kind == "c" and not self._is_complex:
            if is_first_prediction and values.imag.any():
                raise InputError("function returns complex numbers, but the data are real.")
            # In Python, a fractional power of a negative number is complex instead of NaN.
            values = np.where(values.imag == 0, values.real, np.nan)
        self._is_passthrough = (
            values.ndim == 1 and bool(self._is_used.all()) and not self._is_complex
        )
        return self._convert_vector(values)

    def convert_noise(self, noise: Any, option: str, entry_count: int) -> Array:
        """Convert a noise function's result for a prediction of `entry_count` entries.

        Return variances if `option` is "errors", and a flattened matrix if it is "covariance".
        """
        noise = np.asarray(noise)
        is_used = np.broadcast_to(self._is_used, entry_count)
        shapes = [(), (entry_count,)] if option == "errors" else [(entry_count, entry_count)]
        if noise.shape not in shapes or noise.dtype.kind == "c":
            raise InputError(
                f"{option} must return real numbers of shape {shapes[-1]}, not {noise.shape}."
            )
        if option == "covariance":
            return self._convert_covariance(noise, is_used).ravel()
        # The sign is kept, so that a negative error gives an invalid variance.
        variances = np.broadcast_to(noise * np.abs(noise), entry_count)
        return variances[is_used].repeat(self._component_count)


def _find_common_length(vectors: dict[str, Any]) -> int | None:
    """Return the length of all `vectors`, ignoring a scalar error; None if there is no other."""
    lengths = {
        option: len(vector)
        for option, vector in vectors.items()
        if len(vector) > 1 or option != "errors"
    }
    if len(set(lengths.values())) > 1:
        descriptions = [f"{option} has {length} entries" for option, length in lengths.items()]
        raise InputError(f"{', but '.join(descriptions)}. They must match.")
    return max(lengths.values(), default=None)


def _parse_array_or_path(value: Any, option: str) -> np.ma.MaskedArray:
    """Parse the `value` of `option`: numbers, or the path of a table."""
    is_path_string = isinstance(value, str) and not NUMBER_PATTERN.fullmatch(value)
    if not (is_path_string or isinstance(value, os.PathLike)):
        return options.parse_masked_array(value, option)
    path = os.fspath(value)
    if option == "errors":
        require_standard_deviations(read_table(path, LAYOUT_SAMPLE_BYTES))
    return np.ma.asarray(read_numeric_table(path))


def _parse_vector(value: Any, option: str) -> Any:
    """Return the `value` of `option` as a one-dimensional masked array, or None if it is None."""
    if value is None:
        return None
    array = _parse_array_or_path(value, option)
    if array.size != max(array.shape):
        raise InputError(f"{option} must be a vector, but has shape {array.shape}.")
    return array.ravel()
