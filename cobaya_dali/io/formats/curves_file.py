"""The .experiment.csv format: a mock experiment's signal and noise as functions of scale."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cobaya_dali.io.csv_files import read_csv, write_csv
from cobaya_dali.numerics.arrays import Array

# The curves that a spectrum may have, in the order of the file's columns.
CURVE_KINDS = ("signal", "noise", "foregrounds", "cleaned_noise")
COLUMN_NAMES = ("part", "spectrum", "scale", *CURVE_KINDS)
# Noise curves that agree to this relative tolerance are indistinguishable in a figure.
SAME_NOISE_TOLERANCE = 0.02


@dataclass(frozen=True)
class Curves:
    """The signal and noise in one spectrum of one part of an experiment.

    Attributes
    ----------
    scale : (scale_count,) array
        Multipoles or wavenumbers.
    values : dict of (scale_count,) arrays
        The curve for each of the `CURVE_KINDS` that the spectrum has.
    """

    part: str
    spectrum: str
    scale: Array
    values: dict[str, Array]

    def has_same_noise(self, other: Curves) -> bool:
        """Return whether `other` has the same scales and, as far as a figure shows, noise."""
        return np.array_equal(self.scale, other.scale) and np.allclose(
            self.values["noise"], other.values["noise"], rtol=SAME_NOISE_TOLERANCE, atol=0
        )


def write_curves(curves: Sequence[Curves], path: Path) -> None:
    """Write one row for each scale of each spectrum. A missing kind of curve is left blank."""
    rows = []
    for curve in curves:
        columns = [curve.scale, *(curve.values.get(kind) for kind in CURVE_KINDS)]
        for index in range(len(curve.scale)):
            numbers = [
                None if column is None else float(f"{column[index]:.6g}") for column in columns
            ]
            rows.append([curve.part, curve.spectrum, *numbers])
    write_csv([COLUMN_NAMES, *rows], path)


def read_curves(path: Path) -> list[Curves]:
    """Read a file that `write_curves` wrote."""
    curves = []
    for (part, spectrum), rows in itertools.groupby(read_csv(path)[1:], key=lambda row: row[:2]):
        scale, *columns = list(zip(*rows))[2:]
        values = {
            kind: np.array(column, float) for kind, column in zip(CURVE_KINDS, columns) if column[0]
        }
        curves.append(Curves(part, spectrum, np.array(scale, float), values))
    return curves
