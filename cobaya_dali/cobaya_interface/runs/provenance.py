"""Build the provenance record of a result: versions, inputs and citations."""

import datetime
import re
from collections.abc import Iterable, Mapping
from typing import Any

import cobaya
from cobaya.model import Model

from cobaya_dali.cobaya_interface.runs.fingerprints import build_fingerprint
from cobaya_dali.derivatives.provenance import combine_provenances
from cobaya_dali.io.json_values import to_abridged_json
from cobaya_dali.version import __version__


def build_provenance(seed: int, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the creation time, the package versions, `seed` and `inputs`, as JSON values."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    versions = {"cobaya_dali": __version__, "cobaya": cobaya.__version__}
    return {"created": now, **versions, "seed": seed, **to_abridged_json(inputs)}


def build_forecast_provenance(model: Model, seed: int, unmodelled: Any) -> dict[str, Any]:
    """Return the provenance of a forecast, including that of any tensors that `model` uses."""
    components = [*model.theory.values(), *model.likelihood.values()]
    tensor_provenances = [getattr(component, "tensor_provenance", {}) for component in components]
    inputs = {"unmodelled": unmodelled, "cite": collect_citations(components)}
    record = build_provenance(seed, inputs)
    return record | describe_model(model) | combine_provenances(*tensor_provenances)


def describe_model(model: Model) -> dict[str, Any]:
    """Return the provenance entries against which `tensor_checks` validates a later model."""
    info = model.info()
    parameterization = model.parameterization
    fixed = parameterization.constant_params()
    options = {"fixed": fixed, "theory": info.get("theory"), "likelihood": info["likelihood"]}
    return to_abridged_json(options) | {
        "varied": [name for name in parameterization.input_params() if name not in fixed],
        "joint_priors": {name: list(prior.params) for name, prior in model.prior.external.items()},
        "fingerprints": {
            name: build_fingerprint(likelihood, info["likelihood"][name])
            for name, likelihood in model.likelihood.items()
        },
    }


def collect_citations(components: Iterable[Any]) -> dict[str, str]:
    """Return "Author et al., Title" for each paper in the components' BibTeX, by arXiv number."""
    bibtex = "".join(component.get_bibtex() or "" for component in components)
    citations = {}
    for entry in bibtex.split("@"):
        plain_entry = re.sub(r'[{}"\\]', "", entry)
        fields = dict(re.findall(r"(\w+)\s*=\s*(.+)", plain_entry))
        if not {"eprint", "author", "title"} <= fields.keys():
            continue
        authors = re.split(",| and ", fields["author"])[0]
        if " and " in fields["author"]:
            authors += " et al."
        title = fields["title"].strip(", ")
        citations[fields["eprint"].strip(", ")] = f"{authors}, {title}"
    return citations
