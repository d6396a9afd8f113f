# The parameters that a preset marginalises, under the spectrum that they affect. All presets share
# these priors, since they see one sky. A Gaussian is centred on the fiducial.

# The parameters of LAT_MFLike. Those that Planck barely measures have Gaussian priors.
tt:
  a_tSZ: {range: [0, 20], proposal: 0.05}
  a_kSZ: {sigma: 3, proposal: 0.1}
  a_c: {range: [0, 30], proposal: 0.1}
  beta_c: {range: [1, 4], proposal: 0.03}
  a_p: {range: [0, 30], proposal: 0.1}
  beta_p: {range: [1, 4], proposal: 0.03}
  xi: {sigma: 0.3, proposal: 0.02}
  a_s: {range: [0, 20], proposal: 0.05}
  A_dust_TT: {sigma: 3, proposal: 0.05}
te:
  A_dust_TE: {sigma: 1, proposal: 0.005}
ee:
  A_dust_EE: {sigma: 1, proposal: 0.002}
# The parameters of BBPower (Wolz et al., arXiv:2302.04276), with wider ranges in the slopes.
bb:
  A_dust_BB: {range: [0, 200], proposal: 0.5}
  alpha_dust: {range: [-1, 1], proposal: 0.02}
  beta_dust: {range: [1, 2], proposal: 0.003}
  A_sync_BB: {range: [0, 20], proposal: 0.05}
  alpha_sync: {range: [-3, 1], proposal: 0.05}
  beta_sync: {range: [-4, -2], proposal: 0.02}
  rho_dust_sync: {range: [-1, 1], proposal: 0.02}
  delta_dust: {range: [0.9, 1], proposal: 0.0001}
  delta_sync: {range: [0.9, 1], proposal: 0.0005}
