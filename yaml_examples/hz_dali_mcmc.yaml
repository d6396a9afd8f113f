# Cobaya's mcmc on saved tensors, with no theory code. Run hz_lcdm.yaml first.
likelihood:
  cobaya_dali.DALI:
    tensors: chains/hz_lcdm.tensors.npz
params:
  H0: {prior: {min: 50, max: 85}, ref: {dist: norm, loc: 68, scale: 1}, latex: H_0}
  omegam: {prior: {min: 0.1, max: 0.7}, ref: {dist: norm, loc: 0.32, scale: 0.02}}
sampler:
  mcmc:
    covmat: chains/hz_lcdm.covmat
    Rminus1_stop: 0.002
output: chains/hz_dali_mcmc
