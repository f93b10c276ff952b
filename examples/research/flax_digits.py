"""A Flax network with dropout, batch norm and early stopping, on scikit-learn's digits."""

import flax.linen as nn
import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxgd

x, held_x, y, held_y = train_test_split(*load_digits(return_X_y=True), random_state=0)
TRAINING, HELD_OUT = (x, y), (held_x, held_y)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(64)(x))
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=not train)(nn.relu(x)))


STATE = Net().init(jax.random.key(0), x, False)
START = STATE.pop("params")


def loss(params, x, y, key, state):
    logits, state = Net().apply(
        {"params": params, **state}, x, True, rngs={"dropout": key}, mutable=["batch_stats"]
    )
    return jaxgd.losses.categorical_cross_entropy(logits, y), state


def evaluate(params, x, y, state):
    logits = Net().apply({"params": params, **state}, x, False)
    return jaxgd.losses.categorical_cross_entropy(logits, y), {"accuracy": logits.argmax(1) == y}


def fit():
    return jaxgd.minimize(
        loss,
        START,
        TRAINING,
        optimizer=optax.adam(3e-3),
        batch_size=64,
        epochs=200,
        extras=jaxgd.Extras(key=True, state=STATE, evaluate=evaluate),
        validation=jaxgd.Validation(HELD_OUT, patience=10, highest="accuracy"),
    )


if __name__ == "__main__":
    result = fit()
    accuracy = result.history.validation_metrics["accuracy"]
    print(f"{result.message} Best validation accuracy: {accuracy.max():.3f}")
