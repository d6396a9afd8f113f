"""Name, list and replace the files under an output prefix, which all belong to one run.

Each `*_SUFFIX_PATTERN` is a regular expression for the part of a file name after the prefix.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cobaya_dali.errors import InputError
from cobaya_dali.io.atomic import translate_write_errors

# A chain, with GetDist's companion files.
_CHAIN_SUFFIX_PATTERN = r"1\.txt|paramnames|ranges|properties\.ini"
# The files that only the Forecast sampler writes.
SAMPLER_SUFFIX_PATTERN = (
    rf"{_CHAIN_SUFFIX_PATTERN}|(dali|unconverged)\.({_CHAIN_SUFFIX_PATTERN}|updated\.yaml)"
    r"|emulator\.npz"
)
# The files of an overlay.
OVERLAY_SUFFIX_PATTERN = r"triangle\.(png|pdf)|table\.tex"
# The files of any saved result, including a comparison.
REPORT_SUFFIX_PATTERN = r"staircase\.(png|pdf)|table\.tex|report\.html|samples\.npz|summary\.json"
# The files of a forecast's saved result.
FORECAST_SUFFIX_PATTERN = (
    rf"{REPORT_SUFFIX_PATTERN}|tensors\.npz|covmat|profiles\.(png|pdf)|experiment\.(csv|png|pdf)"
)
# The files of one row of a sweep.
_ROW_SUFFIX_PATTERN = (
    r"row\d+\.(tensors\.npz|samples\.npz|summary\.json|experiment\.csv|profiles\.(png|pdf))"
)
# The files of a sweep.
SWEEP_SUFFIX_PATTERN = (
    rf"{OVERLAY_SUFFIX_PATTERN}|report\.html|sweep\.(csv|png|pdf|json)|experiment\.(png|pdf)"
    rf"|{_ROW_SUFFIX_PATTERN}"
)
# Every result file that this package writes.
OUTPUT_SUFFIX_PATTERN = f"{SAMPLER_SUFFIX_PATTERN}|{FORECAST_SUFFIX_PATTERN}|{SWEEP_SUFFIX_PATTERN}"
# The presence of one of these files means that a run finished.
_COMPLETION_MARKERS = ("summary.json", "sweep.json")


def get_output_path(prefix: str | Path, suffix: str) -> Path:
    """Return PREFIX.suffix or, as in Cobaya, DIRECTORY/suffix if `prefix` ends in a slash."""
    prefix = os.fspath(prefix)
    separator = "." if os.path.basename(prefix) else ""
    return Path(prefix + separator + suffix).expanduser()


def list_output_suffixes(prefix: str | Path, pattern: str) -> list[str]:
    """Return the suffixes under `prefix` that match `pattern`, with any completion marker last."""
    # A dummy suffix separates the directory from the start of the file names, which may be empty.
    directory, dummy_name = os.path.split(get_output_path(prefix, "x"))
    directory = directory or "."
    name_start = re.escape(dummy_name.removesuffix("x"))
    file_names = sorted(os.listdir(directory)) if os.path.isdir(directory) else []
    matches = (re.fullmatch(f"{name_start}({pattern})", name) for name in file_names)
    suffixes = [match[1] for match in matches if match]
    return sorted(suffixes, key=lambda suffix: suffix in _COMPLETION_MARKERS)


def require_no_other_outputs(prefix: str | Path, replaced_pattern: str) -> None:
    """Raise InputError if `prefix` has a result file that does not match `replaced_pattern`."""
    for suffix in list_output_suffixes(prefix, OUTPUT_SUFFIX_PATTERN):
        if not re.fullmatch(replaced_pattern, suffix):
            raise InputError(
                f"{get_output_path(prefix, suffix)} is from another run, whose files would be "
                "mixed with these or lost. Choose another prefix."
            )


@contextmanager
def stage_outputs(prefix: str | Path, replaced_pattern: str) -> Iterator[str]:
    """Yield a staging prefix, whose files are moved to `prefix` if the block succeeds.

    Every old file that matches `replaced_pattern` is deleted before the first new one is moved, so
    that even a killed process cannot mix two runs. A completion marker is the first file to be
    deleted and the last to be moved.
    """
    directory = get_output_path(prefix, "x").parent
    with translate_write_errors(prefix):
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, prefix=".", suffix=".part") as staging_root:
            staging_prefix = os.path.join(
                staging_root, directory.absolute().name, os.path.basename(prefix)
            )
            yield staging_prefix
            for suffix in reversed(list_output_suffixes(prefix, replaced_pattern)):
                get_output_path(prefix, suffix).unlink()
            for suffix in list_output_suffixes(staging_prefix, ".+"):
                get_output_path(staging_prefix, suffix).replace(get_output_path(prefix, suffix))
