# The presets of MockCMB. Each fills in whichever of its options are left empty.

# Ryan et al. (arXiv:2211.06534), Table I.
experiment_a: &paper
  fsky: 0.6
  noise_uk_arcmin: 5
  beam_arcmin: 1.4
  ell_ranges: {tt: [30, 3000], te: [30, 5000], ee: [30, 5000], pp: [2, 5000]}
experiment_b:
  <<: *paper
  noise_uk_arcmin: 1

# One channel on the full sky, as in Li's An Introduction to Fisher Forecasting (2018).
planck:
  fsky: 1
  noise_uk_arcmin: 33
  beam_arcmin: 7
  ell_ranges: {tt: [2, 2000], te: [2, 2000], ee: [2, 2000]}

# Planck's channels, as LiLit tabulates them, on the sky of its 143 GHz temperature mask. Its
# polarisation below l = 30 is limited by systematics, and is represented by the error on tau that
# it
# gives (arXiv:1807.06209).
planck_2018:
  <<: &real
    lensing_covariance: true
    lensing_noise: minimum_variance
    galaxy_scale: fsky
  frequencies_ghz: [28.4, 44.1, 70.4, 100, 143, 217, 353]
  beam_arcmin: [32.29, 27.94, 13.08, 9.66, 7.22, 4.9, 4.92]
  noise_uk_arcmin: [150, 162, 210, 77.4, 33, 46.8, 154]
  polarisation_noise_uk_arcmin: [210, 240, 300, 118, 70.2, 105, 439]
  foregrounds: &all [dust, synchrotron, tsz, ksz, cib, radio]
  sky: everywhere
  fsky: 0.57
  ell_ranges: {tt: [2, 2500], te: [30, 2000], ee: [30, 2000], pp: [8, 400]}
  tau_error: 0.0086

# CMB-S4's wide survey (its 2023 baseline design), with the knees of the DRAFT forecasting code. It
# is delensed, and has the sky fraction of MacInnis et al. (arXiv:2309.03021).
cmb_s4: &s4
  <<: &ground
    <<: *real
    foregrounds: *all
    sky: south
    ell_ranges: {tt: [30, 5000], te: [30, 5000], ee: [30, 5000], pp: [30, 3000]}
    reconstruction: {t: [30, 3000], p: [30, 5000]}
  frequencies_ghz: [27, 39, 93, 145, 225, 278]
  beam_arcmin: [7.8, 5.3, 2.2, 1.4, 1, 0.9]
  noise_uk_arcmin: [27.1, 11.6, 2, 2, 6.9, 16.7]
  polarisation_noise_uk_arcmin: [37.58, 15.46, 2.68, 2.96, 9.78, 23.93]
  knees:
    t: {ell: [415, 391, 1932, 3917, 6740, 6792], slope: -3.5}
    p: {ell: 700, slope: -1.4}
  delensed: true
  fsky: 0.6

# Simons Observatory's large telescope (arXiv:1808.07445), with the knees of so_noise_models 3.1.2.
so_lat: &so
  <<: *ground
  frequencies_ghz: [27, 39, 93, 145, 225, 280]
  beam_arcmin: [7.4, 5.1, 2.2, 1.4, 1, 0.9]
  noise_uk_arcmin: [71, 36, 8, 10, 22, 54]
  knees:
    t: {ell: [319, 316, 1495, 2725, 5080, 5107], slope: -3.5}
    p: {ell: 700, slope: -1.4}
  fsky: 0.4
# Its goal sensitivity. Atmospheric noise is unchanged, so the knees are at higher multipoles.
so_lat_goal: &so_goal
  <<: *so
  noise_uk_arcmin: [52, 27, 5.8, 6.3, 15, 37]
  knees:
    t: {ell: [381, 372, 1797, 3548, 6323, 6339], slope: -3.5}
    p: {ell: 700, slope: -1.4}

# Its small telescopes, with the pessimistic knees and the smooth sky of its published forecast.
so_sat: &sat
  <<: *real
  frequencies_ghz: [27, 39, 93, 145, 225, 280]
  beam_arcmin: [91, 63, 30, 17, 11, 9]
  noise_uk_arcmin: [35, 21, 2.6, 3.3, 6.3, 16]
  knees:
    p: {ell: [30, 30, 50, 50, 70, 100], slope: [-2.4, -2.4, -2.5, -3, -3, -3]}
  foregrounds: [dust, synchrotron]
  sky: south
  fsky: 0.1
  ell_ranges: {bb: [30, 300]}
so_sat_goal:
  <<: *sat
  noise_uk_arcmin: [25, 17, 1.9, 2.1, 4.2, 10]

# LiteBIRD (arXiv:2202.02773), whose forecast of r masks half of the sky. Its forecasts of
# reionisation use 70%. Its beams leave little signal above l = 600.
litebird:
  <<: *real
  frequencies_ghz: [40, 50, 60, 68, 68, 78, 78, 89, 89, 100, 100, 119, 119, 140, 140, 166, 195, 195,
    235, 280, 337, 402]
  beam_arcmin: [70.5, 58.5, 51.1, 41.6, 47.1, 36.9, 43.8, 33, 41.5, 30.2, 37.8, 26.3, 33.6, 23.7,
    30.8, 28.9, 28, 28.6, 24.7, 22.5, 20.9, 17.9]
  polarisation_noise_uk_arcmin: [37.42, 33.46, 21.31, 19.91, 31.77, 15.55, 19.13, 12.28, 28.77,
    10.34, 8.48, 7.69, 5.7, 7.25, 6.38, 5.57, 7.05, 10.5, 10.79, 13.8, 21.95, 47.45]
  foregrounds: [dust, synchrotron, dust_decorrelation, synchrotron_decorrelation]
  sky: everywhere
  fsky: 0.7
  bb_fsky: 0.5
  ell_ranges: {tt: [2, 600], te: [2, 600], ee: [2, 600], bb: [2, 200]}

# PICO's baseline (arXiv:1902.10541).
pico:
  <<: *real
  frequencies_ghz: [21, 25, 30, 36, 43, 52, 62, 75, 90, 108, 129, 155, 186, 223, 268, 321, 385, 462,
    555, 666, 799]
  beam_arcmin: [38.4, 32, 28.3, 23.6, 22.2, 18.4, 12.8, 10.7, 9.5, 7.9, 7.4, 6.2, 4.3, 3.6, 3.2,
    2.6, 2.5, 2.1, 1.5, 1.3, 1.1]
  polarisation_noise_uk_arcmin: [23.9, 18.4, 12.4, 7.9, 7.9, 5.7, 5.4, 4.2, 2.8, 2.3, 2.1, 1.8, 4,
    4.5, 3.1, 4.2, 4.5, 9.1, 45.8, 177, 1050]
  foregrounds: [dust, synchrotron, dust_decorrelation, synchrotron_decorrelation, tsz, ksz, cib, radio]
  delensed: true
  sky: everywhere
  fsky: 0.7
  ell_ranges: {tt: [2, 3000], te: [2, 4000], ee: [2, 4000], bb: [2, 1000], pp: [2, 2000]}

# A ground experiment, with a satellite at lower multipoles and on the rest of the satellite's sky.
planck_so: {<<: *so, satellite: {preset: planck_2018}}
planck_so_goal: {<<: *so_goal, satellite: {preset: planck_2018}}
planck_s4: {<<: *s4, satellite: {preset: planck_2018}}
litebird_so: {<<: *so, satellite: {preset: litebird}}
litebird_s4: {<<: *s4, satellite: {preset: litebird}}
