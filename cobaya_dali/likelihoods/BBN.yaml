# Helium, deuterium and the neutron lifetime, with independent Gaussian errors. The abundances
# come from cobaya_dali.Abundances, or from CAMB's tables (through ombh2 and nnu, without tau_n).

# {parameter: value} at which mock data are made.
fiducial:
# In place of a fiducial, any of {Y_p: 0.2453, DH: 2.527e-5, tau_n: 879.4}.
data:

# Any of these defaults can be changed, or set to null to drop that measurement:
# {Y_p: 0.004, DH: 3.0e-7, tau_n: 0.6}
errors:
# What Y_p means here: nucleon (4 n_He / n_b, as observers quote it) or mass (CAMB's YHe).
helium: nucleon
# Evaluations per second.
speed: 100000
