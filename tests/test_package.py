"""The package's import order, its dependencies, and its descriptions in Cobaya's tools."""

import ast
import re
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest
from cobaya.bib import get_bib_component, get_desc_component
from cobaya.input import get_default_info
from support import EXAMPLES_DIRECTORY

import cobaya_dali

PACKAGE = Path(cobaya_dali.__file__).parent
# Each entry may import only from itself and from those before it. A module belongs to the longest
# entry that its name starts with. A package's own modules come before its subpackages, unless they
# are listed.
IMPORT_ORDER = """
    errors version log_filters options numerics sampling problem derivatives surrogates optimize
    dali posterior statistics verdict pipeline physics physics.cmb physics.galaxies
    io io.tables io.formats io.chain_files io.cache
    report report.summary report.text report.figures report.result report.loading report.overlay
    report.sweep
    cobaya_interface cobaya_interface.model cobaya_interface.evaluation cobaya_interface.runs
    cobaya_interface.sweep theories
    likelihoods.common likelihoods.cmb likelihoods.galaxies likelihoods samplers api
"""
LAYERS = IMPORT_ORDER.split()
# For each library, the first layer that may import it.
FIRST_IMPORTERS = {
    "getdist": "io",
    "matplotlib": "io",
    "cobaya": "cobaya_interface",
    "mpi4py": "cobaya_interface",
}
COMPONENTS = {
    "likelihood": "MockCMB MockBAO MockPhotometric MockSpectroscopic BBN Chronometers BAO Quasars "
    "GaussianData DALI",
    "theory": "Background Abundances Emulator",
    "sampler": "Forecast Compare Overlay",
}


def iterate_imports(path):
    """Yield the dotted name of everything that a file imports, also inside its functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def module_imports():
    """The imports of each module, by its name within the package."""
    return {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): set(iterate_imports(path))
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "__init__.py"
    }


def get_layer_index(name):
    layers = [layer for layer in LAYERS if f"{name}.".startswith(f"{layer}.")]
    return LAYERS.index(max(layers, key=len))


def get_libraries(imports):
    return {name.split(".")[0] for name in imports}


def test_every_subpackage_is_a_layer():
    directories = {path.parent.relative_to(PACKAGE) for path in PACKAGE.glob("*/**/__init__.py")}
    assert {".".join(directory.parts) for directory in directories} <= set(LAYERS)


def test_packages_and_subpackages_import_in_one_direction(module_imports):
    violations = [
        (module, name)
        for module, imports in module_imports.items()
        for name in imports
        if name.startswith("cobaya_dali.")
        and get_layer_index(name.removeprefix("cobaya_dali.")) > get_layer_index(module)
    ]
    assert not violations


@pytest.mark.parametrize(("library", "layer"), FIRST_IMPORTERS.items())
def test_lower_layers_do_not_import_library(module_imports, library, layer):
    for module, imports in module_imports.items():
        if get_layer_index(module) < LAYERS.index(layer):
            assert library not in get_libraries(imports), module


def test_file_readers_do_not_import_pickle(module_imports):
    for module, imports in module_imports.items():
        assert not (module.startswith("io.") and "pickle" in get_libraries(imports)), module


def test_no_test_imports_the_benchmarks():
    for path in Path(__file__).parent.rglob("*.py"):
        assert "benchmarks" not in get_libraries(iterate_imports(path)), path


def test_only_the_clock_module_measures_time(module_imports):
    importers = {
        module
        for module, imports in module_imports.items()
        if get_libraries(imports) & {"time", "timeit"}
    }
    # The MPI executor only sleeps between polls.
    assert importers == {"numerics.clock", "cobaya_interface.evaluation.mpi_executor"}


def test_declared_dependencies_match_the_imported_libraries(module_imports):
    libraries = get_libraries(set().union(*module_imports.values()))
    libraries -= {*sys.stdlib_module_names, "cobaya_dali", "primat"}
    declared = {
        re.match(r"\w+", line)[0] for line in requires("cobaya_dali") if "extra" not in line
    }
    # Only Cobaya imports CAMB.
    assert {name.replace("yaml", "pyyaml") for name in libraries} == declared - {"camb"}


def test_no_export_loads_camb_or_matplotlib():
    script = "from cobaya_dali import *; import sys\n"
    script += "assert not {'camb', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.full
def test_run_succeeds_without_mpi4py():
    script = "import sys; sys.modules['mpi4py'] = None; import cobaya; cobaya.run(sys.argv[1])"
    subprocess.run(
        [sys.executable, "-c", script, EXAMPLES_DIRECTORY / "bbn.yaml"], check=True, timeout=120
    )
    assert Path("chains/bbn.summary.json").exists()


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, names in COMPONENTS.items() for name in names.split()]
)
def test_cobaya_doc_and_bib_describe_every_component(kind, name):
    name = f"cobaya_dali.{name}"
    assert get_default_info(name, kind, return_yaml=True, yaml_expand_defaults=False).startswith(
        "# "
    )
    assert "eprint" in get_bib_component(name, kind)
    assert get_desc_component(name, kind)
