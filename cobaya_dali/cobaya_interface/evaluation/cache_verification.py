"""The stage of the set-up that opens the disk cache, after verifying it by recomputation.

A cache key cannot show an edit to a theory's code. So each key can have several namespaces, and one
is reused only if the theory reproduces its verification point and its extreme points.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.evaluation.cache_keys import build_cache_key
from cobaya_dali.cobaya_interface.evaluation.partition import SpeedPartition
from cobaya_dali.cobaya_interface.evaluation.profiling import ComponentProfile
from cobaya_dali.cobaya_interface.evaluation.runtime import ModelRuntime
from cobaya_dali.cobaya_interface.evaluation.slow_block import RecordCache
from cobaya_dali.cobaya_interface.evaluation.warm_start import find_extreme_points
from cobaya_dali.io.cache.disk_cache import CacheNamespace, DiskCache, compute_digest
from cobaya_dali.io.json_values import to_canonical_json
from cobaya_dali.numerics.arrays import Array

log = logging.getLogger("forecast")

# Each edit that leaves the verification point unchanged adds a namespace. At most this many are
# tested, since each costs up to two theory calls per slow parameter.
MAX_TESTED_NAMESPACES = 3


@dataclass(frozen=True)
class CacheLookup:
    """The unverified contents of the disk cache for one model's theories.

    Attributes
    ----------
    disk_cache : DiskCache or None
        None if caching is off.
    info : mapping
        The input, with its defaults.
    key : mapping
        The cache key of the theory block.
    namespaces : tuple of CacheNamespace
        Those under `key` whose slow parameters this model samples, newest first.
    """

    disk_cache: DiskCache | None
    info: Mapping[str, Any]
    key: Mapping[str, Any]
    namespaces: tuple[CacheNamespace, ...]


def look_up_cache(
    runtime: ModelRuntime, info: Mapping[str, Any], disk_cache: DiskCache | None
) -> CacheLookup:
    """Find the namespaces that may hold this model's results. This makes no theory call."""
    key = build_cache_key(info, runtime.components, runtime.components.theory_names)
    namespaces = [] if disk_cache is None else CacheNamespace.find_all(disk_cache.root, key)
    sampled_names = set(runtime.priors.names)
    usable_namespaces = tuple(
        namespace
        for namespace in namespaces
        if namespace.metadata["witness"].keys() <= sampled_names
    )
    return CacheLookup(disk_cache, info, key, usable_namespaces)


def open_cache(
    runtime: ModelRuntime,
    lookup: CacheLookup,
    profile: ComponentProfile,
    partition: SpeedPartition,
    preferred_start: Array,
) -> RecordCache:
    """Return the verified disk cache, and make the slow block on every rank use it.

    Caching is off if the first evaluation is at `preferred_start`, (n,), which verifies too little.
    """
    namespace = None
    is_verifiable = not np.array_equal(profile.first_evaluation.point, preferred_start)
    if lookup.disk_cache is not None and is_verifiable:
        namespace = _select_namespace(runtime, lookup.disk_cache, lookup, profile, partition)
    cache = RecordCache(namespace, partition.slow_indices)
    runtime.slow_block.configure(partition, cache)
    if namespace is not None:
        for evaluation in profile.evaluations:
            if cache.load_record(evaluation.point) is None:
                cache.store_record(evaluation.point, partition.extract_record(evaluation))
    return cache


def _select_namespace(
    runtime: ModelRuntime,
    disk_cache: DiskCache,
    lookup: CacheLookup,
    profile: ComponentProfile,
    partition: SpeedPartition,
) -> CacheNamespace:
    """Return an existing namespace that recomputation confirms, or else create one."""
    point = profile.first_evaluation.point
    slow_values = point[partition.slow_indices]
    record = partition.extract_record(profile.first_evaluation)
    slow_block_key = build_cache_key(lookup.info, runtime.components, partition.slow_components)
    # The keys of the metadata are a stored format. "witness" is the verification point.
    metadata: dict[str, Any] = {
        "witness": dict(zip(partition.slow_parameters, slow_values.tolist())),
        "slow": compute_digest(slow_block_key),
    }
    matching_namespaces = [
        namespace
        for namespace in lookup.namespaces
        if metadata.items() <= namespace.metadata.items()
        and record.is_close_to(namespace.load_record(slow_values))
    ]
    mismatches_by_namespace = []
    for namespace in matching_namespaces[:MAX_TESTED_NAMESPACES]:
        mismatches = []
        if namespace.directory not in disk_cache.verified_directories:
            mismatches = _find_mismatches(runtime, namespace, partition, point)
        if not mismatches:
            disk_cache.verified_directories.add(namespace.directory)
            runtime.budget.is_cache_reused = True
            return namespace
        mismatches_by_namespace.append(mismatches)

    if lookup.namespaces and not disk_cache.verified_directories:
        log.info("This theory does not reproduce the cached results, so a new cache is started.")
    metadata["seconds"] = to_canonical_json(profile.seconds)
    identity = [metadata, record.structure, record.vector, *mismatches_by_namespace]
    namespace = CacheNamespace.create(disk_cache.root, lookup.key, identity, metadata)
    disk_cache.verified_directories.add(namespace.directory)
    runtime.budget.is_cache_reused = False
    return namespace


def _find_mismatches(
    runtime: ModelRuntime, namespace: CacheNamespace, partition: SpeedPartition, base_point: Array
) -> list[Array | str]:
    """Recompute a namespace's extreme points, and return the new results that differ or fail.

    An edit may change a theory in only part of the posterior. `base_point`, (n,), supplies the fast
    parameters.
    """
    extreme_points = find_extreme_points(namespace)
    if not len(extreme_points):
        return []
    points = np.tile(base_point, (len(extreme_points), 1))
    points[:, partition.slow_indices] = extreme_points
    results = runtime.slow_block.compute_records(points, is_tracked=False)
    mismatches: list[Array | str] = []
    for slow_values, result in zip(extreme_points, results):
        if isinstance(result, str):
            mismatches.append(result)
            continue
        stored_record = namespace.load_record(slow_values)
        if stored_record is not None and not result.is_close_to(stored_record):
            mismatches.append(result.vector)
    return mismatches
