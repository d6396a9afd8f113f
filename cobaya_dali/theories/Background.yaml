# The expansion history of matter, curvature and dark energy, without radiation
# (Ryan et al. 2022, Eqs. 14-16). A model with no big bang has zero likelihood.
#
# Parameters: H0 [km/s/Mpc], omegam; optionally omk (0), w (-1), wa (0), ombh2.
# Derived: rdrag [Mpc], omegal. Sample rdrag itself to leave the sound horizon free.

# The baryon density in the fitting formula for rdrag (Aubourg et al. 2015, Eq. 16), unless it is
# in `params`.
ombh2: 0.02225
# Evaluations per second.
speed: 30000
