"""Load and save tensors in any supported format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.derivatives.tensors import Tensors
from cobaya_dali.errors import InputError
from cobaya_dali.io.formats.matrices import read_matrix, write_cosmicfish
from cobaya_dali.io.formats.matrix_kind import COVARIANCE, MATRIX_KINDS
from cobaya_dali.io.formats.tensor_file import read_tensor_file, write_tensor_file


def load_tensors(
    source: str | Path | Tensors | None,
    fiducial: Mapping[str, float] | None = None,
    kind: str | None = None,
) -> Tensors:
    """Read a .tensors.npz file, another code's Fisher matrix, or a Cobaya .covmat.

    Parameters
    ----------
    source : path or Tensors
        The file to read. Tensors are validated against `fiducial` and returned.
    fiducial : mapping, optional
        The fiducial values that a text file lacks. A .covmat has none.
    kind : {"fisher", "covariance"}, optional
        Overrides the kind of matrix that a text file's name and title imply.
    """
    if source is None:
        raise InputError("tensors: give the path of a .tensors.npz file or a Fisher matrix.")
    user_fiducial = options.parse_number_mapping(
        options.default_to_empty(fiducial), None, "fiducial"
    )
    if kind is not None:
        options.parse_choice(kind, MATRIX_KINDS, "kind")
    if kind == COVARIANCE and (isinstance(source, Tensors) or Path(source).suffix == ".npz"):
        raise InputError(f"kind: {source} holds tensors, not a covariance. Remove `kind`.")
    if isinstance(source, Tensors):
        tensors = source
    else:
        tensors = _read_tensors(Path(source).expanduser(), user_fiducial, kind)
    tensors.require_fiducial(user_fiducial)
    return tensors


def _read_tensors(path: Path, user_fiducial: dict[str, float], kind: str | None) -> Tensors:
    """Read `path` in the format that its extension implies."""
    if path.suffix == ".npz":
        return read_tensor_file(path)
    if path.suffix in (".pkl", ".pickle"):
        raise InputError(
            f"{path} is a pickle, which can run code. If you trust it, load it yourself and pass "
            "the dictionary to from_fisherlens."
        )
    matrix = read_matrix(path, user_fiducial, kind)
    fiducial = options.parse_mapping(
        user_fiducial | matrix.fiducial, None, f"fiducial, for {path},", required=matrix.names
    )
    point = [fiducial[name] for name in matrix.names]
    return Tensors.from_arrays(matrix.names, point, matrix.fisher, labels=matrix.labels)


def save_tensors(tensors: Tensors, path: str | Path) -> None:
    """Write a tensor file if `path` ends in .npz, or F in CosmicFish's format for .txt or .dat."""
    if Path(path).suffix == ".npz":
        write_tensor_file(tensors, path)
    elif Path(path).suffix in (".txt", ".dat"):
        write_cosmicfish(tensors, Path(path))
    else:
        raise InputError(f"{path} must end in .npz for tensors, or .txt or .dat for CosmicFish.")


def from_fisherlens(
    results: Mapping[str, Any], experiment: Any, spectra: str, fsky: float
) -> Tensors:
    """Convert a FisherLens dictionary, whose tensors are for the full sky and have no priors.

    Parameters
    ----------
    results : mapping
        The dictionary that FisherLens saved, already loaded.
    experiment
        The key or index of one experiment in `results`.
    spectra : {"lensed", "unlensed", "delensed"}
    fsky : float
        The sky fraction by which to scale the tensors.
    """
    required_keys = ("fisherGaussian", "cosmoParams", "cosmoFid")
    options.parse_mapping(results, None, "The FisherLens dictionary", required=required_keys)
    blocks = []
    for key in ("fisherGaussian", "DALI3Gaussian", "DALI4Gaussian"):
        if key not in results:
            continue
        try:
            block_by_spectra = results[key][experiment]
        except (KeyError, IndexError, TypeError) as error:
            raise InputError(f"experiment: {key} has no entry {experiment!r}.") from error
        spectra_key = options.parse_choice(spectra, block_by_spectra, "spectra")
        blocks.append(np.asarray(block_by_spectra[spectra_key]))
    names = list(results["cosmoParams"])
    fiducial = results["cosmoFid"]
    if isinstance(fiducial, Mapping):
        fiducial_by_name = options.parse_mapping(fiducial, None, "cosmoFid", required=names)
        fiducial = [fiducial_by_name[name] for name in names]
    full_sky_tensors = Tensors.from_arrays(names, fiducial, *blocks)
    return full_sky_tensors.scaled(options.parse_number(fsky, "fsky", above=0, maximum=1))
