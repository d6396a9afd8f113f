# A limit on r from Simons Observatory's small telescopes, with dust and synchrotron fitted too.
theory:
  camb: {extra_args: {lens_potential_accuracy: 4}}
likelihood:
  cobaya_dali.MockCMB:
    preset: so_sat
    # The foreground parameters are at their defaults in the mock.
    fiducial: {r: 0}
params:
  r: {prior: [0, 0.1]}
  A_dust_BB: {prior: [0, 100]}
  alpha_dust: {prior: [-1, 1]}
  beta_dust: {prior: [1, 2]}
  A_sync_BB: {prior: [0, 10]}
  alpha_sync: {prior: [-3, 1]}
  beta_sync: {prior: [-4, -2]}
  rho_dust_sync: {prior: [-1, 1]}
  nt: 0
  omch2: 0.12
  ombh2: 0.0224
  H0: 67.4
  As: 2.1e-9
  ns: 0.966
  tau: 0.054
sampler:
  cobaya_dali.Forecast:
output: chains/so_sat
