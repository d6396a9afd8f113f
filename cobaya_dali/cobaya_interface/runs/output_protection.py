"""Prevent Cobaya from overwriting an earlier run's input records before a rerun finishes.

The records are the files in which Cobaya dumps the input, such as PREFIX.updated.yaml.
"""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable

from cobaya import mpi
from cobaya.output import Output

from cobaya_dali.cobaya_interface.model.cobaya_internals import redirect_records
from cobaya_dali.errors import InputError
from cobaya_dali.io.chain_files.metadata import require_no_other_chain
from cobaya_dali.io.input_records import (
    RECORD_AND_BACKUP_SUFFIX_PATTERN,
    read_input_records,
    restore_input_records,
    write_input_records,
)
from cobaya_dali.io.output_paths import OUTPUT_SUFFIX_PATTERN, list_output_suffixes

# The suffix of any sampler's chain files.
CHAIN_SUFFIX_PATTERN = r"\d+\.txt"

# The outputs that `protect_earlier_run` has already handled.
_protected_outputs = weakref.WeakSet[Output]()


def get_output_prefix(output: Output) -> str:
    """Return the `output` option, with its directory."""
    return os.path.join(output.folder, output.prefix)


def protect_earlier_run(output: Output | None, check_prefix: Callable[[str], None]) -> None:
    """Restore the records that `-f` has deleted, and send the new run's to a temporary directory.

    Every rank calls this, since every rank dumps records. It has no effect on a second call, or
    on an unused prefix, where `--test` should still write the .updated.yaml. `check_prefix`
    raises an InputError for a prefix that the sampler rejects.
    """
    if not output or output in _protected_outputs:
        return
    _protected_outputs.add(output)
    prefix = get_output_prefix(output)
    pattern = f"{OUTPUT_SUFFIX_PATTERN}|{CHAIN_SUFFIX_PATTERN}|{RECORD_AND_BACKUP_SUFFIX_PATTERN}"
    if not list_output_suffixes(prefix, pattern):
        return
    directory = tempfile.mkdtemp(prefix="cobaya_dali_")
    weakref.finalize(output, shutil.rmtree, directory, ignore_errors=True)
    redirect_records(output, directory)
    # The sampler reports a rejected prefix later, from a hook whose errors Cobaya does not reword.
    with contextlib.suppress(InputError):
        if not output.force:
            # Cobaya loads the records to compare the inputs, which executes any code in them.
            check_prefix(prefix)
            write_input_records(os.path.join(directory, output.prefix), read_input_records(prefix))
        elif mpi.is_main_process():
            # Backups do not describe a chain that another sampler has written since.
            require_no_other_chain(prefix)
            restore_input_records(prefix)


def read_current_records(output: Output) -> dict[str, bytes]:
    """Return the records that Cobaya has dumped for the current run, by suffix."""
    return read_input_records(os.path.join(os.path.dirname(output.file_updated), output.prefix))
