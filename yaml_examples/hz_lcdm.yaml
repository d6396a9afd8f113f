# 31 measurements of H(z) in flat LCDM (Figure 3 of arXiv:2211.06534).
theory:
  cobaya_dali.Background:
likelihood:
  cobaya_dali.Chronometers:
params:
  H0: {prior: {min: 50, max: 85}}
  omegam: {prior: {min: 0.1, max: 0.7}}
sampler:
  cobaya_dali.Forecast:
output: chains/hz_lcdm
