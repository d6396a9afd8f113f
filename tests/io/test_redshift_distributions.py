"""Tables of n(z) in the layouts that surveys publish."""

import numpy as np
import pytest

from cobaya_dali import InputError
from cobaya_dali.io.tables.redshift_distributions import read_redshift_distributions
from cobaya_dali.physics.galaxies.distributions import RedshiftDistributions

EDGES = np.linspace(0, 3, 61)
LOWER_EDGES = EDGES[:-1]
UPPER_EDGES = EDGES[1:]
CENTERS = (LOWER_EDGES + UPPER_EDGES) / 2
MEANS = [0.6, 1.0, 1.5]
N1, N2, N3 = (np.exp(-(((CENTERS - mean) / 0.2) ** 2)) for mean in MEANS)


def round_trip_columns(header, *columns, **formats):
    np.savetxt("nz.txt", np.column_stack(columns), header=header, **formats)
    return RedshiftDistributions(*read_redshift_distributions("nz.txt"))


@pytest.mark.parametrize(
    ("header", "redshifts"),
    [
        ("z n1 n2", [CENTERS]),
        ("redshift gold_1 gold_2", [CENTERS]),
        ("z_centre 0.4<z<0.8 0.8<z<1.2", [CENTERS]),
        ("bin_center LRG ELG", [CENTERS]),
        ("# binstart, bin1, bin2", [LOWER_EDGES]),
        ("z_min p_1(z) p_2(z)", [LOWER_EDGES]),
        ("left_edge nz1 nz2", [LOWER_EDGES]),
        ("z_lo n1 n2", [LOWER_EDGES]),
        ("binend n1 n2", [UPPER_EDGES]),
        ("zmin zmax n1 n2", [LOWER_EDGES, UPPER_EDGES]),
        ("z_mid z_high n1 n2", [CENTERS, UPPER_EDGES]),
        ("Z_LOW Z_MID Z_HIGH BIN1 BIN2", [LOWER_EDGES, CENTERS, UPPER_EDGES]),
        ("z zlow zhigh n_0 n_1", [CENTERS, LOWER_EDGES, UPPER_EDGES]),
        ("", [CENTERS]),
        ("", [LOWER_EDGES, UPPER_EDGES]),
        ("", [LOWER_EDGES, CENTERS, UPPER_EDGES]),
        ("Redshift distributions of the sources", [CENTERS]),
    ],
)
def test_each_layout_gives_expected_mean_redshifts(header, redshifts):
    means = round_trip_columns(header, *redshifts, N1, N2).means
    np.testing.assert_allclose(means, MEANS[:2], atol=1e-4)


def test_bins_are_ordered_by_their_numbers():
    means = round_trip_columns("n10 z n2 n1", N3, CENTERS, N2, N1).means
    np.testing.assert_allclose(means, MEANS, atol=1e-4)


def test_rounded_edges_of_unequal_intervals_are_read():
    edges = np.expm1(np.linspace(0, 1.3, 120))
    centers = (edges[1:] + edges[:-1]) / 2
    density = np.exp(-(((centers - 1) / 0.2) ** 2))
    columns = edges[:-1], centers, edges[1:], density
    distributions = round_trip_columns("zlow zmid zhigh nz", *columns, fmt="%.3f")
    assert distributions.means == pytest.approx([1], abs=1e-3)


@pytest.mark.parametrize("rows", [slice(0, 1), slice(8, 9), slice(8, 10), slice(55, 60)])
def test_top_hat_histogram_is_exact(rows):
    density = np.zeros(len(LOWER_EDGES))
    density[rows] = 7
    distributions = round_trip_columns("z_low n", LOWER_EDGES, density)
    assert distributions.means == pytest.approx([CENTERS[rows].mean()], abs=1e-6)
    width = UPPER_EDGES[rows][-1] - LOWER_EDGES[rows][0]
    assert distributions.square_integrals == pytest.approx([1 / width], rel=1e-4)


def test_negative_tail_counts_in_the_mean_and_the_range():
    density = N1.copy()
    density[40:45] = -0.004
    distributions = round_trip_columns("z n", CENTERS, density)
    assert distributions.means == pytest.approx([np.average(CENTERS, weights=density)], abs=1e-4)
    assert distributions.max_redshift > CENTERS[44]


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        ("z nz1 nz1_err", [N1, 0.1 * N1**0.5], "'nz1_err' is no bin's"),
        ("z nz bias", [N1, 1 + CENTERS], "'bias' is no bin's"),
        ("z_mid gold b(z)", [N1, 1 + CENTERS], r"'b\(z\)' is no bin's"),
        ("z cdf1 cdf2", [N1.cumsum(), N2.cumsum()], "'cdf1' is no bin's"),
        ("z n1 n2 n", [N1, N2, N3], "may not all be bins"),
        ("z n1 n2 magnitude", [N1, N2, N3], "may not all be bins"),
        ("z source1 source2 lens1", [N1, N2, N3], "may not all be bins"),
        ("z density counts", [N1, 900 * N1], "may not all be bins"),
        ("z n1 n2 n3", [N1, N2, N1 + 3 * N2], "column 4 is the sum"),
        ("z z_mid n1", [CENTERS, N1], "the redshift could be"),
        ("z_low z_high n1", [CENTERS + 0.2, N1], "adjoining intervals"),
        ("", [(N1 + 2 * N2 + N3) / 4, N1, N2, N3], "column 2 is the sum"),
        ("", [N1, 0.1 * N1**0.5], "column 3 peaks where column 2 does"),
        ("", [N1, np.sqrt(1 + CENTERS)], "column 3 does not fall off"),
        ("", [N1, N1.cumsum()], "column 3 does not fall off"),
    ],
)
def test_column_that_is_not_a_bin_is_rejected(header, columns, message):
    with pytest.raises(InputError, match=message):
        round_trip_columns(header, CENTERS, *columns)


def test_thirty_overlapping_bins_are_read_without_header():
    z = np.linspace(0, 3, 301)
    means = np.linspace(0.7, 1.7, 30)
    densities = np.exp(-(((z - means[:, None]) / 0.12) ** 2) / 2)
    np.testing.assert_allclose(round_trip_columns("", z, *densities).means, means, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "center_column", "first_bin_column"),
    [
        ("cobaya_packages/data/des_data/DES_1YR_final_nz_source.dat", 1, 3),
        ("cobaya_packages/data/des_data/DES_1YR_final_nz_lens.dat", 1, 3),
        ("galaxies/srd/srd_source_bins_y10.txt", 0, 1),
        ("galaxies/srd/srd_lens_bins_y10.txt", 0, 1),
    ],
)
def test_published_files_give_their_mean_redshifts(
    reference_data_directory, name, center_column, first_bin_column
):
    table = np.loadtxt(reference_data_directory / name)
    densities = table[:, first_bin_column:]
    expected = table[:, center_column] @ densities / densities.sum(axis=0)
    distributions = RedshiftDistributions(
        *read_redshift_distributions(reference_data_directory / name)
    )
    np.testing.assert_allclose(distributions.means, expected, atol=1e-3)
