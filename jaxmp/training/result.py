"""What a loss function returns: a summed loss, its weight, and any metrics of its own."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmp.errors import JaxmpError

# (model, batch, **frozen modules) -> (summed loss, weight), and maybe metrics. `checked_result` checks the types.
LossFn = Callable[..., tuple]

# The keys that a step or a run reports by itself.
RESERVED = frozenset(
    """
    balance_loss best_step best_value examples examples_per_second expert_imbalance expert_load grad_norm learning_rate
    loss loss_scale mean_loss memory_bytes mfu skipped step stopped_early tokens_per_second weight
    """.split()  # noqa: SIM905
)


class Mean(NamedTuple):
    """A mean in two parts, which can be added up over microbatches and batches."""

    total: jax.Array
    weight: jax.Array

    @property
    def value(self) -> jax.Array:
        return self.total / divisor(self.weight)


class Result(NamedTuple):
    total: jax.Array
    weight: jax.Array
    metrics: dict[str, Mean]


def divisor(weight: jax.Array) -> jax.Array:
    """A batch without labels has a loss of 0, not NaN."""
    return jnp.where(weight == 0, 1, weight)


def checked_result(result: object) -> Result:
    """What a loss function has returned, in float32. Only the summed loss has a gradient."""
    if not isinstance(result, tuple | list) or len(result) not in (2, 3) or not _are_scalars(result[:2]):
        raise JaxmpError(
            "loss_fn must return two scalars, (summed loss, weight), such as (losses.sum(), losses.size), "
            f"but it returned the shapes {jax.tree.map(jnp.shape, result)}."
        )
    total, weight = (jnp.asarray(x, jnp.float32) for x in result[:2])
    metrics = result[2] if len(result) == 3 else {}
    if not isinstance(metrics, Mapping):
        raise JaxmpError(
            'The third result of loss_fn must be a dict of metrics, such as {"accuracy": (correct, count)}, '
            f"not {type(metrics).__name__}."
        )
    means = {name: _checked_metric(name, parts) for name, parts in metrics.items()}
    return Result(total, *jax.lax.stop_gradient((weight, means)))


def _checked_metric(name: object, parts: object) -> Mean:
    if not isinstance(name, str) or name in RESERVED or name.startswith("eval_"):
        raise JaxmpError(
            f"loss_fn cannot call a metric {name!r}. Choose a string that does not start with eval_, "
            f"and is none of jaxmp's own: {', '.join(sorted(RESERVED))}."
        )
    if not isinstance(parts, tuple | list) or len(parts) != 2 or not _are_scalars(parts):
        raise JaxmpError(
            f"The metric {name!r} must be two scalars, (sum, weight), so that microbatches can be added up, "
            f"but it has the shapes {jax.tree.map(jnp.shape, parts)}."
        )
    return Mean(*(jnp.asarray(x, jnp.float32) for x in parts))


def _are_scalars(values: tuple | list) -> bool:
    return not any(isinstance(x, Mapping | tuple | list) or jnp.ndim(x) for x in values)
