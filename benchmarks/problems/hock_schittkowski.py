"""Constrained problems of Hock and Schittkowski (1981), with their starts and least values."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.numpy import cos, exp, log, sin

INF, ROOT2 = np.inf, 2**0.5


class Problem(NamedTuple):
    """Each function takes the variables one by one."""

    start: list[float]
    least: float
    loss: Callable
    equality: Callable | None = None
    inequality: Callable | None = None
    lower: float | list[float] = -INF
    upper: float | list[float] = INF


def _hs100(a, b, c, d, e, f, g):
    quadratic = (a - 10) ** 2 + 5 * (b - 12) ** 2 + 3 * (d - 11) ** 2 + 7 * f**2 - 4 * f * g
    return quadratic + c**4 + 10 * e**6 + g**4 - 10 * f - 8 * g


def _hs113(a, b, c, d, e, f, g, h, i, j):
    first = a**2 + b**2 + a * b - 14 * a - 16 * b + (c - 10) ** 2 + 4 * (d - 5) ** 2 + (e - 3) ** 2
    return (
        first
        + 2 * (f - 1) ** 2
        + 5 * g**2
        + 7 * (h - 11) ** 2
        + 2 * (i - 10) ** 2
        + (j - 7) ** 2
        + 45
    )


_ENERGIES = [-6.089, -17.164, -34.054, -5.914, -24.721, -14.986, -24.1, -10.708, -26.662, -22.179]


def _gibbs(*amounts):
    return sum(x * (c + log(x / sum(amounts))) for x, c in zip(amounts, _ENERGIES))


def _elements(a, b, c, d, e, f, g, h, i, j):
    return [a + 2 * b + 2 * c + f + j - 2, d + 2 * e + f + g - 1, c + g + h + 2 * i + j - 1]


def _three_spheres(a, b, c, d, e):
    return [a**2 + b**2 + c**2 + d**2 + e**2 - 10, b * c - 5 * d * e, a**3 + b**3 + 1]


PROBLEMS = {
    6: Problem([-1.2, 1], 0, lambda a, b: (1 - a) ** 2, lambda a, b: 10 * (b - a**2)),
    7: Problem(
        [2, 2], -(3**0.5), lambda a, b: log(1 + a**2) - b, lambda a, b: (1 + a**2) ** 2 + b**2 - 4
    ),
    9: Problem(
        [0, 0],
        -0.5,
        lambda a, b: sin(np.pi * a / 12) * cos(np.pi * b / 16),
        lambda a, b: 4 * a - 3 * b,
    ),
    10: Problem(
        [-10, 10], -1, lambda a, b: a - b, None, lambda a, b: -3 * a**2 + 2 * a * b - b**2 + 1
    ),
    11: Problem(
        [4.9, 0.1], -8.498464223, lambda a, b: (a - 5) ** 2 + b**2 - 25, None, lambda a, b: b - a**2
    ),
    12: Problem(
        [0, 0],
        -30,
        lambda a, b: a**2 / 2 + b**2 - a * b - 7 * a - 7 * b,
        None,
        lambda a, b: 25 - 4 * a**2 - b**2,
    ),
    13: Problem(
        [-2, -2], 1, lambda a, b: (a - 2) ** 2 + b**2, None, lambda a, b: (1 - a) ** 3 - b, 0
    ),
    14: Problem(
        [2, 2],
        9 - 2.875 * 7**0.5,
        lambda a, b: (a - 2) ** 2 + (b - 1) ** 2,
        lambda a, b: a - 2 * b + 1,
        lambda a, b: 1 - a**2 / 4 - b**2,
    ),
    15: Problem(
        [-2, 1],
        306.5,
        lambda a, b: 100 * (b - a**2) ** 2 + (1 - a) ** 2,
        None,
        lambda a, b: [a * b - 1, a + b**2],
        upper=[0.5, INF],
    ),
    18: Problem(
        [2, 2],
        5,
        lambda a, b: a**2 / 100 + b**2,
        None,
        lambda a, b: [a * b - 25, a**2 + b**2 - 25],
        [2, 0],
        50,
    ),
    19: Problem(
        [20.1, 5.84],
        -6961.81388,
        lambda a, b: (a - 10) ** 3 + (b - 20) ** 3,
        None,
        lambda a, b: [(a - 5) ** 2 + (b - 5) ** 2 - 100, 82.81 - (b - 5) ** 2 - (a - 6) ** 2],
        [13, 0],
        100,
    ),
    21: Problem(
        [-1, -1],
        -99.96,
        lambda a, b: a**2 / 100 + b**2 - 100,
        None,
        lambda a, b: 10 * a - b - 10,
        [2, -50],
        50,
    ),
    22: Problem(
        [2, 2],
        1,
        lambda a, b: (a - 2) ** 2 + (b - 1) ** 2,
        None,
        lambda a, b: [2 - a - b, b - a**2],
    ),
    23: Problem(
        [3, 1],
        2,
        lambda a, b: a**2 + b**2,
        None,
        lambda a, b: [a + b - 1, a**2 + b**2 - 1, 9 * a**2 + b**2 - 9, a**2 - b, b**2 - a],
        -50,
        50,
    ),
    24: Problem(
        [1, 0.5],
        -1,
        lambda a, b: ((a - 3) ** 2 - 9) * b**3 / (27 * 3**0.5),
        None,
        lambda a, b: [a / 3**0.5 - b, a + 3**0.5 * b, 6 - a - 3**0.5 * b],
        0,
    ),
    26: Problem(
        [-2.6, 2, 2],
        0,
        lambda a, b, c: (a - b) ** 2 + (b - c) ** 4,
        lambda a, b, c: (1 + b**2) * a + c**4 - 3,
    ),
    27: Problem(
        [2, 2, 2],
        0.04,
        lambda a, b, c: (a - 1) ** 2 / 100 + (b - a**2) ** 2,
        lambda a, b, c: a + c**2 + 1,
    ),
    28: Problem(
        [-4, 1, 1],
        0,
        lambda a, b, c: (a + b) ** 2 + (b + c) ** 2,
        lambda a, b, c: a + 2 * b + 3 * c - 1,
    ),
    29: Problem(
        [1, 1, 1],
        -16 * ROOT2,
        lambda a, b, c: -a * b * c,
        None,
        lambda a, b, c: 48 - a**2 - 2 * b**2 - 4 * c**2,
    ),
    30: Problem(
        [1, 1, 1],
        1,
        lambda a, b, c: a**2 + b**2 + c**2,
        None,
        lambda a, b, c: a**2 + b**2 - 1,
        [1, -10, -10],
        10,
    ),
    31: Problem(
        [1, 1, 1],
        6,
        lambda a, b, c: 9 * a**2 + b**2 + 9 * c**2,
        None,
        lambda a, b, c: a * b - 1,
        [-10, 1, -10],
        [10, 10, 1],
    ),
    32: Problem(
        [0.1, 0.7, 0.2],
        1,
        lambda a, b, c: (a + 3 * b + c) ** 2 + 4 * (a - b) ** 2,
        lambda a, b, c: 1 - a - b - c,
        lambda a, b, c: 6 * b + 4 * c - a**3 - 3,
        0,
    ),
    33: Problem(
        [0, 0, 3],
        ROOT2 - 6,
        lambda a, b, c: (a - 1) * (a - 2) * (a - 3) + c,
        None,
        lambda a, b, c: [c**2 - a**2 - b**2, a**2 + b**2 + c**2 - 4],
        0,
        [INF, INF, 5],
    ),
    34: Problem(
        [0, 1.05, 2.9],
        -np.log(np.log(10)),
        lambda a, b, c: -a,
        None,
        lambda a, b, c: [b - exp(a), c - exp(b)],
        0,
        [100, 100, 10],
    ),
    35: Problem(
        [0.5] * 3,
        1 / 9,
        lambda a, b, c: 9 - 8 * a - 6 * b - 4 * c + 2 * a * (a + b + c) + 2 * b**2 + c**2,
        None,
        lambda a, b, c: 3 - a - b - 2 * c,
        0,
    ),
    36: Problem(
        [10] * 3,
        -3300,
        lambda a, b, c: -a * b * c,
        None,
        lambda a, b, c: 72 - a - 2 * b - 2 * c,
        0,
        [20, 11, 42],
    ),
    39: Problem(
        [2] * 4, -1, lambda a, b, c, d: -a, lambda a, b, c, d: [b - a**3 - c**2, a**2 - b - d**2]
    ),
    40: Problem(
        [0.8] * 4,
        -0.25,
        lambda a, b, c, d: -a * b * c * d,
        lambda a, b, c, d: [a**3 + b**2 - 1, a**2 * d - c, d**2 - b],
    ),
    41: Problem(
        [2] * 4,
        52 / 27,
        lambda a, b, c, d: 2 - a * b * c,
        lambda a, b, c, d: a + 2 * b + 2 * c - d,
        None,
        0,
        [1, 1, 1, 2],
    ),
    43: Problem(
        [0] * 4,
        -44,
        lambda a, b, c, d: a**2 + b**2 + 2 * c**2 + d**2 - 5 * a - 5 * b - 21 * c + 7 * d,
        None,
        lambda a, b, c, d: [
            8 - a**2 - b**2 - c**2 - d**2 - a + b - c + d,
            10 - a**2 - 2 * b**2 - c**2 - 2 * d**2 + a + d,
            5 - 2 * a**2 - b**2 - c**2 - 2 * a + b + d,
        ],
    ),
    44: Problem(
        [0] * 4,
        -15,
        lambda a, b, c, d: a - b - c - a * c + a * d + b * c - b * d,
        None,
        lambda a, b, c, d: [
            8 - a - 2 * b,
            12 - 4 * a - b,
            12 - 3 * a - 4 * b,
            8 - 2 * c - d,
            8 - c - 2 * d,
            5 - c - d,
        ],
        0,
    ),
    46: Problem(
        [ROOT2 / 2, 1.75, 0.5, 2, 2],
        0,
        lambda a, b, c, d, e: (a - b) ** 2 + (c - 1) ** 2 + (d - 1) ** 4 + (e - 1) ** 6,
        lambda a, b, c, d, e: [a**2 * d + sin(d - e) - 1, b + c**4 * d**2 - 2],
    ),
    48: Problem(
        [3, 5, -3, 2, -2],
        0,
        lambda a, b, c, d, e: (a - 1) ** 2 + (b - c) ** 2 + (d - e) ** 2,
        lambda a, b, c, d, e: [a + b + c + d + e - 5, c - 2 * (d + e) + 3],
    ),
    55: Problem(
        [1, 2, 0, 0, 0, 2],
        19 / 3,
        lambda a, b, c, d, e, f: a + 2 * b + 4 * e + exp(a * d),
        lambda a, b, c, d, e, f: [
            a + 2 * b + 5 * e - 6,
            a + b + c - 3,
            d + e + f - 2,
            a + d - 1,
            b + e - 2,
            c + f - 2,
        ],
        None,
        0,
        [1, INF, INF, 1, INF, INF],
    ),
    60: Problem(
        [2] * 3,
        0.03256820025,
        lambda a, b, c: (a - 1) ** 2 + (a - b) ** 2 + (b - c) ** 4,
        lambda a, b, c: a * (1 + b**2) + c**4 - 4 - 3 * ROOT2,
        None,
        -10,
        10,
    ),
    61: Problem(
        [0] * 3,
        -143.6461422,
        lambda a, b, c: 4 * a**2 + 2 * b**2 + 2 * c**2 - 33 * a + 16 * b - 24 * c,
        lambda a, b, c: [3 * a - 2 * b**2 - 7, 4 * a - c**2 - 11],
    ),
    63: Problem(
        [2] * 3,
        961.7151721,
        lambda a, b, c: 1000 - a**2 - 2 * b**2 - c**2 - a * b - a * c,
        lambda a, b, c: [8 * a + 14 * b + 7 * c - 56, a**2 + b**2 + c**2 - 25],
        None,
        0,
    ),
    64: Problem(
        [1] * 3,
        6299.842428,
        lambda a, b, c: 5 * a + 50000 / a + 20 * b + 72000 / b + 10 * c + 144000 / c,
        None,
        lambda a, b, c: 1 - 4 / a - 32 / b - 120 / c,
        1e-5,
    ),
    65: Problem(
        [-5, 5, 0],
        0.9535288567,
        lambda a, b, c: (a - b) ** 2 + (a + b - 10) ** 2 / 9 + (c - 5) ** 2,
        None,
        lambda a, b, c: 48 - a**2 - b**2 - c**2,
        [-4.5, -4.5, -5],
        [4.5, 4.5, 5],
    ),
    66: Problem(
        [0, 1.05, 2.9],
        0.5181632741,
        lambda a, b, c: 0.2 * c - 0.8 * a,
        None,
        lambda a, b, c: [b - exp(a), c - exp(b)],
        0,
        [100, 100, 10],
    ),
    71: Problem(
        [1, 5, 5, 1],
        17.0140173,
        lambda a, b, c, d: a * d * (a + b + c) + c,
        lambda a, b, c, d: a**2 + b**2 + c**2 + d**2 - 40,
        lambda a, b, c, d: a * b * c * d - 25,
        1,
        5,
    ),
    72: Problem(
        [1] * 4,
        727.67936,
        lambda a, b, c, d: 1 + a + b + c + d,
        None,
        lambda a, b, c, d: [
            0.0401 - 4 / a - 2.25 / b - 1 / c - 0.25 / d,
            0.010085 - 0.16 / a - 0.36 / b - 0.64 / c - 0.64 / d,
        ],
        0.001,
        [4e5, 3e5, 2e5, 1e5],
    ),
    74: Problem(
        [0] * 4,
        5126.4981,
        lambda a, b, c, d: 3 * a + 1e-6 * a**3 + 2 * b + 2e-6 / 3 * b**3,
        lambda a, b, c, d: [
            1000 * (sin(-c - 0.25) + sin(-d - 0.25)) + 894.8 - a,
            1000 * (sin(c - 0.25) + sin(c - d - 0.25)) + 894.8 - b,
            1000 * (sin(d - 0.25) + sin(d - c - 0.25)) + 1294.8,
        ],
        lambda a, b, c, d: [d - c + 0.55, c - d + 0.55],
        [0, 0, -0.55, -0.55],
        [1200, 1200, 0.55, 0.55],
    ),
    76: Problem(
        [0.5] * 4,
        -103 / 22,
        lambda a, b, c, d: a**2 + b**2 / 2 + c**2 + d**2 / 2 - a * c + c * d - a - 3 * b + c - d,
        None,
        lambda a, b, c, d: [5 - a - 2 * b - c - d, 4 - 3 * a - b - 2 * c + d, b + 4 * c - 1.5],
        0,
    ),
    77: Problem(
        [2] * 5,
        0.24150513,
        lambda a, b, c, d, e: (
            (a - 1) ** 2 + (a - b) ** 2 + (c - 1) ** 2 + (d - 1) ** 4 + (e - 1) ** 6
        ),
        lambda a, b, c, d, e: [a**2 * d + sin(d - e) - 2 * ROOT2, b + c**4 * d**2 - 8 - ROOT2],
    ),
    78: Problem(
        [-2, 1.5, 2, -1, -1], -2.91970041, lambda a, b, c, d, e: a * b * c * d * e, _three_spheres
    ),
    79: Problem(
        [2] * 5,
        0.0787768209,
        lambda a, b, c, d, e: (
            (a - 1) ** 2 + (a - b) ** 2 + (b - c) ** 2 + (c - d) ** 4 + (d - e) ** 4
        ),
        lambda a, b, c, d, e: [
            a + b**2 + c**3 - 2 - 3 * ROOT2,
            b - c**2 + d + 2 - 2 * ROOT2,
            a * e - 2,
        ],
    ),
    80: Problem(
        [-2, 2, 2, -1, -1],
        0.0539498478,
        lambda a, b, c, d, e: exp(a * b * c * d * e),
        _three_spheres,
        None,
        [-2.3, -2.3, -3.2, -3.2, -3.2],
        [2.3, 2.3, 3.2, 3.2, 3.2],
    ),
    100: Problem(
        [1, 2, 0, 4, 0, 1, 1],
        680.6300573,
        _hs100,
        None,
        lambda a, b, c, d, e, f, g: [
            127 - 2 * a**2 - 3 * b**4 - c - 4 * d**2 - 5 * e,
            282 - 7 * a - 3 * b - 10 * c**2 - d + e,
            196 - 23 * a - b**2 - 6 * f**2 + 8 * g,
            3 * a * b - 4 * a**2 - b**2 - 2 * c**2 - 5 * f + 11 * g,
        ],
    ),
    106: Problem(
        [5000, 5000, 5000, 200, 350, 150, 225, 425],
        7049.24802,
        lambda *x: sum(x[:3]),
        None,
        lambda a, b, c, d, e, f, g, h: [
            1 - 0.0025 * (d + f),
            1 - 0.0025 * (e + g - d),
            1 - 0.01 * (h - e),
            a * f - 833.33252 * d - 100 * a + 83333.333,
            b * g - 1250 * e - b * d + 1250 * d,
            c * h - 1250000 - c * e + 2500 * e,
        ],
        [100, 1000, 1000] + [10] * 5,
        [10000] * 3 + [1000] * 5,
    ),
    112: Problem([0.1] * 10, -47.76109086, _gibbs, _elements, None, 1e-6),
    113: Problem(
        [2, 3, 5, 5, 1, 2, 7, 3, 6, 10],
        24.3062091,
        _hs113,
        None,
        lambda a, b, c, d, e, f, g, h, i, j: [
            105 - 4 * a - 5 * b + 3 * g - 9 * h,
            8 * b - 10 * a + 17 * g - 2 * h,
            8 * a - 2 * b - 5 * i + 2 * j + 12,
            120 - 3 * (a - 2) ** 2 - 4 * (b - 3) ** 2 - 2 * c**2 + 7 * d,
            40 - 5 * a**2 - 8 * b - (c - 6) ** 2 + 2 * d,
            30 - (a - 8) ** 2 / 2 - 2 * (b - 4) ** 2 - 3 * e**2 + f,
            2 * a * b - a**2 - 2 * (b - 2) ** 2 - 14 * e + 6 * f,
            3 * a - 6 * b - 12 * (i - 8) ** 2 + 7 * j,
        ],
    ),
}

# The methods' constants were chosen on every other problem.
TUNING, HELD_OUT = list(PROBLEMS)[::2], list(PROBLEMS)[1::2]
