"""Running a model over every example of a data set, once."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import jax
import numpy as np
from flax import nnx

from jaxmp.data.examples import Examples
from jaxmp.nn.experts import usage
from jaxmp.nn.setup import placement_of
from jaxmp.sharding.compiler import compiler_options
from jaxmp.sharding.hosts import Hosts
from jaxmp.sharding.placement import Placement
from jaxmp.training.buckets import choose_buckets
from jaxmp.training.feed import BatchBuilder, feed, in_order
from jaxmp.training.frozen import Frozen, Modules
from jaxmp.training.result import LossFn, checked_result
from jaxmp.training.shapes import ShapePlan
from jaxmp.training.signals import stop_if_signalled
from jaxmp.types import PyTree

_Check = Callable[[PyTree], PyTree]
_MIN_BUCKET_GAIN = 0.25  # an evaluation is short, so a second shape must save much to pay for its compilation


def mean_loss(model: nnx.Module, examples: Examples, loss_fn: LossFn, batch_size: int) -> float:
    """The summed loss over the summed weight, without dropout."""
    return mean_scores(model, examples, loss_fn, batch_size, {})["loss"]


def mean_scores(
    model: nnx.Module, examples: Examples, loss_fn: LossFn, batch_size: int, others: Modules
) -> dict[str, float]:
    """`mean_loss` as "loss", and likewise each of the loss function's metrics."""
    sums: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for result in map_batches(model, loss_fn, examples, batch_size, checked_result, others):
        for name, parts in {"loss": (result.total, result.weight), **result.metrics}.items():
            sums[name] += parts
    return {name: float(total / (weight or 1)) for name, (total, weight) in sums.items()}


def map_batches(
    model: nnx.Module,
    fn: Callable[..., PyTree],
    examples: Examples,
    batch_size: int,
    check: _Check | None = None,
    others: Modules | None = None,
) -> Iterator[PyTree]:
    """`fn(model, batch, **others)`, compiled and in eval mode, for each batch in order. All processes get all results.

    `check` is applied to the result inside the compiled function.
    """
    hosts = Hosts(placement_of(model).mesh)
    numbers = range(math.ceil(len(examples) / batch_size))
    graphdef, state = nnx.split(model)
    frozen = Frozen.of(others or {})
    apply = _jit_apply(placement_of(model))
    buckets = choose_buckets(examples, batch_size, packed=False, min_gain=_MIN_BUCKET_GAIN)
    builder = BatchBuilder(model, fn, examples, ShapePlan(examples, buckets, None, ()), training=False)
    with feed(builder, in_order(len(examples), batch_size), numbers, seed=None) as batches:
        for _ in numbers:
            ready = stop_if_signalled(hosts, lambda: next(batches))
            result = jax.device_get(apply(graphdef, fn, check, state, ready.batch, frozen))
            if ready.suspect is not None and not all(np.isfinite(x).all() for x in jax.tree.leaves(result)):
                fn(nnx.clone(model), ready.suspect, **frozen.modules())  # run eagerly, it names a bad id
            yield result


@functools.cache
def _jit_apply(placement: Placement) -> jax.stages.Wrapped:
    """On a GPU it compiles as the training step does, without autotuning."""
    options = compiler_options(placement, training=True) if placement.platform == "gpu" else None
    return jax.jit(_apply, static_argnums=(0, 1, 2), compiler_options=options)


def _apply(
    graphdef: nnx.GraphDef[nnx.Module],
    fn: Callable[..., PyTree],
    check: _Check | None,
    state: nnx.State,
    batch: PyTree,
    others: Frozen,
) -> PyTree:
    model = nnx.merge(graphdef, state, copy=True)
    model.eval()
    with usage.recording():  # so the loss leaves out the balance loss, which would depend on the batch size
        result = fn(model, batch, **others.modules())
    if check is not None:
        result = check(result)

    def replicated(x: jax.Array) -> jax.Array:
        return placement_of(model).settle(x, (None,) * np.ndim(x))

    return jax.tree.map(replicated, result)
