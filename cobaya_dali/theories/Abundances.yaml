# Primordial abundances.
#
# Parameters: eta10 (1e10 baryons per photon), nnu (neutrino species: 3, not N_eff = 3.044),
# tau_n (the neutron lifetime [s]).
# Derived: Y_p (helium's nucleon fraction) and DH (D/H).

# fit (Ryan et al. 2022, Eqs. 29-30), or primat (a full network; pip install primat).
network: fit
# Passed to primat, such as {network: small_parthenope}.
primat_options:
# Evaluations per second, of the fit.
speed: 100000
