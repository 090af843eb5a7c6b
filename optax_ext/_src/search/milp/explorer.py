"""The tree of a mixed-integer program."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_ext._src.core import trees
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.search.bounding import Visit
from optax_ext._src.search.grain import most_whole, rounded_up
from optax_ext._src.search.milp.branching import Pseudocosts, Split
from optax_ext._src.search.milp.certificate import feasible
from optax_ext._src.search.milp.program import Box, Program
from optax_ext._src.search.milp.relaxation import Basis, relaxed
from optax_ext._src.search.milp.simplex import Vertex
from optax_ext._src.search.milp.tableau import Tableau
from optax_ext._src.search.milp.tightening import priced_out, propagated


class Node(NamedTuple):
    box: Box  # Of the columns.
    basis: Basis
    split: Split
    value: Array  # Of its relaxation.


class Memory(NamedTuple):
    tableau: Tableau  # Of the last node. A child of it needs no pivot to begin.
    pseudocosts: Pseudocosts
    has_ray: Array  # Whether the value falls without end, so that any solution proves it unbounded.
    point: Array  # What the last node offers.
    margin: Array  # The rounding of that node's bound.
    active: Basis  # The incumbent's, for derivatives.


class Milp(NamedTuple):
    program: Program
    fault: Array

    def root(self) -> tuple[Memory, Visit]:
        """A node above the first relaxation, with a basis from which the dual simplex can start."""
        program = self.program
        tableau, basis, has_ray = self._started()
        zero = jnp.zeros((), program.cost.dtype)
        split = Split(jnp.int32(-1), zero, zero, jnp.array(False))
        pseudocosts, point = Pseudocosts.unknown(program.cost), jnp.zeros_like(program.cost)
        node = Node(program.columns, basis, split, zero)
        visit = Visit(node, jnp.int32(1), zero - jnp.inf, zero + jnp.inf, fault=self.fault)
        return Memory(tableau, pseudocosts, has_ray, point, zero, basis), visit

    def child(
        self, memory: Memory, parent: Node, choice: Array, bound: Array, cutoff: Array
    ) -> tuple[Memory, Visit]:
        program, size = self._sought(memory.has_ray), len(self.program.cost)
        up = parent.split.up_first == (choice == 0)
        columns = propagated(program, parent.split.side(parent.box, up))
        box = columns.joined(program.rows)
        # The next better value is a whole step down, and any bound above that rounds up.
        most = cutoff - program.step
        beyond = most + program.step / 1024
        vertex, proof, _ = relaxed(program, memory.tableau, parent.basis, box, beyond)
        x = vertex.point[:size]
        point, found, unsure = _offered(program, columns, vertex, proof.bound < beyond)
        value = jnp.sum(program.cost * point)
        unsure |= found & (program.step > 0) & (_size(program, point) >= most_whole(value.dtype))

        bound = jnp.maximum(rounded_up(proof.bound, program.step), _box_bound(program, columns))
        # A single point is decided by its own check.
        single = (columns.lower == columns.upper).all()
        bound = jnp.where(single, jnp.where(found, value, jnp.inf), bound)
        narrowed = priced_out(program, columns, proof, most)
        branches = (program.integer & (narrowed.lower < narrowed.upper)).any()
        gain = jnp.where(proof.bound < jnp.inf, vertex.value - parent.value, jnp.inf)
        pseudocosts = memory.pseudocosts.after(parent.split, up, gain)
        split = pseudocosts.best(program, narrowed, x)
        node = Node(narrowed, Basis.of(vertex, box), split, vertex.value)

        falls = memory.has_ray & (bound < jnp.inf)
        memory = Memory(vertex.tableau, pseudocosts, memory.has_ray, point, proof.margin, memory.active)
        return memory, Visit(
            node,
            jnp.where(branches, jnp.int32(0b11), 0),
            jnp.where(falls, -jnp.inf, bound),
            jnp.where(found & ~unsure, jnp.where(memory.has_ray, -jnp.inf, value), jnp.inf),
            undecided=~branches,
            fault=first_status((unsure, Status.INVALID_INPUT)),
        )

    def accepted(self, memory: Memory, node: Node) -> tuple[Memory, Array, Array]:
        program = self.program
        size = _size(program, memory.point) + program.least_cost
        slack = max(32 * program.eps, 1e-9) * size
        slack += jnp.minimum(4 * memory.margin, program.eps**0.5 / 4 * size)
        point = program.units * memory.point + 0
        return memory._replace(active=node.basis), point, jnp.where(program.step > 0, 0, slack)

    def _sought(self, has_ray: Array) -> Program:
        """With a ray any solution will do. Costs that pull towards the bounds keep it in reach."""
        program = self.program
        lower, upper = (jnp.isfinite(own).astype(own.dtype) for own in program.columns)
        pull = jnp.where(lower > 0, 1, -upper)
        return program._replace(
            cost=jnp.where(has_ray, pull, program.cost), step=jnp.where(has_ray, 0, program.step)
        )

    def _started(self) -> tuple[Tableau, Basis, Array]:
        """The dual simplex needs each variable's cost to point at a finite bound.

        Over the directions that no bound stops, cut off at 1, the least cost is 0 at just such a
        basis. If it is below 0 there is none, and that direction is a ray.
        """
        program, size = self.program, len(self.program.cost)
        box = program.columns.joined(program.rows)
        directions = Box(*(jnp.where(jnp.isinf(own), jnp.sign(own), 0) for own in box))
        basic = jnp.arange(len(box.lower)) >= size
        start = Tableau.of(program.matrix), Basis(basic, jnp.zeros_like(basic)), jnp.array(False)

        def solved(start: tuple[Tableau, Basis, Array]) -> tuple[Tableau, Basis, Array]:
            vertex = relaxed(program, *start[:2], directions, jnp.inf + program.step).vertex
            ray = jnp.clip(vertex.point, *directions)[:size]
            real = program._replace(
                integer=jnp.zeros(size, bool), exact_below=jnp.zeros_like(program.exact_below)
            )
            endless = Box(*(jnp.where(jnp.isinf(own), own, 0) for own in program.rows))
            noise = 8 * program.tolerance * (_size(program, ray) + program.least_cost)
            has_ray = feasible(real, endless, vertex, ray)[0] & (jnp.sum(program.cost * ray) < -noise)
            basis = trees.select(has_ray, start[1], Basis.of(vertex, directions))
            return vertex.tableau, basis, has_ray

        needed = jnp.isinf(jnp.where(program.cost > 0, *program.columns)) & (program.cost != 0)
        return trees.when(needed.any(), solved, start)


def _size(program: Program, x: Array) -> Array:
    return jnp.abs(program.cost * x).sum()


def _box_bound(program: Program, box: Box) -> Array:
    """What the bounds alone allow. It is exact for whole numbers, and for an optimum of 0."""
    ends = jnp.where(program.cost == 0, 0, jnp.where(program.cost > 0, *box))
    size = _size(program, ends)
    exact = (program.step > 0) & (size < most_whole(size.dtype))
    return jnp.sum(program.cost * ends) - jnp.where(exact, 0, program.rounding * size)


def _offered(program: Program, box: Box, vertex: Vertex, wanted: Array) -> tuple[Array, Array, Array]:
    """The vertex, rounded; whether it is a solution; and whether the dtype cannot tell."""
    x = jnp.clip(jnp.nan_to_num(vertex.point[: len(program.cost)]), *box)
    point = jnp.where(program.integer, jnp.round(x), x)
    near = (wanted & (jnp.abs(point - x).max() < 0.01)) | (box.lower == box.upper).all()
    no = jnp.array(False)
    return point, *trees.when(near, lambda _: feasible(program, program.rows, vertex, point), (no, no))
