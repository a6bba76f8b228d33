"""How the sparse layers use their experts: the load, for the logs, and the balance loss.

A layer reports its usage to the recording under way, if there is one. `Stack` carries those reports out of its loop.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.errors import JaxmpError
from jaxmp.internals import current_trace


class Kind(NamedTuple):
    """Layers of one kind are pooled."""

    experts: int
    balance_coefficient: float


class Usage(NamedTuple):
    """Sums over the real tokens, with a row for each layer. Those of microbatches can be added."""

    tokens: jax.Array  # [layers]
    choices: jax.Array  # [layers, experts]: how many tokens chose each expert
    probabilities: jax.Array  # [layers, experts]


Usages = dict[Kind, Usage]


@dataclass
class _Recording:
    trace: object  # the JAX transformation in which it began
    usages: Usages = field(default_factory=dict)


_current: ContextVar[_Recording | None] = ContextVar("usage", default=None)


@contextmanager
def recording(on: bool = True) -> Iterator[Usages]:
    """Yields the dict that the reports go to."""
    inner = _Recording(current_trace())
    token = _current.set(inner if on else None)
    try:
        yield inner.usages
    finally:
        _current.reset(token)


def is_recording() -> bool:
    return _current.get() is not None


def report(kind: Kind, usage: Usage) -> None:
    """Add the rows of `usage` to the recording under way."""
    current = _current.get()
    assert current is not None
    if current.trace != current_trace():  # no value can leave a user's own scan, vmap or remat
        if kind.balance_coefficient:
            raise JaxmpError(
                "The balance loss cannot reach a MixtureOfExperts inside your own jit, scan, vmap or remat. "
                "Put the blocks in a jaxmp.nn.Stack, which scans and rematerialises them, or set the loss to 0."
            )
        return
    if kind in current.usages:
        usage = jax.tree.map(lambda *parts: jnp.concatenate(parts), current.usages[kind], usage)
    current.usages[kind] = usage


def report_stacked(usages: Usages) -> None:
    """Report what a runner has collected from its layers, which has one more leading axis."""
    for kind, usage in usages.items():
        report(kind, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), usage))


def has_balance_loss(usages: Usages) -> bool:
    return any(kind.balance_coefficient for kind in usages)


def balance_loss(usages: Usages, whole: Usages | None = None) -> jax.Array:
    """The Switch Transformer's loss, times its coefficient. As in transformers, the layers' tokens are pooled.

    If `usages` is a microbatch's and `whole` is the batch's, this is that microbatch's term of the batch's loss.
    """
    loss = jnp.float32(0)
    for kind, own in usages.items():
        batch = own if whole is None else whole[kind]
        tokens = jnp.maximum(batch.tokens.sum(), 1)
        choices_per_token = batch.choices.sum(0) / tokens
        mean_probabilities = own.probabilities.sum(0) / tokens
        loss += kind.balance_coefficient * kind.experts * (choices_per_token * mean_probabilities).sum()
    return loss


def expert_load(usages: Usages) -> jax.Array:
    """[layers, experts]: each expert's share of its layer's choices. A layer with fewer experts ends in zeros."""
    most = max(kind.experts for kind in usages)
    rows = [jnp.pad(usage.choices, ((0, 0), (0, most - kind.experts))) for kind, usage in usages.items()]
    choices = jnp.concatenate(rows)
    return choices / jnp.maximum(choices.sum(1, keepdims=True), 1)


def summary_of_load(load: np.ndarray) -> dict[str, float | list[float]]:
    """For a log: the mean of the layers' loads, and the most that any expert has, as a multiple of an even share."""
    return {
        "expert_load": [round(share, 5) for share in load.mean(0).tolist()],
        "expert_imbalance": round(float(load.max()) * load.shape[1], 3),
    }
