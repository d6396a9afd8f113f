"""Minimum CAMB accuracy settings that likelihoods apply where the input does not set them."""

from typing import Any

from cobaya.model import Model
from cobaya.theories.camb import CAMB

# The `extra_args` of CAMB that a mock likelihood may raise.
ADJUSTABLE_SETTINGS = ("lens_potential_accuracy", "k_per_logint")


def get_accuracy_settings(component: Any) -> dict[str, Any]:
    """Return the effective ADJUSTABLE_SETTINGS of a CAMB component, or {} for any other.

    The component's input does not show values that `raise_camb_accuracy` has set.
    """
    extra_args = component.extra_args if isinstance(component, CAMB) else {}
    return {name: extra_args[name] for name in ADJUSTABLE_SETTINGS if name in extra_args}


def raise_camb_accuracy(model: Model, **minimum_values: float) -> None:
    """Raise CAMB's `extra_args` to at least `minimum_values`, except those that the input sets.

    Call this before the first evaluation. Theories other than CAMB are not modified.
    """
    for name, theory in model.theory.items():
        if not isinstance(theory, CAMB):
            continue
        user_args: dict[str, Any] = model.info()["theory"][name].get("extra_args") or {}
        for key, minimum in minimum_values.items():
            if user_args.get(key) is None:
                theory.extra_args[key] = max(minimum, theory.extra_args.get(key) or 0)
