# 11 BAO measurements in flat wCDM (Figures 1 and 6 of arXiv:2211.06534).
theory:
  cobaya_dali.Background:
likelihood:
  cobaya_dali.BAO:
params:
  H0: {prior: {min: 30, max: 110}}
  omegam: {prior: {min: 0.05, max: 0.7}}
  w: {prior: {min: -4, max: 0}}
sampler:
  cobaya_dali.Forecast:
output: chains/bao_wcdm
