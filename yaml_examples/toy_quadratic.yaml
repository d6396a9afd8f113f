# x = a^2, for which DALI is exact and has two true modes (Figure 10 of arXiv:2211.06534).
likelihood:
  cobaya_dali.GaussianData:
    function: "lambda a: a**2"
    errors: 2
    fiducial: {a: 1}
params:
  a: {prior: {min: -5, max: 5}}
sampler:
  cobaya_dali.Forecast:
output: chains/toy_quadratic
