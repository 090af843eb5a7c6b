"""New hyperparameters on resuming, against plain loops from the papers."""

import numpy as np
import optax
import polars as pl
import pytest
from support import RULES, assert_close, assert_same, rule, slow_except

import optax_ext as ox

RANDOM = np.random.default_rng(0)
SITES = np.concatenate([RANDOM.integers(6, size=50), RANDOM.integers(3, size=50)])
LOG = pl.DataFrame({"label": (RANDOM.random(100) < 0.1 + SITES / 6) * 1, "site": SITES})
ALL = pl.DataFrame({"site": range(6)})


def soft(x, amount):
    return np.sign(x) * np.maximum(np.abs(x) - amount, 0)


def gradient(weights, row):
    label, site = LOG.row(row)
    return np.eye(6)[site] * (1 / (1 + np.exp(-weights[site])) - label)


def retuned(optimizer, **changes):
    first = ox.io.train(LOG[:60], optimizer, intercept=False)
    return ox.io.predict(ox.io.resume(first, LOG[60:], **changes), ALL, margins=True)


def test_fobos_owes_the_old_penalty_on_features_that_it_has_not_seen_lately():
    weights = np.zeros(6)
    for row in range(100):
        rate, l1, l2 = (0.5, 0.02, 0.1) if row < 60 else (0.25, 0.001, 0)
        weights = soft(weights - rate * gradient(weights, row), rate * l1) / (1 + rate * l2)
    found = retuned(ox.fobos(0.5, l1=0.02, l2=0.1), learning_rate=0.25, l1=0.001, l2=0)
    assert_close(found, weights)


@pytest.mark.parametrize("new_rate", [0.1, 2.0])
def test_ftrl_takes_a_new_rate_as_one_more_proximal_term(new_rate):
    """McMahan's σ is the change in 1/η, for any sequence of rates."""
    z, n, weights, inverse_rate = np.zeros(6), np.zeros(6), np.zeros(6), np.full(6, 2.0)
    for row in range(100):
        rate, l1 = (0.5, 0.1) if row < 60 else (new_rate, 0.5)
        for grad in [0, None] if row == 60 else [None]:
            grad = gradient(weights, row) if grad is None else grad
            n += grad**2
            z += grad - ((1 + np.sqrt(n)) / rate - inverse_rate) * weights
            inverse_rate = (1 + np.sqrt(n)) / rate
            weights = soft(-z, l1) / inverse_rate
    assert_close(retuned(ox.ftrl(0.5, l1=0.1), learning_rate=new_rate, l1=0.5), weights)


@pytest.mark.parametrize("name", slow_except([name for name in RULES if name != "rda"], "ftrl"))
def test_a_new_rate_moves_no_weight_and_is_saved(name, tmp_path):
    first = ox.io.train(LOG, rule(name), batch_size=7)
    changed = first._retuned({"learning_rate": 0.03})
    assert_close(ox.io.predict(changed, ALL), ox.io.predict(first, ALL))
    assert ox.io.inspect(changed)["seen"] == 6
    ox.io.resume(first, LOG, learning_rate=0.03, save=tmp_path / "model")
    assert ox.io.load(tmp_path / "model").settings["learning_rate"] == 0.03


def test_a_repeated_setting_changes_no_bit():
    optimizer = ox.fobos(0.1, l1=0.01)
    first, whole = (ox.io.train(rows, optimizer, batch_size=7) for rows in (LOG[:60], LOG))
    assert_same(ox.io.resume(first, LOG[60:], learning_rate=0.1, l1=0.01).state, whole.state)


@pytest.mark.parametrize(
    ("optimizer", "changes", "message"),
    [
        (ox.rda(1.0), {"learning_rate": 2}, "cannot change: each weight is the rate times"),
        (ox.adagrad(1.0), {"initial_accumulator_value": 1}, "cannot change: it is already part"),
        (ox.sgd(optax.constant_schedule(1)), {"learning_rate": 2}, "cannot be retuned"),
        (ox.ftrl(1.0), {"rho": 1}, "has no rho: its optimizer is ftrl"),
        (ox.ftrl(1.0), {"bits": 10}, "bits cannot change"),
        (ox.ftrl(1.0), {"l1": -1}, "l1 must be"),
        (ox.ftrl(1.0), {"l1": [1, 2]}, "num_models"),
    ],
)
def test_a_setting_that_cannot_change_says_why(optimizer, changes, message):
    with pytest.raises(ValueError, match=message):
        retuned(optimizer, **changes)
