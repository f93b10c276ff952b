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


def predict(params, x, state):
    return Net().apply({"params": params, **state}, x, False)


def evaluate(params, x, y, state):
    return jaxgd.losses.categorical_cross_entropy(predict(params, x, state), y)


def fit():
    return jaxgd.minimize(
        loss,
        START,
        TRAINING,
        optimizer=optax.adam(3e-3),
        batch_size=64,
        epochs=200,
        extras=jaxgd.Extras(key=True, state=STATE, evaluate=evaluate),
        validation=jaxgd.Validation(HELD_OUT, patience=10),
    )


def accuracy(result):
    return (predict(result.params, held_x, result.state).argmax(1) == held_y).mean()


if __name__ == "__main__":
    result = fit()
    print(f"{result.message} Held-out accuracy: {accuracy(result):.3f}")
