"""Fisher and DALI forecasts for Cobaya, with a verdict on whether to trust them."""

import importlib
from typing import TYPE_CHECKING, Any

from cobaya_dali.version import __version__

# Names load on first use, so that a run pays only for the components that it has.
_EXPORT_MODULES = {
    "Abundances": "theories.abundances",
    "BAO": "likelihoods.bao",
    "BBN": "likelihoods.bbn",
    "Background": "theories.background",
    "Chronometers": "likelihoods.chronometers",
    "Compare": "samplers.compare",
    "DALI": "likelihoods.dali",
    "DegeneracyError": "errors",
    "Emulator": "theories.emulator",
    "Forecast": "samplers.forecast",
    "ForecastError": "errors",
    "Foreground": "physics.cmb.foregrounds",
    "Gaussian": "problem.measurements",
    "GaussianData": "likelihoods.gaussian_data",
    "InputError": "errors",
    "Measurement": "problem.measurements",
    "MockBAO": "likelihoods.mock_bao",
    "MockCMB": "likelihoods.mock_cmb",
    "MockPhotometric": "likelihoods.mock_photometric",
    "MockSpectroscopic": "likelihoods.mock_spectroscopic",
    "Overlay": "samplers.overlay",
    "Poisson": "problem.varying_noise",
    "Probe": "cobaya_interface.model.probe",
    "Quasars": "likelihoods.quasars",
    "Result": "report.result",
    "Tensors": "derivatives.tensors",
    "TheoryError": "errors",
    "compare": "cobaya_interface.runs.chain_comparison",
    "forecast": "api",
    "from_fisherlens": "io.formats.tensor_io",
    "load_result": "report.loading",
    "load_tensors": "io.formats.tensor_io",
    "overlay": "report.overlay",
    "save_tensors": "io.formats.tensor_io",
    "sweep": "api",
}
__all__ = [*_EXPORT_MODULES, "__version__"]

if TYPE_CHECKING:
    from cobaya_dali.api import forecast as forecast
    from cobaya_dali.api import sweep as sweep
    from cobaya_dali.cobaya_interface.model.probe import Probe as Probe
    from cobaya_dali.cobaya_interface.runs.chain_comparison import compare as compare
    from cobaya_dali.derivatives.tensors import Tensors as Tensors
    from cobaya_dali.errors import DegeneracyError as DegeneracyError
    from cobaya_dali.errors import ForecastError as ForecastError
    from cobaya_dali.errors import InputError as InputError
    from cobaya_dali.errors import TheoryError as TheoryError
    from cobaya_dali.io.formats.tensor_io import from_fisherlens as from_fisherlens
    from cobaya_dali.io.formats.tensor_io import load_tensors as load_tensors
    from cobaya_dali.io.formats.tensor_io import save_tensors as save_tensors
    from cobaya_dali.likelihoods.bao import BAO as BAO
    from cobaya_dali.likelihoods.bbn import BBN as BBN
    from cobaya_dali.likelihoods.chronometers import Chronometers as Chronometers
    from cobaya_dali.likelihoods.dali import DALI as DALI
    from cobaya_dali.likelihoods.gaussian_data import GaussianData as GaussianData
    from cobaya_dali.likelihoods.mock_bao import MockBAO as MockBAO
    from cobaya_dali.likelihoods.mock_cmb import MockCMB as MockCMB
    from cobaya_dali.likelihoods.mock_photometric import MockPhotometric as MockPhotometric
    from cobaya_dali.likelihoods.mock_spectroscopic import MockSpectroscopic as MockSpectroscopic
    from cobaya_dali.likelihoods.quasars import Quasars as Quasars
    from cobaya_dali.physics.cmb.foregrounds import Foreground as Foreground
    from cobaya_dali.problem.measurements import Gaussian as Gaussian
    from cobaya_dali.problem.measurements import Measurement as Measurement
    from cobaya_dali.problem.varying_noise import Poisson as Poisson
    from cobaya_dali.report.loading import load_result as load_result
    from cobaya_dali.report.overlay import overlay as overlay
    from cobaya_dali.report.result import Result as Result
    from cobaya_dali.samplers.compare import Compare as Compare
    from cobaya_dali.samplers.forecast import Forecast as Forecast
    from cobaya_dali.samplers.overlay import Overlay as Overlay
    from cobaya_dali.theories.abundances import Abundances as Abundances
    from cobaya_dali.theories.background import Background as Background
    from cobaya_dali.theories.emulator import Emulator as Emulator


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
