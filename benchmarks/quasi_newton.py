"""The quasi-Newton methods: their error on physics-informed networks, and their evaluations.

Constants were chosen on the problems marked "tuned", and not on those marked "held out".
"""

import collections
import contextlib
import time
import warnings
from unittest import mock

import jax
import numpy as np
import scipy.optimize

import jaxgd
from benchmarks.problems import dear, large, mgh, nist, pinns
from jaxgd._methods.monotone import Monotone
from jaxgd._objective.landscape import Landscape

SETS = ("tuned", "held out")


@contextlib.contextmanager
def evaluations():
    """The losses that jaxgd's steps evaluate, with infinity for each product with the Hessian.

    The verdict's are left out.
    """
    losses, step = [], Monotone.step
    evaluate, multiply = Landscape.outputs_and_gradient, Landscape.hessian_times

    def counted_gradient(landscape, x):
        outputs, gradient = evaluate(landscape, x)
        losses.append(float(outputs.value))
        return outputs, gradient

    def counted_products(landscape, x, vectors, scale=None):
        if vectors.ndim == 2:  # a single vector comes back here as a row
            losses.extend([np.inf] * len(vectors))
        return multiply(landscape, x, vectors, scale)

    def counted_step(*arguments):
        counters = {"outputs_and_gradient": counted_gradient, "hessian_times": counted_products}
        with mock.patch.multiple(Landscape, **counters):
            return step(*arguments)

    with mock.patch.object(Monotone, "step", counted_step):
        yield losses


def by_jaxgd(loss, start, name, bounds=None, **options):
    constraints = bounds and jaxgd.Constraints(lower=bounds[0], upper=bounds[1])
    with evaluations() as losses, warnings.catch_warnings(action="ignore"):
        result = jaxgd.minimize(loss, start, optimizer=name, constraints=constraints, **options)
    return result, np.array(losses)


def by_scipy(both, start, method="L-BFGS-B", bounds=None, **options):
    losses = []

    def counted(x):
        value, gradient = both(x)
        losses.append(float(value))
        return losses[-1], np.asarray(gradient, float)

    box = bounds and scipy.optimize.Bounds(*bounds)
    with warnings.catch_warnings(action="ignore"):
        found = scipy.optimize.minimize(
            counted, start, jac=True, method=method, bounds=box, options=options
        )
    return found, np.array(losses)


def _both(loss):
    return jax.jit(jax.value_and_grad(loss))


def against_scipy(function, most=1500):
    """The evaluations that each takes to the higher of their last losses, and those losses."""
    loss, start, bounds = function
    peer, theirs = by_scipy(_both(loss), start, bounds=bounds, ftol=0, gtol=0, maxfun=most)
    result, ours = by_jaxgd(loss, start, "lbfgs", bounds, max_steps=most)
    goal = max(peer.fun, float(result.loss))
    goal += max(1e-10 * abs(goal), 1e-15)
    row = {"jaxgd": int((ours <= goal).argmax()) + 1, "SciPy": int((theirs <= goal).argmax()) + 1}
    return row | {"jaxgd's loss": float(result.loss), "SciPy's loss": peer.fun}


def large_functions(scale):
    for label, functions in zip(SETS, (large.TUNED, large.HELD_OUT)):
        for name in list(functions)[::scale]:
            with jax.enable_x64(True):
                row = against_scipy(functions[name])
            head = {"function": name, "set": label, "parameters": len(functions[name].start)}
            yield head | row | {"jaxgd ÷ SciPy": row["jaxgd"] / row["SciPy"]}
        jax.clear_caches()


def dear_gradients(scale):
    """Mean evaluations. SciPy at its defaults stops well short of rounding; jaxgd goes on to it."""
    for make in (dear.gaussian_process, dear.predator_and_prey, dear.negative_binomial)[::scale]:
        for label, seeds in zip(SETS, (range(4), range(4, 8))):
            counts = collections.defaultdict(list)
            with jax.enable_x64(True):
                for loss, start in map(make, seeds[::scale]):
                    (result, ours), both = by_jaxgd(loss, start, "bfgs"), _both(loss)
                    peer, theirs = by_scipy(both, start)
                    if np.isclose(peer.fun, result.loss, rtol=1e-4):
                        counts["jaxgd"].append(len(ours))
                        counts["SciPy L-BFGS-B"].append(len(theirs))
                        counts["SciPy BFGS"].append(len(by_scipy(both, start, "BFGS")[1]))
            head = {"fit": make.__name__.replace("_", " "), "set": label}
            means = {name: float(np.mean(values)) for name, values in counts.items()}
            yield head | {"same minimum": len(counts["jaxgd"])} | means
        jax.clear_caches()


def small_functions(scale):
    """As scalar losses. SciPy's tolerance is tightened, without which it solves far fewer."""
    fits = list(map(nist.nonlinear, nist.MODELS))
    classic = [function for function in mgh.FUNCTIONS.values() if len(function.start) < 100]
    for name, problems in {
        "Moré, Garbow and Hillstrom, tuned": classic,
        "NIST, tuned": fits[::2],
        "NIST, held out": fits[1::2],
    }.items():
        solved, counts = collections.Counter(), collections.defaultdict(list)
        with jax.enable_x64(True):
            for problem in problems[::scale]:
                both = _both(problem.loss)
                for start in problem.starts:
                    result, ours = by_jaxgd(problem.loss, start, "bfgs")
                    peer, theirs = by_scipy(both, start, "BFGS", gtol=1e-12)
                    for who, point, losses in (
                        ("jaxgd", np.asarray(result.params), ours),
                        ("SciPy BFGS", peer.x, theirs),
                    ):
                        solved[f"{who} solves"] += problem.is_solved(point)
                        counts[f"{who}, median evaluations"].append(len(losses))
        medians = {who: float(np.median(values)) for who, values in counts.items()}
        yield {
            "problems": name,
            "fits": len(counts["jaxgd, median evaluations"]),
            **solved,
        } | medians
        jax.clear_caches()


def _timed(run, steps):
    began = time.perf_counter()
    return run(steps), time.perf_counter() - began


def compare_on_network(network, steps):
    """BFGS gets as many steps as each rival, and then as much time. The closer rival counts."""
    loss, start = network.make_loss(), network.start()
    both = _both(loss)

    def ours(name):
        def run(steps):
            found = jaxgd.minimize(loss, start, optimizer=name, max_steps=steps, stop=None)
            return np.asarray(found.params)

        return run

    peer = lambda steps: by_scipy(both, start, ftol=0, gtol=0, maxiter=steps, maxfun=10**6)[0].x
    runs, errors, seconds = {"bfgs": ours("bfgs"), "lbfgs": ours("lbfgs"), "SciPy": peer}, {}, {}
    for name, run in runs.items():
        run(2)  # compiles
        point, seconds[name] = _timed(run, steps)
        errors[name] = network.error(point)

    def lead_in_same_time(rival):
        share = min(1, seconds[rival] / seconds["bfgs"])
        return errors[rival] / network.error(runs["bfgs"](max(1, int(share * steps))))

    rivals = "lbfgs", "SciPy"
    return {
        **{f"{name} error": error for name, error in errors.items()},
        **{f"{name} (s)": taken for name, taken in seconds.items()},
        "times less, same steps": min(errors[rival] for rival in rivals) / errors["bfgs"],
        "times less, same time": min(map(lead_in_same_time, rivals)),
    }


def physics_informed(scale):
    for label, networks in zip(SETS, (pinns.TUNED, pinns.HELD_OUT)):
        for name in list(networks)[::scale]:
            with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
                row = compare_on_network(networks[name], 1000 // scale)
            yield {"equation": name, "set": label, "parameters": networks[name].size} | row
            jax.clear_caches()
