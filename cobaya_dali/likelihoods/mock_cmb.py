"""A mock CMB experiment."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from cobaya.model import Model
from cobaya.tools import get_cache_path

from cobaya_dali.cobaya_interface.model.camb_accuracy import raise_camb_accuracy
from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.cobaya_interface.model.preset_probe import PresetProbe, build_nuisance_entries
from cobaya_dali.cobaya_interface.model.probe import Probe
from cobaya_dali.errors import InputError
from cobaya_dali.likelihoods.cmb.description import describe_patch
from cobaya_dali.likelihoods.cmb.optical_depth import find_tau_constraints
from cobaya_dali.likelihoods.cmb.patch import Patch
from cobaya_dali.likelihoods.cmb.presets import (
    NESTED_OPTIONS,
    get_cmb_preset,
    get_nuisance_priors,
    has_reionization_multipoles,
    resolve_patch_options,
)
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.cmb.spectra import UNLENSED_PREFIX
from cobaya_dali.problem.measurements import Gaussian, IndependentMeasurements, Measurement
from cobaya_dali.report.figures.experiment import ExperimentPart

# The names of the optical depth in CAMB and in CLASS.
OPTICAL_DEPTH_NAMES = ("tau", "tau_reio")
# The names of the reionization redshift, which either code accepts instead.
REIONIZATION_REDSHIFT_NAMES = ("zrei", "z_reio")


class MockCMB(PresetProbe):
    """The exact likelihood of mock TT, TE, EE, BB and lensing spectra, in one channel or many."""

    @classmethod
    def build_preset_defaults(cls, user_options: dict[str, Any]) -> dict[str, Any]:
        params: dict[str, Any] = {}
        for patch_options in resolve_patch_options(user_options):
            patch = Patch(patch_options)
            priors = get_nuisance_priors(patch.ell_ranges)
            fiducial = user_options["fiducial"]
            params |= build_nuisance_entries(priors, patch.nuisance_defaults, fiducial)
        preset = get_cmb_preset(user_options["preset"])
        defaults = {name: value for name, value in preset.items() if name in NESTED_OPTIONS}
        if params:
            defaults["params"] = params
        return defaults

    @convert_to_logged_error
    def initialize(self) -> None:
        self._patches = [
            Patch(patch_options) for patch_options in resolve_patch_options(self.collect_options())
        ]
        self.nuisance_defaults = {}
        for patch in self._patches:
            self.nuisance_defaults |= patch.nuisance_defaults
        self._required_spectra = self.get_requirements()
        self._tau_errors = [patch.tau_error for patch in self._patches if patch.tau_error]

    @convert_to_logged_error
    def initialize_with_provider(self, provider: Any) -> None:
        super().initialize_with_provider(provider)
        if "pp" in self._required_spectra.get("Cl", {}):
            # This is CAMB's own default, which Cobaya lowers to 1 if the potential is requested.
            lmax = max(max(request.values()) for request in self._required_spectra.values())
            raise_camb_accuracy(provider.model, lens_potential_accuracy=max(4, (lmax - 1500) / 500))
        input_names = provider.model.input_params
        self._tau_name = next((name for name in OPTICAL_DEPTH_NAMES if name in input_names), None)
        redshift_names = set(REIONIZATION_REDSHIFT_NAMES).intersection(input_names)
        if self._tau_errors and redshift_names:
            raise InputError(
                f"tau_error measures the optical depth, so put that in `params` in place of "
                f"{min(redshift_names)}, or set tau_error: false."
            )
        # The conflict is detected now, because scanning the priors moves the model's current point.
        # It is raised later, because a sweep's input has likelihoods that are never combined.
        self._tau_conflict = self._describe_tau_conflict(provider.model)

    def require_independent(self, other: Probe) -> None:
        if not isinstance(other, MockCMB):
            return
        names = f"{self.get_name()} and {other.get_name()}"
        for patch, other_patch in itertools.product(self._patches, other._patches):
            overlap = patch.describe_overlap(other_patch)
            if overlap:
                raise InputError(
                    f"{names} both count {overlap} on the same sky. Cut one's ell_ranges, or give "
                    "each its own fsky and `sky`. The presets planck_so and planck_s4 do that."
                )
            if patch.channels and other_patch.channels:
                ambiguous_names = patch.channels.find_ambiguous_parameters(other_patch.channels)
                shared_names = ambiguous_names & set(self.input_params)
                if shared_names:
                    raise InputError(
                        f"{names} would share {min(shared_names)}, though their channels differ. "
                        "Give one a channel_prefix, and put that before the names of its "
                        "parameters."
                    )

    def require_distinct(self, likelihoods: Mapping[str, Any]) -> None:
        """Raise an InputError if a preset's default `tau_error` duplicates another constraint."""
        if self._tau_conflict:
            raise InputError(self._tau_conflict)

    def _describe_tau_conflict(self, model: Model) -> str:
        """Return the error message if a preset's `tau_error` duplicates a constraint, or ""."""
        patches = [
            patch
            for patch in self._patches
            if patch.tau_error and patch.options["is_tau_error_from_preset"]
        ]
        if not patches or self._tau_name is None:
            return ""
        constraints = list(find_tau_constraints(model, self._tau_name))
        for name, other in model.likelihood.items():
            if isinstance(other, MockCMB) and other is not self and other._has_low_ell_ee():
                constraints.append(f"the likelihood {name}")
        if not constraints:
            return ""
        tau_error = patches[0].tau_error
        preset_name = patches[0].options["preset"]
        return (
            f"{self.get_name()}: the preset {preset_name} measures {self._tau_name} to "
            f"{tau_error:g}, and {constraints[0]} would count that twice. Set `tau_error: false` "
            f"to drop the preset's measurement, or `tau_error: {tau_error:g}` to keep both if "
            "they are independent."
        )

    def _has_low_ell_ee(self) -> bool:
        return any(has_reionization_multipoles(patch.ell_ranges) for patch in self._patches)

    def get_requirements(self) -> dict[str, Any]:
        requirements: dict[str, dict[str, int]] = {}
        for patch in self._patches:
            for name, lmax in patch.get_required_lmax().items():
                product = "unlensed_Cl" if name.startswith(UNLENSED_PREFIX) else "Cl"
                request = requirements.setdefault(product, {})
                # TT is always requested: CLASS computes no potential without a spectrum to lens.
                for spectrum in ("tt", name.removeprefix(UNLENSED_PREFIX)):
                    request[spectrum] = max(lmax, request.get(spectrum, 0))
        return requirements

    def count_observables(self) -> int:
        return sum(patch.observable_count for patch in self._patches)

    def observables(self, **params: float) -> Array:
        """Return the observables of each patch, followed by tau for each `tau_error`.

        CMB spectra are C_l in uK^2, and that of the lensing potential is dimensionless.
        """
        spectra = self._read_theory_spectra()
        blocks = []
        for patch in self._patches:
            blocks += patch.compute_observables(spectra, params)
        if self._tau_errors:
            # A theory without the optical depth as an input keeps it fixed, so any constant works.
            tau = self.provider.get_param(self._tau_name) if self._tau_name else 0.0
            blocks.append(np.full(len(self._tau_errors), tau))
        return np.concatenate(blocks)

    def _read_theory_spectra(self) -> dict[str, Array]:
        """Return the provider's spectra, with `UNLENSED_PREFIX` on the unlensed ones."""
        spectra = dict(self.provider.get_Cl()) if "Cl" in self._required_spectra else {}
        if "unlensed_Cl" in self._required_spectra:
            for name, spectrum in self.provider.get_unlensed_Cl().items():
                spectra[UNLENSED_PREFIX + name] = spectrum
        return spectra

    def _get_cache_directory(self) -> Path:
        return self.cache_directory or Path(get_cache_path()) / "cobaya_dali"

    def get_lensing_patch(self) -> Patch:
        """Return the patch whose lensing map a galaxy survey is cross-correlated with."""
        for patch in self._patches:
            if "pp" in patch.ell_ranges:
                return patch
        raise InputError(f"cmb: {self.get_name()} has no lensing map. Add pp to its ell_ranges.")

    def compute_lensing_noise(self) -> Array:
        """Return the lensing patch's N_L of the potential, from L = 0.

        The provider's current point must be the fiducial.
        """
        patch = self.get_lensing_patch()
        fiducial = self.resolve_fiducial_values()
        mock = np.concatenate(patch.compute_observables(self._read_theory_spectra(), fiducial))
        return patch.compute_noise(mock, fiducial, self._get_cache_directory())["pp"]

    def measurement(self, mock: Array | None) -> Measurement:
        assert mock is not None
        split_indices = np.cumsum([patch.observable_count for patch in self._patches])
        *patch_mocks, tau = np.split(mock, split_indices)
        fiducial = self.resolve_fiducial_values()
        measurements = [
            patch.build_measurement(patch_mock, fiducial, self._get_cache_directory())
            for patch, patch_mock in zip(self._patches, patch_mocks)
        ]
        if self._tau_errors:
            measurements.append(Gaussian(tau, self._tau_errors))
        return measurements[0] if len(measurements) == 1 else IndependentMeasurements(measurements)

    def describe_experiment(self, measurement: Measurement) -> list[ExperimentPart]:
        measurements = (
            measurement.parts if isinstance(measurement, IndependentMeasurements) else [measurement]
        )
        likelihood_name = self.format_title()
        fiducial = self.resolve_fiducial_values()
        return [
            describe_patch(likelihood_name, patch, patch_measurement, fiducial)
            for patch, patch_measurement in zip(self._patches, measurements)
        ]
