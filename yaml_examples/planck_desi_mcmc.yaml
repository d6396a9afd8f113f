# Cobaya's mcmc on the real likelihoods, with the emulator in place of CAMB.
# Run planck_desi.yaml first; its likelihood and params blocks are unchanged here.
theory:
  cobaya_dali.Emulator: {file: chains/planck_desi.emulator.npz}
likelihood:
  planck_2018_highl_plik.TTTEEE_lite_native:
  planck_2018_lensing.native:
  bao.desi_dr2:
params:
  ombh2: {prior: [0.005, 0.1], ref: 0.0223, proposal: 1.0e-4}
  omch2: {prior: [0.001, 0.99], ref: 0.119, proposal: 5.0e-4}
  theta: {prior: [0.5, 10], ref: 1.041, proposal: 2.0e-4, drop: true, latex: '100\theta_\mathrm{MC}'}
  cosmomc_theta: {value: "lambda theta: theta / 100", derived: false}
  # This prior replaces the low-multipole likelihoods.
  tau: {prior: {dist: norm, loc: 0.0544, scale: 0.0073}}
  logA: {prior: [1.61, 3.91], ref: 3.04, proposal: 0.005, drop: true}
  As: {value: "lambda logA: 1e-10 * np.exp(logA)", derived: false}
  ns: {prior: [0.8, 1.2], ref: 0.966, proposal: 0.002}
  w: {prior: [-3, 1], ref: -1, proposal: 0.03}
  wa: {prior: [-3, 2], ref: 0, proposal: 0.1}
  mnu: 0.06
  nnu: 3.044
  H0:
  omegam:
sampler:
  mcmc: {covmat: chains/planck_desi.covmat}
output: chains/planck_desi_mcmc
