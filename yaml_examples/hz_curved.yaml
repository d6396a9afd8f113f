# 31 measurements of H(z) in non-flat LCDM (Eq. 15 of arXiv:2211.06534).
theory:
  cobaya_dali.Background:
likelihood:
  cobaya_dali.Chronometers:
params:
  H0: {prior: {min: 50, max: 110}}
  omegam: {prior: {min: 0.01, max: 1}}
  omegal: {prior: {min: 0, max: 2}, drop: true}
  omk: "lambda omegam, omegal: 1 - omegam - omegal"
sampler:
  cobaya_dali.Forecast:
output: chains/hz_curved
