"""Hand-derived gradients of the mean loss. `xp` is NumPy or jax.numpy."""


def squared(xp, p, x, y, value_only=False):
    residuals = x @ p["w"] + (p["b"] - y)
    value = residuals @ residuals / (2 * len(y))
    return value if value_only else (value, {"w": residuals @ x / len(y), "b": residuals.mean()})


def logistic(xp, p, x, y, value_only=False):
    z = x @ p["w"] + p["b"]
    small = xp.exp(-xp.abs(z))
    value = (xp.maximum(z, 0) + xp.log1p(small) - y * z).mean()
    if value_only:
        return value
    residuals = xp.copysign(1 / (1 + small) - 0.5, z) + (0.5 - y)
    return value, {"w": residuals @ x / len(y), "b": residuals.mean()}


def network(xp, layers, x, labels, value_only=False):
    """Two layers, ReLU between them, and softmax cross-entropy."""
    (w1, b1), (w2, b2) = layers
    hidden = xp.maximum(x @ w1 + b1, 0)
    logits = hidden @ w2 + b2
    logits = logits - logits.max(1, keepdims=True)
    odds, chosen = xp.exp(logits), labels[:, None] == xp.arange(len(b2))
    total = odds.sum(1, keepdims=True)
    value = xp.log(total).mean() - (logits * chosen).sum() / len(x)
    if value_only:
        return value
    outer = (odds / total - chosen) / len(x)
    inner = outer @ w2.T * (hidden > 0)
    return value, [(x.T @ inner, inner.sum(0)), (hidden.T @ outer, outer.sum(0))]
