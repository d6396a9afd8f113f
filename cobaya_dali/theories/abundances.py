"""A Cobaya theory for the primordial abundances."""

from typing import Any

from cobaya.theory import Theory

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.errors import InputError
from cobaya_dali.physics.nucleosynthesis import compute_fitted_abundances
from cobaya_dali.version import __version__

# Tight enough for second derivatives: D/H then scatters by 3e-8.
PRIMAT_DEFAULTS = {"numerical_precision": 1e-9, "show_progress": False}
# Evaluations per second, for Cobaya's `speed` option.
PRIMAT_SPEED = 14


class Abundances(Theory):
    """Computes Y_p and D/H from eta10, the number of neutrino species and the neutron lifetime."""

    # Here nnu is the number of neutrino species, and not N_eff.
    _labels = {"nnu": r"N_\nu"}

    network: str
    primat_options: dict[str, Any] | None

    @convert_to_logged_error
    def initialize(self) -> None:
        self._version = __version__
        if options.parse_choice(self.network, ("fit", "primat"), "network") == "primat":
            self._load_primat()

    def _load_primat(self) -> None:
        try:
            import primat.backend
            import primat.config
        except ImportError as error:
            raise InputError(
                "network: primat is not installed. Run `pip install primat`."
            ) from error
        self._primat_settings = PRIMAT_DEFAULTS | options.parse_mapping(
            options.default_to_empty(self.primat_options), None, "primat_options"
        )
        try:
            config = primat.config.PRIMATConfig(self._primat_settings)
            self._eta10_per_ombh2 = 1e10 * config.Omegabh2_to_eta0b
        except (TypeError, ValueError) as error:
            raise InputError(f"primat_options: {error}") from error
        self._version = primat.__version__
        self.speed = PRIMAT_SPEED

    @convert_to_logged_error
    def initialize_with_provider(self, provider: Any) -> None:
        super().initialize_with_provider(provider)
        if any(
            type(theory).__module__.startswith("cobaya.theories") and "nnu" in theory.input_params
            for theory in provider.model.theory.values()
        ):
            raise InputError(
                "Abundances takes nnu as the number of species (3), but the Boltzmann code takes "
                "it as N_eff (3.044). Remove Abundances: BBN can use CAMB's own."
            )

    def get_version(self) -> str:
        return self._version

    def get_requirements(self) -> list[str]:
        return ["eta10", "nnu", "tau_n"]

    def get_can_provide_params(self) -> list[str]:
        return ["Y_p", "DH"]

    def calculate(self, state: dict[str, Any], want_derived: bool = True, **params: float) -> bool:
        if min(params.values()) <= 0:
            return False
        compute = compute_fitted_abundances if self.network == "fit" else self._run_primat
        state["derived"] = dict(zip(("Y_p", "DH"), compute(**params)))
        return True

    def _run_primat(self, eta10: float, nnu: float, tau_n: float) -> tuple[float, float]:
        """Return (Y_p, D/H) from PRIMAT's reaction network. `tau_n` is in seconds."""
        from primat.backend import run_bbn

        point = {"Omegabh2": eta10 / self._eta10_per_ombh2, "DeltaNeff": nnu - 3, "tau_n": tau_n}
        result = run_bbn(self._primat_settings | point)
        return result["YPBBN"], result["DoH"]
