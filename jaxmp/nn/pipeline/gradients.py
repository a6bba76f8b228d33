"""Where a pipeline's gradients go: into running sums, or nowhere if a unit's results are thrown away."""

import jax
import jax.numpy as jnp

from jaxmp.types import PyTree


def floats(tree: PyTree) -> PyTree:
    """`tree` with None for the arrays that have no gradient."""
    return jax.tree.map(lambda x: x if _is_float(x) else None, tree)


def with_floats(tree: PyTree, replacements: PyTree) -> PyTree:
    """The opposite of `floats`."""
    leaves = iter(jax.tree.leaves(replacements))
    return jax.tree.map(lambda x: next(leaves) if _is_float(x) else x, tree)


def with_gradient_if(condition: jax.Array, tree: PyTree) -> PyTree:
    """A unit that is padding may compute NaN, which a zero gradient would not clear."""

    def guarded(x: jax.Array) -> jax.Array:
        return jnp.where(condition, x, jax.lax.stop_gradient(x)) if _is_float(x) else x

    return jax.tree.map(guarded, tree)


def add_at(row: jax.Array, sums: PyTree, terms: PyTree) -> PyTree:
    return jax.tree.map(
        lambda total, x: jax.lax.dynamic_update_index_in_dim(total, total[row] + x, row, 0), sums, terms
    )


@jax.custom_vjp
def summing_into(sums: PyTree, weights: PyTree, row: jax.Array, is_real: jax.Array) -> tuple[PyTree, PyTree]:
    """`sums` and one unit's `weights`, unchanged. The backward pass adds the weights' gradients to a row of the sums'.

    So a loop that carries `sums`, and is given the running sums as their gradient, updates those in place. Otherwise
    it would stack its units' gradients first. The values of `sums` are never read.
    """
    return sums, weights


def _forward(sums: PyTree, weights: PyTree, row: jax.Array, is_real: jax.Array) -> tuple[PyTree, PyTree]:
    return (sums, weights), (row, is_real)


def _backward(saved: tuple[jax.Array, jax.Array], gradients: PyTree) -> tuple[PyTree, None, None, None]:
    row, is_real = saved
    sums, d_weights = gradients
    terms = jax.tree.map(lambda x: jnp.where(is_real, x, 0), d_weights)
    return add_at(row, sums, terms), None, None, None


summing_into.defvjp(_forward, _backward)


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
