# Mock primordial abundances, with today's error on the neutron lifetime
# (Figure 8 of arXiv:2211.06534).
theory:
  cobaya_dali.Abundances:  # Add {network: primat} for a full nuclear network.
likelihood:
  cobaya_dali.BBN:
    fiducial: {eta10: 6.123, nnu: 3, tau_n: 879.4}
    errors: {tau_n: 0.6}
params:
  eta10: {prior: {min: 4, max: 9}}
  nnu: {prior: {min: 0.5, max: 8}}
  tau_n: {prior: {min: 700, max: 1060}}
sampler:
  cobaya_dali.Forecast:
output: chains/bbn
