theory:
  cobaya_dali.Background:
    ombh2: 0.02225
    speed: 30000
    stop_at_error: false
    version: 0.1.0
    input_params:
    - H0
    - omegam
    output_params: []
likelihood:
  cobaya_dali.Chronometers:
    data_file: null
    fiducial: null
    speed: 50000
    type: []
    stop_at_error: false
    version: null
    input_params: []
    output_params: []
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
    fiducial: null
    steps: null
    order: doublet
    check: true
    exact: true
    tolerance: 0.03
    max_calls: null
    cheap: null
    sweep: null
    cache: null
    seed: 0
    plots: false
    sampler_type: uncorrelated
    version: 0.1.0
    supports_periodic_params: false
output: hz_lcdm
version: 3.6.2
