"""What the backward pass keeps of a block, under each value of `remat`. It recomputes the rest."""

from collections.abc import Callable
from functools import partial

import jax
from jax import checkpoint_policies as policies

from jaxmp.errors import unknown
from jaxmp.kernels.checkpoint_names import KEEP_ATTENDED, PRODUCT

ATTENTION_ENDS = "attention_ends"  # the `checkpoint_name` of the queries, keys and values, and of the layer's output
_PRODUCTS = policies.save_from_both_policies(policies.dots_saveable, policies.save_only_these_names(PRODUCT))

# Each recomputes what it names, and all that the ones above it do. Even False has a policy: left to itself, a
# scan would keep a cast, fused and gathered copy of every layer's weights.
POLICIES: dict[bool | str, Callable[..., bool]] = {
    False: policies.save_from_both_policies(KEEP_ATTENDED, _PRODUCTS),
    "mlp": policies.save_from_both_policies(KEEP_ATTENDED, policies.save_only_these_names(ATTENTION_ENDS)),
    "projections": KEEP_ATTENDED,
    True: policies.nothing_saveable,
}


def check_remat(value: object) -> bool | str:
    if value not in list(POLICIES):
        raise unknown("remat setting", value, POLICIES)
    return value if isinstance(value, str) else bool(value)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply_recomputed(function: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    """`function(*inputs)`, of which the backward pass keeps only `inputs`.

    `jax.checkpoint` would put the gradient behind its barrier too, where it cannot be fused with its producer.
    """
    return function(*inputs)


def _run_backward(function: Callable[..., jax.Array], inputs: tuple[jax.Array, ...], gradient: jax.Array) -> tuple:
    _, backward = jax.vjp(function, *jax.lax.optimization_barrier(inputs))
    return backward(gradient)


apply_recomputed.defvjp(lambda function, *inputs: (function(*inputs), inputs), _run_backward)
