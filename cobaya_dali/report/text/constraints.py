"""Formatting of parameter constraints as plain text, LaTeX or HTML, with GetDist's rounding."""

import math
from dataclasses import dataclass

from getdist.types import NumberFormatter

from cobaya_dali.report.summary.marginals import CREDIBLE_PERCENTAGES, Marginal

# Significant digits of an error bar.
ERROR_DIGITS = 2
# Significant digits of a one-sided limit.
LIMIT_DIGITS = 3
# Significant digits of a parameter that does not vary.
CONSTANT_DIGITS = 6
# An error below this fraction of the value is floating-point rounding of a constant.
MIN_RELATIVE_ERROR = 1e-13
# The standard deviation represents a symmetric 68% interval if they agree to this fraction.
STD_TOLERANCE = 0.05

_FORMATTER = NumberFormatter()


@dataclass(frozen=True)
class Notation:
    """The `str.format` templates of one markup language.

    Attributes
    ----------
    symmetric, asymmetric : str
        For (value, error), and for (value, upper error, lower error).
    upper, lower : str
        For a one-sided limit.
    power : str
        For (mantissa, exponent of ten).
    bracket : str
        Encloses a value and its errors, before a power of ten.
    wrapper : str
        Encloses the complete constraint.
    """

    symmetric: str
    asymmetric: str
    upper: str
    lower: str
    power: str
    bracket: str = "({})"
    wrapper: str = "{}"


TEXT = Notation(
    symmetric="{} +- {}", asymmetric="{} {} {}", upper="< {}", lower="> {}", power="{}e{}"
)
LATEX = Notation(
    symmetric=r"{}\pm {}",
    asymmetric="{}^{{{}}}_{{{}}}",
    upper="< {}",
    lower="> {}",
    power=r"{}\times 10^{{{}}}",
    bracket=r"\left({}\right)",
    wrapper="${}$",
)
HTML = Notation(
    symmetric="{} &plusmn; {}",
    asymmetric='{}<span class="errors"><span>{}</span><span>{}</span></span>',
    upper="&lt; {}",
    lower="&gt; {}",
    power="{} &times; 10<sup>{}</sup>",
)


def format_constraint(marginal: Marginal, percentage: int, notation: Notation = TEXT) -> str:
    """Format the mean with its interval, or a one-sided limit, at a `percentage` of 68 or 95."""
    mean = marginal.mean
    lower, upper, limit_kind = marginal.get_interval(percentage)
    if limit_kind == "none":
        return "no limit"
    if limit_kind == "upper":
        text, exponent = _format_one_sided_limit(upper, notation.upper)
    elif limit_kind != "two-sided":
        text, exponent = _format_one_sided_limit(lower, notation.lower)
    elif min(marginal.std, upper - lower) <= MIN_RELATIVE_ERROR * abs(mean):
        text, exponent = _FORMATTER.formatNumber(mean, CONSTANT_DIGITS, sci=True)
    elif not lower <= mean <= upper:
        text, exponent = _format_range(lower, upper)
    else:
        text, exponent = _format_mean_and_errors(marginal, percentage, notation)
    if exponent:
        text = notation.power.format(text, exponent)
    return notation.wrapper.format(text)


def _format_one_sided_limit(limit: float, template: str) -> tuple[str, int]:
    """Return the text of `limit`, and the exponent of ten that it omits."""
    mantissa, exponent = _FORMATTER.formatNumber(limit, LIMIT_DIGITS, sci=True)
    return template.format(mantissa), exponent


def _format_range(lower: float, upper: float) -> tuple[str, int]:
    """Return '[lower, upper]' and its exponent, for an interval that excludes the mean."""
    lower_text, _, _, exponent = _round_to_errors(lower, upper - lower, 0)
    decimals = _FORMATTER.decimal_places(lower_text)
    return f"[{lower_text}, {upper / 10.0**exponent:.{decimals}f}]", exponent


def _format_mean_and_errors(
    marginal: Marginal, percentage: int, notation: Notation
) -> tuple[str, int]:
    """Return the text of a two-sided constraint, and the exponent of ten that it omits."""
    lower, upper, _ = marginal.get_interval(percentage)
    upper_error = upper - marginal.mean
    lower_error = lower - marginal.mean
    if (
        percentage == CREDIBLE_PERCENTAGES[0]
        and lower_error
        and not _FORMATTER.plusMinusLimit(1, upper_error, lower_error)
    ):
        half_width = (upper - lower) / 2
        # GetDist quotes the standard deviation, which heavy tails make far too wide.
        is_std_accurate = abs(marginal.std / half_width - 1) < STD_TOLERANCE
        upper_error = marginal.std if is_std_accurate else half_width
        lower_error = -upper_error
    mean_text, upper_text, lower_text, exponent = _round_to_errors(
        marginal.mean, upper_error, lower_error
    )
    # The first character of each error is its sign.
    if upper_text[1:] == lower_text[1:]:
        text = notation.symmetric.format(mean_text, upper_text[1:])
    else:
        text = notation.asymmetric.format(mean_text, upper_text, lower_text)
    if exponent:
        text = notation.bracket.format(text)
    return text, exponent


def _round_to_errors(
    value: float, upper_error: float, lower_error: float
) -> tuple[str, str, str, int]:
    """Return the texts of `value` and its signed errors, and their common exponent of ten."""
    largest_magnitude = max(abs(value + upper_error), abs(value + lower_error))
    exponent = _FORMATTER.formatNumber(largest_magnitude, sci=True)[1]
    scale = 10.0**exponent
    errors = (upper_error / scale, lower_error / scale)
    upper_text, lower_text = (
        _FORMATTER.formatNumber(error, ERROR_DIGITS, wantSign=True) for error in errors
    )
    # GetDist would keep only four digits of a large value, even if its error requires more.
    error_exponent = math.floor(math.log10(max(map(abs, errors))))
    decimals = max(map(_FORMATTER.decimal_places, (upper_text, lower_text)))
    # Adding zero turns -0.0 into 0.0.
    rounded = round(value / scale, decimals if error_exponent < 2 else 1 - error_exponent) + 0.0
    return f"{rounded:.{decimals}f}", upper_text, lower_text, exponent
