# Three models of dark energy against Planck, then with DESI DR2, then with Union3 too.
# First fetch the data: cobaya-install yaml_examples/dark_energy_models.yaml -p packages
theory:
  camb:
    extra_args:
      dark_energy_model: ppf
      lens_potential_accuracy: 1
      num_massive_neutrinos: 1
      # Planck alone allows H0 far above 100, where CAMB would otherwise truncate the posterior.
      theta_H0_range: [20, 250]
likelihood:
  plik: {class: planck_2018_highl_plik.TTTEEE_lite_native}
  lensing: {class: planck_2018_lensing.native}
  desi: {class: bao.desi_dr2}
  union3: {class: sn.union3}
params:
  ombh2: {prior: [0.005, 0.1], ref: 0.0223, proposal: 1.0e-4}
  omch2: {prior: [0.001, 0.99], ref: 0.119, proposal: 5.0e-4}
  theta: {prior: [0.5, 10], ref: 1.041, proposal: 2.0e-4, drop: true, latex: '100\theta_\mathrm{MC}'}
  cosmomc_theta: {value: "lambda theta: theta / 100", derived: false}
  # This prior replaces the low-multipole likelihoods.
  tau: {prior: {dist: norm, loc: 0.0544, scale: 0.0073}}
  logA: {prior: [1.61, 3.91], ref: 3.04, proposal: 0.005, drop: true}
  As: {value: "lambda logA: 1e-10 * np.exp(logA)", derived: false}
  ns: {prior: [0.8, 1.2], ref: 0.966, proposal: 0.002}
  w: {prior: [-3, 1], ref: -1, proposal: 0.03}
  wa: {prior: [-3, 2], ref: 0, proposal: 0.1}
  mnu: 0.06
  H0:
  omegam:
prior:
  # CAMB fails outside this prior, and mapping that boundary would take many calls.
  early_matter_domination: "lambda w, wa: 0 if w + wa < 0 else -np.inf"
sampler:
  cobaya_dali.Forecast:
    models:
      LCDM: {w: -1, wa: 0}
      wCDM: {wa: 0}
      w0-wa:
    configurations:
      Planck: [plik, lensing]
      Planck + DESI: [plik, lensing, desi]
      Planck + DESI + Union3: [plik, lensing, desi, union3]
    plots: [w, wa, H0, omegam]
output: chains/dark_energy_models
