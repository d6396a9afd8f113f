"""Read and write Fisher matrices and covariances in the text formats of other codes."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cobaya_dali import options
from cobaya_dali.derivatives.tensors import Tensors
from cobaya_dali.errors import DegeneracyError, InputError
from cobaya_dali.io.atomic import open_atomically, write_text
from cobaya_dali.io.formats.matrix_kind import COVARIANCE, FISHER, get_kinds_in_name, infer_kind
from cobaya_dali.io.tables.headers import generate_header_splits
from cobaya_dali.io.tables.lines import NUMBER_PATTERN, read_lines, strip_markup
from cobaya_dali.io.tables.table import Table, read_table
from cobaya_dali.numerics.arrays import Array, invert_fisher_matrix, symmetrize_matrix

# The fractions by which a .covmat's correlations are reduced, tried in order. The last leaves a
# diagonal matrix, which is always accepted.
SHRINKAGE_FRACTIONS = (0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)
# The number of randomly rescaled copies of a .covmat that must also have positive eigenvalues.
PERTURBATION_COUNT = 64
# The relative standard deviation of each parameter's scale in those copies.
PERTURBATION_SCALE = 1e-3
# The last word of a .paramnames line is a fiducial value, possibly malformed, if it matches this.
_FIDUCIAL_PATTERN = re.compile(r"[-+\N{MINUS SIGN}]?[\d.][\d.,]*([eEdD][-+]?\d+)?|nan")


@dataclass(frozen=True)
class NamedMatrix:
    """A Fisher matrix, with its parameters' names and any fiducials and labels in its files."""

    names: tuple[str, ...]
    fisher: Array
    fiducial: dict[str, float]
    labels: dict[str, str]


class _ParamnamesEntry(NamedTuple):
    """One line of a .paramnames file."""

    name: str
    label: str
    fiducial: float | None


class _HeaderCandidate(NamedTuple):
    """One way to read a line above a matrix as the names of its columns."""

    known_name_count: int
    is_uncommented: bool
    names: list[str]


def read_matrix(
    path: Path, expected_names: Collection[str] = (), kind: str | None = None
) -> NamedMatrix:
    """Read a Fisher matrix or a covariance, as written by other codes, pandas or a spreadsheet.

    Names come from the adjacent .paramnames file, or else from the header or the row labels.

    Parameters
    ----------
    expected_names : collection of str
        Parameter names that distinguish the header from a comment with as many words.
    kind : {"fisher", "covariance"}, optional
        By default it is inferred from the file's name and title. A covariance is inverted.
    """
    table = read_table(path)
    matrix = table.to_matrix()
    cosmosis_settings = _read_cosmosis_settings(path)
    # CosmoSIS copies its whole input above the matrix, so those lines are not a title.
    title_lines = [] if cosmosis_settings else table.preamble
    is_covariance = (kind or infer_kind(path, title_lines)) == COVARIANCE

    paramnames_path = path.with_suffix(".paramnames")
    entries = _read_paramnames(paramnames_path) if paramnames_path.exists() else []
    known_names = {*expected_names, *(entry.name for entry in entries)}
    if cosmosis_settings:
        header = _find_cosmosis_names(table)
    else:
        header = _find_parameter_names(table, known_names)
    matrix, header = _apply_row_labels(table, matrix, header, known_names)
    matrix = symmetrize_matrix(matrix, f"The matrix in {path}")

    # A chain's .paramnames also lists derived parameters, so it does not describe the .covmat.
    if is_covariance and known_names & set(header) and not _has_all_fiducials(entries):
        entries = []
    names = _resolve_names(path, entries, header, len(matrix))
    if is_covariance:
        matrix = _invert_covariance(matrix, names, path)

    fiducial = {
        name: options.parse_number(cosmosis_settings[f"mu_{index}"], f"{path}: mu_{index}")
        for index, name in enumerate(names)
        if f"mu_{index}" in cosmosis_settings
    }
    fiducial |= {entry.name: entry.fiducial for entry in entries if entry.fiducial is not None}
    labels = {entry.name: entry.label for entry in entries if entry.label}
    return NamedMatrix(names, matrix, fiducial, labels)


def _apply_row_labels(
    table: Table, matrix: Array, header: list[str], known_names: set[str]
) -> tuple[Array, list[str]]:
    """Return `matrix` and `header`, reconciled with the table's row labels if it has any.

    Labels that are the header's names reorder the rows. Other labels replace a header that has
    none of the `known_names`.
    """
    label_column = table.numeric_columns.start - 1
    row_labels = table.get_text_column(label_column) if label_column >= 0 else []
    if not row_labels or not all(row_labels):
        return matrix, header
    if set(row_labels) & set(header):
        if sorted(row_labels) != sorted(header):
            table.raise_row_error(0, "the rows and the columns have different names")
        names = options.parse_names(header, str(table.path))
        return matrix[[row_labels.index(name) for name in names]], header
    if known_names & set(header):
        return matrix, header
    return matrix, row_labels


def _resolve_names(
    path: Path, entries: list[_ParamnamesEntry], header: list[str], row_count: int
) -> tuple[str, ...]:
    """Return the validated names in the .paramnames `entries`, or else those in `header`."""
    paramnames_path = path.with_suffix(".paramnames")
    source = paramnames_path if entries else path
    names = options.parse_names([entry.name for entry in entries] or header, str(source))
    if len(names) != row_count:
        raise InputError(
            f"{source} names {len(names)} parameters, but the matrix has {row_count} rows. List "
            f"one for each row, in {paramnames_path.name} or in a comment line just above the "
            "matrix."
        )
    # The two files may name a parameter differently, but a shared name must have the same index.
    for header_name, name in zip(header, names):
        if header_name != name and header_name in names:
            raise InputError(
                f"{path} and {paramnames_path.name} list the parameters in different orders."
            )
    return names


def _invert_covariance(covariance: Array, names: tuple[str, ...], path: Path) -> Array:
    """Return the Fisher matrix for a covariance that was read from `path`."""
    try:
        return invert_fisher_matrix(covariance, names)
    except DegeneracyError as error:
        degenerate_names = ", ".join(error.parameters)
        raise InputError(
            f"The covariance in {path} is not positive definite in {degenerate_names}."
        ) from error


def _read_cosmosis_settings(path: Path) -> dict[str, str]:
    """Return the `#key=value` lines of a CosmoSIS file, or an empty dict for any other file."""
    matches = (re.fullmatch(r"#(\w+)=(\S+)\s*", line) for line in read_lines(path))
    settings = {match[1]: match[2] for match in matches if match}
    return settings if {"n_varied", "sampler"} & set(settings) else {}


def _find_cosmosis_names(table: Table) -> list[str]:
    """Return the varied parameters in a line of `section--name`, which derived ones may follow."""
    lines = [line for line in table.preamble if re.match(r"#\s*\w+--\w", line)] or table.preamble
    header_line = lines[0] if lines else ""
    return header_line.lstrip("#").split()[: len(table.data_columns)]


def _find_parameter_names(table: Table, known_names: set[str]) -> list[str]:
    """Return the names in the line that has one for each column and the most `known_names`.

    Ties go to an uncommented line, and then to the line nearest to the matrix.
    """
    data_columns = table.data_columns
    candidates = []
    for line in reversed(table.preamble):
        for cells in generate_header_splits(line):
            # The column of row labels may have a name too.
            if len(cells) == table.column_count and table.column_count > len(data_columns):
                names = [cells[column].strip() for column in data_columns]
            else:
                names = [cell.strip() for cell in cells]
            has_number = any(map(NUMBER_PATTERN.fullmatch, names))
            if len(names) == len(data_columns) and all(names) and not has_number:
                known_count = len(known_names & set(names))
                candidates.append(_HeaderCandidate(known_count, bool(strip_markup(line)), names))
    if not candidates:
        return []
    best = max(
        candidates, key=lambda candidate: (candidate.known_name_count, candidate.is_uncommented)
    )
    for candidate in candidates:
        is_permuted = candidate.names != best.names and sorted(candidate.names) == sorted(
            best.names
        )
        if is_permuted and candidate.is_uncommented == best.is_uncommented:
            table.raise_row_error(0, "two lines above it list the parameters, in different orders")
    return best.names


def _read_paramnames(path: Path) -> list[_ParamnamesEntry]:
    """Read lines of a name, an optional LaTeX label and an optional fiducial value."""
    entries = []
    for line_number, line in enumerate(read_lines(path), start=1):
        words = line.partition("#")[0].split()
        if not words:
            continue
        if not re.fullmatch(r"[^\s,;\"']+", words[0]):
            raise InputError(
                f"{path}, line {line_number}: separate the name, label and value by spaces."
            )
        fiducial = None
        if len(words) > 1 and _FIDUCIAL_PATTERN.fullmatch(words[-1]):
            number_text = words.pop().upper().replace("D", "E")
            fiducial = options.parse_number(
                number_text, f"{path}, line {line_number}: the fiducial"
            )
        # GetDist marks a derived parameter with an asterisk.
        entries.append(_ParamnamesEntry(words[0].rstrip("*"), " ".join(words[1:]), fiducial))
    return entries


def _has_all_fiducials(entries: list[_ParamnamesEntry]) -> bool:
    return all(entry.fiducial is not None for entry in entries)


def write_cosmicfish(tensors: Tensors, path: Path) -> None:
    """Write F under a header of names, and a .paramnames file with labels and fiducials."""
    if get_kinds_in_name(path) == {COVARIANCE}:
        raise InputError(
            f"{path} would hold a Fisher matrix under the name of a covariance, and be inverted "
            "when it is read. Choose another name."
        )
    lines = []
    for name, value in zip(tensors.parameters, tensors.fiducial.tolist()):
        label = " ".join(tensors.labels.get(name, name).split())
        lines.append(f"{name}    {label}    {value!r}\n")
    paramnames_path = path.with_suffix(".paramnames")
    if paramnames_path.exists() and not _is_fisher_file_pair(path, paramnames_path):
        raise InputError(
            f"{paramnames_path} does not describe a Fisher matrix in {path.name}, and would be "
            "replaced. Choose another name."
        )
    write_text(paramnames_path, "".join(lines))
    _write_matrix(tensors.F, tensors.parameters, path)


def _is_fisher_file_pair(matrix_path: Path, paramnames_path: Path) -> bool:
    """Return whether both files describe one Fisher matrix, rather than, for example, a chain."""
    try:
        entries = _read_paramnames(paramnames_path)
        if not _has_all_fiducials(entries):
            return False
        return len(entries) == len(read_matrix(matrix_path, kind=FISHER).names)
    except InputError:
        return False


def write_covmat(covariance: Array, names: Sequence[str], path: str | Path) -> None:
    """Write a proposal covariance for Cobaya's mcmc, shrinking its correlations if necessary.

    Cobaya requires the unscaled matrix to have positive eigenvalues. With scales as different as
    those of As = 2e-9 and mnu, rounding errors often violate that, so slightly perturbed copies
    must pass the test too.
    """
    rng = np.random.default_rng(0)
    scales = 1 + PERTURBATION_SCALE * rng.standard_normal((PERTURBATION_COUNT, len(names), 1))
    for shrinkage in SHRINKAGE_FRACTIONS:
        shrunk = (1 - shrinkage) * covariance + shrinkage * np.diag(np.diag(covariance))
        perturbed = scales * shrunk * scales.transpose(0, 2, 1)
        eigenvalues = np.linalg.eigvals(np.vstack([shrunk[None], perturbed]))
        if (eigenvalues.real > 0).all():
            break
    _write_matrix(shrunk, names, path)


def _write_matrix(matrix: Array, names: Sequence[str], path: str | Path) -> None:
    header = " ".join(names)
    with open_atomically(path) as stream:
        np.savetxt(stream, matrix, fmt="%.17g", delimiter="\t", header=header, encoding="utf-8")
