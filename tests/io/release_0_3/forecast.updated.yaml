theory:
  cobaya_dali.Background:
    ombh2: 0.02225
    speed: 30000
    stop_at_error: false
    version: 0.2.0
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
  cobaya_dali.BAO:
    data_file: null
    covariance_file: null
    fiducial: null
    speed: 30000
    type: []
    stop_at_error: false
    version: null
    input_params:
    - rdrag
    output_params: []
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
  rdrag:
    value: 147.0
sampler:
  cobaya_dali.Forecast:
    fiducial: null
    steps: null
    order: doublet
    check: true
    exact: null
    tolerance: 0.03
    max_calls: null
    cheap: false
    emulate: null
    figure_of_merit: null
    profiles:
    - omegam
    unmodelled: null
    configurations: null
    models: null
    sweep: null
    cache: false
    seed: 0
    plots: false
    sampler_type: uncorrelated
    version: 0.2.0
    supports_periodic_params: false
output: forecast
version: 3.6.2
