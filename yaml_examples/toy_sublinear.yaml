# x = (1 + a^2)^(1/4), for which DALI has a spurious mode at a = 51 (Figure 11 of arXiv:2211.06534).
likelihood:
  cobaya_dali.GaussianData:
    function: "lambda a: (1 + a**2) ** 0.25"
    errors: 2
    fiducial: {a: 10}
params:
  a: {prior: {min: -40, max: 100}}
sampler:
  cobaya_dali.Forecast:
output: chains/toy_sublinear
