# The exact likelihood of mock CMB spectra (Ryan et al. 2022, Eqs. 17 and 24-26).

# {parameter: value} at which the run's own theory makes the data.
fiducial:
# A real experiment: planck_2018, so_lat, so_sat, cmb_s4, litebird or pico; so_lat_goal or
# so_sat_goal; or planck_so, planck_so_goal, planck_s4, litebird_so or litebird_s4. It fills in
# options that are left empty, and marginalises its foregrounds. experiment_a, experiment_b and
# planck are single channels without any.
preset:
# A satellite to combine with this experiment, at lower multipoles and on the rest of the sky. It
# takes these same options, such as {preset: planck_2018, tau_error: 0.002}. Those of a preset's
# satellite stay unless they are named.
satellite:

# The observed fraction of the sky, in (0, 1].
fsky:
# A smaller fraction for B modes, which need a cleaner sky. If you give `fsky`, a preset's is
# dropped.
bb_fsky:
# Inclusive multipoles of each spectrum used, such as {tt: [30, 3000], pp: [2, 3000]}.
# The keys are tt, te, ee, bb and pp (the lensing potential).
ell_ranges:
# White noise in temperature; 0 is the cosmic-variance limit. A list gives channels, which
# without frequencies_ghz are combined by inverse variance.
noise_uk_arcmin:
# Full width at half maximum: one for all channels, or one for each.
beam_arcmin:
# Multiplies the map noise of every channel, in temperature and polarisation; not a satellite's.
noise_scale: 1
# The error of a Gaussian measurement of tau, in place of EE below l = 30; false for none. It
# replaces a satellite's, and must be given to use a preset's together with a prior that measures
# tau.
tau_error:

# One for each channel. With it, all auto- and cross-frequency spectra are used, and calibration_1,
# beam_error_1 and so on may be in `params`.
frequencies_ghz:
# Text to put before the names of those parameters, to tell two instruments apart.
channel_prefix:
# Any of dust, synchrotron, dust_decorrelation, synchrotron_decorrelation, tsz, ksz, cib and radio,
# or your own module.Class.
foregrounds:
# Multiplies the power of dust and synchrotron on this patch: a number, {dust: 2, synchrotron: 1}, or
# fsky for what Planck found on that much of the sky. Presets use fsky, and otherwise it is 1.
galaxy_scale:
# The directory that contains a custom foreground's module; the working directory by default.
python_path:
# Integers, or a file of them. A band is the flat average of C_l from an edge plus one to the next.
# For the lensing potential it is that of the convergence.
bin_edges:
# A name for the patch. Two experiments may not use the same multipoles on the same patch.
sky:

# By default, sqrt(2) times the temperature's. A preset keeps its own ratio in each channel.
polarisation_noise_uk_arcmin:
# 1/f noise, N_l (1 + (l / ell)^slope): {t: {ell: 1000, slope: -3.5}, p: {ell: 700, slope: -1.4}}
knees:
# N_l [uK^2] from tables, in place of the formulae: {tt: {file: PATH, column: 2}, ee: ..., bb: ...}
# `column` is a column name, or a number that counts the multipole as 1. Add `ell_factor: true` for
# l(l+1) N_l / 2 pi. Rows that hold 0 or inf measure nothing. bb defaults to ee.
noise_files:

# minimum_variance, the default of real experiments, has the estimators' covariances and iterates
# those with B modes. iterative, the default otherwise, delenses all. Or quadratic, 0 for none, or
# {file: PATH, column: 2, convention: potential | deflection | convergence, ell_factor: false}
lensing_noise:
# For computed noise: {estimators: [tt, te, ee, eb, tb], t: [2, 3000], p: [2, 5000]}.
# By default all that have noise, from l = 2 (or a file's first row) to the end of the tt and ee ranges.
reconstruction:

# false uses unlensed spectra.
lensed: true
# true delenses all the spectra with the experiment's own lensing map.
delensed:
# true adds the covariance that lensing induces among the spectra and with the potential.
lensing_covariance:
# Without `delensed`, the fraction of the lensing B modes that is left. It may be in `params`
# instead.
bb_lensing_residual: 1
# Evaluations per second.
speed: 5000
