"""Each test shows what a workaround in `compat/` answers. If one fails, that workaround may go."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from jax.custom_batching import custom_vmap
from jax.extend.core import ClosedJaxpr, Jaxpr


def test_registered_dataclasses_with_as_many_fields_have_one_structure():
    """For `pytree_nodes`."""
    register = jax.tree_util.register_dataclass  # noqa: TID251
    one, other = (register(dataclasses.make_dataclass(name, ["x"])) for name in ("One", "Other"))
    assert jax.tree.structure(one(0)) == jax.tree.structure(other(0))


def test_only_old_versions_have_the_old_layout_of_a_jaxpr():
    """For `jaxpr_layout`."""
    (scan,) = jax.make_jaxpr(lambda x: jax.lax.scan(lambda c, _: (-c, None), x, length=2))(1.0).eqns
    if jax.__version_info__ < (0, 11):
        assert Jaxpr is not ClosedJaxpr
        assert "num_carry" in scan.params
    elif jax.__version_info__ >= (0, 12, 2):
        assert Jaxpr is ClosedJaxpr
        assert "num_carry" not in scan.params


def test_jacfwd_of_a_custom_vmap_gets_its_axes_wrong():
    """For `xla_cpu.unless_transformed`. jax 0.10.2 raises, and 0.12.2 adds an axis."""
    multiply = custom_vmap(lambda x, y: x * y)

    @multiply.def_vmap
    def mapped(size, are_mapped, *args):
        axes = tuple(0 if is_mapped else None for is_mapped in are_mapped)
        return jax.vmap(jnp.multiply, axes, axis_size=size)(*args), True

    try:
        assert jax.jacfwd(multiply)(jnp.ones(3), jnp.ones(3)).shape != (3, 3)
    except ValueError as error:
        assert "out_axes" in str(error)  # noqa: PT017


def test_jit_refuses_an_equinox_model():
    """For `equinox`."""
    model = eqx.nn.MLP(1, 1, 2, 1, key=jax.random.key(0))
    with pytest.raises(TypeError, match="activation"):
        jax.jit(lambda model: model)(model)


def test_orbax_restores_a_named_tuple_as_a_dict(tmp_path):
    """For `containers`."""
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", optax.TraceState(jnp.ones(2)))
        checkpointer.wait_until_finished()
        assert type(checkpointer.restore(tmp_path / "state")) is dict


def test_flax_gives_init_boxes_and_update_bare_arrays():
    """For `containers`."""
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    structures = []

    def init(params):
        structures.append(jax.tree.structure(params))
        return ()

    def update(grads, state, params):
        structures.append(jax.tree.structure(params))
        return grads, state

    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.GradientTransformation(init, update), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model, nnx.Param))
    assert structures[0] != structures[1]
