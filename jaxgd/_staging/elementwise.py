"""The primitives whose every output element depends on the same element of their operands."""

from collections.abc import Callable
from typing import Any

import numpy as np

# Those that NumPy can also apply, to values that are known before the program runs.
IN_NUMPY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "square": np.square,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda lowest, x, highest: np.clip(x, lowest, highest),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "is_finite": np.isfinite,
    "real": np.real,
    "imag": np.imag,
    "conj": np.conj,
    "copy": np.asarray,
    "stop_gradient": np.asarray,
    "convert_element_type": np.asarray,
}
ELEMENTWISE = {
    *IN_NUMPY,
    *("div", "pow", "integer_pow", "rsqrt", "exp", "expm1", "log", "log1p", "logistic"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh"),
    *("atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma", "bessel_i0e", "bessel_i1e"),
    *("exp2", "log2", "cbrt", "floor", "ceil", "round", "rem", "complex", "select_n"),
}
