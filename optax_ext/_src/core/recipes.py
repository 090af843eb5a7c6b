"""An optimizer as an argument of staged code, so that equal optimizers share a compilation.

One of our solvers is passed as a `Recipe`: its factory and its settings, of which only the user's
functions are traced at each call. Any other optimizer is `Foreign`, and is traced whole.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import jax
import numpy as np
import optax

from optax_ext._src.compat import equinox
from optax_ext._src.core import builder, checks, protocol, wrappers
from optax_ext._src.core.functions import with_keywords
from optax_ext._src.core.protocol import Method, SolverSpec
from optax_ext._src.core.sparse_matrix import Sparsity
from optax_ext._src.tracing import capture, intake, staging
from optax_ext._src.tracing.precision import full_precision
from optax_ext._src.tracing.staging import Static, UserFunction
from optax_ext._src.types import PyTree

_Settings = ParamSpec("_Settings")
_Factory = Callable[_Settings, optax.GradientTransformationExtraArgs]
# These settings are pytrees like the parameters, so a callable one is a model and no function.
_LIKE_PARAMS = frozenset({"lower", "upper", "b", "linear", "l1", "l2"})
_DRIVER_KEYWORDS = frozenset({"value", "grad", "args", "tol"})
_OPTIMIZER = optax.GradientTransformation | optax.MultiSteps


class Recipe(NamedTuple):
    factory: Any
    settings: dict[str, Any]

    def build(self) -> Any:
        """For staged code, where the settings are tracers and stand-ins."""
        return self.factory(**{name: _built(value) for name, value in self.settings.items()})


class Foreign(NamedTuple):
    init: Any  # (params, args).
    update: Any  # (updates, state, params, keywords, value_fn).
    spec: SolverSpec | Recipe | None

    def build(self) -> Method:
        def update(
            updates: PyTree, state: Any, params: PyTree = None, *, value_fn: Any = None, **rest: Any
        ) -> Any:
            if value_fn is not None:  # As a pytree, it can be an argument of a traced function.
                value_fn = capture.trace(builder.bind_keywords(value_fn, rest), params)
            return self.update(updates, state, params, rest, value_fn)

        spec = self.spec.build().spec if isinstance(self.spec, Recipe) else self.spec
        return protocol.with_spec(spec, lambda params: self.init(params, ()), update, self.init)


class _Built:
    """An optimizer that staged code made for itself."""

    def __init__(self, optimizer: Any) -> None:
        self.build = lambda: optimizer


def _built(setting: Any) -> Any:
    return setting.build() if isinstance(setting, Recipe | Foreign) else setting


def stageable(optimizer: Any, spec: SolverSpec | None = None) -> Any:
    """A pytree whose `build()` gives the optimizer back. `spec` is that of a method inside it."""
    if staging.is_inside():
        return _Built(optimizer)
    if (recipe := getattr(optimizer, "recipe", None)) is not None:
        return recipe
    spec = getattr(optimizer, "spec", None) or spec
    return Foreign(
        UserFunction(functools.partial(wrappers.initial_state, optimizer)),
        UserFunction(functools.partial(_foreign_update, optimizer)),
        spec and (spec.recipe or jax.tree.map(_setting, spec, is_leaf=callable)),
    )


def _foreign_update(
    optimizer: Any, updates: PyTree, state: Any, params: PyTree, keywords: Any, traced: Any
) -> Any:
    if traced is not None:
        # Optax's line searches refuse a keyword that `value_fn` does not name.
        keywords = keywords | {"value_fn": lambda params, args=None: traced(params)}
    return with_keywords(optimizer).update(updates, state, params, **keywords)


def _setting(leaf: Any) -> Any:
    """Real numbers and arrays are traced. A count may set a shape, so a concrete one is static."""
    if isinstance(leaf, _OPTIMIZER):
        return stageable(leaf)
    if callable(leaf):
        return UserFunction(leaf)
    if checks.is_traced(leaf) or isinstance(leaf, float):
        return leaf
    if isinstance(leaf, int | str | Sparsity):
        return Static(leaf)
    is_count = np.ndim(leaf) == 0 and jax.dtypes.issubdtype(leaf.dtype, np.integer)
    return Static(int(leaf)) if is_count else leaf


def _snapshot(name: str, value: Any) -> Any:
    """A setting with copies of its arrays, so that it stays as it was when it was checked."""
    if name in _LIKE_PARAMS:
        return jax.tree.map(intake.snapshot, value)
    if name.endswith("_sparsity"):
        return Sparsity.of(name, value)
    return (
        np.array(value) if name == "matrix" and isinstance(value, list) else intake.snapshot(value)
    )


def _real(leaf: Any) -> Any:
    """An integer bound need not fit in an int32."""
    if isinstance(leaf, int):
        return float(leaf)
    return leaf.astype(float) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" else leaf


def _recipe(factory: Callable[..., Any], settings: dict[str, Any]) -> Recipe:
    def marked(name: str, value: Any) -> Any:
        if name in _LIKE_PARAMS:
            return jax.tree.map(_real, equinox.wrap_callables(value))
        return jax.tree.map(
            _setting, value, is_leaf=lambda x: callable(x) or isinstance(x, _OPTIMIZER)
        )

    needed = {name: value for name, value in settings.items() if name != "args_like"}
    return Recipe(factory, {name: marked(name, value) for name, value in needed.items()})


def staged(factory: _Factory[_Settings]) -> _Factory[_Settings]:
    """Decorates a solver's factory. Its `update` is then compiled once for equal problems."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def make(*args: _Settings.args, **keywords: _Settings.kwargs) -> Any:
        method = factory(*args, **keywords)  # It checks the settings while they are concrete.
        if staging.is_inside():
            return method
        given = signature.bind(*args, **keywords).arguments
        return _staged_method(
            factory, {name: _snapshot(name, value) for name, value in given.items()}
        )

    return make


def _staged_method(factory: Callable[..., Any], settings: dict[str, Any]) -> Method:
    recipe, name = _recipe(factory, settings), factory.__name__.removeprefix("scale_by_")
    has_foreign_part = any(isinstance(value, Foreign) for value in recipe.settings.values())

    # Each builds the method anew, since one that is kept would keep its functions' first traces.
    def init(params: PyTree) -> PyTree:
        return factory(**settings).init(params)

    def init_with_args(params: PyTree, args: tuple[Any, ...]) -> PyTree:
        return wrappers.initial_state(factory(**settings), params, args)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        checks.only_numbers(name, params)
        checks.keeps_precision(state)
        keywords = {key: value for key, value in extra.items() if key in _DRIVER_KEYWORDS}
        if (value_fn := extra.get("value_fn")) is not None:
            keywords["value_fn"] = UserFunction(builder.bind_keywords(value_fn, extra))
        if has_foreign_part:
            taken = {} if value_fn is None else builder.keywords_for(value_fn, extra)
            keywords = {key: value for key, value in extra.items() if key not in taken} | keywords
        with full_precision():
            return staging.call(
                _update, recipe=recipe, updates=updates, state=state, params=params, **keywords
            )

    spec = getattr(factory(**settings), "spec", None)
    method = protocol.with_spec(spec and spec._replace(recipe=recipe), init, update, init_with_args)
    method.recipe = recipe
    return method


def _update(recipe: Recipe, updates: PyTree, state: Any, params: PyTree, **keywords: Any) -> Any:
    return recipe.build().update(updates, state, params, **keywords)
