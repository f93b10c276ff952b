import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import plot
from tests.common import q

matplotlib.use("Agg")


@pytest.fixture(scope="module")
def runs():
    validation = jaxgd.Validation()
    yield jaxgd.sweep(
        q,
        np.zeros(2),
        learning_rate=[0.1, 1e5],
        epochs=10,
        stop=None,
        path=True,
        validation=validation,
    )
    plot.pyplot.close("all")


def test_a_diverged_run_does_not_ruin_the_axes(runs):
    curves = plot.loss(runs)
    assert 18 < curves.get_ylim()[1] < 30 and len(curves.lines) == 4
    assert "learning_rate=1e+05 (diverged)" in curves.get_legend_handles_labels()[1]
    for ax in (plot.path(runs, q), plot.path(runs, q, surface=True)):
        assert -1 < ax.get_xlim()[0] < 0 < ax.get_xlim()[1] < 4
        ax.figure.canvas.draw()
    assert_allclose(plot.sweep(runs).lines[0].get_xydata(), [[0.1, runs.loss[0]]])


def test_labels_stay_text_and_axes_are_reused(runs):
    ax = plot.pyplot.subplots()[1]
    assert plot.loss({r"$\nonsense$": runs[0]}, ax=ax) is ax
    ax.figure.canvas.draw()


def test_metrics_are_drawn_under_their_names(runs):
    names = [r"$\nonsense$", "_hidden"]
    extras = jaxgd.Extras(evaluate=lambda w: (q(w), dict(zip(names, [w, w > 2]))))
    result = jaxgd.minimize(
        q, 0.0, learning_rate=0.25, epochs=3, extras=extras, validation=jaxgd.Validation()
    )
    ax = plot.metrics(result)
    assert_allclose([line.get_ydata() for line in ax.lines], [[1.5, 2.25, 2.625], [0, 1, 1]])
    assert ax.get_legend_handles_labels()[1] == [r"validation \$\nonsense\$", "validation _hidden"]
    ax.figure.canvas.draw()
    ax = plot.metrics({"a": result, "b": result, "none": runs[0]}, names[0])
    assert ax.get_legend_handles_labels()[1] == ["a", "b"]
    ax.figure.canvas.draw()
    with pytest.raises(ValueError, match="no metric 'size'; those recorded"):
        plot.metrics(result, "size")
    with pytest.raises(ValueError, match="has no metrics"):
        plot.metrics(runs)


def test_the_animation_ends_on_the_whole_path(runs, tmp_path):
    plot.animate(runs[0], q, frames=3).save(tmp_path / "descent.gif", writer="pillow", dpi=30)
    assert_allclose(
        plot.pyplot.gca().lines[0].get_xydata()[:, 0], 3 - 3 * 0.8 ** np.arange(11), atol=1e-5
    )


def test_a_run_without_a_path_is_refused():
    with pytest.raises(ValueError, match="path=True"):
        plot.path(jaxgd.minimize(q, 0.0, learning_rate=0.1, epochs=1), q)
