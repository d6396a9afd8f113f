theory:
  cobaya_dali.Background: null
likelihood:
  cobaya_dali.Chronometers: null
params:
  H0:
    prior:
      min: 50
      max: 85
  omegam:
    prior:
      min: 0.1
      max: 0.7
sampler:
  cobaya_dali.Forecast:
    exact: true
    plots: false
output: hz_lcdm
