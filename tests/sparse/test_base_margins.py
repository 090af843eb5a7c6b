import jax
import numpy as np
import pytest
import scipy.sparse
import textbook
from support import RULES, assert_close, assert_same, problem, rule

import optax_ext as ox

X, Y, _ = problem()
BASE = np.random.default_rng(0).normal(size=len(Y))


@pytest.mark.parametrize("batch_size", [1, 7])
def test_base_margins_shift_the_margin_and_are_not_learnt(batch_size):
    margins, coef, intercept = textbook.linear(
        "ftrl", RULES["ftrl"], X, Y, batch_size=batch_size, base=BASE
    )
    rows = ox.SparseRows.from_scipy(scipy.sparse.csr_array(X), Y, base_margins=BASE)
    learner = ox.linear_learner(rule("ftrl"), X.shape[1], batch_size=batch_size)
    state, found = learner.learn(learner.init(), rows)
    assert_close(found, margins)
    assert_close(learner.predict(state, rows), X @ coef + intercept + BASE)
    assert_same(learner.learn(learner.learn(learner.init(), rows[:70])[0], rows[70:])[0], state)


def test_a_bad_base_margin_is_refused_or_inside_a_trace_recorded():
    learner = ox.linear_learner(ox.ftrl(1.0, l1=[0, 1]), 4, num_models=2)

    def learn(base):
        rows = ox.SparseRows.from_indices([[0], [1]], [1, 0], base_margins=base)
        return learner.learn(learner.init(), rows)

    for bad in (np.nan, 1e30):
        with pytest.raises(ValueError, match="Row 1 has the base margin"):
            learn(np.array([2, bad]))
        state, margins = jax.jit(learn)(np.array([2, bad]))
        np.testing.assert_array_equal(margins, [[2, 2], [np.nan, np.nan]])
        assert state.status.tolist() == [ox.Status.INVALID_INPUT] * 2
