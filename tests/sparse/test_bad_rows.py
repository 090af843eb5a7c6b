import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from support import RULES, assert_close, assert_same, rule, slow_except

import optax_ext as ox

FAULTS = [
    ("values", np.nan, "value nan"),
    ("values", -np.inf, "value -inf"),
    ("values", 1e20, "square is not finite"),
    ("indices", 8, "index 8, but num_features is 8"),
    ("indices", 2**31 - 1, "index 2147483647"),
    ("weights", -1.0, "weight -1"),
    ("weights", np.nan, "weight nan"),
    ("y", np.nan, "label nan"),
    ("y", 2.0, "label 2"),
    ("y", 1.5, "label 1.5"),
]


def arrays(field=None, bad=None):
    given = {
        "indices": np.array([[0, 1], [1, 2], [2, 3], [3, 0], [1, 7], [4, 2]]),
        "values": np.linspace(0.5, 2, 12).reshape(6, 2),
        "y": np.array([1.0, 0, 1, 1, 0, 1]),
        "weights": np.linspace(1, 2, 6),
    }
    if field:
        given[field][(3, 0)[: given[field].ndim]] = bad
    return given


def rows_without(row):
    return ox.SparseRows.from_indices(**{k: np.delete(v, row, 0) for k, v in arrays().items()})


@pytest.mark.parametrize(
    ("field", "bad", "message"), [*FAULTS, ("y", -1.0, "after rows labelled 0")]
)
def test_a_bad_row_is_refused_and_the_model_is_as_it_was(field, bad, message):
    learner = ox.linear_learner(rule("ftrl"), 8)
    state = learner.init(np.ones(8))
    with pytest.raises(ValueError, match=f"^Row 3 .*{message}"):
        learner.learn(state, ox.SparseRows.from_indices(**arrays(field, bad)), donate=True)
    assert_same(state, learner.init(np.ones(8)))


@pytest.mark.parametrize("name", slow_except(["ftrl", "fobos"], "fobos"))
@pytest.mark.parametrize("batch_size", [1, 6])
def test_inside_a_trace_a_bad_row_changes_nothing_and_is_recorded(name, batch_size):
    learner = ox.linear_learner(rule(name), 8, batch_size=batch_size)
    learn = jax.jit(
        lambda given: learner.learn(learner.init(), ox.SparseRows.from_indices(**given))
    )
    expected = learner.params(learner.learn(learner.init(), rows_without(3))[0])
    for field, bad, _ in FAULTS:
        state, margins = learn(arrays(field, bad))
        assert_close(learner.params(state), expected, 1e-6)
        assert (state.status, state.first_bad_row) == (ox.Status.INVALID_INPUT, 3)
        assert np.flatnonzero(np.isnan(margins)).tolist() == [3]
    state, _ = learn(arrays())
    assert (state.status, state.first_bad_row) == (ox.Status.RUNNING, -1)


@pytest.mark.parametrize("name", ["ftrl", "adagrad"])
def test_a_step_that_overflows_is_skipped_and_recorded(name):
    given = arrays("values", 1e18)
    given["weights"][3] = 1e18
    learner = ox.linear_learner(rule(name), 8, loss="squared")
    earlier, _ = learner.learn(learner.init(), rows_without(0))
    state, margins = learner.learn(earlier, ox.SparseRows.from_indices(**given))
    assert_same(learner.params(state), learner.params(learner.learn(earlier, rows_without(3))[0]))
    assert np.isnan(margins[3])
    state, _ = learner.learn(state, ox.SparseRows.from_indices(**given))
    assert (state.status, state.first_bad_row) == (ox.Status.NONFINITE, 5 + 3)


@pytest.mark.parametrize("batch_size", slow_except([1, 2], 1))
def test_one_model_of_a_sweep_can_diverge_alone(batch_size):
    rows, options = rows_without(0), {"loss": "squared", "batch_size": batch_size}
    both = ox.linear_learner(ox.sgd([0.1, 1e30]), 8, num_models=2, **options)
    alone = ox.linear_learner(ox.sgd(0.1), 8, **options)
    state, margins = both.learn(both.init(), rows)
    assert state.status.tolist() == [ox.Status.RUNNING, ox.Status.NONFINITE]
    assert np.isfinite(state.table).all()
    assert_close(margins[:, 0], alone.learn(alone.init(), rows)[1])


def test_predict_never_clamps_an_index():
    learner, rows = ox.linear_learner(rule("sgd"), 8), ox.SparseRows.from_indices([[1], [8]])
    with pytest.raises(ValueError, match="Row 1 has the index 8"):
        learner.predict(learner.init(), rows)
    assert np.isnan(jax.jit(learner.predict)(learner.init(), rows)).tolist() == [False, True]


def test_a_huge_concrete_index_does_not_wrap_beside_traced_values():
    learner = ox.linear_learner(rule("sgd"), 8)

    def learn(values):
        rows = ox.SparseRows.from_indices(np.array([[2**32 + 3]]), [1], values=values)
        return learner.learn(learner.init(), rows)[0]

    assert jax.jit(learn)(np.ones((1, 1))).status == ox.Status.INVALID_INPUT


@pytest.mark.parametrize(
    "setting", [{"threshold": -1.0}, {"every": 0}, {"learning_rate": -1.0}], ids=str
)
@pytest.mark.parametrize("name", ["simple_truncation", "truncated_gradient"])
def test_an_impossible_traced_setting_is_recorded(name, setting):
    def learn(setting):
        learner = ox.linear_learner(getattr(ox, name)(**RULES[name] | setting), 8)
        return learner.learn(learner.init(), rows_without(0))[0]

    state = jax.jit(learn)(setting)
    assert (state.status, state.first_bad_row) == (ox.Status.NONFINITE, 0)


def test_a_negative_count_is_no_poisson_label():
    learner = ox.linear_learner(rule("sgd"), 8, loss="poisson")
    with pytest.raises(ValueError, match="Row 1 has the label -1"):
        learner.learn(learner.init(), ox.SparseRows.from_indices([[1], [2]], [3, -1]))


@pytest.mark.parametrize(
    "optimizer",
    [
        ox.adam(0.1),
        ox.sgd(0.1, momentum=0.9),
        ox.fobos(0.1, prox=lambda v, _: v),
        optax.chain(optax.clip(1.0), ox.ftrl(0.1)),
        optax.sgd(0.1),
    ],
)
def test_an_optimizer_without_a_rule_is_sent_to_stream(optimizer):
    with pytest.raises(TypeError, match=r"ox\.stream"):
        ox.linear_learner(optimizer, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_features": 0}, "num_features"),
        ({"num_features": 2**31}, "num_features"),
        ({"batch_size": 0}, "batch_size"),
        ({"loss": "log"}, "loss must be one of"),
        ({"dtype": jnp.float16}, "dtype"),
        ({"dtype": jnp.float64}, "jax_enable_x64"),
        ({"optimizer": ox.ftrl(0.1, l1=[1, 2])}, "l1 has shape"),
        ({"optimizer": ox.ftrl(0.1, l1=[1, 2]), "num_models": 3}, "l1 has shape"),
    ],
)
def test_impossible_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ox.linear_learner(**{"optimizer": ox.ftrl(0.1), "num_features": 8} | options)


def test_misuse_is_named():
    learner = ox.linear_learner(rule("ftrl"), 8, intercept=False)
    state = learner.init()
    with pytest.raises(ValueError, match="needs labels"):
        learner.learn(state, ox.SparseRows.from_indices([[1]]))
    with pytest.raises(TypeError, match="from_scipy"):
        learner.learn(state, scipy.sparse.eye_array(8))
    with pytest.raises(ValueError, match="another learner's"):
        ox.linear_learner(rule("ftrl"), 9, intercept=False).params(state)
    with pytest.raises(ValueError, match=r"coef must have shape \(8,\)"):
        learner.init(np.ones(7))
    with pytest.raises(ValueError, match="coef must be finite"):
        learner.init(np.full(8, np.nan))
    with pytest.raises(ValueError, match="intercept=False"):
        learner.init(intercept=1.0)
