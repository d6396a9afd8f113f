"""Nested options merge in `configurations`, `sweep` and `unmodelled`."""

import pytest
from support import GAUSSIAN_DATA, MOCK_CMB, build_decay_info, build_toy_cmb_info, load_example_info

from cobaya_dali import InputError, forecast
from cobaya_dali.cobaya_interface.model.user_input import UserInput
from cobaya_dali.cobaya_interface.sweep.configurations import expand_configurations
from cobaya_dali.likelihoods.cmb.presets import get_cmb_preset
from cobaya_dali.options import merge_nested

KNEES = {"t": {"ell": 100, "slope": -3}, "p": {"ell": 50, "slope": -1}}


def expand_entry(info, changes, grid=None):
    """Return the entry of the only likelihood, in a configuration with those `changes`."""
    (name,) = info["likelihood"]
    grid = grid and {name: grid}
    (configuration,) = expand_configurations({"label": {name: changes}}, grid, UserInput(info), 0)
    return configuration.likelihoods[name]


@pytest.mark.parametrize(
    ("changes", "grid"),
    [
        ({"knees": {"p": {"ell": 70}}}, None),
        ({"knees.p": {"ell": 70}}, None),
        ({"knees.p.ell": 70}, None),
        ({}, {"knees": [{"p": {"ell": 70}}]}),
        ({"knees": {"p": {"ell": 1}}}, {"knees.p.ell": [70]}),
    ],
)
def test_every_notation_changes_only_the_named_entry(changes, grid):
    entry = expand_entry(build_toy_cmb_info(knees=KNEES), changes, grid)
    assert entry["knees"] == {"t": {"ell": 100, "slope": -3}, "p": {"ell": 70, "slope": -1}}


def test_sweep_merges_with_configuration_changes():
    entry = expand_entry(
        build_toy_cmb_info(knees=KNEES),
        {"knees": {"t": {"ell": 9}}},
        {"knees": [{"p": {"ell": 7}}]},
    )
    assert entry["knees"] == {"t": {"ell": 9, "slope": -3}, "p": {"ell": 7, "slope": -1}}


def test_null_clears_an_entry_and_an_empty_mapping_clears_the_option():
    entry = expand_entry(build_toy_cmb_info(knees=KNEES), {"ell_ranges": {"te": None}, "knees": {}})
    assert entry["ell_ranges"] == {"tt": [2, 300], "te": None, "ee": [2, 400]}
    assert entry["knees"] == {}


def test_nested_option_merges_with_preset_of_configuration():
    info = {"likelihood": {MOCK_CMB: {"preset": "so_lat", "fiducial": {}}}}
    entry = expand_entry(info, {"preset": "so_lat_goal", "knees": {"t": {"slope": -2}}})
    expected = get_cmb_preset("so_lat_goal")["knees"]["t"]["ell"]
    assert expected != get_cmb_preset("so_lat")["knees"]["t"]["ell"]
    assert entry["knees"]["t"] == {"ell": expected, "slope": -2}


def test_photometric_nuisance_keeps_its_other_entries():
    info = load_example_info("euclid_shear")
    (name,) = info["likelihood"]
    info["likelihood"][name]["nuisance"] = {"A_IA": [-5, 5], "m": 0.001}
    entry = expand_entry(info, {"nuisance": {"m": 0.002}})
    assert entry["nuisance"] == {"A_IA": [-5, 5], "m": 0.002}


def test_photometric_changes_keep_preset_entries_and_drop_exclusive_keys():
    info = load_example_info("euclid_shear")
    (name,) = info["likelihood"]
    info["likelihood"][name]["sources"] = {"bins": 3, "scatter": 0.03}
    entry = expand_entry(info, {"sources": {"edges": [0, 1, 2]}, "alignment": {"A_IA": 1}})
    assert entry["sources"] == {"edges": [0, 1, 2], "scatter": 0.03}
    assert entry["alignment"] == {"A_IA": 1, "eta_IA": -0.41, "beta_IA": 2.17}


@pytest.mark.full
@pytest.mark.simulated_clock
def test_unmodelled_merges_a_nested_option():
    def compute_bias(changes):
        scales = {"dust": 2, "synchrotron": 3}
        info = build_toy_cmb_info(frequencies_ghz=[90], foregrounds=[*scales], galaxy_scale=scales)
        result = forecast(info, check=False, unmodelled={"likelihood": {MOCK_CMB: changes}})
        return result.summary()["bias"]

    expected = compute_bias({"galaxy_scale": {"dust": 4, "synchrotron": 3}})
    assert expected["amplitude"]["fisher"] != 0
    assert compute_bias({"galaxy_scale": {"dust": 4}}) == expected
    assert compute_bias({"galaxy_scale.dust": 4}) == expected


def test_fiducial_is_replaced_instead_of_merged():
    entry = UserInput(build_decay_info()).build_entry(
        "likelihood", GAUSSIAN_DATA, {"fiducial": {"a": 2}}, "models"
    )
    assert entry["fiducial"] == {"a": 2}


def test_unknown_option_is_rejected():
    with pytest.raises(InputError, match="Did you mean 'knees'"):
        UserInput(build_toy_cmb_info()).build_entry(
            "likelihood", MOCK_CMB, {"knes.p": 1}, "unmodelled"
        )


def test_exclusive_keys_remove_each_other_and_arguments_are_not_modified():
    exclusive = {"file": ["z0"]}
    base = {"sources": {"z0": 1, "density": 2}}
    from_file = merge_nested(base, {"sources": {"file": "n.txt"}}, exclusive)
    assert from_file == {"sources": {"file": "n.txt", "density": 2}}
    assert merge_nested(from_file, {"sources": {"z0": 1}}, exclusive) == base
    assert base == {"sources": {"z0": 1, "density": 2}}
