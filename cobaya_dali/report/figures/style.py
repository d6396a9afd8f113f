"""Colors (Okabe & Ito's) and line styles that suit color-blind readers and grayscale printing."""

from typing import Any

# All estimates of the exact posterior share one style, whether or not they have converged.
_EXACT_KINDS = ("exact", "checked", "unconverged")
POSTERIOR_COLORS = dict.fromkeys(_EXACT_KINDS, "#E69F00") | {
    "dali": "#009E73",
    "fisher": "#332288",
    "concave": "#D55E00",
}
POSTERIOR_LINE_STYLES = dict.fromkeys(_EXACT_KINDS, "-") | {"dali": "--", "fisher": ":"}
COLOR_CYCLE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LINE_STYLE_CYCLE = ("-", "--", "-.", ":")
VERDICT_MARKERS = {"valid": "o", "borderline": "s", "invalid": "X"}


def get_curve_style(index: int) -> dict[str, Any]:
    """Return Matplotlib's `color` and `linestyle` keywords for the curve at `index`."""
    return {
        "color": COLOR_CYCLE[index % len(COLOR_CYCLE)],
        "linestyle": LINE_STYLE_CYCLE[index % len(LINE_STYLE_CYCLE)],
    }
