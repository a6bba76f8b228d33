"""Dynamic loss scaling, which keeps float16 gradients inside their range.

A step that overflows is run again at half the scale rather than dropped. So the scale, which can differ between
meshes, never decides which batches count.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.kernels.global_norm import global_norm
from jaxmp.sharding.placement import Placement
from jaxmp.training.gradients import LossAndGradients

_FIRST_SCALE = 2.0**15
_LEAST_SCALE = 2.0**-8
_MOST_SCALE = 2.0**24
_GROWTH_INTERVAL = 1000  # steps without an overflow, after which the scale doubles


class LossScale(NamedTuple):
    value: np.float32 | jax.Array = np.float32(_FIRST_SCALE)
    steady_steps: np.int32 | jax.Array = np.int32(0)  # since it last changed


class _Attempt(NamedTuple):
    scale: jax.Array
    needs_retry: jax.Array | bool
    is_finite: jax.Array | bool
    result: LossAndGradients


def with_loss_scale(
    differentiate: Callable[[jax.Array], LossAndGradients], scale: LossScale, placement: Placement
) -> tuple[LossAndGradients, LossScale]:
    """`differentiate(value)` at the largest scale, from this one down, whose gradients fit; and the next scale."""

    def retry(last: _Attempt) -> _Attempt:
        value = last.scale / 2
        result = differentiate(value)
        is_finite = jnp.isfinite(global_norm(result.gradients.sums, placement))
        # No scale cures a loss that is not finite itself.
        needs_retry = jnp.isfinite(result.loss) & ~is_finite & (value > _LEAST_SCALE)
        return _Attempt(value, needs_retry, is_finite, result)

    # The loop starts from a made-up failure at twice the scale, so that the model is compiled only once, in its body.
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(differentiate, scale.value))
    failure = _Attempt(jnp.asarray(scale.value) * 2, needs_retry=True, is_finite=False, result=zeros)
    last = jax.lax.while_loop(lambda attempt: attempt.needs_retry, retry, failure)

    steady_steps = jnp.where(last.scale == scale.value, scale.steady_steps + 1, 0)
    grows = steady_steps >= _GROWTH_INTERVAL
    value = jnp.minimum(jnp.where(grows, 2 * last.scale, last.scale), _MOST_SCALE)
    new = LossScale(value, jnp.where(grows, 0, steady_steps))
    return last.result, jax.tree.map(lambda new, old: jnp.where(last.is_finite, new, old), new, scale)
