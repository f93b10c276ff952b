"""The three rates of an epidemic with an incubation period (SEIR), fitted to noisy counts."""

import sys

import numpy as np

TOLERANCE, DAYS = 1e-8, 90
TIMES, FIRST = np.linspace(0, DAYS, 61), np.array([0.99, 0.005, 0.005])
START = np.log([0.4, 0.3, 0.15])


def field(xp, y, rates):
    infected, ill, recovered = rates[0] * y[0] * y[2], rates[1] * y[1], rates[2] * y[2]
    return xp.array([-infected, infected - ill, ill - recovered])


def observed():
    path = [FIRST]
    for _ in range(600):
        path.append(path[-1] + DAYS / 600 * field(np, path[-1], [0.5, 0.2, 0.1]))
    return np.array(path[::10]) + np.random.default_rng(5).normal(0, 0.01, (61, 3))


def make_residuals():
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def residuals(p, seen):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, rates: field(jnp, y, rates)),
            diffrax.Tsit5(),
            *(0, DAYS, None, FIRST, jnp.exp(p)),
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(TOLERANCE, TOLERANCE),
            adjoint=diffrax.ForwardMode(),
        )
        return (solution.ys - seen).ravel()

    return residuals


def by_jaxgd():
    import jaxgd

    result = jaxgd.minimize(jaxgd.least_squares(make_residuals()), START, observed())
    assert result.converged
    return result.loss


def by_optimistix():
    import optimistix

    residuals, solver = make_residuals(), optimistix.LevenbergMarquardt(1e-6, 1e-6)
    found = optimistix.least_squares(residuals, solver, START, observed())
    return np.mean(np.square(found.state.f_info.residual)) / 2


def by_scipy():
    import scipy.integrate
    import scipy.optimize

    def residuals(p, seen):
        slope = lambda y, t: field(np, y, np.exp(p))
        path = scipy.integrate.odeint(slope, FIRST, TIMES, rtol=TOLERANCE, atol=TOLERANCE)
        return (path - seen).ravel()

    found = scipy.optimize.least_squares(residuals, START, args=(observed(),), diff_step=1e-5)
    return np.mean(found.fun**2) / 2


print(globals()[f"by_{sys.argv[1]}"]())
