"""Many noisy curves of three parameters, as from the pixels of an image. Some are pure noise."""

import numpy as np

ROWS, NOISE, HOPELESS = 32, 0.05, 0.05


def decay(p, t, xp):
    return p[0] * xp.exp(-p[1] * t) + p[2]


def peak(p, t, xp):
    return p[0] * xp.exp(-(((t - p[1]) / p[2]) ** 2) / 2)


def saturation(p, t, xp):
    return p[0] * t / (p[1] + t) + p[2]


# The model, the range of its true parameters, and the start.
CURVES = {
    "decay": (decay, [(1, 3), (0.5, 2), (0, 1)], (1.0, 1.0, 0.1)),
    "peak": (peak, [(1, 3), (1.5, 2.5), (0.3, 0.8)], (1.0, 2.0, 0.5)),
    "saturation": (saturation, [(1, 3), (0.3, 1.5), (0, 1)], (1.0, 1.0, 0.1)),
}


def pixels(name, count, seed=0):
    """The model, the start, the times, a curve for each pixel, and which are pure noise."""
    model, ranges, start = CURVES[name]
    rng, t = np.random.default_rng(seed), np.linspace(0, 4, ROWS)
    truth = np.stack([rng.uniform(*span, (count, 1)) for span in ranges])
    hopeless = rng.random(count) < HOPELESS
    signal = np.where(hopeless[:, None], 0, model(truth, t, np))
    return model, np.array(start), t, signal + NOISE * rng.normal(size=signal.shape), hopeless
