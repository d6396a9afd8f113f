"""Cache slow evaluations on disk, where any number of MPI ranks and jobs may share them.

    ROOT/KEY/NAMESPACE/witness.json   the verification point, recomputed before any reuse
                       POINT.npz      the record of one point
                       runs/RUN.json  one run's initial and final state

KEY is a digest of the cache key, which describes the theory as the input does. No key can cover
everything that a theory reads, so each recomputation that contradicts the stored results creates
a new namespace under the same key.
"""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali.errors import ForecastError, InputError
from cobaya_dali.io.archives import read_archive, write_archive
from cobaya_dali.io.atomic import write_text
from cobaya_dali.io.cache.flat_record import FlatRecord
from cobaya_dali.io.json_values import to_canonical_json
from cobaya_dali.numerics.arrays import Array

log = logging.getLogger("forecast")

# The file in each namespace that holds its metadata.
METADATA_FILE_NAME = "witness.json"


def compute_digest(value: Any) -> str:
    """Return a 128-bit hash of nested plain values and arrays, in hexadecimal.

    Any other object contributes only its name; see `to_canonical_json`.
    """
    return hashlib.sha256(json.dumps(to_canonical_json(value)).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class DiskCache:
    """A cache's root directory, and the namespaces that this job has verified or created."""

    root: Path
    verified_directories: set[Path] = field(default_factory=set)


class CacheNamespace:
    """The stored evaluations of one theory, for as long as it reproduces them.

    `metadata` holds JSON values. Its key "witness" is the verification point, which has one value
    for each slow parameter.
    """

    def __init__(self, directory: Path, metadata: dict[str, Any]) -> None:
        self.directory = directory
        self.metadata = metadata

    @classmethod
    def find_all(cls, root: Path, cache_key: Any) -> list[CacheNamespace]:
        """Return the existing namespaces for `cache_key`, newest first."""
        paths = (root / compute_digest(cache_key)).glob(f"*/{METADATA_FILE_NAME}")
        return [cls(path.parent, metadata) for path, metadata in _read_json_files(paths)]

    @classmethod
    def create(
        cls, root: Path, cache_key: Any, identity: Any, metadata: dict[str, Any]
    ) -> CacheNamespace:
        """Create a namespace for `cache_key`.

        `identity` derives from the theory's results, so jobs that agree on those share a directory.
        """
        namespace = cls(root / compute_digest(cache_key) / compute_digest(identity), metadata)
        with _suppress_write_errors(root):
            write_text(namespace.directory / METADATA_FILE_NAME, json.dumps(metadata))
        return namespace

    def load_record(self, point: Array) -> FlatRecord | None:
        """Return the record at `point`, (slow_count,), or None if it is missing or damaged."""
        try:
            arrays = read_archive(self._get_record_path(point))
            return FlatRecord(str(arrays["structure"]), arrays["vector"])
        except InputError, KeyError:
            return None

    def store_record(self, point: Array, record: FlatRecord) -> None:
        """Store the record at `point`, (slow_count,)."""
        arrays = {"point": point, "structure": record.structure, "vector": record.vector}
        with _suppress_write_errors(self._root):
            write_archive(self._get_record_path(point), arrays)

    def load_points(self) -> Array:
        """Return the points of all readable records, (record_count, slow_count)."""
        points = []
        for path in sorted(self.directory.glob("*.npz")):
            with contextlib.suppress(InputError, KeyError):
                points.append(read_archive(path, ["point"])["point"])
        return np.reshape(points, (len(points), len(self.metadata["witness"])))

    def load_run_metadata(self, run_key: str) -> dict[str, Any] | None:
        """Return the metadata of one run, or None if that run has not started."""
        for _, metadata in _read_json_files([self._get_run_path(run_key)]):
            return metadata
        return None

    def iterate_finished_runs(self) -> Iterator[dict[str, Any]]:
        """Yield the final state of each finished run, stored under the key "left", newest first."""
        for _, metadata in _read_json_files(self.directory.glob("runs/*.json")):
            if "left" in metadata:
                yield metadata["left"]

    def store_run_metadata(self, run_key: str, metadata: dict[str, Any]) -> None:
        """Replace the metadata of one run."""
        with _suppress_write_errors(self._root):
            write_text(self._get_run_path(run_key), json.dumps(metadata))

    @property
    def _root(self) -> Path:
        return self.directory.parents[1]

    def _get_record_path(self, point: Array) -> Path:
        # Adding zero converts -0.0 to 0.0.
        return self.directory / f"{compute_digest(point + 0.0)}.npz"

    def _get_run_path(self, run_key: str) -> Path:
        return self.directory / "runs" / f"{run_key}.json"


def load_or_compute(directory: Path, inputs: Any, compute: Callable[[], Array]) -> Array:
    """Return the result of `compute`, memoized in `directory`. It must depend only on `inputs`."""
    path = directory / f"{compute_digest(inputs)}.npz"
    try:
        return read_archive(path)["result"]
    except InputError:
        result = compute()
    with _suppress_write_errors(directory.parent):
        write_archive(path, {"result": result})
    return result


def _read_json_files(paths: Iterable[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each readable JSON file's path and content, newest first.

    Other jobs may delete any of the files at any time.
    """
    timestamped_paths = []
    for path in paths:
        with contextlib.suppress(OSError):
            timestamped_paths.append((path.stat().st_mtime_ns, path))
    for _, path in sorted(timestamped_paths, reverse=True):
        with contextlib.suppress(OSError, ValueError):
            yield path, json.loads(path.read_text())


@contextlib.contextmanager
def _suppress_write_errors(root: Path) -> Iterator[None]:
    """Turn a failed write into a warning, since the cache only saves time."""
    try:
        yield
    except ForecastError:
        _warn_unwritable_once(root)


@functools.cache
def _warn_unwritable_once(root: Path) -> None:
    log.warning("The cache in %s cannot be written, so new evaluations will not be kept.", root)
