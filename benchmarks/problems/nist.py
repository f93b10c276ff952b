"""NIST's Statistical Reference Datasets, read from `../shared/data` beside the checkout."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax.numpy import arctan, cos, exp, pi, polyval, sin

REFERENCE = Path(__file__).resolve().parents[3] / "shared" / "data"


def _saturating(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def _chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def _three_decays(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def _two_peaks(b, x):
    peaks = sum(b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + peaks


def _rational(b, x):
    above = len(b) // 2 + 1
    return polyval(b[:above][::-1], x) / (1 + x * polyval(b[above:][::-1], x))


def _enso(b, x):
    cycles = ((12, 1), (b[3], 4), (b[6], 7))
    return b[0] + sum(
        b[i] * cos(2 * pi * x / t) + b[i + 1] * sin(2 * pi * x / t) for t, i in cycles
    )


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturating,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _two_peaks,
    "Gauss2": _two_peaks,
    "Gauss3": _two_peaks,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _three_decays,
    "Lanczos2": _three_decays,
    "Lanczos3": _three_decays,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _saturating,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": _rational,
}
LINEAR = ["Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius"]
LINEAR += [f"Wampler{number}" for number in range(1, 6)]


class Fit(NamedTuple):
    model: Callable
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    certified: np.ndarray
    sum_of_squares: float

    def residuals(self, b):
        return (self.model(b, self.x) - self.y) / len(self.y) ** 0.5

    def loss(self, b):
        return (self.residuals(b) ** 2).sum()

    def is_solved(self, b):
        """The certified sum of squares to six digits; absolutely, where that is all but zero."""
        return bool(self.loss(b) <= self.least * (1 + 1e-6) + 1e-22 * np.mean(self.y**2))

    @property
    def least(self):
        return self.sum_of_squares / len(self.y)


def nonlinear(name):
    path = REFERENCE / "nist_nls" / f"{name}.dat"
    text, table = path.read_text(), np.loadtxt(path, skiprows=60)
    values = np.array([line.split() for line in re.findall(r"b\d+ += +([-\d].*)", text)], float)
    squares = float(re.findall(r"Residual Sum of Squares: +(\S+)", text)[0])
    y = np.log(table[:, 0]) if name == "Nelson" else table[:, 0]
    return Fit(MODELS[name], table[:, 1:].squeeze(), y, values[:, :2].T, values[:, 2], squares)


def linear(name):
    """`x` is the design matrix, and the one start is zero."""
    path = REFERENCE / "nist_lls" / f"{name}.dat"
    text, table = path.read_text(), np.loadtxt(path, skiprows=60)
    powers, values = np.array(re.findall(r"^ +B(\d+) +(\S+) +\S+ *$", text, re.M), float).T
    y, x = table[:, 0], table[:, 1:]
    design = x**powers if x.shape[1] == 1 else np.c_[np.ones(len(y)), x]
    squares = float(re.findall(r"^Residual +\d+ +(\S+)", text, re.M)[0])
    return Fit(lambda b, x: x @ b, design, y, np.zeros((1, len(values))), values, squares)


def tutorial(name):
    """One of the tutorial's regressions, with NumPy's solution for a certified one."""
    table = np.loadtxt(REFERENCE / "tutorial" / name, delimiter=",")
    design, y = np.c_[np.ones(len(table)), table[:, :-1]], table[:, -1]
    values, (squares,), *_ = np.linalg.lstsq(design, y)
    return Fit(lambda b, x: x @ b, design, y, np.zeros((1, len(values))), values, squares)


def deviations(name):
    """The certified standard deviations of a linear or a nonlinear set's parameters."""
    text = (REFERENCE / ("nist_lls" if name in LINEAR else "nist_nls") / f"{name}.dat").read_text()
    return np.array(re.findall(r"^ +(?:B\d+|b\d+ += .*) +\S+ +(\S+) *$", text, re.M), float)
