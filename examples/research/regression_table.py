"""A Poisson regression of doctor visits in the RAND Health Insurance Experiment.

The counts are more scattered than a Poisson's, so it needs the default, sandwich errors.
"""

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm

import jaxgd

_STUDY = sm.datasets.randhie.load_pandas()
FEATURES, VISITS = sm.add_constant(_STUDY.exog), _STUDY.endog


def loss(w, x, visits):
    return jnp.exp(x @ w) - visits * (x @ w)


def table():
    data = FEATURES, VISITS
    with jax.enable_x64(True):  # as statsmodels works
        result = jaxgd.minimize(loss, np.zeros(FEATURES.shape[1]), data)
        return jaxgd.uncertainty(loss, result, data, names=FEATURES.columns)


def reference():
    return sm.Poisson(VISITS, FEATURES).fit(cov_type="HC0", disp=False)


if __name__ == "__main__":
    print(table(), "statsmodels:", reference().summary().tables[1], sep="\n\n")
