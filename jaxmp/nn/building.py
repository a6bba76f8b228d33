"""Putting whole models on a mesh: `init` and `shard`."""

import dataclasses
import difflib
from collections.abc import Callable
from typing import Protocol, runtime_checkable

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxmp.dtypes import float_dtype, is_float
from jaxmp.errors import JaxmpError, unknown, warn
from jaxmp.nn.params import is_frozen
from jaxmp.nn.setup import Setup, change_setup, make_setup, placement_of, set_setup, setup_holders
from jaxmp.nn.stack import Stack
from jaxmp.sharding.axes import EXPERTS, ROUTER_LOGITS, Axes, map_arrays
from jaxmp.sharding.compilation_cache import enable_compilation_cache
from jaxmp.sharding.mesh import as_mesh
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.rules import DEFAULT_RULES, RuleChanges
from jaxmp.sharding.seeds import as_key, seed_key
from jaxmp.sharding.splits import FSDP_AXES
from jaxmp.sharding.storage import as_stored, storage_of, store
from jaxmp.types import Array


@runtime_checkable
class _StockLayer(Protocol):
    """NNX's own layers have a compute dtype of their own. None means that of the weights."""

    dtype: DTypeLike | None
    param_dtype: DTypeLike


def init[M: nnx.Module](
    build: Callable[[nnx.Rngs], M],
    *,
    mesh: Mesh | None = None,
    seed: int = 0,
    dtype: DTypeLike = "float32",
    param_dtype: DTypeLike = "float32",
    fsdp: bool = False,
    remat: bool | str = False,
    sequence_parallel: bool = False,
    attention: str = "auto",
    rules: RuleChanges = None,
) -> M:
    """Build `build(rngs)`, any NNX module, straight into its shards, in eval mode.

    The weights depend on `seed` alone. `dtype` is the type computed in and `param_dtype` the type stored.
    `dtype="auto"` is bfloat16 if the mesh's devices are GPUs that support it (Ampere and later), and otherwise float32.
    `fsdp` splits the weights over `data` too. `remat` recomputes each block in the backward pass: all of it,
    or up to its "mlp" or "projections". `sequence_parallel` splits the activations between blocks over `model`.
    `attention` is "auto" (cuDNN's fused kernel wherever it gives the same results), "portable" (never) or "fused"
    (also in training with dropout on the attention weights, which is then left out). `rules` adds or changes
    logical axis names.
    """
    enable_compilation_cache()
    setup = make_setup(
        mesh, dtype=dtype, fsdp=fsdp, remat=remat, sequence_parallel=sequence_parallel, attention=attention, rules=rules
    )
    return create(build, setup, param_dtype, seed)


def create[M: nnx.Module](build: Callable[[nnx.Rngs], M], setup: Setup, param_dtype: DTypeLike, seed: int) -> M:
    """The model with fresh weights. They are drawn under `jit`, so each device makes only its own shards."""
    model, initial_arrays = _traced(build, setup, param_dtype)
    graphdef, shapes = nnx.split(model)

    def stored_state(key: Array) -> nnx.State:
        return as_stored(jax.tree.unflatten(jax.tree.structure(shapes), initial_arrays(key)), setup.placement)

    shardings = storage_of(as_stored(shapes, setup.placement), setup.placement)
    return nnx.merge(graphdef, jax.jit(stored_state, out_shardings=shardings)(seed_key(seed)))


def shard[T](target: T, mesh: Mesh | None, *, fsdp: bool | None = None, rules: RuleChanges = None) -> T:
    """Move a model or an `nnx.Optimizer` to `mesh`, in place, and return it.

    A model keeps its options unless they are given. An optimiser does not know its model's added `rules`:
    pass them again.
    """
    if not isinstance(target, nnx.Module | nnx.Optimizer):
        raise JaxmpError(f"shard takes an nnx.Module or an nnx.Optimizer, not {type(target).__name__}.")
    state = nnx.state(target)
    old = placement_of(target)
    if fsdp is None:
        # An optimiser has no setup, so its arrays must tell.
        fsdp = old.fsdp if isinstance(target, nnx.Module) else any(jax.tree.leaves(map_arrays(_is_fsdp_sharded, state)))
    placement = Placement(as_mesh(mesh), old.rules, fsdp).with_rules(rules)
    nnx.update(target, store(state, placement))
    change_setup(target, lambda setup: dataclasses.replace(setup, placement=placement))
    return target


def blueprint[M: nnx.Module](build: Callable[[nnx.Rngs], M], setup: Setup, param_dtype: DTypeLike = "float32") -> M:
    """The model that `build` makes, in eval mode, with shapes in place of its arrays."""
    model, _ = _traced(build, setup, param_dtype)
    return model


def _traced[M: nnx.Module](
    build: Callable[[nnx.Rngs], M], setup: Setup, param_dtype: DTypeLike
) -> tuple[M, Callable[[Array], list[jax.Array]]]:
    """The blueprint, and a function from a key to the model's arrays that does not run `build` again."""
    if isinstance(build, nnx.Module) or not callable(build):
        raise JaxmpError(
            "build must be a function from an nnx.Rngs to a module, such as `lambda rngs: MyModel(rngs)`. "
            "To move a model that exists already, use jaxmp.shard."
        )
    graphdefs = []

    @jax.jit
    def state_of_model(key: Array) -> nnx.State:
        graphdef, state = nnx.split(_build(build, key, param_dtype))
        graphdefs.append(graphdef)
        return state

    def initial_arrays(key: Array) -> list[jax.Array]:
        return jax.tree.leaves(state_of_model(key))

    shapes = jax.eval_shape(lambda key: state_of_model(key), seed_key(0))
    model: M = nnx.merge(graphdefs[0], shapes)
    _check_options(model, setup)
    set_setup(model, setup)
    for module in setup_holders(model):
        if isinstance(module, _StockLayer) and module.dtype is None:
            module.dtype = setup.execution.dtype
    model.eval()
    return model, initial_arrays


def _build[M: nnx.Module](build: Callable[[nnx.Rngs], M], key: Array, param_dtype: DTypeLike) -> M:
    model = build(nnx.Rngs(as_key(key)))
    if not isinstance(model, nnx.Module):
        raise JaxmpError(f"build returned {type(model).__name__}. It must return an nnx.Module.")
    dtype = float_dtype(param_dtype, "param_dtype")
    params = nnx.state(model, nnx.Param)
    if any(is_frozen(variable) for _, variable in nnx.to_flat_state(params)):
        # Beside frozen weights, the others are there to be trained, so they stay in float32.
        params = nnx.filter_state(params, lambda _, variable: is_frozen(variable))
    nnx.update(model, jax.tree.map(lambda x: x.astype(dtype) if is_float(x.dtype) else x, params))
    return model


def _check_options(model: nnx.Module, setup: Setup) -> None:
    used: set[str | None] = set()
    map_arrays(lambda _, axes: used.update(axes), nnx.state(model))
    # A model without our experts may have its own, under a name such as "expert".
    familiar = [name for name in DEFAULT_RULES if name in used or name not in (EXPERTS, ROUTER_LOGITS)]
    for name, _ in setup.placement.rules.table:
        # An added name that no parameter has may be meant for activations, unless it looks like a typo.
        if name not in {*DEFAULT_RULES, *used} and difflib.get_close_matches(name, familiar, cutoff=0.8):
            raise unknown("logical axis", name, DEFAULT_RULES, "No parameter of this model has it.")
    has_stack = any(isinstance(module, Stack) for module in setup_holders(model))
    if setup.execution.remat and not has_stack:
        warn("remat has no effect: it applies to the blocks of a jaxmp.nn.Stack, and this model has none.")


def _is_fsdp_sharded(x: jax.Array, axes: Axes) -> bool:
    sharding = getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return False
    split_by_rules = {mesh_axis for name in axes if name for mesh_axis in DEFAULT_RULES.get(name, ())}
    return any(axis in FSDP_AXES and axis not in split_by_rules for axis in jax.tree.leaves(tuple(sharding.spec)))
