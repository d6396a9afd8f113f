# The true posterior in about a hundred theory calls, and a verdict on the Fisher forecast.

# The expansion point, {parameter: value}. By default the mocks' fiducial, else the best fit.
fiducial:
# Finite-difference steps, {parameter: step}. Those left out follow the theory's numerical noise.
steps:
# DALI up to second derivatives (doublet) or third (triplet).
order: doublet
# Test Fisher and DALI against exact evaluations. false alone gives the quick run: tensors only.
check: true

# Compute the exact posterior: true unless `check` is false. false stops after at most 16
# evaluations.
exact:
# The posterior has converged when means are known to this many sigma, and widths to this fraction.
tolerance: 0.03
# The call budget: a hard limit on theory calls, cached ones included. By default, 800 beyond the
# derivatives.
max_calls:
# Sample the theory directly, with no emulator. By default true if a call takes under 1 ms, or less
# time than the likelihoods.
cheap:
# Whether to emulate each component, {name: true or false}. Others are assigned by their timing.
emulate:

# The pair whose det(covariance)^(-1/2) is reported; false for none. By default [w, wa], if sampled.
figure_of_merit:
# Sampled or derived parameters to profile. Each takes about 15 further theory calls.
profiles:

# What the mock data hold and the fit leaves out, as changes to the params, likelihood or theory
# blocks: {params: {mnu: 0.12}}. The result says how far that moves each parameter.
unmodelled:

# Several forecasts from shared calls, each with some of the likelihoods: {label: [likelihoods]}.
# In place of the list, {likelihood: {option: value}} changes options too.
configurations:
# Models to run with each configuration, and to compare with the first: {label: changes to params}.
models:
# A grid over likelihood options: {likelihood: {option: [values]}}.
# `enabled: [true, false]` runs with and without a likelihood.
sweep:

# A directory for theory evaluations, which jobs can share; false for none.
# By default, theory_cache beside the output prefix.
cache:
# The random seed. Runs are reproducible; change it to see the Monte Carlo error.
seed: 0
# true, false, or the parameters to draw. true draws up to 8, the theory's first.
plots: true

# Tells GetDist that the rows are independent.
sampler_type: uncorrelated
