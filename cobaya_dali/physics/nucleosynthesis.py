"""Primordial abundances from Big Bang nucleosynthesis."""

# The mass of a helium-4 atom over that of a hydrogen atom.
HELIUM_TO_HYDROGEN_MASS_RATIO = 3.9715


def compute_fitted_abundances(eta10: float, nnu: float, tau_n: float) -> tuple[float, float]:
    """Return Y_p = 4 n_He / n_b and D/H, from the fits of Ryan et al. (2022), Eqs. 29-30.

    Parameters
    ----------
    eta10
        The baryon-to-photon ratio, times 10^10.
    nnu
        The number of neutrino species, which is 3 in the standard model.
    tau_n
        The neutron lifetime in seconds.
    """
    eta_ratio = eta10 / 6.123
    species_ratio = nnu / 3
    lifetime_ratio = tau_n / 879.4
    helium = 0.24695 * eta_ratio**0.039 * species_ratio**0.163 * lifetime_ratio**0.729
    deuterium = 2.493e-5 * eta_ratio**-1.634 * species_ratio**0.405 * lifetime_ratio**0.418
    return helium, deuterium


def compute_helium_mass_fraction(nucleon_fraction: float) -> float:
    """Convert Y_p = 4 n_He / n_b to the mass fraction YHe, which binding energy lowers by 0.5%."""
    helium_mass = HELIUM_TO_HYDROGEN_MASS_RATIO * nucleon_fraction / 4
    return helium_mass / (helium_mass + 1 - nucleon_fraction)
