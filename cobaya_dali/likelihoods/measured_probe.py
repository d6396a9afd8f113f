"""The base class of likelihoods on tabulated measurements."""

from cobaya_dali.cobaya_interface.model.probe import Probe
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.measurements import Gaussian, Measurement


class MeasuredProbe(Probe):
    """Gaussian data at redshifts. A `fiducial` keeps the table's errors but mocks its values."""

    data_file: str | None
    _redshifts: Array
    _gaussian: Gaussian

    def measurement(self, mock: Array | None) -> Measurement:
        return self._gaussian if mock is None else self._gaussian.with_data(mock)
