# 120 quasar angular sizes in flat LCDM (Figure 2 of arXiv:2211.06534).
# First fetch the table: cobaya-install yaml_examples/quasars_lcdm.yaml -p packages
theory:
  cobaya_dali.Background:
likelihood:
  cobaya_dali.Quasars:
params:
  H0: {prior: {min: 50, max: 85}}
  omegam: {prior: {min: 0.1, max: 0.7}}
sampler:
  cobaya_dali.Forecast:
output: chains/quasars_lcdm
