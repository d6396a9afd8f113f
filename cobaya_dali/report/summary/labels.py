"""LaTeX labels for parameters, and the escaping of user text for LaTeX."""

import logging
import re
from collections.abc import Mapping
from functools import cache

log = logging.getLogger("forecast")

_UNIT_TEMPLATE = r"\,[\mathrm{%s}]"
STANDARD_LABELS = {
    "A_planck": r"y_\mathrm{cal}",
    "Alens": r"A_\mathrm{L}",
    "As": r"A_\mathrm{s}",
    "H0": "H_0" + _UNIT_TEMPLATE % "km/s/Mpc",
    "S8": "S_8",
    "YHe": r"Y_\mathrm{P}",
    "Y_p": r"Y_\mathrm{P}",
    "age": r"\mathrm{Age}" + _UNIT_TEMPLATE % "Gyr",
    "bb_lensing_residual": r"A_\mathrm{lens}",
    "cosmomc_theta": r"\theta_\mathrm{MC}",
    "eta10": r"\eta_{10}",
    "logA": r"\ln(10^{10} A_\mathrm{s})",
    "m_ncdm": r"m_\nu" + _UNIT_TEMPLATE % "eV",
    "mnu": r"\Sigma m_\nu" + _UNIT_TEMPLATE % "eV",
    "nnu": r"N_\mathrm{eff}",
    "nrun": r"\mathrm{d}n_\mathrm{s}/\mathrm{d}\ln k",
    "ns": r"n_\mathrm{s}",
    "nt": r"n_\mathrm{t}",
    "ombh2": r"\Omega_\mathrm{b} h^2",
    "omch2": r"\Omega_\mathrm{c} h^2",
    "omegab": r"\Omega_\mathrm{b}",
    "omegal": r"\Omega_\Lambda",
    "omegam": r"\Omega_\mathrm{m}",
    "omk": r"\Omega_k",
    "rdrag": r"r_\mathrm{d}" + _UNIT_TEMPLATE % "Mpc",
    "sigma8": r"\sigma_8",
    "tau": r"\tau",
    "tau_n": r"\tau_\mathrm{n}" + _UNIT_TEMPLATE % "s",
    "theta_MC_100": r"100\theta_\mathrm{MC}",
    "theta_s_100": r"100\theta_\mathrm{s}",
    "thetastar": r"\theta_\ast",
    "w0": "w_0",
    "wa": "w_a",
    "xi": r"\xi",
    "zrei": r"z_\mathrm{re}",
}
# The same labels under CLASS's parameter names.
STANDARD_LABELS |= {
    class_name: STANDARD_LABELS[camb_name]
    for class_name, camb_name in {
        "A_s": "As",
        "N_eff": "nnu",
        "Omega_Lambda": "omegal",
        "Omega_k": "omk",
        "Omega_m": "omegam",
        "n_s": "ns",
        "omega_b": "ombh2",
        "omega_cdm": "omch2",
        "rs_drag": "rdrag",
        "tau_reio": "tau",
        "w0_fld": "w0",
        "wa_fld": "wa",
        "z_reio": "zrei",
    }.items()
}
# The names of the mocks' nuisance parameters: a symbol, a subscript and optionally a spectrum.
_NUISANCE_PATTERN = re.compile(
    r"([AabmP]|dz|alpha|beta|delta|eta|rho|calibration|beam_error)_(\w+?)(?:_([TEB]{2}))?", re.ASCII
)
_NUISANCE_SYMBOLS = {letter: letter for letter in "AabmP"}
_NUISANCE_SYMBOLS |= {"dz": r"\Delta z", "calibration": "c", "beam_error": r"\delta b"}
# Patterns of LaTeX commands that Matplotlib does not support, with equivalents that it does.
_MATPLOTLIB_SUBSTITUTIONS = {
    r"\\(textrm|textnormal|textup|mbox|hbox|textsc)(?![a-zA-Z])": r"\\mathrm",
    r"\\text(it|bf|sf|tt)(?![a-zA-Z])": r"\\math\1",
    r"\\bm(?![a-zA-Z])": r"\\boldsymbol",
    r"\\tfrac(?![a-zA-Z])": r"\\frac",
    r"\\([lg]e)(?![a-zA-Z])": r"\\\1q",
    r"\\(ensuremath|(text|display|script|scriptscript)style|[bB]igg?[lr]?)(?![a-zA-Z])": "",
    r"\\(math(?:rm|cal|bf|it|sf))\s+(\w)": r"\\\1{\2}",
}
# Replacements for LaTeX's special characters, in math mode and then in text mode.
_MATH_ESCAPES = {"\\": r"\backslash ", "^": r"\wedge ", "~": r"\sim ", " ": r"\ "}
_MATH_ESCAPES |= {char: "\\" + char for char in "{}$%#_"} | {"&": r"\ and\ "}
_TEXT_ESCAPES = {char: "\\" + char for char in "{}$%#_&"} | {char: f"${char}$" for char in "<>|"}
_TEXT_ESCAPES |= {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "\n": " "}
# pdflatex cannot typeset Greek letters as text. The omitted capitals look like Latin ones.
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
)
_GREEK_NAMES += (
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_TEXT_ESCAPES |= {
    letter: f"$\\{name}$"
    for letter, name in zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK_NAMES.split(), strict=True)
}


def get_latex_label(name: str, labels: Mapping[str, str]) -> str:
    """Return a math-mode label: that in `labels`, or else the standard one, or else `name`."""
    user_label = labels.get(name, "").strip().strip("$")
    if user_label:
        return _sanitize_label(user_label)
    if name in STANDARD_LABELS:
        return STANDARD_LABELS[name]
    match = _NUISANCE_PATTERN.fullmatch(name)
    if match:
        prefix, subscript, spectrum = match.groups()
        symbol = _NUISANCE_SYMBOLS.get(prefix, "\\" + prefix)
        label = symbol + rf"_\mathrm{{{subscript.replace('_', ',')}}}"
        return f"{label}^{{{spectrum}}}" if spectrum else label
    return name if re.fullmatch("[a-zA-Z]", name) else format_upright(name)


def get_figure_label(name: str, labels: Mapping[str, str]) -> str:
    """Return the label of `get_latex_label`, using only commands that Matplotlib supports."""
    return _to_mathtext(get_latex_label(name, labels))


def split_unit(label: str) -> tuple[str, str]:
    """Split `label` into its symbol and its bracketed unit, which may be empty."""
    symbol, separator, unit = label.partition(r"\,[")
    return symbol, separator + unit


def escape_latex_text(text: str) -> str:
    """Escape `text` for LaTeX's text mode."""
    return text.translate(str.maketrans(_TEXT_ESCAPES))


def format_upright(text: str) -> str:
    """Escape `text` for upright type in math mode. Non-ASCII characters become '?'."""
    escaped = re.sub(r"[^ -~]", "?", text).translate(str.maketrans(_MATH_ESCAPES))
    return rf"\mathrm{{{escaped}}}"


def _to_mathtext(label: str) -> str:
    for pattern, replacement in _MATPLOTLIB_SUBSTITUTIONS.items():
        label = re.sub(pattern, replacement, label)
    return label


@cache
def _sanitize_label(label: str) -> str:
    """Return `label` if Matplotlib can parse it as mathematics, and otherwise escape it.

    That parser accepts no command that reads a file or leaves math mode.
    """
    from matplotlib.mathtext import MathTextParser

    try:
        if re.search(r"(?<!\\)(\\\\)*[$%&#]|\^\^|\n", label):
            raise ValueError(label)
        mathtext = _to_mathtext(label)
        MathTextParser("path").parse(f"${mathtext}$")
        # The parser takes the argument of \text literally, but LaTeX would run commands in it.
        without_text_mode = re.sub(r"\\text(?![a-zA-Z])", r"\\mathrm", mathtext)
        MathTextParser("path").parse(f"${without_text_mode}$")
    except ValueError, RecursionError:
        log.warning("The label %s is not plain LaTeX mathematics, so it is shown as text.", label)
        return format_upright(label)
    return label
