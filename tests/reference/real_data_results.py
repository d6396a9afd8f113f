"""Results of other codes for the examples that use real data."""

# (mean, std) for planck_desi.yaml in w0-wa, from an independent code that fits polynomials to 244
# calls of CAMB.
PLANCK_DESI_MOMENTS = {
    "logA": (3.0473, 0.0134),
    "ns": (0.96506, 0.00365),
    "ombh2": (0.022401, 0.000133),
    "omch2": (0.11963, 0.00090),
    "tau": (0.05655, 0.00669),
    "w": (-0.430, 0.210),
    "wa": (-1.695, 0.596),
    "H0": (63.79, 1.90),
    "omegam": (0.3516, 0.0214),
}
# The minimum chi-square relative to LCDM's in dark_energy_models.yaml, by (configuration, model).
# From Cobaya's `minimize` on real CAMB, as `python -m benchmarks minima` runs it.
DARK_ENERGY_DELTA_CHI2 = {
    ("Planck", "wCDM"): -1.96,
    ("Planck", "w0-wa"): -2.00,
    ("Planck + DESI", "wCDM"): -1.36,
    ("Planck + DESI", "w0-wa"): -9.98,
    ("Planck + DESI + Union3", "wCDM"): -0.18,
    ("Planck + DESI + Union3", "w0-wa"): -15.63,
}
