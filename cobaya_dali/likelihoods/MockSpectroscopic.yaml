# Mock galaxy power spectra P(k, mu), with the Alcock-Paczynski effect and redshift-space distortions.

# {parameter: value} at which the run's own theory makes the data.
fiducial:
# euclid_pessimistic, euclid_optimistic or desi. It fills in options that are left empty, and
# marginalises each bin's bias and shot noise.
preset:
# The observed fraction of the sky, in (0, 1].
fsky:
# A table, or a list of its rows: z_min, z_max, dN/dz per deg^2, and the bias. Bins may not overlap.
bins:
# The smallest wavenumber in h/Mpc, with the fiducial's h: one for all bins, or one for each. 0.001
# by default.
k_min:
# The largest wavenumber, in the same form; 0.2 by default.
k_max:
# The error of a redshift, over 1 + z; 0.001 by default.
redshift_error:
# Priors for each bin's bias and further shot noise in Mpc^3, which are then sampled:
# {b: [0.1, 10], P_shot: 1000}. A number is a Gaussian's width, and false fixes them.
nuisance:
# Text before the names b_1, P_shot_1 and so on. It is spec_ by default, or euclid_ or desi_.
prefix:
# The survey's name, such as desi. BAO likelihoods of that name are refused in the same input.
galaxies:
# A name for the patch. Two surveys of the same redshifts on the same patch are refused.
sky:
# Evaluations per second.
speed: 1000
