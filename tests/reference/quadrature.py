"""Posterior moments by quadrature. Only the data tables are shared with the package."""

from pathlib import Path

import numpy as np

import cobaya_dali

DATA_DIRECTORY = Path(cobaya_dali.__file__).parent / "data"
# In km/s.
SPEED_OF_LIGHT = 299792.458
# Grid nodes along each axis for the examples, by number of parameters.
EXAMPLE_NODE_COUNTS = {1: 4000, 2: 200, 3: 100}
# In seconds.
NEUTRON_LIFETIME = 879.4


def integrate_moments(chi2, bounds, node_count):
    """Return the means and standard deviations of exp(-chi2 / 2) by the midpoint rule.

    Parameters
    ----------
    chi2 : callable
        Takes one coordinate array per parameter, and returns an array of the same shape.
    bounds : sequence of (lower, upper)
        The integration range of each parameter.
    node_count : int
        The number of nodes along each axis.
    """
    offsets = np.arange(node_count) + 0.5
    axes = [lower + (upper - lower) * offsets / node_count for lower, upper in bounds]
    grid = np.meshgrid(*axes, indexing="ij")
    chi2_values = chi2(*grid)
    weights = np.exp(-(chi2_values - chi2_values.min()) / 2)
    means = np.array([np.average(x, weights=weights) for x in grid])
    variances = [np.average((x - mean) ** 2, weights=weights) for x, mean in zip(grid, means)]
    return means, np.sqrt(variances)


def _read_table(file_name, **loadtxt_options):
    """Read the numeric rows of one of the package's comma-separated tables."""
    lines = (DATA_DIRECTORY / file_name).read_text().splitlines()
    data_lines = [line for line in lines if line[0].isdigit()]
    return np.loadtxt(data_lines, delimiter=",", **loadtxt_options)


def _compute_hubble_rate(z, H0, omegam, w=-1):
    """Return H(z) in km/s/Mpc for flat wCDM."""
    return H0 * np.sqrt(omegam * (1 + z) ** 3 + (1 - omegam) * (1 + z) ** (3 + 3 * w))


def _compute_comoving_distance(z, *cosmology):
    """Return the comoving distance in Mpc, for `cosmology` = (H0, omegam[, w])."""
    nodes, weights = np.polynomial.legendre.leggauss(10)
    integral = sum(
        weight / _compute_hubble_rate(z * (node + 1) / 2, *cosmology)
        for node, weight in zip(nodes, weights)
    )
    return SPEED_OF_LIGHT * z / 2 * integral


def _compute_chronometer_chi2(_options, *cosmology):
    return sum(
        ((_compute_hubble_rate(z, *cosmology) - measured_rate) / error) ** 2
        for z, measured_rate, error in _read_table("chronometers.txt")
    )


def _compute_quasar_chi2(options, *cosmology):
    rows = np.loadtxt(options["data_file"])
    is_selected = (rows[:, 5] > 1) & (rows[:, 5] < 10)
    chi2 = 0
    for z, angular_size, error in rows[is_selected, :3]:
        # A ruler of 11.03 pc, in milliarcseconds. The measured size has a 10% systematic error.
        predicted_size = 11.03 * 206.264806 * (1 + z) / _compute_comoving_distance(z, *cosmology)
        chi2 = chi2 + ((predicted_size - angular_size) / (error + 0.1 * angular_size)) ** 2
    return chi2


def _compute_bao_chi2(_options, *cosmology):
    h_squared = (cosmology[0] / 100) ** 2
    omegam = cosmology[1]
    sound_horizon = 55.154 * np.exp(-72.3 * (0.0014 * h_squared + 0.0006) ** 2)
    sound_horizon /= 0.02225**0.12807 * ((omegam - 0.0014) * h_squared) ** 0.25351
    residuals = []
    for redshift, measured, quantity, fiducial_horizon in _read_table("bao.txt", dtype=str):
        z = float(redshift)
        horizon_ratio = np.nan_to_num(float(fiducial_horizon), nan=1) / sound_horizon
        hubble_rate = _compute_hubble_rate(z, *cosmology)
        distance = _compute_comoving_distance(z, *cosmology)
        distances = {
            "DM": distance,
            "DA": distance / (1 + z),
            "DH": SPEED_OF_LIGHT / hubble_rate,
            "DV": np.cbrt(z * distance**2 * SPEED_OF_LIGHT / hubble_rate),
        }
        if quantity[0] == "H":
            predicted = hubble_rate / horizon_ratio
        else:
            predicted = distances[quantity[:2]] * horizon_ratio
        residuals.append(predicted - float(measured))
    whitening_matrix = np.linalg.inv(np.linalg.cholesky(_read_table("bao_covariance.txt")))
    whitened = np.tensordot(whitening_matrix, residuals, 1)
    return (whitened**2).sum(axis=0)


def _compute_bbn_chi2(options, eta10, nnu, tau_n):
    # Each parameter over its fiducial value.
    eta = eta10 / 6.123
    species = nnu / 3
    lifetime = tau_n / NEUTRON_LIFETIME
    helium_residual = 0.24695 * (eta**0.039 * species**0.163 * lifetime**0.729 - 1) / 0.004
    deuterium_residual = 2.493 * (eta**-1.634 * species**0.405 * lifetime**0.418 - 1) / 0.03
    lifetime_residual = (tau_n - NEUTRON_LIFETIME) / options["errors"]["tau_n"]
    return helium_residual**2 + deuterium_residual**2 + lifetime_residual**2


def _compute_gaussian_data_chi2(options, a):
    function = eval(options["function"])
    return ((function(a) - function(options["fiducial"]["a"])) / options["errors"]) ** 2


# By lower-case likelihood class name. Each takes that likelihood's options, then the parameters.
CHI2_FUNCTIONS = {
    "chronometers": _compute_chronometer_chi2,
    "quasars": _compute_quasar_chi2,
    "bao": _compute_bao_chi2,
    "bbn": _compute_bbn_chi2,
    "gaussiandata": _compute_gaussian_data_chi2,
}


def integrate_example_moments(info):
    """Return the means and standard deviations of an example input that has one likelihood."""
    ((likelihood_name, options),) = info["likelihood"].items()
    class_name = likelihood_name.rpartition(".")[2].lower()
    compute_chi2 = CHI2_FUNCTIONS[class_name]
    priors = [entry["prior"] for entry in info["params"].values()]
    bounds = np.array([[prior["min"], prior["max"]] for prior in priors])
    if class_name == "bbn":
        # The grid would not resolve the lifetime's posterior over its whole prior.
        bounds[2] = NEUTRON_LIFETIME + np.array([-6, 6]) * options["errors"]["tau_n"]
    node_count = EXAMPLE_NODE_COUNTS[len(bounds)]
    return integrate_moments(lambda *grid: compute_chi2(options, *grid), bounds, node_count)


def integrate_desi_w0wa_moments(data_directory, node_count=90):
    """Return the means and standard deviations of h r_d, Omega_m, w and wa for DESI DR2.

    The priors are those of the example. The data are linear in 1 / (h r_d), so that parameter is
    integrated in closed form, and the others on a grid of `node_count` nodes along each axis.
    """
    prefix = f"{data_directory}/desi_gaussian_bao_ALL_GCcomb"
    rows = np.genfromtxt(f"{prefix}_mean.txt", dtype=str)
    data = rows[:, 1].astype(float)
    precision = np.linalg.inv(np.loadtxt(f"{prefix}_cov.txt"))
    unit_nodes = (np.arange(node_count) + 0.5) / node_count
    axes = 0.01 + 0.49 * unit_nodes, 2.1 * unit_nodes - 1.5, 5 * unit_nodes - 3
    grid = np.array(np.meshgrid(*axes))
    omegam, w, wa = grid[:, grid[1] + grid[2] < 0]

    def compute_hubble_distance(z):
        dark_energy = (1 + z) ** (3 * (1 + w + wa)) * np.exp(-3 * wa * z / (1 + z))
        return SPEED_OF_LIGHT / 100 / np.sqrt(omegam * (1 + z) ** 3 + (1 - omegam) * dark_energy)

    def compute_distance(z, quantity):
        nodes, node_weights = np.polynomial.legendre.leggauss(8)
        integral = sum(
            weight * compute_hubble_distance(z * (node + 1) / 2)
            for node, weight in zip(nodes, node_weights)
        )
        comoving = z / 2 * integral
        hubble = compute_hubble_distance(z)
        distances = {"DM": comoving, "DH": hubble, "DV": np.cbrt(z * comoving**2 * hubble)}
        return distances[quantity[:2]]

    model = np.array([compute_distance(float(z), quantity) for z, _, quantity in rows])
    model_norm = (model * (precision @ model)).sum(axis=0)
    data_overlap = data @ precision @ model
    best_horizon = model_norm / data_overlap
    min_chi2 = data @ precision @ data - data_overlap**2 / model_norm
    weights = np.exp(-min_chi2 / 2) * best_horizon**2 / np.sqrt(model_norm)
    values = np.array([best_horizon, omegam, w, wa])
    variances = np.diag(np.cov(values, aweights=weights)).copy()
    # Add the variance of h r_d at fixed values of the other parameters.
    variances[0] += np.average(best_horizon**4 / model_norm, weights=weights)
    return np.average(values, axis=1, weights=weights), np.sqrt(variances)
