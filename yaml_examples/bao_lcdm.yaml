# 11 BAO measurements in flat LCDM (Figure 4 and Table V of arXiv:2211.06534).
theory:
  cobaya_dali.Background:
likelihood:
  cobaya_dali.BAO:
params:
  H0: {prior: {min: 50, max: 85}}
  omegam: {prior: {min: 0.1, max: 0.7}}
sampler:
  cobaya_dali.Forecast:
output: chains/bao_lcdm
