"""Access to the data files that are distributed with the package."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

PACKAGE_DATA_DIRECTORY = Path(__file__).parents[2] / "data"


@cache
def load_package_yaml(name: str) -> dict[str, Any]:
    """Load the YAML file `name` of the package. The result is cached and must not be modified."""
    return yaml.safe_load((PACKAGE_DATA_DIRECTORY / name).read_bytes())
