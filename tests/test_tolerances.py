"""Each tolerance of the verdict, against the formula in docs/verdicts.md worked by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd._verdict import divergence, tolerances
from tests.common import ROOT

EPS32, EPS64 = 2.0**-23, 2.0**-52
U = np.array([3.0, 4.0])


@pytest.mark.parametrize(
    ("eps", "tol", "tight", "near", "loose"),
    [
        (EPS32, 0, 2.38e-7, 1.56e-5, 1.56e-4),
        (EPS64, 0, 1e-12, 2e-8, 2e-8),
        (EPS64, 1e-3, 1e-3, 1e-3, 1e-3),
    ],
)
def test_relative_errors(eps, tol, tight, near, loose):
    found = tolerances.tight(np.array([eps]), tol)
    every = [found, tolerances.near(found, eps), tolerances.loose(found, eps)]
    assert_allclose(np.ravel(every), [tight, near, loose], rtol=0.01)


def test_a_negligible_gain_is_noise_rounding_and_the_rise_over_tight():
    bowl = lambda u: (u - U) @ (u - U) / 2
    assert_allclose(tolerances.negligible_gain(0.5, -20, 0.01, 0.1, U), 0.7 + bowl(1.1 * U))


def test_a_stuck_run_may_leave_only_rounding_of_its_fall():
    assert_allclose([tolerances.stuck_gain(fall, 1e-3, 0.1, U) for fall in (10, 1e6)], [0.01, 0.25])


def test_faint_gain():
    found = [tolerances.faint_gain(-2.0, 1e-10, stuck) for stuck in (False, True)]
    assert_allclose(found, [2e-7, 2e-5])


def test_drowned_needs_both_no_curvature_and_few_digits():
    cases = [(60 * EPS32, 4e-5), (70 * EPS32, 4e-5), (60 * EPS32, 2e-5)]
    assert [tolerances.is_drowned(*case, 1.0, EPS32) for case in cases] == [True, False, False]


def test_noise_counts_only_if_large_and_unexplained():
    noisy = lambda noise, u: tolerances.is_noisy(noise, 1.0, 0.0, np.array([EPS32]), np.array([u]))
    assert noisy(1e-3, 10) and not noisy(1e-3, 100) and not noisy(2e-5, 0)


def test_negative_curvature():
    found = [tolerances.negative_curvature(np.array([loose])) for loose in (2e-8, 0.1)]
    assert_allclose(found, [-3.2e-7, -1e-2])


def test_a_zero_loss_and_the_margin():
    assert tolerances.is_zero_loss(-15.0, 1.0) and not tolerances.is_zero_loss(17.0, 1.0)
    assert_allclose(tolerances.margin(1.0, -10.0, 0.01, U), 4 + 1.6 + 100)


def test_cancelling_parameters():
    assert tolerances.is_cancelling(17 * U, U, 0) and not tolerances.is_cancelling(17 * U, U, 1)


def test_the_manual_names_every_tolerance():
    page = (ROOT / "docs/verdicts.md").read_text()
    own = lambda name, value: (
        not name.startswith("_")
        and (name.isupper() or getattr(value, "__module__", None) == tolerances.__name__)
    )
    names = [name for name, value in vars(tolerances).items() if own(name, value)]
    assert len(names) > 10 and [name for name in names if f"`{name}`" not in page] == []


def test_a_steady_rise_is_divergence_sooner_than_a_jump():
    soared = lambda loss, rising: divergence.has_soared(np.float64(loss), 1.0, 1.0, rising)
    assert soared(3e3, 5) and not soared(1e3, 5) and not soared(1e12, 4) and soared(3e12, 0)


def test_far_worse_is_measured_against_the_start_and_the_fall():
    worse = lambda *losses: divergence.is_far_worse(*np.float64(losses))
    assert worse(102, 1, 5) and not worse(100, 1, 5) and not worse(102, 1, -1)
    assert worse(np.nan, 1, 1) and not worse(5, 0, 0)
