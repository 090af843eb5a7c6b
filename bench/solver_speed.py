"""Many small solves beside Optimistix and Optax, and one large L-BFGS step beside Optax.

python bench/solver_speed.py [--rounds N] [small] [large]
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import tables
from jax import lax
from timing import print_setup, race

import optax_ext as ox

TOLERANCE = 1e-8


def rosenbrock(x, args=None):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def ours(optimizer):
    """With its default test, which here is stricter than the peers' tolerance."""
    return lambda start: ox.minimize(rosenbrock, start, optimizer).params


def optimistix_bfgs(start):
    solver = optimistix.BFGS(rtol=TOLERANCE, atol=TOLERANCE)
    return optimistix.minimise(rosenbrock, solver, start, max_steps=1000, throw=False).value


def optax_lbfgs(start):
    optimizer, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(rosenbrock)

    def step(carry):
        x, state = carry
        value, grad = value_and_grad(x, state=state)
        updates, state = optimizer.update(
            grad, state, x, value=value, grad=grad, value_fn=rosenbrock
        )
        return x + updates, state

    def going(carry):
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 1000) & (jnp.abs(grad).max() > TOLERANCE))

    return lax.while_loop(going, step, (start, optimizer.init(start)))[0]


def small(rounds):
    starts = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, (1024, 10)))

    def contenders():
        runs = {
            f"{name}, sweep": functools.partial(ox.sweep, ours(getattr(ox, name)()))
            for name in ("bfgs", "lbfgs")
        }
        runs["bfgs, sweep of a jit"] = functools.partial(ox.sweep, jax.jit(ours(ox.bfgs())))
        solvers = {"Optimistix BFGS": optimistix_bfgs, "optax.lbfgs": optax_lbfgs}
        for name, solver in (solvers | {"bfgs": ours(ox.bfgs())}).items():
            runs[f"{name}, lax.map"] = jax.jit(functools.partial(lax.map, solver))
        runs |= {f"{name}, vmap": jax.jit(jax.vmap(solver)) for name, solver in solvers.items()}
        return {name: (lambda: starts, run) for name, run in runs.items()}

    # Each first call starts from empty caches, or whoever came first would pay for the others.
    compiling = {}
    for _ in range(3):
        for name, contender in contenders().items():
            jax.clear_caches()
            first, best, _ = race({name: contender}, 1)[name]
            compiling[name] = min(compiling.get(name, np.inf), first - best)
    results = race(contenders(), rounds)
    rows = {}
    for name, (_, best, found) in results.items():
        slopes = np.abs(jax.vmap(jax.grad(rosenbrock))(found)).max(axis=1)
        assert np.median(slopes) < 1e-5, name
        rows[name] = [best * 1e3, compiling[name], f"{np.median(slopes):.0e}"]
    tables.show("small-solves", ["Solver", "ms", "Compile, s", "Median gradient"], rows)
    peer = min(row[0] for name, row in rows.items() if name.startswith(("Opti", "optax")))
    for name in ("bfgs", "lbfgs"):
        ratio = peer / rows[f"{name}, sweep"][0]
        tables.speed_up(f"1,024 small solves, `{name}`", "Optimistix or Optax", ratio)
    ratio = peer / rows["bfgs, sweep of a jit"][0]
    tables.speed_up("1,024 small solves, `bfgs` under `jit`", "Optimistix or Optax", ratio)


def large(rounds, size=1_000_000, steps=10):
    """Whole steps with a full memory, line search included, on a cheap quadratic."""
    curvatures = jnp.asarray(np.random.default_rng(0).uniform(1, 1e4, size), jnp.float32)

    def contender(optimizer):
        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(x, state, curvatures):
            def fun(x):
                return jnp.sum(curvatures * x * x) / 2

            value, grad = optax.value_and_grad_from_state(fun)(x, state=state)
            updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=fun)
            return x + updates, state

        def run(carry):
            for _ in range(steps):
                carry = step(*carry, curvatures)
            return carry

        def prepare():
            x = jnp.ones(size, jnp.float32)
            # Optax's fresh state shares buffers, which cannot be donated.
            return run(run(jax.tree.map(jnp.copy, (x, optimizer.init(x)))))

        return prepare, run

    @jax.jit
    def two_passes(rings):
        """The least that any step must do: read the history twice."""
        return sum(
            w * row for ring in rings for w, row in zip(ring @ curvatures, ring, strict=True)
        )

    rings = [jnp.ones((10, size), jnp.float32) for _ in range(2)]
    contenders = {"lbfgs": contender(ox.lbfgs()), "optax.lbfgs": contender(optax.lbfgs())}
    results = race(contenders | {"floor": (lambda: rings, two_passes)}, rounds)
    floor = results.pop("floor")[1]
    values = [float(jnp.sum(curvatures * x * x) / 2) for _, _, (x, _) in results.values()]
    np.testing.assert_allclose(*values, rtol=0.2)
    own, peer = (best / steps for _, best, _ in results.values())
    times = {"`lbfgs`": own, "`optax.lbfgs`": peer, "two passes over the history alone": floor}
    tables.show("large-step", ["One step", "ms"], {name: [s * 1e3] for name, s in times.items()})
    tables.speed_up("an L-BFGS step, n = 10⁶", "Optax", peer / own, peer / floor)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["small", "large"])
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    print_setup("optax", "optimistix")
    if "large" in arguments.parts:
        large(arguments.rounds)
    if "small" in arguments.parts:
        jax.config.update("jax_enable_x64", True)
        small(arguments.rounds)


if __name__ == "__main__":
    main()
