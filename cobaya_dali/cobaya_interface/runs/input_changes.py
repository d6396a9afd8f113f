"""Parameter changes to a user's input, shared by the `models` and `unmodelled` options."""

from collections.abc import Collection, Mapping
from typing import Any

from cobaya.input import merge_params_info

from cobaya_dali.cobaya_interface.model.user_input import UserInput


def apply_parameter_changes(
    user_input: UserInput,
    changes: Mapping[str, Any],
    mock_names: Collection[str],
    fiducial_values: Mapping[str, float],
) -> UserInput:
    """Return the input with `changes` merged into `params`, as Cobaya merges two inputs.

    In the `fiducial` of each mock, the changed parameters are replaced by `fiducial_values`.
    """
    params = user_input.copy_block("params")
    merged = merge_params_info([params, changes])
    likelihoods = user_input.copy_block("likelihood")
    for name in mock_names:
        fiducial = user_input.completed_info["likelihood"][name]["fiducial"]
        fiducial = {key: value for key, value in fiducial.items() if key not in changes}
        fiducial.update(fiducial_values)
        likelihoods[name] = user_input.build_entry("likelihood", name, {"fiducial": fiducial}, name)
    params.update({name: merged[name] for name in changes})
    return user_input.with_blocks(params=params, likelihood=likelihoods)
