# The theory of a finished forecast, emulated. It takes the place of the emulated theories, and
# the likelihoods run unchanged on it, with no Boltzmann code. Other components stay in `theory:`.
#
# It is valid only in its trust region, where the forecast validated it. A point outside is
# rejected, and the run stops with an error if the posterior reaches the region's boundary. It also
# stops for a product that the file lacks, a new parameter of the theory, or data too precise for
# the emulator's accuracy.

# The PREFIX.emulator.npz that cobaya_dali.Forecast wrote.
file:
# Evaluations per second.
speed: 3000
