"""`augmented_lagrangian` with 100 constraints, as the number of variables grows.

python bench/large_constrained.py

A smooth signal is fitted to noisy data. Each of 50 stretches has a given mean, and each of 50
interleaved groups a limit on its energy. The memory is all that the compiled solve allocates. The
peers get exact Jacobians, sparse where they can take them, and run while they stay within a minute.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
import tables
from timing import print_setup, race

import optax_ext as ox

GROUPS = 50


def fun(x, data):
    return jnp.sum(jnp.logaddexp(x - data, data - x)) + jnp.sum(jnp.diff(x) ** 2)


def eq(x, data):
    return x.reshape(GROUPS, -1).mean(axis=1) - jnp.sin(jnp.arange(GROUPS)) / 2


def ineq(x, data):
    return jnp.mean(x.reshape(-1, GROUPS) ** 2, axis=0) - jnp.linspace(0.1, 0.4, GROUPS)


def peer(method, data):
    size, places = len(data), np.arange(len(data))
    value_and_grad = jax.jit(jax.value_and_grad(fun))
    product = jax.jit(lambda x, v: jax.jvp(lambda x: jax.grad(fun)(x, data), (x,), (v,))[1])

    def constraint(function, least, rows, slopes, bend):
        def jacobian(x):
            found = scipy.sparse.csr_array((slopes(x) * GROUPS / size, (rows, places)))
            return found.toarray() if method == "SLSQP" else found

        def hessian(x, duals):
            return scipy.sparse.diags_array(bend * duals[rows] * GROUPS / size)

        more = {} if method == "SLSQP" else {"hess": hessian}
        values = jax.jit(function)
        return scipy.optimize.NonlinearConstraint(
            lambda x: np.array(values(x, data)), least, 0, jacobian, **more
        )

    more = {"hessp": lambda x, v: np.array(product(x, v.astype(float)))}
    return scipy.optimize.minimize(
        lambda x: jax.tree.map(np.array, value_and_grad(x, data)),
        np.zeros(size),
        jac=True,
        method=method,
        constraints=[
            constraint(eq, 0, places // (size // GROUPS), np.ones_like, 0),
            constraint(ineq, -np.inf, places % GROUPS, lambda x: 2 * x, 2),
        ],
        **({"options": {"maxiter": 1000}} if method == "SLSQP" else more),
    ).x


def show(name, x, data, seconds, note=""):
    violation = max(np.abs(eq(x, data)).max(), ineq(x, data).max())
    print(
        f"  {name:24}{seconds:8.2f} s  value {fun(x, data):.6f}  violation {violation:.0e}  {note}"
    )


def main():
    jax.config.update("jax_enable_x64", True)
    print_setup("scipy")
    optimizer, going = ox.augmented_lagrangian(eq=eq, ineq=ineq), {"SLSQP", "trust-constr"}
    solve = jax.jit(lambda data: ox.minimize(fun, jnp.zeros_like(data), optimizer, args=(data,)))
    rows = {}
    for size in (1_000, 10_000, 100_000):
        data = np.random.default_rng(0).normal(size=size)
        compiled = solve.lower(data).compile()
        memory = compiled.memory_analysis()
        total = memory.temp_size_in_bytes + memory.output_size_in_bytes
        _, seconds, found = race({"ours": (lambda data=data: data, compiled)}, rounds=1)["ours"]
        report = ox.kkt(fun, found.params, eq=eq, ineq=ineq, args=(data,))
        print(f"{size:,} variables, {report.active.ineq.sum()} active inequalities")
        note = f"{ox.Status(int(found.status)).name}, KKT {report.satisfied}"
        note += f", {total / 1e6:.1f} MB, {total / size / 8:.0f} numbers a variable"
        show("ox.augmented_lagrangian", found.params, data, seconds, note)
        rows[f"{size:,}"], times = [seconds, total / 1e6], {}
        for method in sorted(going):
            start = time.perf_counter()
            x = peer(method, data)
            seconds = times[method] = time.perf_counter() - start
            show(method, x, data, seconds)
            if seconds > (1 if method == "SLSQP" else 6):  # SLSQP's work grows with the cube.
                going.remove(method)
        rows[f"{size:,}"] += [times.get("trust-constr"), times.get("SLSQP")]
    header = ["`augmented_lagrangian`, s", "Its memory, MB", "trust-constr, s", "SLSQP, s"]
    tables.show("large-constrained", ["Variables", *header], rows)


if __name__ == "__main__":
    main()
