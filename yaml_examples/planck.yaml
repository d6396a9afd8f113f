# The Planck forecast of Zack Li's "An Introduction to Fisher Forecasting"; see the tutorial.
theory:
  camb: {extra_args: {lens_potential_accuracy: 1}}
likelihood:
  cobaya_dali.MockCMB:
    preset: planck
    fiducial: {omch2: 0.12, ombh2: 0.0224, H0: 67.4}
params:
  omch2: {prior: {min: 0.1, max: 0.14}}
  ombh2: {prior: {min: 0.02, max: 0.025}}
  H0: {prior: {min: 60, max: 75}}
  As: 2.1e-9
  ns: 0.966
  tau: 0.054
sampler:
  cobaya_dali.Forecast:
output: chains/planck
