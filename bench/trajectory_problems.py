"""Trajectory problems for both JAX and CasADi, discretised by the trapezoidal rule.

A problem has a table of states and controls, with a row for each time, and may have a free final
time. `dynamics(ops, *columns)` and `cost(ops, *columns)` take `jax.numpy` or `casadi` as `ops`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

INF = np.inf


class Trajectory(NamedTuple):
    dynamics: Callable
    cost: Callable  # Its integral is minimised.
    first: list  # The states at each end. None is free.
    last: list
    limits: list  # (lower, upper) for each column.
    guess: Callable  # Of the times from 0 to 1.
    duration: float  # A guess, if `is_timed`.
    is_timed: bool = False
    path: Callable | None = None  # It must be at most 0 at each time.

    def start(self, intervals):
        table = np.stack(np.broadcast_arrays(*self.guess(np.linspace(0, 1, intervals + 1))), 1)
        return np.append(table, [self.duration] * self.is_timed)

    def bounds(self, intervals):
        lower, upper = (np.tile(side, intervals + 1) for side in np.array(self.limits, float).T)
        return np.append(lower, [0.01] * self.is_timed), np.append(upper, [INF] * self.is_timed)

    def functions(self, ops, z):
        """Returns the objective, and lists of the equalities and of the inequalities."""
        width = len(self.limits)
        end = z.shape[0] - self.is_timed
        table = z[:end].reshape(-1, width) if ops is jnp else ops.reshape(z[:end], width, -1).T
        columns = [table[:, number] for number in range(width)]
        h = (z[end] if self.is_timed else self.duration) / (end // width - 1)
        rates = self.dynamics(ops, *columns)
        eq = [
            x[1:] - x[:-1] - h / 2 * (f[1:] + f[:-1]) for x, f in zip(columns, rates, strict=False)
        ]
        for row, values in [(0, self.first), (-1, self.last)]:
            eq += [x[row] - at for x, at in zip(columns, values, strict=False) if at is not None]
        cost = self.cost(ops, *columns)
        total = (jnp.sum if ops is jnp else ops.sum1)(cost[1:] + cost[:-1])
        return h / 2 * total, eq, self.path(ops, *columns) if self.path else []

    def for_jax(self, intervals):
        """Returns the objective, the start, and the keywords of `interior_point`."""
        lower, upper = self.bounds(intervals)
        constraints = {"eq": lambda z: self.functions(jnp, z)[1], "lower": lower, "upper": upper}
        if self.path:
            constraints["ineq"] = lambda z: self.functions(jnp, z)[2]
        return lambda z: self.functions(jnp, z)[0], self.start(intervals), constraints


def _cart_pole(ops, position, angle, speed, spin, force):
    cart, pole, length, gravity = 1.0, 0.3, 0.5, 9.81
    sin, cos = ops.sin(angle), ops.cos(angle)
    mass, push = cart + pole * sin**2, force + pole * length * sin * spin**2
    turning = -(push * cos + (cart + pole) * gravity * sin) / (length * mass)
    return speed, spin, (push + pole * gravity * cos * sin) / mass, turning


def _quadrotor(ops, x, y, tilt, vx, vy, spin, left, right):
    thrust = left + right
    return vx, vy, spin, -thrust * ops.sin(tilt), thrust * ops.cos(tilt) - 9.81, 10 * (right - left)


def _car(ops, x, y, heading, speed, acceleration, steering):
    return speed * ops.cos(heading), speed * ops.sin(heading), speed * steering, acceleration


FREE = (-INF, INF)
PROBLEMS = {
    # The swing-up of Kelly, An Introduction to Trajectory Optimization, 2017.
    "cart-pole": Trajectory(
        _cart_pole,
        cost=lambda ops, *columns: columns[-1] ** 2,
        first=[0, 0, 0, 0],
        last=[1, np.pi, 0, 0],
        limits=[(-2, 2), FREE, FREE, FREE, (-20, 20)],
        guess=lambda t: (t, np.pi * t, 0, 0, 0),
        duration=2.0,
    ),
    # In a plane, past a round obstacle.
    "quadrotor": Trajectory(
        _quadrotor,
        cost=lambda ops, *columns: (columns[-2] - 4.905) ** 2 + (columns[-1] - 4.905) ** 2,
        first=[0] * 6,
        last=[6, 0, 0, 0, 0, 0],
        limits=[FREE, FREE, (-0.6, 0.6), FREE, FREE, FREE, (0, 8), (0, 8)],
        guess=lambda t: (6 * t, np.sin(np.pi * t), 0, 0, 0, 0, 4.905, 4.905),
        duration=2.5,
        path=lambda ops, x, y, *rest: [1 - (x - 3) ** 2 - (y + 0.2) ** 2],
    ),
    # The quickest way to a place, with a limit on the sideways acceleration.
    "car, free time": Trajectory(
        _car,
        cost=lambda ops, *columns: 1 + 0.01 * columns[-2] ** 2 + 0.1 * columns[-1] ** 2,
        first=[0, 0, 0, 0],
        last=[20, 10, 0, 0],
        limits=[FREE, FREE, FREE, (-1, 6), (-3, 2), (-0.3, 0.3)],
        guess=lambda t: (20 * t, 10 * t, 0, 2, 0, 0),
        duration=10.0,
        is_timed=True,
        path=lambda ops, *columns: [(columns[3] ** 2 * columns[5]) ** 2 - 4],
    ),
}
