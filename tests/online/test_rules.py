"""A user's own `Rule`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import polars as pl
import pytest
from support import assert_close, path, problem, sparse

import optax_ext as ox

X, Y, _ = problem()
ROWS = sparse(X, Y)


class AdagradRda(ox.Rule):
    learning_rate: float
    l1: float = 0.0

    penalties = ("l1",)

    def init(self, weight):
        return weight / self.learning_rate, jnp.ones_like(weight)

    def write(self, slots, weight, grad, clock):
        pull, squares = slots
        return pull - grad, squares + grad**2

    def read(self, slots, clock):
        pull, squares = slots
        limit = clock.steps * self.l1
        return (pull - jnp.clip(pull, -limit, limit)) * self.learning_rate / jnp.sqrt(squares)


class Decay(ox.Rule):
    """w = (w − η g) exp(−η l2), with the decay paid late."""

    rate: float
    l2: float

    penalties = ("l2",)

    def init(self, weight):
        return {"weight": weight, "written": jnp.zeros_like(weight)}

    def write(self, slots, weight, grad, clock):
        stepped = weight - clock.step_size(self.rate) * grad
        return {"weight": stepped, "written": jnp.zeros_like(weight) + clock.time}

    def tick(self, clock):
        return clock.step_size(self.rate)

    def read(self, slots, clock):
        return slots["weight"] * jnp.exp(-self.l2 * (clock.time - slots["written"]))


def plain_loop(next_weights, batch_size):
    """Logistic regression, with the intercept as a last weight that has no penalty."""
    x, penalised = np.c_[X, np.ones(len(X))], np.arange(41) < 40
    weights, grads = np.zeros(41), []
    for start in range(0, len(x), batch_size):
        own, y = x[start : start + batch_size], Y[start : start + batch_size]
        grads.append((1 / (1 + np.exp(-own @ weights)) - y) @ own / len(y))
        weights = next_weights(weights, np.array(grads), penalised)
    return weights


def dual_averaged(l1):
    def next_weights(weights, grads, penalised):
        total, root = grads.sum(0), np.linalg.norm(grads, axis=0)
        beyond = np.maximum(abs(total) - len(grads) * l1 * penalised, 0)
        return -np.sign(total) * beyond * 0.5 / np.hypot(1, root)

    return next_weights


def learnt(rule, **options):
    learner = ox.linear_learner(ox.from_rule(rule), 40, **options)
    coef, intercept = learner.params(learner.learn(learner.init(), ROWS)[0])
    return np.concatenate([coef, intercept[None]])


@pytest.mark.parametrize("batch_size", [1, 7])
def test_a_sweep_of_a_rule_matches_the_plain_loop(batch_size):
    found = learnt(AdagradRda(0.5, [0, 0.01]), batch_size=batch_size, num_models=2)
    expected = np.stack([plain_loop(dual_averaged(l1), batch_size) for l1 in (0, 0.01)], 1)
    assert_close(found, expected)
    assert 0 < np.count_nonzero(found[:, 1]) == np.count_nonzero(expected[:, 1]) < 35


def test_a_rule_keeps_time_under_a_schedule(x64):
    def schedule(count):
        return 0.3 / (1.0 + count) ** 0.5

    def next_weights(weights, grads, penalised):
        rate = schedule(len(grads) - 1)
        return (weights - rate * grads[-1]) * np.exp(-rate * 2 * penalised)

    assert_close(learnt(Decay(schedule, 2), dtype="float64"), plain_loop(next_weights, 1), 1e-7)


def test_a_rule_runs_dense_in_a_chain_with_traced_settings():
    grads = np.random.default_rng(0).normal(0, 2, (20, 3)).astype(np.float32)

    def last(l1):
        optimizer = optax.chain(optax.clip(1.0), ox.from_rule(AdagradRda(0.5, l1)))
        return path(optimizer, {"w": jnp.zeros(3), "none": None}, {"w": grads, "none": None})

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.vmap(last)(jnp.array([0.0, 0.2]))["w"][:, -1]
    assert_close(found, np.array([dual_averaged(l1)(0, grads.clip(-1, 1), 1) for l1 in (0, 0.2)]))


def test_minimize_claims_no_success_where_an_unknown_penalty_holds_the_weight():
    solution = ox.minimize(lambda x: (x - 1) ** 2, 0.0, ox.from_rule(Decay(0.1, 2.0)))
    assert solution.status == ox.Status.STALLED or solution.status == ox.Status.MAX_STEPS


def test_a_rule_trains_on_a_frame_and_is_refused_a_save_before_training(tmp_path):
    frame = pl.DataFrame({"label": [1, 0] * 50, "site": ["a", "b"] * 50})
    optimizer = ox.from_rule(AdagradRda(1, l1=0.01))
    trained = ox.io.train(frame, optimizer)
    assert (trained.nonzero, trained.settings["optimizer"]) == (2, "AdagradRda")
    assert len(ox.io.inspect(trained, frame)["heaviest"]) == 2
    for save in (
        lambda: ox.io.train(frame, optimizer, save=tmp_path / "model"),
        lambda: ox.io.save(trained, tmp_path / "model"),
    ):
        with pytest.raises(ValueError, match="cannot hold your rule AdagradRda"):
            save()
    assert not list(tmp_path.iterdir())


def variant(**members):
    return type("Mine", (AdagradRda,), members)(0.5)


def descent(write, init=lambda w: w, read=lambda w: w):
    members = {
        "init": lambda _, weight: init(weight),
        "write": lambda _, slots, weight, grad, clock: write(slots, grad, clock),
        "read": lambda _, slots, clock: read(slots),
    }
    return type("Mine", (ox.Rule,), members)()


class PenaltyInTick(Decay):
    def tick(self, clock):
        return self.rate * self.l2

    def read(self, slots, clock):
        return slots["weight"] * jnp.exp(slots["written"] - clock.time)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (descent(lambda w, g, c: w - 0.1 * (g + 1e-6 * w)), "zero gradient"),
        (
            descent(lambda w, g, c: w * jnp.where(c.steps % 1000 == 999, 0.9, 1) - g),
            "zero gradient",
        ),
        (descent(lambda w, g, c: w - g, init=jnp.zeros_like), "does not start from"),
        (descent(lambda w, g, c: w - g / (1 + jnp.linalg.norm(g))), "entry by entry"),
        (descent(lambda w, g, c: w - g / jnp.abs(g)), "0 / 0"),
        (PenaltyInTick(0.1, 0.01), "penalty in tick"),
    ],
)
def test_the_learner_refuses_a_rule_that_would_differ_from_its_dense_run(rule, message):
    def build():
        return ox.linear_learner(ox.from_rule(rule), 40).init()

    for run in (build, jax.jit(build)):
        with pytest.raises(ValueError, match=f"{type(rule).__name__} .*{message}"):
            run()


@pytest.mark.parametrize(
    "rule",
    [
        descent(lambda w, g, c: jnp.clip(w - 0.1 * g, 0, 1)),
        descent(lambda log, g, c: log - 0.1 * g, init=jnp.log, read=jnp.exp),
        PenaltyInTick(0.1, 0.01),
    ],
)
def test_a_rule_with_a_domain_or_without_an_intercept_learns_what_it_does_dense(rule):
    def loss(coef, row):
        return optax.sigmoid_binary_cross_entropy(row[0] @ coef, row[1])

    optimizer, start = ox.from_rule(rule), np.full(40, 0.5, np.float32)
    learner = ox.linear_learner(optimizer, 40, intercept=False)
    found = learner.params(learner.learn(learner.init(start), ROWS)[0])[0]
    assert_close(found, ox.stream(loss, start, optimizer, (X, Y)).params)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"__init__": lambda self: None}, " needs no __init__"),
        ({"l1": 0.5}, ".l1 needs an annotation"),
        ({"__annotations__": {"penalties": tuple}}, ".penalties is no field"),
    ],
)
def test_a_class_that_would_not_be_what_it_seems_is_refused(members, message):
    with pytest.raises(TypeError, match=f"Mine{message}"):
        variant(**members)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("rate", "l2"), [(1e-6, 0), (1e-3, 1e-4), (1, 1), (30, 10)])
def test_the_learner_takes_a_sound_rule_at_any_scale(rate, l2, dtype, x64):
    for rule in (Decay(rate, l2), AdagradRda(rate, l2)):
        learner = ox.linear_learner(ox.from_rule(rule), 2, dtype=dtype)
        assert_close(learner.params(learner.init([1, -2]))[0], np.array([1, -2]))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"init": lambda _, weight: (weight, 0.0)}, r"init must return arrays like .* shape \(\)"),
        ({"write": lambda _, slots, *rest: list(slots)}, "write must return slots as init does"),
        ({"read": lambda _, slots, clock: slots}, "read must return one array, got tuple"),
        ({"read": lambda _, slots, clock: slots[0] > 0}, "read must return arrays like .* bool"),
        ({"tick": lambda _, clock: clock}, "tick must return one number, got Clock"),
        ({"penalties": ("l2",)}, "penalties must be a tuple of the fields"),
        ({"penalties": "l1"}, "penalties must be a tuple"),
    ],
)
def test_a_faulty_rule_is_refused_by_name(members, message):
    with pytest.raises((TypeError, ValueError), match=f"Mine.{message}"):
        ox.from_rule(variant(**members))


def test_settings_that_are_no_numbers_must_be_static():
    class Signed(Decay):
        by_sign: bool = False
        every: int = 1
        factors: tuple = dataclasses.field(default=(1,), metadata={"static": True})

        def __post_init__(self):
            assert self.every > 0

        def write(self, slots, weight, grad, clock):
            grad = jnp.sign(grad) if self.by_sign else grad
            return super().write(slots, weight, grad * self.factors[0] * (self.every >> 1), clock)

    found = path(ox.from_rule(Signed(1, 0, True, 2)), jnp.zeros(()), jnp.array([5.0, 7.0]))
    assert found.tolist() == [-1, -2]
    with pytest.raises(TypeError, match=r"(?s)Decay.l2 must be a number, got 'much'.*static"):
        ox.from_rule(Decay(1, "much"))
    with pytest.raises(TypeError, match="instance of a subclass"):
        ox.from_rule(Decay)
    with pytest.raises(TypeError, match=r"ox.from_rule\(rule\)"):
        ox.linear_learner(Decay(1, 0))
    with pytest.raises(TypeError, match="To branch on one"):
        ox.from_rule(variant(tick=lambda self, clock: 1.0 if self.l1 else 0.0))
