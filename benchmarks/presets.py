"""The presets of MockCMB, against the errors that their experiments have published."""

from benchmarks.timing import print_row, time_call
from tests.reference.cmb_forecasts import PUBLISHED_CMB_FORECASTS


def benchmark_presets():
    """Compute each preset's errors, with the CAMB settings that the likelihood selects."""
    for label, published in PUBLISHED_CMB_FORECASTS.items():
        errors, seconds = time_call(published.compute_errors)
        for name, error in errors.items():
            minimum, maximum = published.ranges[name]
            print_row(
                f"{label}: {name}",
                f"{error:.3g}",
                f"{seconds:.0f} s",
                f"{minimum:.3g} to {maximum:.3g}",
                is_missed=not minimum < error < maximum,
            )
