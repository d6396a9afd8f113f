theory:
  cobaya_dali.Background: null
likelihood:
  cobaya_dali.Chronometers: null
  cobaya_dali.BAO: null
params:
  H0:
    prior:
      min: 50
      max: 85
    latex: H_0
  omegam:
    prior:
      min: 0.1
      max: 0.7
  rdrag: 147.0
sampler:
  cobaya_dali.Forecast:
    plots: false
    cache: false
    cheap: false
    profiles:
    - omegam
output: forecast
