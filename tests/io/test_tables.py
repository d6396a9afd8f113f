"""Tables and matrices as exported by editors, spreadsheets, pandas and other codes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cobaya import LoggedError, get_model
from support import load_example_info

from cobaya_dali import InputError, forecast, load_tensors, save_tensors
from cobaya_dali.io.tables.noise_curves import read_noise_curve
from cobaya_dali.io.tables.table import read_numeric_table
from cobaya_dali.physics.cmb.instrument import UNMEASURED_NOISE

ROWS = [(0.1, 69, 12.5), (0.4, 95, 17), (0.9, 117, 23), (1.3, 168, 17.5)]
FRAME = pd.DataFrame(ROWS, columns=["z", "H", "sigma"])


def format_table(template, header=""):
    """Format each of `ROWS` with `template`, in which {i} is the row's index."""
    lines = [template.format(*row, i=index) + "\n" for index, row in enumerate(ROWS)]
    return header + "".join(lines)


PLAIN_TABLE = format_table("{0} {1} {2}")


def compute_table_loglike(text, encoding="utf-8"):
    Path("my table.txt").write_bytes(text.encode(encoding))
    likelihood = {"cobaya_dali.Chronometers": {"data_file": "my table.txt"}}
    return get_model(load_example_info("hz_lcdm") | {"likelihood": likelihood}).loglike([70, 0.3])[
        0
    ]


def compute_expected_loglike(rows=ROWS):
    """Return the log-likelihood of rows of z, H and its error, for H0 = 70 and omegam = 0.3."""
    z, rate, error = np.array(rows).T
    residuals = (70 * np.sqrt(0.3 * (1 + z) ** 3 + 0.7) - rate) / error
    return -(residuals**2).sum() / 2


@pytest.mark.parametrize(
    "text",
    [
        *(
            PLAIN_TABLE.replace(" ", separator)
            for separator in (",", ", ", ";", "\t", "\t\t", " | ", "\xa0")
        ),
        *(
            PLAIN_TABLE.replace("\n", terminator)
            for terminator in ("\r\n", "\r", "  # a note, with 1 comma\n\n")
        ),
        *(PLAIN_TABLE.replace(" ", separator).replace(".", ",") for separator in (";", "\t", " ")),
        "\ufeff" + PLAIN_TABLE,
        "2023 compilation of rates\n" + PLAIN_TABLE,
        "# Hubble parameter data\n" + PLAIN_TABLE + "Source: a paper of 2014\n",
        "# Measured H(z) versus z\n% 0.2 70 3\n" + PLAIN_TABLE,
        PLAIN_TABLE.replace("0.1 69 12.5", "  1D-1  +69  1.25E+1"),
        PLAIN_TABLE.replace("12.5", "12.5 Zhang et al. 2014"),
        PLAIN_TABLE.replace("12.5", "12.5 Zhang, Zhang & Yuan (2014)").replace(
            "23", "23 Simon, 2005"
        ),
        format_table("{0} {1} {2} Zhang et al. 2014"),
        format_table("{0},{1},{2},Zhang et al. 2014", "z,H,error,reference\n"),
        format_table("{0}\t{1}\t{2}\tZhang et al. 2014", "z\tH (km/s/Mpc)\terror\treference\n"),
        format_table("{0} {1} {2} 2014"),
        format_table("{0},{1},{2},\n,,,", "Table 1: rates\n\nz,H [km/s/Mpc],error\n"),
        format_table(",{0},{1},{2}", ",Rates,,\n,z,H,error\n,-,km/s/Mpc,km/s/Mpc\n"),
        format_table('"{0}","{1}","{2}"', '"z","H","error"\n'),
        format_table("{0} {2} {1}", "# z sigmaH H\n"),
        format_table("{0} {2} {1}", "# z  sigma_H [km/s/Mpc]  H [km/s/Mpc]\n"),
        format_table("{0},{2},{1}", "z,dH,H(z)\n"),
        format_table("{1} {0} {2}", "# H z error\n"),
        format_table("{0} {1} {2} 3 4", "#2023\n#CC z Hz errHz stat_contr met_contr\n"),
        format_table("{0} {1} 3 4 {2}", "z H sigma_stat sigma_sys sigma_tot\n"),
        format_table("{0} 0.01 {1} {2}", "z sigma_z H sigma_H\n"),
        format_table("BOSS {0} {1} {2}", "survey z H err\n"),
        format_table("{i} {0} {1} {2}"),
        format_table("{0} {1} \N{PLUS-MINUS SIGN} {2}"),
        format_table("{0} & ${1} \\pm {2}$ & [1] \\\\", "$z$ & $H(z)$ & Ref. \\\\\n\\hline\n")
        + "\\hline",
        format_table("| {0} | {1} | {2} |", "| z | H | error |\n|---|---|---|\n"),
        FRAME.to_csv(),
        FRAME.to_string(),
        FRAME[["sigma", "z", "H"]].to_csv(sep="\t"),
        pd.DataFrame(ROWS).to_csv(),
        pd.DataFrame(ROWS).to_csv(index=False),
    ],
)
def test_exported_layouts_give_same_loglike(text):
    assert compute_table_loglike(text) == pytest.approx(compute_expected_loglike())


def test_cp1252_comment_is_accepted_and_utf16_is_rejected():
    assert compute_table_loglike("# Jos\xe9's rates\n" + PLAIN_TABLE, "cp1252") == pytest.approx(
        compute_expected_loglike()
    )
    with pytest.raises(LoggedError, match="Save it as plain text"):
        compute_table_loglike(PLAIN_TABLE, "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN_TABLE.replace("23", "-23"), "line 3: the error in column 3 must be positive"),
        (PLAIN_TABLE.replace("23", "nan"), "line 3: 'nan' in column 3"),
        (PLAIN_TABLE.replace("0.1", "O.1"), "line 1: 'O.1' in column 1"),
        (PLAIN_TABLE.replace("0.1", "#N/A"), "line 1: '#N/A' in column 1"),
        (PLAIN_TABLE.replace(" 95", ""), "line 2: it does not hold 3 numbers"),
        (PLAIN_TABLE.replace("117", "1 17"), "line 3: it does not hold 3 numbers"),
        (PLAIN_TABLE + "1.5", "line 5: it does not hold 3 numbers"),
        (PLAIN_TABLE.replace(" ", ",").replace("95", ""), "line 2: the empty cell in column 2"),
        (PLAIN_TABLE.replace("117", "1,117"), "line 3: .* decimals or thousands"),
        (format_table("{0} {1} {2} 1"), "there are 4 columns"),
        (format_table("{0} {2} {1}"), "name the columns"),
        (format_table("{0} {2} {1}", "x sigma y\n"), "redshift is not understood from 'x'"),
        (format_table("{0} {1} {2} 3", "z H err_plus err_minus\n"), "'err_plus' or 'err_minus'"),
        ("z H error\n", "no rows of numbers"),
        ("", "no rows of numbers"),
    ],
)
def test_error_names_file_line_and_cause(text, message):
    with pytest.raises(LoggedError, match=f"my table.txt.*{message}"):
        compute_table_loglike(text)


def test_published_moresco_table_is_read(reference_data_directory):
    text = (reference_data_directory / "expansion" / "moresco_HzTable_MM_BC03.dat").read_text()
    rows = np.loadtxt(text.splitlines(), usecols=range(3))
    assert compute_table_loglike(text) == pytest.approx(compute_expected_loglike(rows))


@pytest.mark.parametrize("first_value", ["n/a", "NaN", '""', "#N/A", "-", "about 1.5"])
@pytest.mark.parametrize("header", ["", "value\n"])
def test_malformed_first_value_of_single_column_is_rejected(first_value, header):
    Path("data.txt").write_text(f"{header}{first_value}\n2\n3\n")
    with pytest.raises(InputError, match=f"line {1 + bool(header)}"):
        forecast(lambda a: [a, a], {"a": 1}, errors=1, data="data.txt")


def test_index_of_pandas_series_is_dropped():
    pd.Series([2.0, 4.0, 9.0]).to_csv("data.csv")
    assert read_numeric_table("data.csv").tolist() == [[2], [4], [9]]


@pytest.mark.parametrize(
    "layout", [{}, {"sep": "\t", "index": False}, {"sep": ";", "decimal": ","}]
)
def test_large_matrix_round_trips_exactly(layout):
    matrix = np.random.default_rng(0).normal(size=(130, 130))
    pd.DataFrame(matrix).to_csv("large.csv", **layout)
    np.testing.assert_array_equal(read_numeric_table("large.csv"), matrix)


def read_noise_grid(text, column=2):
    Path("noise.txt").write_text(text)
    return read_noise_curve(
        {"file": "noise.txt", "column": column}, "n", lensing=False
    ).interpolate_noise(6)


NOISE_FRAME = pd.DataFrame({"ell": [2, 3, 4, 5, 6], "tt": [0.2, 0.3, 0.4, 0.7, 0.9]})


@pytest.mark.parametrize("column", [2, 3, "tt"])
def test_index_column_is_not_read_as_multipole(column):
    np.testing.assert_allclose(read_noise_grid(NOISE_FRAME.to_csv(), column)[2:], NOISE_FRAME.tt)
    np.testing.assert_allclose(
        read_noise_grid(NOISE_FRAME.to_csv(header=False))[2:], NOISE_FRAME.tt
    )
    with pytest.raises(InputError, match="ambiguous"):
        read_noise_grid(NOISE_FRAME.assign(ee=1.5).to_csv(), 3)


@pytest.mark.parametrize("padding", ["0", "inf", "Infinity"])
def test_padding_rows_are_unmeasured(padding):
    noise = read_noise_grid(f"2 {padding}\n3 1.5\n4 2.5\n6 {padding}\n")
    np.testing.assert_allclose(noise[2:], [UNMEASURED_NOISE, 1.5, 2.5, *[UNMEASURED_NOISE] * 2])
    assert read_noise_grid("2 0\n6 0\n")[2:].max() < 1e-200


FISHER = pd.DataFrame([[1e4, 2e3], [2e3, 5e3]], index=["om", "h"], columns=["om", "h"])
COVARIANCE = pd.DataFrame(np.linalg.inv(FISHER), index=FISHER.index, columns=FISHER.index)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("fisher.mat", "#     om,      h\n" + FISHER.to_csv(sep="\t", header=False, index=False)),
        ("inv_fisher.mat", "#  om,   h\n" + COVARIANCE.to_csv(sep="\t", header=False, index=False)),
        ("f.csv", FISHER.to_csv()),
        ("f.csv", FISHER.to_csv(index=False)),
        ("f.csv", FISHER.to_csv(header=False)),
        ("f.csv", FISHER[::-1].to_csv()),
        ("f.txt", FISHER.to_string()),
        ("f.csv", "My survey;;\n" + FISHER.to_csv(sep=";", decimal=",", index_label="parameter")),
        ("covariance.csv", COVARIANCE.to_csv()),
        ("inv_cov.csv", FISHER.to_csv()),
        ("f.txt", "# om h\n# made today\n1e4 2e3\n2e3 5e3\n".replace("made today", "l = 2 to 9")),
    ],
)
def test_matrix_layouts_give_same_fisher_matrix(name, text):
    Path(name).write_text(text)
    tensors = load_tensors(name, {"om": 0.3, "h": 0.7})
    assert tensors.parameters == ("om", "h")
    np.testing.assert_allclose(tensors.F, FISHER)


def test_fiducial_is_read_from_cosmosis_file():
    header = "#c--om\tc--h\tC--SIGMA_8\n#sampler=fisher\n#n_varied=2\n## [runtime]\n#mu_0=0.3\n"
    Path("f.txt").write_text(header + "1e4\t2e3\n2e3\t5e3\n#mu_1=0.7\n")
    tensors = load_tensors("f.txt")
    assert dict(zip(tensors.parameters, tensors.fiducial)) == {"c--om": 0.3, "c--h": 0.7}


def test_matrix_of_ambiguous_kind_is_rejected():
    FISHER.to_csv("fisher_cov.csv")
    with pytest.raises(InputError, match="Fisher matrix or a covariance"):
        load_tensors("fisher_cov.csv", {"om": 0.3, "h": 0.7})


def test_saving_matrix_does_not_replace_paramnames_of_chain():
    FISHER.to_csv("f.csv")
    tensors = load_tensors("f.csv", {"om": 0.3, "h": 0.7})
    save_tensors(tensors, "again.txt")
    save_tensors(tensors.fixed("h"), "again.txt")
    assert load_tensors("again.txt").parameters == ("om",)
    Path("planck.paramnames").write_text("omegabh2 \\Omega_b h^2\n")
    with pytest.raises(InputError, match="does not describe a Fisher matrix"):
        save_tensors(tensors, "planck.txt")
    assert Path("planck.paramnames").read_text().startswith("omegabh2")
