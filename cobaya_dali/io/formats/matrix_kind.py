"""Infer from a file's name and title line whether it holds a covariance or a Fisher matrix."""

import re
from collections.abc import Sequence
from pathlib import Path

from cobaya_dali.errors import InputError

FISHER = "fisher"
COVARIANCE = "covariance"
MATRIX_KINDS = (FISHER, COVARIANCE)
_INVERSE_KIND = {FISHER: COVARIANCE, COVARIANCE: FISHER}
_DESCRIPTIONS = {FISHER: "a Fisher matrix", COVARIANCE: "a covariance"}

# In a file name, words are often run together, as in paramcov or covmatrix.
_NAME_PATTERNS = {FISHER: r"fisher", COVARIANCE: r"cov(?!er|id)"}
# A term for either kind of matrix, with any words before or after it that denote its inverse.
_TITLE_TERM = re.compile(
    r"(?P<before>\binv(erse|erted)?\.? (of )?(the )?(parameters? )?)?"
    r"\b((?P<covariance>(variance.)?covariances?( ?matri(x|ces))?|covmat(rix)?"
    r"|cov(ar)?\.? matrix|^cov(ar)?$)"
    r"|fisher( information)? ?matri(x|ces)|fisher information|precision matrix"
    r"|fisher(?=$| inverse| of | for |\^))\b"
    r"(?P<after> inverse\b| ?(\^|\*\*)[({]?-1[)}]?)?"
)
# A title is the term alone, or the term followed by its subject.
_TITLE_PREFIX = re.compile(r"((this|is|the|a|full|marginali[sz]ed|parameters?|posterior) )*")
_TITLE_SUFFIX = re.compile(r"[.:]?| (of|for|from|in|on) .*| ?[(\[].*")
# A remark names a matrix that was an input to this one, such as the covariance of the data.
_REMARK_PREFIX = re.compile(r"\b(no|not|non|with|without|us(es|ing)|assum\w+|includ\w+|from|by)\b")
_DATA_QUALIFIER = re.compile(
    r"\b(gaussian|data|noise|super.sample|ssc|analytic(al)?|diagonal|band.?powers?)\b"
)


def get_kinds_in_name(path: Path) -> set[str]:
    """Return the kinds of matrix that the name of `path` mentions."""
    if path.suffix.lower() == ".covmat":
        return {COVARIANCE}
    camel_case_split = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.name)
    name = re.sub(r"[\W_]+", " ", camel_case_split.lower())
    kinds = set()
    for kind, pattern in _NAME_PATTERNS.items():
        # An inverted hierarchy, ordering or mass is a neutrino model.
        inverse = (
            rf"(inv(erse|erted)? ?(of )?(the )?|\bi){pattern}"
            rf"|{pattern}[a-z]*? ?(matrix ?)?inv(erse|erted)?(?![a-z]| hier| order| mass)"
        )
        if re.search(inverse, name):
            kinds.add(_INVERSE_KIND[kind])
        elif re.search(pattern, name):
            kinds.add(kind)
    return kinds


def infer_kind(path: Path, preamble: Sequence[str]) -> str:
    """Return the kind of the matrix in `path`, whose `preamble` is the lines above its numbers.

    With no evidence it is a Fisher matrix. Conflicting or unclear evidence raises InputError.
    """
    remedy = "Set `kind` to fisher or covariance."
    name_kinds = get_kinds_in_name(path)
    if len(name_kinds) > 1:
        raise InputError(f"By its name, {path} could be a Fisher matrix or a covariance. {remedy}")
    kind = next(iter(name_kinds), FISHER)
    statement = _find_statement(preamble)
    if statement is None:
        return kind
    stated_kind, line, is_title = statement
    if stated_kind == kind or (is_title and not name_kinds):
        return stated_kind
    evidence = f"has the name of {_DESCRIPTIONS[kind]}" if name_kinds else "has no kind in its name"
    raise InputError(
        f"{path} {evidence}, but its line '{line}' suggests {_DESCRIPTIONS[stated_kind]}. {remedy}"
    )


def _find_statement(preamble: Sequence[str]) -> tuple[str, str, bool] | None:
    """Return the first kind that `preamble` states, its line, and whether that is a clear title."""
    for line in preamble:
        for clause in re.split(r"[,;\t|]", line.lower()):
            undecorated = re.sub(r"[_\"']", " ", clause).strip("#%!/*=- \r\n")
            text = " ".join(undecorated.split())
            match = _TITLE_TERM.search(text)
            if match is None:
                continue
            prefix = text[: match.start()]
            suffix = text[match.end() :]
            is_title = bool(_TITLE_PREFIX.fullmatch(prefix) and _TITLE_SUFFIX.fullmatch(suffix))
            if _is_remark(prefix, suffix, is_title):
                continue
            kind = COVARIANCE if match["covariance"] else FISHER
            is_inverted = match["before"] or match["after"]
            return (_INVERSE_KIND[kind] if is_inverted else kind), line.strip(), is_title
    return None


def _is_remark(prefix: str, suffix: str, is_title: bool) -> bool:
    """Return whether the term between `prefix` and `suffix` names an input to the matrix."""
    if _REMARK_PREFIX.search(prefix) or re.match(r"( \w+)? ?=", suffix):
        return True
    is_about_parameters = re.search(r"parameter|posterior", prefix + suffix)
    is_about_data = _DATA_QUALIFIER.search(f"{prefix} {suffix}")
    return bool(is_about_data and not is_about_parameters and not is_title)
