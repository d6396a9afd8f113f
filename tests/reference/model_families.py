"""Ten families of seeded models that are shaped like real analyses, under wide flat priors.

Each `build_` function takes a random generator and an integer `size`, which selects the number of
free parameters. It returns:

- the prediction, (k, m), as a function of named (k, 1) arrays;
- the Gaussian errors, or None for Poisson counts;
- {name: (fiducial, lower bound, upper bound)} for the free parameters.

The stored reference posteriors depend on the order of the random draws.
"""

import numpy as np
from scipy.special import erf, expit

# Gauss-Legendre quadrature for the comoving distance.
DISTANCE_NODES, DISTANCE_WEIGHTS = np.polynomial.legendre.leggauss(5)


def get_label(builder):
    """Return the name under which the model of a `build_` function is reported."""
    return builder.__name__.removeprefix("build_")


def _draw_log_uniform(rng, lower, upper):
    return np.exp(rng.uniform(np.log(lower), np.log(upper)))


def _take_first(parameters, count):
    return dict(list(parameters.items())[:count])


def _compute_expansion_rate(z, om, w=-1, wa=0, ok=0):
    """Return H(z) / H0."""
    dark_energy = (1 - om - ok) * np.exp(3 * ((1 + w + wa) * np.log1p(z) - wa * z / (1 + z)))
    return np.sqrt(om * (1 + z) ** 3 + ok * (1 + z) ** 2 + dark_energy)


def _compute_distance(z, om, w=-1, wa=0, ok=0):
    """Return the transverse comoving distance in units of c / H0, to second order in `ok`."""
    chi = sum(
        weight * z / 2 / _compute_expansion_rate(z * (node + 1) / 2, om, w, wa, ok)
        for node, weight in zip(DISTANCE_NODES, DISTANCE_WEIGHTS)
    )
    return chi * (1 + ok * chi**2 / 6 + ok**2 * chi**4 / 120)


def _compute_growth(z, om, gamma=0.55):
    """Return the growth factor D(z) of Carroll, Press & Turner (1992), and the growth rate."""

    def compute_suppression(m):
        return 2.5 * m / (m ** (4 / 7) - (1 - m) + (1 + m / 2) * (1 + (1 - m) / 70))

    matter_fraction = om * (1 + z) ** 3 / _compute_expansion_rate(z, om) ** 2
    growth_factor = compute_suppression(matter_fraction) / compute_suppression(om) / (1 + z)
    return growth_factor, matter_fraction**gamma


def build_supernovae_and_bao(rng, size):
    """Distance moduli and logarithmic BAO distances, with 4 to 6 parameters."""
    z = np.linspace(0.05, rng.uniform(1, 2), 10)
    bao_z = np.linspace(0.4, rng.uniform(1, 2.4), 4)

    def predict(om, magnitude, hrd, w=-1, wa=0, ok=0):
        moduli = 5 * np.log10((1 + z) * _compute_distance(z, om, w, wa, ok)) + magnitude
        transverse = _compute_distance(bao_z, om, w, wa, ok)
        radial = 1 / _compute_expansion_rate(bao_z, om, w, wa, ok)
        return np.hstack([moduli, np.log(transverse * 100 / hrd), np.log(radial * 100 / hrd)])

    parameters = {
        "om": (0.31, 0.01, 0.99),
        "magnitude": (0, -2, 2),
        "hrd": (100, 10, 1000),
        "w": (-1, -3, 1),
        "wa": (0, -3, 2),
        "ok": (0, -0.3, 0.3),
    }
    modulus_errors = np.full(10, _draw_log_uniform(rng, 0.004, 0.04))
    bao_errors = np.full(8, _draw_log_uniform(rng, 0.004, 0.04))
    errors = np.concatenate([modulus_errors, bao_errors])
    return predict, errors, _take_first(parameters, 4 + size % 3)


def build_chronometers(rng, size):
    """H(z), with 2 to 4 parameters."""
    z = np.linspace(0.1, rng.uniform(1.2, 2.5), 12)

    def predict(H0, om, w=-1, ok=0):
        return H0 * _compute_expansion_rate(z, om, w, 0, ok)

    parameters = {
        "H0": (68, 20, 120),
        "om": (0.31, 0.01, 0.99),
        "w": (-1, -3, 0),
        "ok": (0, -0.5, 0.5),
    }
    errors = _draw_log_uniform(rng, 0.02, 0.15) * 68 * _compute_expansion_rate(z, 0.31)
    return predict, errors, _take_first(parameters, 2 + size % 3)


def build_growth(rng, size):
    """f sigma8(z), with 2 or 3 parameters."""
    z = np.linspace(0.1, rng.uniform(0.8, 2), 8)

    def predict(om, sigma8, gamma=0.55):
        growth_factor, growth_rate = _compute_growth(z, om, gamma)
        return sigma8 * growth_factor * growth_rate

    parameters = {"om": (0.31, 0.05, 0.95), "sigma8": (0.81, 0.2, 2), "gamma": (0.55, 0, 1.5)}
    return predict, _draw_log_uniform(rng, 0.003, 0.04), _take_first(parameters, 2 + size % 2)


def build_shear(rng, size):
    """Cosmic shear in 2 to 6 bins, each with a calibrated redshift shift and gain."""
    bin_count = (2, 3, 4, 5, 6, 6)[size % 6]
    centers = np.linspace(0.4, 1.4, bin_count)
    ell = np.array([0.2, 1, 5])
    rows, columns = np.triu_indices(bin_count)

    def compute_spectra(om, sigma8, ns, alignment, slope, shifts, gains):
        z = centers + shifts
        lensing = om**0.55 * z ** (0.8 + 0.3 * om)
        kernel = sigma8 * (1 + gains) * (lensing - 0.03 * alignment * om**0.2 * (1 + z) ** slope)
        ell_dependence = ell ** (ns - 1 + 0.5 * om) * (1 + 0.3 * sigma8 * ell**0.7)
        amplitudes = kernel[:, rows] * kernel[:, columns]
        return (amplitudes[:, :, None] * ell_dependence[:, None]).reshape(len(om), -1)

    def predict(om, sigma8, ns, alignment, slope=0, **nuisance):
        shifts = np.hstack([nuisance[f"shift{index}"] for index in range(bin_count)])
        gains = np.hstack([nuisance[f"gain{index}"] for index in range(bin_count)])
        spectra = compute_spectra(om, sigma8, ns, alignment, slope, shifts, gains)
        return np.hstack([spectra, shifts, gains])

    parameters = {
        "om": (0.31, 0.1, 0.9),
        "sigma8": (0.81, 0.3, 1.4),
        "ns": (0.96, 0.7, 1.3),
        "alignment": (0.7, -5, 5),
    }
    if size % 2:
        parameters["slope"] = (0, -3, 3)
    for kind in ("shift", "gain"):
        parameters |= {f"{kind}{index}": (0, -0.1, 0.1) for index in range(bin_count)}
    fiducial = [np.full((1, 1), value) for value in (0.31, 0.81, 0.96, 0.7, 0, 0, 0)]
    signal = compute_spectra(*fiducial)[0]
    spectrum_errors = _draw_log_uniform(rng, 0.015, 0.1) * (signal + 0.3 * signal.mean())
    calibration_errors = np.full(2 * bin_count, 0.015)
    return predict, np.concatenate([spectrum_errors, calibration_errors]), parameters


def build_b_modes(rng, size):
    """CMB B modes with dust and synchrotron in five channels, with 3 to 8 parameters."""
    nu = np.repeat([30.0, 90, 150, 220, 350], 4)
    ell = np.tile([40.0, 80, 130, 200], 5)

    def predict(
        r, dust, beta_dust, lensing=1, sync=1.6, beta_sync=-3, alpha=-0.16, alpha_sync=-0.9
    ):
        cmb = r * 0.06 * np.exp(-(((ell - 80) / 70) ** 2)) + lensing * 0.002 * (ell / 80) ** 2
        thermal_dust = dust * (ell / 80) ** alpha * (nu / 353) ** (2 * beta_dust + 5)
        synchrotron = sync * (ell / 80) ** alpha_sync * (nu / 23) ** (2 * beta_sync)
        return cmb + thermal_dust + synchrotron

    parameters = {
        "r": (rng.choice([0, 0.003, 0.01]), 0, 1),
        "dust": (28, 0, 100),
        "beta_dust": (1.54, 0.5, 3),
        "lensing": (1, 0, 3),
        "sync": (1.6, 0, 10),
        "beta_sync": (-3, -5, -1),
        "alpha": (-0.16, -2, 1),
        "alpha_sync": (-0.9, -3, 1),
    }
    errors = _draw_log_uniform(rng, 0.01, 0.1) * (predict(0, 28, 1.54) + 0.003)
    return predict, errors, _take_first(parameters, 3 + size % 6)


def build_hydrogen_line(rng, size):
    """A global 21 cm absorption trough under a smooth foreground, with 4 to 7 parameters."""
    nu = np.linspace(50, 120, 36)
    x = np.log(nu / 80)

    def predict(depth, centre, width, sky, index=-2.5, running=0, third=0):
        trough = depth * np.exp(-(((nu - centre) / width) ** 2) / 2)
        return sky * np.exp(x * (index + x * (running + x * third))) - trough

    parameters = {
        "depth": (0.3, 0, 2),
        "centre": (rng.uniform(70, 90), 50, 120),
        "width": (8, 2, 25),
        "sky": (1500, 1400, 1600),
        "index": (-2.5, -2.6, -2.4),
        "running": (0, -0.05, 0.05),
        "third": (0, -0.05, 0.05),
    }
    return predict, _draw_log_uniform(rng, 0.02, 0.1), _take_first(parameters, 4 + size % 4)


def build_clusters(rng, size):
    """Poisson counts of galaxy clusters in redshift and mass, with 2 to 5 parameters."""
    z = np.repeat([0.2, 0.5, 0.9], 4)
    log_observed_mass = np.tile(np.log([1.0, 1.8, 3.2, 5.6]), 3)
    area = _draw_log_uniform(rng, 300, 20_000)

    def predict(om, sigma8, bias=0.8, slope=1, scatter=0.2):
        log_mass = log_observed_mass / slope - np.log(bias) - scatter**2
        growth_factor = _compute_growth(z, om)[0]
        # The peak height.
        nu = 1.686 * (np.exp(log_mass) * 0.31 / om) ** 0.22 / (1.15 * sigma8 * growth_factor)
        volume = _compute_distance(z, om) ** 2 / _compute_expansion_rate(z, om)
        return area * om * volume * np.exp(-log_mass) * nu * np.exp(-0.42 * nu**2) * 30 + 0.1

    parameters = {
        "om": (0.31, 0.1, 0.7),
        "sigma8": (0.81, 0.4, 1.3),
        "bias": (0.8, 0.5, 1.2),
        "slope": (1, 0.5, 1.5),
        "scatter": (0.2, 0, 0.5),
    }
    return predict, None, _take_first(parameters, 2 + size % 4)


def build_inspiral(rng, size):
    """The gravitational waveform of a binary inspiral, with 3 to 5 parameters."""
    frequency = np.geomspace(0.5, 3, 14)

    def predict(distance, chirp, phase, arrival=0, inclination=0.7):
        amplitude = chirp ** (5 / 6) / distance * frequency ** (-2 / 3)
        angle = 12 * (chirp * frequency) ** (-5 / 3) + 2 * np.pi * frequency * arrival - phase
        plus = amplitude * (1 + inclination**2) / 2
        cross = 0.5 * amplitude * inclination
        return np.hstack([plus * np.cos(angle), plus * np.sin(angle), cross * np.cos(angle)])

    parameters = {
        "distance": (1, 0.1, 4),
        "chirp": (1, 0.85, 1.15),
        "phase": (rng.uniform(-3, 3), -np.pi, np.pi),
        "arrival": (0, -0.3, 0.3),
        "inclination": (rng.uniform(0.3, 0.95), 0, 1),
    }
    return predict, _draw_log_uniform(rng, 0.1, 0.35), _take_first(parameters, 3 + size % 3)


def build_transit(rng, size):
    """The light curve of an exoplanet transit, with 3 to 6 parameters."""
    time = np.linspace(-3, 3, 40)

    def predict(radius, middle, duration, baseline=1, impact=0.4, darkening=0.4):
        separation = np.sqrt(impact**2 + (2 * (time - middle) / duration) ** 2)
        brightness = 1 - darkening * (1 - np.sqrt(expit(8 * (1 - separation**2))))
        ingress = erf((1 - separation) / (radius + 0.1))
        return baseline * (1 - radius**2 * brightness * (1 + ingress) / 2)

    parameters = {
        "radius": (0.1, 0, 0.3),
        "middle": (0, -2, 2),
        "duration": (2.5, 0.5, 6),
        "baseline": (1, 0.98, 1.02),
        "impact": (rng.uniform(0.1, 0.7), 0, 0.95),
        "darkening": (0.4, 0, 1),
    }
    return predict, _draw_log_uniform(rng, 0.0005, 0.003), _take_first(parameters, 3 + size % 4)


def build_rotation_curve(rng, size):
    """The rotation curve of a disc in an NFW halo, with 2 to 4 parameters."""
    radius = np.linspace(0.5, rng.uniform(10, 30), 14)

    def compute_enclosed_mass(x):
        return np.log1p(x) - x / (1 + x)

    def predict(speed, concentration, disc=0.5, scale=3):
        x = radius / (1.4 * speed)
        total_mass = compute_enclosed_mass(concentration)
        halo = speed**2 * compute_enclosed_mass(concentration * x) / (x * total_mass)
        return np.sqrt(halo + disc * 2e5 * radius**2 / (radius**2 + scale**2) ** 1.5)

    parameters = {
        "speed": (130, 20, 400),
        "concentration": (9, 1, 40),
        "disc": (0.5, 0, 2),
        "scale": (3, 0.5, 8),
    }
    return predict, _draw_log_uniform(rng, 1.5, 12), _take_first(parameters, 2 + size % 3)


# Indexed by the last digit of a model's number.
FAMILIES = (
    build_supernovae_and_bao,
    build_chronometers,
    build_growth,
    build_shear,
    build_b_modes,
    build_hydrogen_line,
    build_clusters,
    build_inspiral,
    build_transit,
    build_rotation_curve,
)
