"""Back up and restore Cobaya's records of a run's input, which are stored with its results.

`cobaya-run -f` deletes the records before it imports any plugin, so each has a backup.
"""

from collections.abc import Mapping
from pathlib import Path

from cobaya_dali.io.atomic import open_atomically
from cobaya_dali.io.output_paths import get_output_path, list_output_suffixes

# Regular expressions for the part of a file name after the output prefix.
RECORD_SUFFIX_PATTERN = r"input\.yaml|updated\.(yaml|dill_pickle)"
RECORD_AND_BACKUP_SUFFIX_PATTERN = rf"({RECORD_SUFFIX_PATTERN})(\.bak)?"
BACKUP_EXTENSION = ".bak"


def read_input_records(prefix: str | Path) -> dict[str, bytes]:
    """Return the content of each record under `prefix`, by suffix."""
    suffixes = list_output_suffixes(prefix, RECORD_SUFFIX_PATTERN)
    return {suffix: get_output_path(prefix, suffix).read_bytes() for suffix in suffixes}


def write_input_records(prefix: str | Path, records: Mapping[str, bytes]) -> None:
    """Write each record, and its backup, under `prefix`."""
    for suffix, content in records.items():
        for extension in (BACKUP_EXTENSION, ""):
            with open_atomically(get_output_path(prefix, suffix + extension)) as stream:
                stream.write(content)


def restore_input_records(prefix: str | Path) -> None:
    """Replace the records under `prefix` by their backups, where those exist."""
    for backup_suffix in list_output_suffixes(prefix, rf"({RECORD_SUFFIX_PATTERN})\.bak"):
        record_path = get_output_path(prefix, backup_suffix.removesuffix(BACKUP_EXTENSION))
        with open_atomically(record_path) as stream:
            stream.write(get_output_path(prefix, backup_suffix).read_bytes())
