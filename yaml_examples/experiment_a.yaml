# Experiment A of arXiv:2211.06534 (Table IV), which resembles Simons Observatory.
theory:
  camb: {extra_args: {lens_potential_accuracy: 4}}
likelihood:
  cobaya_dali.MockCMB:
    preset: experiment_a
    fiducial:
      omch2: 0.1197
      ombh2: 0.0222
      thetastar: 0.010409
      tau: 0.06
      As: 2.196e-9
      ns: 0.9655
      nnu: 3.046
      mnu: 0.06
params:
  omch2: {prior: {min: 0.1, max: 0.14}}
  ombh2: {prior: {min: 0.02, max: 0.025}}
  thetastar: {prior: {min: 0.01, max: 0.011}}
  tau: {prior: {dist: norm, loc: 0.06, scale: 0.007}}
  As: {prior: {min: 1.5e-9, max: 3.0e-9}}
  ns: {prior: {min: 0.9, max: 1.05}}
  nnu: {prior: {min: 2, max: 4}, latex: 'N_\mathrm{eff}'}
  mnu: {prior: {min: 0, max: 1}}
  H0:
  omegam:
sampler:
  cobaya_dali.Forecast:
    # The paper's Table II. Without them, steps are chosen for you.
    steps:
      omch2: 0.003
      ombh2: 8.0e-4
      thetastar: 5.0e-5
      tau: 0.02
      As: 1.0e-10
      ns: 0.01
      nnu: 0.08
      mnu: 0.02
output: chains/experiment_a
