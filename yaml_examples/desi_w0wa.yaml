# Cobaya's own DESI DR2 likelihood, unchanged, in w0-wa with the priors of arXiv:2503.14738.
# First fetch its data: cobaya-install yaml_examples/desi_w0wa.yaml -p packages
theory:
  cobaya_dali.Background:
likelihood:
  bao.desi_dr2:
params:
  # BAO measure only the product h r_d, which rdrag is when H0 = 100.
  H0: 100
  rdrag: {prior: {min: 10, max: 1000}, ref: 100, latex: 'h r_\mathrm{d}'}
  omegam: {prior: {min: 0.01, max: 0.99}, ref: 0.3}
  w: {prior: {min: -3, max: 1}, ref: -1, latex: w_0}
  wa: {prior: {min: -3, max: 2}, ref: 0}
prior:
  matter_domination: "lambda w, wa: 0 if w + wa < 0 else -np.inf"
sampler:
  cobaya_dali.Forecast:
output: chains/desi_w0wa
