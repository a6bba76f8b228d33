"""The ways to walk a stack of layers. They give the same results, and differ in speed, memory and time to compile.

Each calls `x, output = layer(x, one)` for every `one` along the first axis of `layers`. It returns the last `x`, and
the outputs stacked.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp

from jaxmp.nn.execution import Execution
from jaxmp.nn.remat import POLICIES

type Layer[Layers, Outputs] = Callable[[jax.Array, Layers], tuple[jax.Array, Outputs]]


def scanned[Carry, Layers, Outputs](
    execution: Execution, layer: Callable[[Carry, Layers], tuple[Carry, Outputs]], x: Carry, layers: Layers, count: int
) -> tuple[Carry, Outputs]:
    """One loop. It compiles in the same time at any depth, and holds one layer's cast weights at a time."""
    layer = jax.checkpoint(layer, policy=POLICIES[execution.remat], prevent_cse=False)
    return jax.lax.scan(layer, x, layers, count)


def unrolled[Layers, Outputs](
    execution: Execution,
    layer: Layer[Layers, Outputs],
    x: jax.Array,
    layers: Layers,
    count: int,
    cast: Callable[[Layers], Layers],
    *,
    quantized: bool,
    sharded: bool,
) -> tuple[jax.Array, Outputs]:
    """A copy of the code for each layer, which saves the loop's copies of activations and gradients.

    Each weight is cast once, and kept for the backward pass. `cast` does that for a layer's matrices.
    """
    # JAX adds the gradient of a slice to a running sum in place. Without a sum, a layer only has to write its own.
    each = _apart(layers, count, _slices if execution.sums_gradients else partial(_unstack, sharded))
    if execution.remat or quantized:  # or the backward pass would keep every dequantised weight
        layer = jax.checkpoint(layer, policy=POLICIES[execution.remat])
        each = [cast(one) for one in each]  # a checkpoint keeps its inputs, which would be float32 copies
    return _in_turn(jax.jit(layer), x, each)  # under jit, it is traced once for all layers


def eager[Layers, Outputs](
    layer: Layer[Layers, Outputs], x: jax.Array, layers: Layers, count: int
) -> tuple[jax.Array, Outputs]:
    """For use outside `jit`, where a scan would compile uneven constraints and then fail to return its values."""
    each = (jax.tree.map(itemgetter(index), layers) for index in range(count))
    return _in_turn(layer, x, each)


def _slices(x: jax.Array) -> list[jax.Array]:
    return [jax.lax.index_in_dim(x, index, keepdims=False) for index in range(len(x))]


def _unstack(sharded: bool, x: jax.Array) -> Sequence[jax.Array]:
    """A float32 weight's gradient is a concatenation, which XLA fuses into the optimiser together with its cast."""
    is_16_bit = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 2
    return _unstack_in_place(sharded, x) if is_16_bit else jnp.unstack(x)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unstack_in_place(sharded: bool, x: jax.Array) -> list[jax.Array]:
    """The gradient is a series of updates of one buffer, which XLA fuses into the matmuls that produce them."""
    return _slices(x)


def _stack_gradients(sharded: bool, _: None, gradients: list[jax.Array]) -> tuple[jax.Array]:
    allocate = jnp.zeros if sharded else jax.lax.empty  # XLA would give every device the whole of an empty array
    stack = allocate((len(gradients), *gradients[0].shape), gradients[0].dtype)
    for index in reversed(range(len(gradients))):  # the order of the backward pass
        stack = jax.lax.dynamic_update_index_in_dim(stack, gradients[index], index, 0)
    return (stack,)


_unstack_in_place.defvjp(lambda _, x: (_slices(x), None), _stack_gradients)


def _apart[Layers](layers: Layers, count: int, cut: Callable[[jax.Array], Iterable[jax.Array]]) -> list[Layers]:
    leaves, structure = jax.tree.flatten(layers)
    parts = [list(cut(leaf)) for leaf in leaves]
    return [jax.tree.unflatten(structure, [part[index] for part in parts]) for index in range(count)]


def _in_turn[Layers, Outputs](
    layer: Layer[Layers, Outputs], x: jax.Array, each: Iterable[Layers]
) -> tuple[jax.Array, Outputs]:
    outputs = []
    for one in each:
        x, output = layer(x, one)
        outputs.append(output)
    return x, jax.tree.map(lambda *parts: jnp.stack(parts), *outputs)
