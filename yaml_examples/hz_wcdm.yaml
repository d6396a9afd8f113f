# 31 measurements of H(z) in flat wCDM (Figure 5 of arXiv:2211.06534).
theory:
  cobaya_dali.Background:
likelihood:
  cobaya_dali.Chronometers:
params:
  H0: {prior: {min: 30, max: 110}}
  omegam: {prior: {min: 0.05, max: 0.7}}
  w: {prior: {min: -4, max: 0}}
sampler:
  cobaya_dali.Forecast:
output: chains/hz_wcdm
