# A mock BAO survey. Give one of errors_percent, errors_file and measured, or none for DESI.

# {parameter: value} at which the run's own theory makes the data.
fiducial:
# For r_s / d_V with independent errors. By default, 18 DESI bins (Ryan et al. 2022, Table III).
redshifts:
# The error on r_s / d_V in per cent: one for each redshift, or one for all.
errors_percent:
# A table of z, the errors on D_M / r_d and D_H / r_d in per cent, and their correlation.
# If the third column is named H and not D_H, the correlation is taken to be with H.
errors_file:
# Any of Cobaya's Gaussian BAO likelihoods, such as bao.desi_dr2: its errors, about the fiducial.
measured:
# Evaluations per second.
speed: 30000
