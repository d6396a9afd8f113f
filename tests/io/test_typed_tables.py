"""Manually typed tables: no data line is dropped, and no column name is matched partially."""

from pathlib import Path

import numpy as np
import pytest
from cobaya import LoggedError

from cobaya_dali import BAO, Chronometers, InputError, Quasars, forecast
from cobaya_dali.io.tables.bao_errors import read_bao_errors
from cobaya_dali.io.tables.columns import (
    HUBBLE_RATE_COLUMN,
    HUBBLE_RATE_ERROR_COLUMN,
    REDSHIFT_COLUMN,
    find_column_indices,
)
from cobaya_dali.io.tables.noise_curves import read_noise_curve
from cobaya_dali.io.tables.table import read_numeric_table, read_table

EXPECTED_RATES = [[0.07, 69, 19.6], [0.4, 95.5, 17], [2.34, 222, 7]]
ROW_1 = "0.07 69 19.6\n"
ROW_2 = "0.4 95.5 17\n"
ROW_3 = "2.34 222 7\n"
ROWS = ROW_1 + ROW_2 + ROW_3
CSV = ROWS.replace(" ", ",")


def write_table(text):
    Path("table.txt").write_text(text, encoding="utf-8")
    return "table.txt"


def parse_rates(text):
    table = read_table(write_table(text))
    columns = find_column_indices(
        table, REDSHIFT_COLUMN, HUBBLE_RATE_COLUMN, HUBBLE_RATE_ERROR_COLUMN
    )
    return np.transpose([table.get_numeric_column(column) for column in columns]).tolist()


def get_measured_data(likelihood):
    return likelihood.measurement(None).data.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "z,H,err\n" + (ROW_1 + ROW_2).replace(" ", ",") + ROW_3,
        (ROW_1 + ROW_2).replace(" ", ";") + ROW_3.replace(" ", "\t"),
        ROW_1 + "0.4, 95.5, 17\n" + ROW_3,
        CSV.replace(",", ",\t"),
        f"Source z H err\nZhang {ROW_1}Simon {ROW_2}du Mas des Bourboux et al.  {ROW_3}",
        f"Source z H err\nZhang et al. {ROW_1}Simon et al. {ROW_2}Delubac et al. {ROW_3}",
        f"Zhang (2014) {ROW_1}Simon (2005) {ROW_2}Delubac et al. (2015) {ROW_3}",
        f"Field #1 {ROW_1}Field #2 {ROW_2}Field #3 {ROW_3}".replace(" #", "#"),
        f"survey method z H err\nSDSS CC {ROW_1}GDDS CC {ROW_2}BOSS BAO {ROW_3}",
        f"z H err\n{ROW_1}{ROW_2}z H err\n{ROW_3}",
        f"Table 1: 31 rates, Moresco et al. (2016)\nSaved 2024-05-01 12:30\n{ROWS}arXiv:1601.01701",
        "Zhang 2014\t0.07\t69\t19.6\nSimon 2005\t0.4\t95.5\t17\nFont 2014\t2.34\t222\t7\n",
        "z,H,err,year\n0.07,69,19.6,2014\n0.4,95.5,17,in prep.\n2.34,222,7,2015\n",
        "z,note,H,err\n0.07,,69,19.6\n0.4,,95.5,17\n2.34,new,222,7\n",
        "z H(z)\n0.07 69 +/- 19.6\n0.4 95.5 +/- 17\n2.34 222+/-7\n",
        "z H err\n0.07 69 +- 19.6\n0.4 95.5 17\n2.34 222 +- 7\n",
        "\\begin{tabular}{ccc}\n\\toprule\n"
        "$z$ & $H(z)$ [km\\,s$^{-1}$\\,Mpc$^{-1}$] & $\\sigma_{H}$ \\\\ \\midrule\n"
        + ROWS.replace(" ", " & ").replace("\n", " \\\\ % checked\n")
        + "\\bottomrule\n\\end{tabular}\n",
    ],
)
def test_rows_with_mixed_separators_and_labels_are_read(text):
    assert parse_rates(text) == EXPECTED_RATES


@pytest.mark.parametrize(
    "header",
    [
        "# redshift  H(z) [km s^-1 Mpc^-1]  1-sigma error",
        "# Columns: redshift, Hubble parameter (km/s/Mpc), uncertainty",
        "# z, H in km/s/Mpc, error in km/s/Mpc",
        "# 1:z 2:H 3:sigma(H)",
        "z_eff H_obs(z) \N{GREEK SMALL LETTER SIGMA}_H",
        "z H_km_s_Mpc H_err",
        "Redshift Hubble parameter Error",
        "# z H(z) km/s/Mpc sigma km/s/Mpc",
        "# z H(z) sigma reference",
        "z,H,err\n-,-,-",
        "z H err\n  [km/s/Mpc] [km/s/Mpc]",
        "# z H err from Moresco et al. 2016",
    ],
)
def test_column_names_with_units_are_recognized(header):
    assert parse_rates(f"{header}\n{ROWS}") == EXPECTED_RATES


@pytest.mark.parametrize(
    "comment",
    [
        "errors are statistical",
        "error in H",
        "H versus z",
        "sorted by redshift",
        "Hubble parameter errors",
        "z errors are negligible",
        "z, H(z) and its error, as published",
        "Hubble rates, sorted by z, with errors",
        "previously z err H",
        "Old order: H z err",
        "DESI DR2 H(z)",
        "(preliminary)",
        "(Moresco) (2016)",
    ],
)
@pytest.mark.parametrize("header", ["", "z H err\n", "# z H err\n"])
def test_free_text_comment_is_ignored(comment, header):
    assert parse_rates(f"# {comment}\n{header}{ROWS}") == EXPECTED_RATES
    assert parse_rates(f"{header}# {comment}\n{ROWS}") == EXPECTED_RATES


@pytest.mark.parametrize(
    ("header", "column_name"),
    [
        ("z H sigma^2", "sigma^2"),
        ("# z H \N{GREEK SMALL LETTER SIGMA}\N{SUPERSCRIPT TWO}", "\N{SUPERSCRIPT TWO}"),
        ("# z H variance", "variance"),
        ("# z H(z)/(1+z) err", "H(z)/(1+z)"),
        ("# z H(z) / (1 + z) err", "H(z) / (1 + z)"),
        ("# z H err [%]", "err [%]"),
        ("# z H err %", "err %"),
        ("# Redshift Hubble parameter Error in %", "Error in %"),
        ("# Data: z H(z)/(1+z) err", "H(z)/(1+z)"),
        ("# z H error in per cent", "error in per cent"),
        ("# z H 2 sigma", "2 sigma"),
        ("# z D_L [Gpc] err", "D_L [Gpc]"),
        ("# z H [1/Mpc] err", "H [1/Mpc]"),
        ("# z H [100 km/s/Mpc] err", "H [100 km/s/Mpc]"),
        ("# log10(z) log10(H) err", "log10(z)"),
        ("# 1+z H err", "1+z"),
        ("# a H err", "a"),
        ("# z mu dmu", "mu"),
        ("# redshift distance uncertainty", "distance"),
        ("z H sigma_z", "sigma_z"),
        ("z H sigma_H/H", "sigma_H/H"),
        ("z H err_sys", "err_sys"),
        ("z H err\n- km/s/Mpc %", "err %"),
        ("# z H err\n# [km/s/Mpc] [%]", "err %"),
    ],
)
def test_unrecognized_column_name_is_quoted_in_error(header, column_name):
    with pytest.raises(InputError, match="not understood") as exception_info:
        parse_rates(f"{header}\n{ROWS}")
    assert f"{column_name}'" in str(exception_info.value)


def test_statistical_error_is_not_used_if_total_error_is_unrecognized():
    with pytest.raises(InputError, match="could be 'err_stat' or 'err_tot"):
        parse_rates("z H err_stat err_tot[%]\n" + ROWS.replace("\n", " 9\n"))


MALFORMED_LINES = [
    "0.05* 69.0* 12",
    "0.05a 69 12",
    "0.05 69(12)",
    "0.05 69 +12 -11",
    "0.05 & $69^{+12}_{-11}$ \\\\",
    "\\textbf{0.05} & \\textbf{69} & \\textbf{12} \\\\",
    "(0.05, 69, 12)",
    "Delubac et al. BOSS DR11 z=0.05 H=69 err=12",
    "0.05 to be measured later",
    "0.05 69 12%",
    "0.05 n/a n/a",
    "Delubac et al. (2015) 0.05 69 12",
    "0.05",
]


@pytest.mark.parametrize("line", MALFORMED_LINES)
@pytest.mark.parametrize("index", [0, 1, 3])
def test_malformed_row_is_rejected_with_line_number(line, index):
    lines = ROWS.splitlines()
    lines.insert(index, line)
    with pytest.raises(InputError, match=f"line {index + 1}:"):
        parse_rates("\n".join(lines))


def test_random_tables_are_read_completely_or_rejected():
    rng = np.random.default_rng(0)
    accepted_count = 0
    separators = [" ", "  ", "\t", ",", ", ", ";", " & ", " | "]
    corruptions = ["{}*", "{}a", "({})", "{}(3)", "~{}", "{}^{{+1}}_{{-2}}", "{}?", "", "n/a", "x"]
    for _ in range(500):
        expected = rng.uniform(0.1, 300, (rng.integers(2, 6), 3)).round(rng.integers(3))
        rows = [[f"{value:g}" for value in row] for row in expected]
        if rng.random() < 0.5:
            row_index = rng.integers(len(rows))
            column = rng.integers(3)
            rows[row_index][column] = rng.choice(corruptions).format(rows[row_index][column])
        if rng.random() < 0.3:
            rows = [[rng.choice(["BOSS", "Simon et al.", "6dF"]), *row] for row in rows]
        main_separator = rng.choice(separators)
        lines = []
        for row in rows:
            separator = main_separator if rng.random() < 0.8 else rng.choice(separators)
            lines.append(separator.join(row))
        text = rng.choice(["", "My rates\n", "# z H err\n"]) + "\n".join(lines)
        try:
            parsed = parse_rates(text)
        except InputError as error:
            assert ", line " in str(error), text
        else:
            assert parsed == expected.tolist(), text
            accepted_count += 1
    assert accepted_count > 200


@pytest.mark.parametrize(
    ("text", "line"),
    [("1\n2\nl2\n", 3), ("about 2000\n2010\n2020\n", 1), (ROWS + "3 not yet known", 4)],
)
def test_malformed_value_is_not_skipped_as_header_or_footer(text, line):
    with pytest.raises(InputError, match=f"line {line}:"):
        read_numeric_table(write_table(text))


def test_first_row_of_consecutive_integers_is_data():
    assert read_numeric_table(write_table("0 1 2\n3 4 5\n")).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_spreadsheet_error_in_large_file_is_not_a_comment():
    with pytest.raises(InputError, match="line 401: '#N/A'"):
        read_numeric_table(write_table(("1.2345678 " * 99 + "1\n") * 400 + "#N/A" + " 1" * 99))


@pytest.mark.parametrize("column_name", ["variance", "# sigma^2", "err [%]", "log10(sigma)"])
def test_error_file_must_hold_standard_deviations(column_name):
    with pytest.raises(InputError, match="not that of standard deviations"):
        forecast(lambda a: [a, a], {"a": 1}, errors=write_table(f"{column_name}\n2\n3\n"))


def test_packaged_tables_have_expected_row_counts():
    assert len(get_measured_data(Chronometers({}))) == 31
    assert len(get_measured_data(BAO({}))) == 11


@pytest.mark.parametrize(
    "header", ["", "# [z] [value at z] [quantity]\n", "z_eff mean observable\n"]
)
def test_bao_measurements_are_read_with_any_header(header):
    Path("cov.txt").write_text("1 0\n0 1\n")
    path = write_table(f"{header}0.5 13.6 DM_over_rs\n0.5 21.9 DH_over_rs\n")
    assert get_measured_data(BAO({"data_file": path, "covariance_file": "cov.txt"})) == [13.6, 21.9]


@pytest.mark.parametrize(
    ("header", "sizes"),
    [
        ("", [1.5]),
        ("# z theta[mas] sigma_stat flux index L\n", [1.5]),
        ("# z size (mas) error (mas) ra dec flux\n", [1.5, 9]),
    ],
)
def test_quasars_are_filtered_only_by_luminosity_column(header, sizes):
    path = write_table(f"{header}1.1 1.5 0.05 1 0 5\n2.2 9 0.05 1 0 50\n")
    assert get_measured_data(Quasars({"data_file": path})) == sizes


@pytest.mark.parametrize(
    "header", ["z theta[arcsec] err S a L", "z theta err[%] S a L", "z theta err S a log10(L)"]
)
def test_quasar_columns_in_other_units_are_rejected(header):
    with pytest.raises(LoggedError, match="not understood"):
        Quasars({"data_file": write_table(f"{header}\n1.1 1.5 0.05 1 0 5\n2.2 9 0.05 1 0 50\n")})


@pytest.mark.parametrize(
    ("header", "correlation"),
    [
        ("z, sigma(DM/rd)/(DM/rd) [%], sigma(DH/rd)/(DH/rd) [%], corr(DM DH)", -0.4),
        ("# z  sigma_DA/DA (%)  sigma_H/H (%)  rho", 0.4),
        ("z DM_err_percent DH_err_percent correlation", -0.4),
        (
            "$z$ & $\\sigma_{\\alpha_\\perp}$ (\\%) & $\\sigma_{\\alpha_\\parallel}$ (\\%) & $r$",
            -0.4,
        ),
        ("# forecast for DA and H", -0.4),
    ],
)
def test_bao_errors_are_read_with_sign_of_dm_dh_correlation(header, correlation):
    _, errors, correlations = read_bao_errors(write_table(f"{header}\n0.5 1 2 -0.4\n"))
    assert errors.ravel().tolist() == [0.01, 0.02]
    assert correlations.tolist() == [correlation]


@pytest.mark.parametrize(
    "header",
    ["z sigma_DM[Mpc] sigma_DH[Mpc] r", "z sigma_DM^2 sigma_DH^2 r", "z sigma_DM sigma_DH cov"],
)
def test_absolute_bao_errors_and_variances_are_rejected(header):
    with pytest.raises(InputError, match="not understood"):
        read_bao_errors(write_table(f"# {header}\n0.5 1 2 -0.4\n"))


def parse_noise(header, **request):
    request = {"file": write_table(f"{header}\n2 6\n3 12\n"), "column": 2} | request
    return read_noise_curve(request, "noise", lensing="convention" in request).noise


@pytest.mark.parametrize(
    "header",
    [
        "# ell N_l^TT [uK^2]",
        "# $\\ell$ $N_\\ell$ [$\\mu{\\rm K}^2$]",
        "multipole,noise (\N{MICRO SIGN}K\N{SUPERSCRIPT TWO})",
        "# l f090xf150",
        "# ell noise_uK2",
        "# no factor of l(l+1)/2pi",
        "# ell = 2 to 3, in K^2 at first",
    ],
)
def test_noise_column_names_are_recognized(header):
    assert parse_noise(header).tolist() == [6, 12]


@pytest.mark.parametrize(
    "header", ["# l l(l+1)N_l/2pi", "# ell ell(ell+1) N_ell / (2 pi) [uK^2]", "ell,D_l^TT"]
)
def test_column_name_with_ell_factor_requires_option(header):
    np.testing.assert_allclose(parse_noise(header, ell_factor=True), 2 * np.pi)
    with pytest.raises(InputError, match="give ell_factor: true"):
        parse_noise(header)


@pytest.mark.parametrize(
    "header",
    [
        "# l log10(N_l)",
        "# log10(l) N_l",
        "# l N_l [K^2]",
        "# l N_l [uK arcmin]",
        "# l N_l [uK]",
        "# l noise_uK",
        "# l sqrt(N_l)",
        "# l l^2N_l",
        "# l 1e6*N_l",
        "# l 1e6 N_l",
        "# l 1/N_l",
    ],
)
def test_noise_in_other_units_or_transforms_is_rejected(header):
    with pytest.raises(InputError, match="not understood"):
        parse_noise(header)


def test_lensing_column_name_must_match_convention():
    np.testing.assert_allclose(parse_noise("# L N_L^dd", convention="deflection"), 1)
    with pytest.raises(InputError, match="of the convergence, but the convention is potential"):
        parse_noise("# L N_L^kk", convention="potential")
