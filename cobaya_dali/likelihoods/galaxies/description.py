"""The description of a photometric survey for the report page and the experiment figure."""

from typing import Any

import numpy as np

from cobaya_dali.io.formats.curves_file import Curves
from cobaya_dali.likelihoods.galaxies.photometric_survey import PhotometricSurvey
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.galaxies.angular_likelihood import AngularSpectra, unpack_spectra
from cobaya_dali.report.figures.experiment import ExperimentPart

# The options that the report lists unchanged.
REPORTED_OPTIONS = ("ell_min", "shape_noise", "super_sample", "spectra")


def describe_photometric_survey(
    title: str,
    survey: PhotometricSurvey,
    measurement: AngularSpectra,
    ell: Array,
    field_mask: Array,
) -> ExperimentPart:
    """Return the survey's resolved options, and the auto-spectrum and noise of each bin.

    `field_mask`, (l, n), selects the multipoles in `ell`, (l,), at which each field is used.
    """
    field_count = measurement.noise.shape[1]
    auto_spectra = np.diagonal(unpack_spectra(measurement.data, field_count), axis1=1, axis2=2)
    settings: dict[str, Any] = {"fsky": survey.fsky}
    settings |= {name: survey.options[name] for name in REPORTED_OPTIONS}
    curves = []
    # Skip the CMB lensing field, which precedes the survey's fields if it is present.
    field_index = field_count - len(survey.noise)
    for option, sample, spectrum_kind in (
        ("sources", survey.sources, "shear"),
        ("lenses", survey.lenses, "clustering"),
    ):
        if not sample:
            continue
        settings[f"{option}: mean redshift"] = sample.distributions.means.tolist()
        settings[f"{option}: density"] = sample.densities.tolist()
        settings[f"{option}: ell_max"] = sample.ell_max.tolist()
        for bin_number in range(1, len(sample) + 1):
            is_used = field_mask[:, field_index]
            values = {
                "signal": auto_spectra[is_used, field_index],
                "noise": measurement.noise[is_used, field_index],
            }
            curves.append(Curves(f"{title}, bin {bin_number}", spectrum_kind, ell[is_used], values))
            field_index += 1
    return ExperimentPart(title, settings, curves)
