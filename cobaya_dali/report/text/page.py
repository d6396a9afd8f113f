"""The self-contained HTML report of a forecast, and the template that a sweep's report shares."""

import json
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from cobaya_dali.report.text.constraints import HTML
from cobaya_dali.report.text.markup import (
    create_label_renderer,
    render_banner,
    render_definition_list,
    render_headed_list,
    render_image,
    render_paragraph,
    render_section,
    render_table,
)
from cobaya_dali.report.text.option_values import format_option_value
from cobaya_dali.report.text.summary_view import SummaryView

# The papers that every report cites, by arXiv number.
METHOD_CITATIONS = {
    "2211.06534": "Ryan, Stevenson, Trendafilova & Meyers, for the test of Fisher forecasts",
    "1401.6892": "Sellentin, Quartin & Amendola, for DALI",
    "2005.05290": "Torrado & Lewis, for Cobaya",
    "1910.13970": "Lewis, for GetDist",
}
ESTIMATES_INTRODUCTION = (
    "<p>Fisher takes the posterior for a Gaussian. DALI (the Derivative Approximation for "
    "LIkelihoods) adds the next order, and so can bend.</p>"
)


def render_result_page(
    title: str, view: SummaryView, labels: Mapping[str, str], images: Mapping[str, bytes]
) -> str:
    """Return the report of one result: its limits, figures, checks, settings and citations.

    `images` holds a PNG for each of 'staircase', 'profiles' and 'experiment' that was drawn.
    """
    summary = view.summary
    verdict = view.verdict
    render_label = create_label_renderer(view.marginals[verdict.best], labels)
    sections = [
        render_banner("invalid", *view.format_bias_notice()) if "bias" in summary else "",
        render_table(view.build_bias_table(), render_label),
        render_banner(verdict.fisher, view.format_headline(), verdict.reason),
        render_table(view.build_limit_table(HTML), render_label),
        render_paragraph(view.format_figures_of_merit()),
        render_section("The posterior", render_image("The posterior", images.get("staircase"))),
        render_section(
            "The best fit",
            *(render_table(table, render_label) for table in view.build_best_fit_tables()),
        ),
        render_section(
            "Profile likelihoods",
            render_table(view.build_profile_table(HTML), render_label),
            render_image("Profile likelihoods", images.get("profiles")),
        ),
        render_section(
            "The checks",
            *(render_headed_list(heading, findings) for heading, findings in view.group_checks()),
            "<h3>Every estimate</h3>",
            ESTIMATES_INTRODUCTION,
            render_table(view.build_estimate_table(HTML), render_label),
            render_table(view.build_pair_table(), escape),
        ),
        render_section("The experiment", render_image("The experiment", images.get("experiment"))),
    ]
    details = {key: summary[key] for key in ("fiducial", "steps", "exact") if key in summary}
    experiments = summary.get("experiments", {})
    return render_page(title, sections, summary["provenance"], experiments, details)


def render_page(
    title: str,
    sections: Sequence[str],
    provenance: Mapping[str, Any],
    experiments: Mapping[str, Mapping[str, Any]],
    details: Mapping[str, Any],
) -> str:
    """Fill the page template with HTML `sections`, followed by the settings and citations.

    `experiments` maps the title of each mock experiment to its settings. `details` is shown as
    JSON, together with `provenance`.
    """
    template = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    run_fragments = [render_definition_list(_describe_run(provenance))]
    for experiment_title, settings in experiments.items():
        entries = [(name, format_option_value(value)) for name, value in settings.items()]
        run_fragments.append(
            f"<h3>{escape(experiment_title)}</h3>{render_definition_list(entries)}"
        )
    citations = METHOD_CITATIONS | provenance.get("cite", {})
    return template.substitute(
        name=escape(title),
        sections="\n".join(filter(None, sections)),
        run="\n".join(run_fragments),
        provenance=escape(json.dumps({**details, **provenance}, indent=2, ensure_ascii=False)),
        papers="".join(
            f'<li>{escape(citation)} (<a href="https://arxiv.org/abs/{escape(arxiv_id)}">'
            f"arXiv:{escape(arxiv_id)}</a>)</li>"
            for arxiv_id, citation in citations.items()
        ),
    )


def _describe_run(provenance: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield (name, description) for the components, inputs and versions in `provenance`."""
    for block in ("theory", "likelihood"):
        if provenance.get(block):
            descriptions = [
                _describe_component(name, options) for name, options in provenance[block].items()
            ]
            yield block.title(), ", ".join(descriptions)
    for key in ("tensors", "chain"):
        if provenance.get(key):
            yield key.title(), str(provenance[key])
    if provenance.get("fixed"):
        assignments = [f"{name} = {value}" for name, value in provenance["fixed"].items()]
        yield "Fixed", ", ".join(assignments)
    yield (
        "Run",
        "{created}, with cobaya_dali {cobaya_dali} and Cobaya {cobaya}".format(**provenance),
    )


def _describe_component(name: str, options: Mapping[str, Any]) -> str:
    qualifiers = [str(options[key]) for key in ("preset", "measured", "version") if key in options]
    return f"{name} ({', '.join(qualifiers)})" if qualifiers else name
