"""Interpret a lambda from an untrusted file, if it is plain arithmetic.

The syntax tree is translated into closures over a fixed table of NumPy functions, and never
reaches `eval`. There are no loops, and every value is a float or a small array of floats, so the
cost of a call is bounded by the length of the text.
"""

import ast
import inspect
import operator
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any

import numpy as np
from scipy import stats

from cobaya_dali.errors import InputError
from cobaya_dali.io.scipy_distributions import get_distribution

type Evaluator = Callable[[Mapping[str, Any]], Any]

# Long enough for a Gaussian with a 20 x 20 covariance written out.
MAX_SOURCE_LENGTH = 10_000
# Each level of nesting takes a few Python frames, and the recursion limit is 1000.
MAX_DEPTH = 150
# With at most two axes, broadcasting cannot exceed MAX_AXIS_LENGTH**2 elements.
MAX_AXIS_LENGTH = 64

_NUMPY_FUNCTION_NAMES = (
    "abs absolute all any arccos arccosh arcsin arcsinh arctan arctan2 arctanh array asarray cbrt "
    "ceil clip cos cosh deg2rad degrees divide dot exp exp2 expm1 fabs float64 floor heaviside "
    "hypot inner isfinite isinf isnan log log10 log1p log2 logaddexp logical_and logical_not "
    "logical_or matmul max maximum mean min minimum mod multiply power prod rad2deg radians sign "
    "sin sinh sqrt square subtract add sum tan tanh transpose"
)
_CONSTANTS = {
    "np.e": np.e,
    "np.pi": np.pi,
    "np.nan": np.nan,
    "np.inf": np.inf,
    # NumPy 1 had these, and older chains use them.
    "np.Inf": np.inf,
    "np.infty": np.inf,
    "np.NINF": -np.inf,
}
_DISTRIBUTION_METHODS = {"pdf", "logpdf", "cdf", "logcdf", "sf", "logsf"}
_ARRAY_METHODS = {"dot", "sum"}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Not: np.logical_not,
    ast.Invert: np.logical_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def _compute_normal_logpdf(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    """Return `stats.norm.logpdf`, without argument checks that cost 50 times the arithmetic."""
    return -0.5 * ((x - loc) / scale) ** 2 - np.log(scale * np.sqrt(2 * np.pi))


def _build_array(*items: Any) -> Any:
    """Return the array for a list or tuple literal, within the limits on its size."""
    array = np.array(items)
    if array.ndim > 2 or len(array) > MAX_AXIS_LENGTH:
        raise ValueError(f"an array has over 2 axes or over {MAX_AXIS_LENGTH} rows")
    return array


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"np.{name}": getattr(np, name) for name in _NUMPY_FUNCTION_NAMES.split()},
    "np.diag": lambda matrix: np.diag(matrix),
    "np.where": lambda condition, if_true, if_false: np.where(condition, if_true, if_false),
    "np.linalg.det": np.linalg.det,
    "np.linalg.inv": np.linalg.inv,
    "np.linalg.norm": np.linalg.norm,
    "np.linalg.solve": np.linalg.solve,
    "stats.norm.logpdf": _compute_normal_logpdf,
    "stats.multivariate_normal.logpdf": stats.multivariate_normal.logpdf,
    "stats.multivariate_normal.pdf": stats.multivariate_normal.pdf,
    "abs": abs,
    "all": all,
    "any": any,
    "bool": bool,
    "float": float,
    "int": np.trunc,
    "max": max,
    "min": min,
    "pow": operator.pow,
    "sum": sum,
}


def get_lambda_arguments(source: str) -> list[str] | None:
    """Return the argument names of `source` without evaluating it, or None for a non-lambda."""
    try:
        return _list_arguments(_parse_lambda(source))
    except InputError:
        return None


def compile_arithmetic(source: str) -> Callable[..., float]:
    """Return a function of keyword arguments that computes the lambda in `source`.

    Raises InputError, naming the first part of `source` that is not plain arithmetic.
    """
    node = _parse_lambda(source)
    names = _list_arguments(node)
    body = _translate_node(node.body, names, 0)
    default_nodes = dict(zip(reversed(node.args.args), reversed(node.args.defaults)))
    defaults = {key.arg: _translate_node(value, (), 0) for key, value in default_nodes.items()}

    def evaluate(**arguments: float) -> float:
        try:
            with np.errstate(all="ignore"):
                values = {name: default({}) for name, default in defaults.items()}
                values |= {name: np.float64(value) for name, value in arguments.items()}
                return np.asarray(body(values)).item()
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{source!r:.200} cannot be evaluated: {error}") from error

    no_default = inspect.Parameter.empty
    parameters = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None if name in defaults else no_default
        )
        for name in names
    ]
    # Cobaya reads the signature to find the parameters that the function takes.
    vars(evaluate)["__signature__"] = inspect.Signature(parameters)
    return evaluate


def _parse_lambda(source: str) -> ast.Lambda:
    """Parse `source`, which must be a lambda with distinct, ordinary positional arguments."""
    if len(source) > MAX_SOURCE_LENGTH:
        raise InputError(f"it has over {MAX_SOURCE_LENGTH:,} characters")
    try:
        node = ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        # The parser reports an overflow of its own stack as a MemoryError.
        raise InputError("it is not a valid expression") from error
    if not isinstance(node, ast.Lambda):
        raise InputError("it is not a lambda")
    names = _list_arguments(node)
    argument_count = sum(isinstance(child, ast.arg) for child in ast.walk(node.args))
    if argument_count != len(names) or len(set(names)) < len(names):
        raise InputError("its arguments are not distinct, plain names")
    return node


def _list_arguments(node: ast.Lambda) -> list[str]:
    return [argument.arg for argument in node.args.args]


def _translate_node(node: ast.expr, names: Collection[str], depth: int) -> Evaluator:
    """Return the function that computes `node` from the values of the arguments `names`."""
    if depth > MAX_DEPTH:
        raise InputError(f"it is nested over {MAX_DEPTH} levels deep")

    def translate_child(child: ast.expr) -> Evaluator:
        return _translate_node(child, names, depth + 1)

    def build_call(
        function: Callable[..., Any], *operands: ast.expr, **named: ast.expr
    ) -> Evaluator:
        positional = [translate_child(operand) for operand in operands]
        keywords = {key: translate_child(operand) for key, operand in named.items()}
        # Converting every result to float rules out unbounded integers, and sizes as arguments.
        return lambda values: np.float64(
            function(
                *[operand(values) for operand in positional],
                **{key: operand(values) for key, operand in keywords.items()},
            )
        )

    match node:
        case ast.Name(name) if name in names:
            return operator.itemgetter(name)
        case ast.Constant(int() | float() as number):
            return _build_constant(number)
        case ast.Call(ast.Name("float"), [ast.Constant(str() as text)], []):
            return _build_constant(text)
        case ast.Attribute() if _get_dotted_name(node) in _CONSTANTS:
            return _build_constant(_CONSTANTS[_get_dotted_name(node)])
        case ast.Attribute(matrix, "T"):
            return build_call(np.transpose, matrix)
        case ast.List(items) | ast.Tuple(items):
            return build_call(_build_array, *items)
        case ast.Subscript(array, ast.Constant(int() as index)):
            return build_call(operator.itemgetter(int(index)), array)
        case ast.UnaryOp(unary, operand) if type(unary) in _OPERATORS:
            return build_call(_OPERATORS[type(unary)], operand)
        case ast.BinOp(left, binary, right) if type(binary) in _OPERATORS:
            return build_call(_OPERATORS[type(binary)], left, right)
        case ast.BoolOp(ast.And(), operands):
            return build_call(lambda *values: reduce(lambda x, y: x and y, values), *operands)
        case ast.BoolOp(ast.Or(), operands):
            return build_call(lambda *values: reduce(lambda x, y: x or y, values), *operands)
        case ast.IfExp(condition, if_true, if_false):
            return build_call(lambda test, x, y: x if test else y, condition, if_true, if_false)
        case ast.Compare(left, relations, others) if all(type(x) in _OPERATORS for x in relations):
            return build_call(_chain_comparisons(relations), left, *others)
        case ast.Call():
            call = _flatten_method_call(node)
            function = _get_function(_get_dotted_name(call.func))
            keywords = {keyword.arg or "": keyword.value for keyword in call.keywords}
            # "" stands for **kwargs, and "function" would collide with the argument of build_call.
            if function is not None and not {"", "function"} & keywords.keys():
                return build_call(function, *call.args, **keywords)
    raise InputError(f"{_describe_node(node)} is not plain arithmetic")


def _describe_node(node: ast.expr) -> str:
    """Return the name of `node`, or else its type and column, for an error message."""
    name = _get_dotted_name(node.func if isinstance(node, ast.Call) else node)
    return f"'{name}'" if name else f"the {type(node).__name__} at column {node.col_offset + 1}"


def _build_constant(literal: float | str) -> Evaluator:
    try:
        value = np.float64(float(literal))
    except (OverflowError, ValueError) as error:
        raise InputError("one of its literals is not a floating-point number") from error
    return lambda values: value


def _chain_comparisons(relations: list[ast.cmpop]) -> Callable[..., Any]:
    """Return the function of a, b, c, ... that computes a chain such as a < b <= c."""
    comparisons = [_OPERATORS[type(relation)] for relation in relations]
    return lambda *values: reduce(
        operator.and_, map(operator.call, comparisons, values, values[1:])
    )


def _get_dotted_name(node: ast.expr) -> str:
    """Return a name such as 'np.linalg.inv', or '' for any other expression."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    return ".".join([node.id, *attributes]) if isinstance(node, ast.Name) else ""


def _flatten_method_call(call: ast.Call) -> ast.Call:
    """Rewrite `stats.norm(m, s).pdf(x)` as `stats.norm.pdf(x, m, s)`, and `a.dot(b)` likewise."""
    match call.func:
        case ast.Attribute(ast.Call() as frozen, method) if method in _DISTRIBUTION_METHODS:
            keywords = call.keywords + frozen.keywords
            return ast.Call(ast.Attribute(frozen.func, method), call.args + frozen.args, keywords)
        case ast.Attribute(array, method) if method in _ARRAY_METHODS:
            if _get_dotted_name(array) != "np":
                function = ast.Attribute(ast.Name("np"), method)
                return ast.Call(function, [array, *call.args], call.keywords)
    return call


def _get_function(dotted_name: str) -> Callable[..., Any] | None:
    """Return the allowed function with this name, or None if there is none."""
    if dotted_name in _FUNCTIONS:
        return _FUNCTIONS[dotted_name]
    match dotted_name.split("."):
        case ["stats", distribution, method] if method in _DISTRIBUTION_METHODS:
            return getattr(get_distribution(distribution), method)
    return None
