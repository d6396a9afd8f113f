# Quasar angular sizes as standard rulers (Cao et al. 2017). The table has no licence, so fetch it:
#   cobaya-install cobaya_dali.Quasars -p PACKAGES

# Instead, a table of z, size and statistical error [mas], or the full six-column catalogue.
data_file:
# The linear size of every quasar.
ruler_pc: 11.03
# This fraction of each size is added to its error, linearly.
systematic_fraction: 0.1
# {parameter: value}: replaces the measured values by a mock with the same errors.
fiducial:
# Evaluations per second.
speed: 50000
