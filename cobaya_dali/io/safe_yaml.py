"""Load untrusted YAML files as data, without constructing Python objects."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cobaya_dali.errors import InputError

# Nested aliases expand exponentially. The record of a real chain has a few thousand nodes.
MAX_EXPANDED_NODES = 5_000_000
_TAG_PREFIX = "tag:yaml.org,2002:"
# The Python tags that are aliases of standard YAML types.
_PLAIN_TYPES = {
    "tuple": "seq",
    "list": "seq",
    "dict": "map",
    "float": "float",
    "int": "int",
    "str": "str",
}


@dataclass(frozen=True)
class UnloadedValue:
    """The placeholder for a node whose `tag` would run code or read another file."""

    tag: str


class _DataLoader(yaml.SafeLoader):
    """A safe loader that accepts every tag, and reads 1e-9 as a number, as Cobaya does."""


_DataLoader.add_implicit_resolver(
    f"{_TAG_PREFIX}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
for _python_type, _yaml_type in _PLAIN_TYPES.items():
    _DataLoader.add_constructor(
        f"{_TAG_PREFIX}python/{_python_type}",
        yaml.SafeLoader.yaml_constructors[_TAG_PREFIX + _yaml_type],
    )
_DataLoader.add_multi_constructor("", lambda loader, tag, node: UnloadedValue(tag))


def load_yaml_data(path: Path) -> Any:
    """Return the content of `path`, with an `UnloadedValue` for each non-standard tag."""
    try:
        loader = _DataLoader(path.read_text(encoding="utf-8-sig"))
        root_node = loader.get_single_node()
        if root_node is None:
            return None
        if _count_expanded_nodes(root_node, {}) > MAX_EXPANDED_NODES:
            raise ValueError(f"its aliases expand to over {MAX_EXPANDED_NODES:,} values")
        return loader.construct_document(root_node)
    except RecursionError as error:
        raise InputError(f"Cannot read {path}: it is recursive or nested too deeply.") from error
    except (OSError, ValueError, LookupError, AttributeError, yaml.YAMLError) as error:
        # PyYAML raises built-in errors for a scalar that does not fit its explicit tag.
        raise InputError(f"Cannot read {path}: {error}") from error


def _count_expanded_nodes(node: yaml.Node, counts: dict[yaml.Node, int]) -> int:
    """Count the nodes under `node` with every alias expanded. `counts` memoizes the result."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in counts:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        counts[node] = 1 + sum(_count_expanded_nodes(child, counts) for child in children)
    return counts[node]
