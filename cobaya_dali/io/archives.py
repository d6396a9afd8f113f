"""Read and write NumPy .npz archives, which have checksums and here never contain pickles."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.io.atomic import open_atomically
from cobaya_dali.numerics.arrays import Array


def write_archive(path: str | Path, arrays: dict[str, Any]) -> None:
    """Write `arrays` to an .npz file, replacing it atomically."""
    with open_atomically(path) as stream:
        np.savez(stream, **arrays)


def read_archive(path: str | Path, keys: Collection[str] | None = None) -> dict[str, Array]:
    """Return the arrays of an .npz file by key: those among `keys`, or by default all."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
                if keys is None or name.removesuffix(".npy") in keys
            }
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is damaged, or is not an .npz of plain arrays ({error}). "
            "Copy it again, or rerun the forecast that wrote it."
        ) from error


def require_format_version(content: dict[str, Any], max_version: int) -> None:
    """Raise InputError if the `format_version` in a file's `content` exceeds `max_version`.

    The message is a clause, to which the caller prepends the file's path.
    """
    version = options.parse_integer(content.get("format_version", 1), "format_version")
    if version > max_version:
        raise InputError(
            f"it has format version {version}, which is newer than this cobaya_dali reads "
            f"({max_version}). Upgrade cobaya_dali."
        )
