"""Flatten the slow block's named, nested results at one point into a vector and a structure.

The structure is JSON text that maps each entry's name to a template, which is one of

    ["text", value]                         a string or None, which takes no space in the vector
    ["array", shape, dtype_kind]            numbers; a complex one takes two elements
    ["list" or "tuple", [template, ...]]
    ["dict", [[repr(key), template], ...]]

Structures are stored in caches and emulator files, so this encoding must not change.
"""

import ast
import itertools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.interpolate import make_interp_spline

from cobaya_dali.numerics.arrays import Array

type Template = list[Any]
type Decoder = Callable[[Array], Any]

# Entries with this prefix hold (k, z, P or ln P), on grids that depend on the cosmology.
POWER_GRID_PREFIX = "get_Pk_grid"
# Recomputed values must agree to this relative tolerance, which allows for reordered sums.
RECOMPUTATION_TOLERANCE = 1e-9


class NonNumericEntryError(Exception):
    """An entry cannot be represented by a fixed-size vector. The argument is the entry's name."""


@dataclass(frozen=True)
class FlatRecord:
    """The numbers of all entries in one `vector`, and the JSON `structure` that rebuilds them."""

    structure: str
    vector: Array

    @classmethod
    def from_entries(cls, entries: Mapping[str, Any]) -> FlatRecord:
        """Flatten dicts, lists, tuples, arrays, numbers, strings and None, nested in any way.

        Raises NonNumericEntryError for an entry that holds any other type.
        """
        leaves: list[Array] = [np.empty(0)]
        templates = {}
        for name, entry in entries.items():
            try:
                templates[name] = _encode_value(entry, leaves)
            except TypeError as error:
                raise NonNumericEntryError(name) from error
        return cls(json.dumps(templates), np.concatenate(leaves))

    def is_close_to(self, other: FlatRecord | None) -> bool:
        """Return whether `other` has the same structure and, up to rounding, the same values."""
        if other is None or other.structure != self.structure:
            return False
        return bool(
            np.allclose(
                self.vector, other.vector, rtol=RECOMPUTATION_TOLERANCE, atol=0, equal_nan=True
            )
        )


class RecordSchema:
    """The position of each entry in the vectors of all records that have one `structure`.

    Attributes
    ----------
    columns : dict
        The slice of the vector that holds each entry, by name.
    vector_size : int
        The length of the vector.
    """

    def __init__(self, structure: str) -> None:
        self.structure = structure
        self._templates = json.loads(structure)
        self.columns: dict[str, slice] = {}
        self.vector_size = 0
        self._decoders: dict[str, Decoder] = {}
        for name, template in self._templates.items():
            start = self.vector_size
            self.vector_size += _count_elements(template)
            self.columns[name] = slice(start, self.vector_size)

    def extract_entry(self, name: str, vector: Array) -> Any:
        """Rebuild the entry `name` from a copy of its part of `vector`, (vector_size,)."""
        if name not in self._decoders:
            self._decoders[name] = _build_decoder(self._templates[name], 0)
        return self._decoders[name](vector[self.columns[name]].copy())

    def __getstate__(self) -> dict[str, Any]:
        # The decoders are closures, which cannot be pickled. They are rebuilt on demand.
        return vars(self) | {"_decoders": {}}

    def conform_record(self, record: FlatRecord, reference: Array) -> Array:
        """Return the vector of `record` in this schema, (vector_size,).

        P(k) is interpolated to the grids in `reference`, which is a vector in this schema. Raises
        NonNumericEntryError for any other entry whose template differs.
        """
        if record.structure == self.structure and POWER_GRID_PREFIX not in self.structure:
            return record.vector
        source_schema = RecordSchema(record.structure)
        vector = np.empty(self.vector_size)
        for name, columns in self.columns.items():
            if name.startswith(POWER_GRID_PREFIX):
                power_grid = _interpolate_power_grid(
                    source_schema.extract_entry(name, record.vector),
                    self.extract_entry(name, reference),
                )
                vector[columns] = FlatRecord.from_entries({name: power_grid}).vector
            elif source_schema._templates[name] == self._templates[name]:
                vector[columns] = record.vector[source_schema.columns[name]]
            else:
                raise NonNumericEntryError(name)
        return vector


def _encode_value(value: Any, leaves: list[Array]) -> Template:
    """Return the template of `value`, and append its numbers to `leaves` as flat float arrays.

    Raises TypeError for an unsupported type. Subclasses of list, tuple and ndarray are
    unsupported, since they could not be rebuilt.
    """
    if value is None or isinstance(value, str):
        return ["text", value]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_encode_value(item, leaves) for item in value]]
    if isinstance(value, dict):
        keys = [key.item() if isinstance(key, np.generic) else key for key in value]
        if not all(isinstance(key, str | int | float | tuple) for key in keys):
            raise TypeError(keys)
        pairs = [
            [repr(key), _encode_value(item, leaves)] for key, item in zip(keys, value.values())
        ]
        return ["dict", pairs]
    if type(value) is not np.ndarray and not isinstance(value, int | float | complex | np.number):
        raise TypeError(value)
    array = np.asarray(value)
    dtype_kind = array.dtype.kind
    if dtype_kind not in "fiubc":
        raise TypeError(value)
    flat_array = array.astype(complex if dtype_kind == "c" else float).ravel()
    leaves.append(flat_array.view(float))
    return ["array", list(array.shape), dtype_kind]


def _get_child_templates(template: Template) -> list[Template]:
    """Return the templates of the items of a list, tuple or dict."""
    tag, children = template
    return [child for _, child in children] if tag == "dict" else children


def _count_elements(template: Template) -> int:
    """Return the number of elements that a value with this template occupies in the vector."""
    if template[0] == "text":
        return 0
    if template[0] == "array":
        _, shape, dtype_kind = template
        return math.prod(shape) * (2 if dtype_kind == "c" else 1)
    return sum(map(_count_elements, _get_child_templates(template)))


def _build_decoder(template: Template, start: int) -> Decoder:
    """Return a function that rebuilds a value from the elements of a vector at offset `start`."""
    tag, content = template[:2]
    if tag == "text":
        return lambda vector: content
    if tag == "array":
        return _build_array_decoder(template, start)
    children = _get_child_templates(template)
    starts = itertools.accumulate(map(_count_elements, children), initial=start)
    decoders = list(map(_build_decoder, children, starts))
    if tag == "dict":
        keys = [ast.literal_eval(key) for key, _ in content]
        return lambda vector: {key: decode(vector) for key, decode in zip(keys, decoders)}
    container_type = list if tag == "list" else tuple
    return lambda vector: container_type(decode(vector) for decode in decoders)


def _build_array_decoder(template: Template, start: int) -> Decoder:
    """Return the decoder of an array template. Indexing with () turns a 0-d array into a scalar."""
    _, shape, dtype_kind = template
    elements = slice(start, start + _count_elements(template))
    if dtype_kind in "iub":
        integer_type = bool if dtype_kind == "b" else int
        return lambda vector: vector[elements].round().astype(integer_type).reshape(shape)[()]
    if dtype_kind == "f" and len(shape) == 1:
        return lambda vector: vector[elements]
    element_type = complex if dtype_kind == "c" else float
    return lambda vector: vector[elements].view(element_type).reshape(shape)[()]


def _interpolate_power_grid(
    grid: tuple[Array, ...], reference: tuple[Array, ...]
) -> tuple[Array, ...]:
    """Return `grid` on the k and z of `reference`, by cubic splines in ln k and z.

    Each is a tuple (k, z, values), where `values` has the shape (len(z), len(k)).
    """
    values = grid[2]
    new_k, new_z = reference[:2]
    if not np.isfinite(values).all():
        return new_k, new_z, np.full_like(reference[2], np.nan)
    values = _interpolate_axis(values, 1, np.log(grid[0]), np.log(new_k))
    values = _interpolate_axis(values, 0, grid[1], new_z)
    return new_k, new_z, values


def _interpolate_axis(values: Array, axis: int, old_nodes: Array, new_nodes: Array) -> Array:
    """Interpolate a two-dimensional array along `axis`, with linear extrapolation."""
    if np.array_equal(old_nodes, new_nodes):
        return values
    nodes, indices = np.unique(old_nodes, return_index=True)
    degree = min(3, len(nodes) - 1)
    spline = make_interp_spline(nodes, values.take(indices, axis), degree, axis=axis)
    # A cubic would diverge beyond the outer nodes, where the spectrum follows a power law.
    clipped_nodes = new_nodes.clip(nodes[0], nodes[-1])
    overshoot = np.expand_dims(new_nodes - clipped_nodes, 1 - axis)
    return spline(clipped_nodes) + spline(clipped_nodes, 1) * overshoot
