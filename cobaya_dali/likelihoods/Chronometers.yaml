# Independent measurements of H(z), for cobaya_dali.Background, CAMB or CLASS.

# A table of z, H and its error [km/s/Mpc]; by default the 31 of Ryan, Doshi & Ratra (2018).
data_file:
# {parameter: value}: replaces the measured values by a mock with the same errors.
fiducial:
# Evaluations per second.
speed: 50000
