"""Recorded calls of Cobaya's provider, by which products that are not standard are stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cobaya_dali.cobaya_interface.model.record_entries import CALL_ENTRY_PREFIX
from cobaya_dali.io.cache.disk_cache import compute_digest


@dataclass(frozen=True)
class ProviderCall:
    """One call of a `get_` method of the provider, with its arguments."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def requirement(self) -> str:
        """The name of the requirement that the call reads."""
        return self.args[0] if self.method == "get_result" else self.method.removeprefix("get_")

    @property
    def entry_name(self) -> str:
        """The name of the record entry that holds the call's return value."""
        return f"{CALL_ENTRY_PREFIX}{self.method} {compute_digest([self.args, self.kwargs])}"


class RecordingProxy:
    """Wraps a supplier, and passes each call for a product and its return value to `on_call`."""

    def __init__(self, supplier: Any, on_call: Callable[[ProviderCall, Any], None]) -> None:
        self._supplier = supplier
        self._on_call = on_call

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._supplier, name)
        if not name.startswith("get_") or name == "get_param":
            return attribute

        def call_and_record(*args: Any, **kwargs: Any) -> Any:
            return_value = attribute(*args, **kwargs)
            self._on_call(ProviderCall(name, args, kwargs), return_value)
            return return_value

        return call_and_record
