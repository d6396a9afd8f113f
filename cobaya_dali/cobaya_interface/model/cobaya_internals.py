"""Every use of a private name of Cobaya. Each has a test that detects a change in Cobaya."""

import inspect
import os
from collections.abc import Collection
from typing import Any

from cobaya.model import Model
from cobaya.output import Output
from cobaya.run import run
from cobaya.sampler import Sampler

#: The attribute in which a CMBlikes keeps the function that evaluates its quadratic form.
QUADRATIC_FORM_ATTRIBUTE = "_fast_chi_squared"


def get_current_run_input() -> dict[str, Any] | None:
    """Return the input of the enclosing `cobaya.run`, or None if there is no such call.

    A sampler receives only the model, whose construction has consumed parts of the input.
    """
    return _get_run_variable("info")


def get_current_run_output() -> Output | None:
    """Return the output driver of the enclosing `cobaya.run`, if it has created one.

    Cobaya passes it to a sampler only after it has overwritten the earlier run's records.
    """
    return _get_run_variable("out")


def _get_run_variable(name: str) -> Any:
    """Return a local variable of the innermost `cobaya.run` on the stack, or None."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not run.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get(name)


def redirect_records(output: Output, directory: str) -> None:
    """Make Cobaya read and write the .input.yaml and .updated.* files in `directory`."""
    for attribute in ("file_input", "file_updated", "dump_file_updated"):
        file_name = os.path.basename(getattr(output, attribute))
        setattr(output, attribute, os.path.join(directory, file_name))


def get_component_order(model: Model) -> list[Any]:
    """Return the components in dependency order."""
    return list(model._component_order)


def get_upstream_components(model: Model, component: Any) -> set[Any]:
    """Return the components on which `component` depends, directly or indirectly."""
    return model._dependencies[component]


def get_indirect_inputs(model: Model, component: Any) -> set[str]:
    """Return the input parameters that affect `component` other than as its arguments."""
    return model._params_of_dependencies[get_component_order(model).index(component)]


def set_current_state(component: Any, state: dict[str, Any] | None) -> None:
    """Set the state that a component's getters read. With None, every getter raises."""
    if state is None:
        vars(component).pop("_current_state", None)
    else:
        component._current_state = state


def allow_changes_on_resume(sampler: type[Sampler], options: Collection[str]) -> None:
    """Allow a sampler's `options` to differ from those of the run that `-r` resumes."""
    sampler._at_resume_prefer_new = list(options)


class QuietlySeededSampler(Sampler):
    """A sampler that creates its own generators, so Cobaya does not warn of a fixed seed."""

    def _set_rng(self) -> None:
        pass
