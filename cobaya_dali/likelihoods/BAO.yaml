# Correlated BAO measurements; by default the 11 compiled by Cao, Ryan & Ratra (2021).

# A table of z, value, quantity and the fiducial sound horizon [Mpc] (nan where unused).
# Quantities: DA_over_rs, DM_over_rs, DV_over_rs, DH_over_rs; DA_rsfid_over_rs,
# DM_rsfid_over_rs, DV_rsfid_over_rs [Mpc]; H_rs_over_rsfid [km/s/Mpc].
data_file:
# Their covariance, in the same order. Needed unless the rows are the default ones.
covariance_file:
# {parameter: value}: replaces the measured values by a mock with the same errors.
fiducial:
# Evaluations per second.
speed: 30000
