"""The user's original Cobaya input, from which a model and its variants are built."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from cobaya.component import get_component_class
from cobaya.input import update_info
from cobaya.model import Model
from cobaya.tools import deepcopy_where_possible

from cobaya_dali import options

# The blocks of a Cobaya input that define a model.
_MODEL_BLOCKS = ("params", "likelihood", "theory", "prior", "auto_params")
# The top-level options of a Cobaya input that `Model` takes.
_MODEL_OPTIONS = ("packages_path", "stop_at_error")


class UserInput:
    """An immutable copy of the parts of a Cobaya input that define a model.

    `Model.info()` is not a substitute, since building a model consumes some of their entries.
    """

    def __init__(self, info: Mapping[str, Any]) -> None:
        keys = (*_MODEL_BLOCKS, *_MODEL_OPTIONS)
        model_info = {key: info[key] for key in keys if info.get(key) is not None}
        self._info = deepcopy_where_possible(model_info)

    @cached_property
    def completed_info(self) -> dict[str, Any]:
        """The input with every component's defaults filled in."""
        return dict(update_info(self._info))

    def copy_block(self, name: str) -> dict[str, Any]:
        """Return a deep copy of one block, without defaults."""
        return deepcopy_where_possible(self._info.get(name, {}))

    def with_blocks(self, **blocks: Mapping[str, Any]) -> UserInput:
        """Return a copy of the input in which `blocks` replace those of the same names."""
        return UserInput(self._info | blocks)

    def build_entry(self, block: str, name: str, changes: Any, option: str) -> dict[str, Any]:
        """Return the entry of component `name` in `block`, with `changes` applied to its options.

        A nested option, written as a mapping or as a dotted path, is merged with its current
        value by `merge_nested`. Only `fiducial` is replaced entirely, since it is one point.
        `option` names `changes` in error messages.
        """
        definition = self.copy_block(block)[name] or {}
        entry = definition if isinstance(definition, dict) else {"external": definition}
        changes = options.expand_dotted_keys(options.parse_mapping(changes, None, option))
        options.parse_mapping(changes, self.completed_info[block][name], option)
        nested_changes = {
            key: value
            for key, value in changes.items()
            if isinstance(value, Mapping) and key != "fiducial"
        }
        entry |= {key: value for key, value in changes.items() if key not in nested_changes}
        if not nested_changes:
            return entry
        # A changed `preset` changes the defaults with which the nested options are merged.
        completed_entry = update_info({block: {name: entry}})[block][name]
        exclusive_keys = _get_exclusive_keys(block, name, entry)
        merged = options.merge_nested(completed_entry, nested_changes, exclusive_keys)
        return entry | {key: merged[key] for key in nested_changes}

    def build_model(self) -> Model:
        """Build the Cobaya model. Unlike `get_model`, this does not change the log level."""
        info = deepcopy_where_possible(self.completed_info)
        return Model(
            info["params"],
            info["likelihood"],
            info.get("prior"),
            info.get("theory"),
            packages_path=info.get("packages_path"),
            stop_at_error=info.get("stop_at_error", False),
        )


def _get_exclusive_keys(
    block: str, name: str, entry: Mapping[str, Any]
) -> Mapping[str, Collection[str]]:
    """Return the mutually exclusive keys for `merge_nested`, if the component's class has any."""
    component_class = entry.get("external") or get_component_class(
        name, block, entry.get("python_path"), entry.get("class")
    )
    return getattr(component_class, "get_exclusive_keys", dict)()
