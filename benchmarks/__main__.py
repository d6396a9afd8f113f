"""Print every measurement of the benchmarks page, with its peer's value and its target."""

import argparse
import importlib
import logging
import os
from pathlib import Path

# Times are for one thread. This must precede the import of NumPy.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TQDM_DISABLE"] = "1"

# The module that defines `benchmark_SECTION`, for each section.
SECTION_MODULES = {
    "calls": "peers",
    "likelihood": "peers",
    "sampling": "peers",
    "comparison": "peers",
    "imports": "peers",
    "sizes": "scaling",
    "many_parameters": "scaling",
    "tables": "scaling",
    "ranks": "scaling",
    "spectra": "cmb",
    "experiment": "cmb",
    "sweep": "cmb",
    "presets": "presets",
    "sat": "cmb_foregrounds",
    "s4": "cmb_foregrounds",
    "lat": "cmb_foregrounds",
    "litebird": "cmb_foregrounds",
    "euclid": "galaxies",
    "euclid_shear": "galaxies",
    "lsst": "galaxies",
    "photometric_likelihood": "galaxies",
    "planck": "real_data",
    "extensions": "real_data",
    "costly_likelihoods": "real_data",
    "logp_only": "real_data",
    "full_shape": "real_data",
    "minima": "best_fits",
    "small_interfaces": "interfaces",
    "large_interfaces": "interfaces",
    "figures": "interfaces",
    "cheap": "calibration",
    "costly": "calibration",
    "readme": "calibration",
    "nautilus": "calibration",
}


def load_benchmark(section):
    """Import and return the function that runs `section`."""
    module = importlib.import_module(f"benchmarks.{SECTION_MODULES[section]}")
    return getattr(module, f"benchmark_{section}")


def main():
    """Run the sections that the command line names, or all of them."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTION_MODULES)}; all by default"
    )
    parser.add_argument(
        "--output-directory", default="chains/benchmarks", help="for the files that runs write"
    )
    arguments = parser.parse_args()
    unknown_sections = set(arguments.sections) - set(SECTION_MODULES)
    if unknown_sections:
        parser.error(f"unknown section {', '.join(unknown_sections)}")
    logging.disable(logging.WARNING)
    # Import first, so that a missing dependency fails before any long run.
    benchmarks = {name: load_benchmark(name) for name in arguments.sections or SECTION_MODULES}
    Path(arguments.output_directory).mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.output_directory)
    for section, run_benchmark in benchmarks.items():
        print(f"{section}: {run_benchmark.__doc__}", flush=True)
        run_benchmark()


if __name__ == "__main__":
    main()
