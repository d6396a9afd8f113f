"""Every snippet and command in the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

import cobaya
import numpy as np
import pytest
from cobaya.yaml import yaml_load
from support import EXAMPLES_DIRECTORY, get_moments, read_summary, run_cobaya

from docs.generate import build_option_reference
from tests.reference.cmb_forecasts import (
    SAT_FISHER_ERRORS,
    SAT_R_UPPER_LIMIT,
    build_white_noise_sat_info,
)

REPOSITORY_ROOT = EXAMPLES_DIRECTORY.parent
PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
# Measured: 44 calls. The margin allows for the dependence on timing. The benchmarks compare the
# count with its target of 20.
MAX_SAT_THEORY_CALLS = 55


@pytest.mark.full
def test_upper_limit_on_r_with_camb_matches_reference():
    result = run_cobaya(build_white_noise_sat_info())
    np.testing.assert_allclose(get_moments(result, "fisher")[1], SAT_FISHER_ERRORS, rtol=0.01)
    marginal = read_summary("chains/so_sat")["marginals"]["exact"]["r"]
    assert marginal["limit"] == "upper"
    assert marginal["upper95"] == pytest.approx(SAT_R_UPPER_LIMIT, rel=0.03)
    assert result.theory_calls <= MAX_SAT_THEORY_CALLS


def test_option_reference_matches_generated_text():
    path = REPOSITORY_ROOT / "docs" / "reference" / "options.md"
    assert path.read_text() == build_option_reference()


@pytest.mark.full
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_snippets_run_and_links_resolve(page):
    """Code blocks marked sh, python or yaml are run in order. Those marked text are not."""
    Path("yaml_examples").symlink_to(EXAMPLES_DIRECTORY)
    text = page.read_text()
    namespace = {"__name__": "__main__"}
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": search_path}
    for language, code in re.findall(r"```(sh|python|yaml)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, namespace)
        elif language == "yaml":
            cobaya.run(yaml_load(code))
        else:
            # The package is already installed, and running pytest here would recurse.
            commands = re.sub(r"pip install \S+ && |pytest", "", code)
            subprocess.run(["bash", "-ec", commands], check=True, env=environment, timeout=300)
    for link_target in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]+)', text):
        assert (page.parent / link_target).exists(), link_target
