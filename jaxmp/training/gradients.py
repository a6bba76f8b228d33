"""The mean loss of a batch and its gradients, inside the compiled step."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.nn.dropout import reseed
from jaxmp.nn.experts import usage
from jaxmp.nn.experts.layer import balances_experts
from jaxmp.nn.setup import Setup, change_setup
from jaxmp.sharding.placement import Placement
from jaxmp.training.frozen import Frozen
from jaxmp.training.result import LossFn, Mean, checked_result, divisor
from jaxmp.types import PyTree


class Gradients(NamedTuple):
    """The gradients of the mean loss are `sums` times `factor`.

    They are kept apart so that XLA fuses the product into the optimiser's own pass over them.
    """

    sums: nnx.State
    factor: jax.Array

    def mean(self, params: nnx.State) -> nnx.State:
        def scaled(total: jax.Array, weight: jax.Array) -> jax.Array:
            return (total.astype(jnp.float32) * self.factor).astype(weight.dtype)

        return jax.tree.map(scaled, self.sums, params)


class LossAndGradients(NamedTuple):
    loss: jax.Array  # the mean
    weight: jax.Array
    gradients: Gradients
    rest: nnx.State  # the model's other state, after the pass
    usages: usage.Usages  # of the sparse layers, over the whole batch
    metrics: dict[str, Mean]  # the loss function's own


class _Aux(NamedTuple):
    """What a forward pass gives besides its summed loss."""

    weight: jax.Array
    usages: usage.Usages
    metrics: dict[str, Mean]
    rest: nnx.State


class _Totals(NamedTuple):
    """Those of the whole batch, which a microbatch's pass may need beforehand."""

    weight: jax.Array
    usages: usage.Usages


class _Backward(Protocol):
    """The function that `jax.vjp` returns. JAX's own annotation lacks `with_refs`."""

    def __call__(self, cotangent: jax.Array, /) -> tuple[nnx.State]: ...

    def with_refs(self, refs: nnx.State, /) -> Callable[[jax.Array], object]: ...


_Vjp = tuple[jax.Array, _Backward, _Aux]
_Carry = tuple[nnx.State, nnx.State]  # the summed gradients, and the model's other state
_Sums = tuple[jax.Array, _Totals, dict[str, Mean]]  # a microbatch's loss, its part of the totals, and its metrics


def loss_and_gradients(
    loss_fn: LossFn,
    graphdef: nnx.GraphDef[nnx.Module],
    params: nnx.State,
    frozen: nnx.State,
    rest: nnx.State,
    batch: PyTree,
    scale: jax.Array | float = 1.0,
    *,
    others: Frozen,
    seed: jax.Array,
    step: jax.Array,
    microbatches: int,
    setup: Setup,
    shard_gradients: Callable[[nnx.State], nnx.State],
) -> LossAndGradients:
    """One forward and backward pass over each microbatch.

    Sums are divided once, by the total weight, so microbatches with unequal weights equal the one big batch.
    In float16 the backward pass runs on `scale` times the mean loss, to stay in range. Other types run it on the
    summed loss.
    """
    has_float16_weights = any(weight.dtype == jnp.float16 for weight in jax.tree.leaves(params))
    in_float16 = setup.execution.dtype == jnp.float16 or has_float16_weights
    batch_size = max((len(x) for x in jax.tree.leaves(batch) if x.ndim), default=0)

    def with_step_settings(own: Setup) -> Setup:
        """Each module keeps the rest of its own setup, such as its dtype."""
        of_step = setup.execution
        execution = replace(
            own.execution,
            runner=of_step.runner,
            sums_gradients=of_step.sums_gradients,
            microbatches=of_step.microbatches,
        )
        return Setup(replace(own.placement, scatters_gradients=setup.placement.scatters_gradients), execution)

    def forward(
        params: nnx.State, rest: nnx.State, index: jax.Array | int, whole: _Totals | None = None
    ) -> tuple[jax.Array, _Aux]:
        model = nnx.merge(graphdef, params, frozen, rest, copy=True)
        model.train()
        change_setup(model, with_step_settings, setup)
        reseed(model, seed, step, index, microbatches, batch_size // microbatches)
        modules = others.modules()
        for module in modules.values():
            change_setup(module, with_step_settings, setup)
        microbatch = _microbatch(batch, index, microbatches, setup.placement)
        with usage.recording() as usages:
            total, weight, metrics = checked_result(loss_fn(model, microbatch, **modules))
        if usage.has_balance_loss(usages):
            whole = whole or _Totals(weight, usages)
            total += usage.balance_loss(usages, whole.usages) * whole.weight
        return total, _Aux(weight, usages, metrics, _updated_rest(model, rest))

    def differentiate(rest: nnx.State, index: jax.Array | int, whole: _Totals | None = None) -> _Vjp:
        return cast(_Vjp, jax.vjp(lambda params: forward(params, rest, index, whole), params, has_aux=True))

    def cotangent_for(weight: jax.Array) -> jax.Array:
        return scale / divisor(weight) if in_float16 else jnp.float32(1)

    def gradients(sums: nnx.State, weight: jax.Array, cotangent: jax.Array) -> Gradients:
        return Gradients(shard_gradients(sums), 1 / (cotangent * divisor(weight)))

    if microbatches == 1:
        total, backward, (weight, usages, metrics, new_rest) = differentiate(rest, 0)
        cotangent = cotangent_for(weight)
        loss = total / divisor(weight)
        (sums,) = backward(cotangent)
        return LossAndGradients(loss, weight, gradients(sums, weight, cotangent), new_rest, usages, metrics)

    def totals_of(index: jax.Array) -> _Totals:
        _, aux = forward(params, rest, index)
        return _Totals(aux.weight, aux.usages)

    indices = jnp.arange(microbatches)
    whole = None
    cotangent = jnp.float32(1)
    if in_float16 or balances_experts(nnx.merge(graphdef, params, frozen, rest)):
        # Float16 needs the total weight first. That seldom depends on the model, so XLA drops the model from the pass.
        # The balance loss needs the whole batch's choices of experts, which does take a forward pass.
        whole = _summed(jax.lax.map(totals_of, indices))
        cotangent = cotangent_for(whole.weight)

    def accumulate(carry: _Carry, index: jax.Array) -> tuple[_Carry, _Sums]:
        sums, rest = carry
        total, backward, (weight, usages, metrics, rest) = differentiate(rest, index, whole)
        sums = shard_gradients(_add_gradients(sums, params, backward, cotangent))
        return (sums, rest), (total, _Totals(weight, usages), metrics)

    zeros = shard_gradients(jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), params))
    carry, outputs = jax.lax.scan(accumulate, (zeros, rest), indices)
    sums, new_rest = carry
    total, (weight, usages), metrics = _summed(outputs)
    loss = total / divisor(weight)
    return LossAndGradients(loss, weight, gradients(sums, weight, cotangent), new_rest, usages, metrics)


def _summed(by_microbatch: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.sum(0), by_microbatch)


def _microbatch(batch: PyTree, index: jax.Array | int, count: int, placement: Placement) -> PyTree:
    """Every `count`-th row from `index` on, so that each microbatch takes an equal part of every data shard."""

    def rows(x: jax.Array) -> jax.Array:
        if count == 1 or not x.ndim:
            return x
        part = x.reshape(-1, count, *x.shape[1:])[:, index]
        return placement.constrain(part, ("batch",) + (None,) * (part.ndim - 1))

    return jax.tree.map(rows, batch)


def _updated_rest(model: nnx.Module, rest: nnx.State) -> nnx.State:
    """`rest` as `model` now has it. Random streams stay as they were: the step's seed alone decides the masks."""
    current = dict(nnx.to_flat_state(nnx.state(model)))
    return nnx.map_state(lambda path, old: old if isinstance(old, nnx.RngState) else current[path], rest)


def _add_gradients(sums: nnx.State, params: nnx.State, backward: _Backward, cotangent: jax.Array) -> nnx.State:
    """Each layer's gradient is added in place as soon as it is made, so no second copy of them all exists."""

    def start(total: jax.Array, weight: jax.Array) -> jax.Ref:
        # JAX adds in the weight's own type. In 16 bits, that may hold one microbatch's gradient but not the sum.
        return jax.new_ref(total if weight.dtype == total.dtype else jnp.zeros_like(weight))

    def finish(total: jax.Array, ref: jax.Ref) -> jax.Array:
        return jax.freeze(ref) if ref.dtype == total.dtype else total + jax.freeze(ref)

    refs = jax.tree.map(start, sums, params)
    backward.with_refs(refs)(cotangent)
    return jax.tree.map(finish, sums, refs)
