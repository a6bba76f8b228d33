"""Copies of the trainable matrices in the compute dtype, which each update writes for the next step.

Casting a weight at the start of a step would read it once more. The update has the new value in registers.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.typing import PathParts

from jaxmp.nn.linear import iter_matmul_weights
from jaxmp.nn.setup import execution_of
from jaxmp.sharding.tracing import abstract_array
from jaxmp.training.arranging import can_arrange
from jaxmp.training.result import LossFn


@dataclass(frozen=True)
class CopyPlan:
    """Which trainable weights have a copy in `dtype`: matrices, and the output table."""

    dtype: np.dtype
    matrices: frozenset[PathParts] = frozenset()
    tables: frozenset[PathParts] = frozenset()

    @classmethod
    def from_model(cls, model: nnx.Module, loss_fn: LossFn) -> "CopyPlan":
        """A user's layer or loss gets no copies, since it may read any weight in float32."""
        dtype = execution_of(model).dtype
        if dtype.itemsize != 2 or not can_arrange(model, loss_fn):
            return cls(dtype)
        matrices = [path for path, module, _ in iter_matmul_weights(model) if execution_of(module).dtype == dtype]
        table = "embedding" if getattr(model, "head", None) is None else "head"
        return cls(dtype, frozenset(matrices), frozenset([(table, "weight")]))

    def make_copies(self, params: nnx.State) -> nnx.State:
        def needs_copy(path: PathParts, weight: nnx.Variable) -> bool:
            return (path in self.matrices or path in self.tables) and weight.dtype != self.dtype

        return jax.tree.map(lambda x: x.astype(self.dtype), nnx.filter_state(params, needs_copy))

    def substitute(self, params: nnx.State, copies: nnx.State) -> nnx.State:
        """`params` with the values of `copies`.

        A table is cast back, so that its gradient, a sum over many tokens, stays in float32. XLA cancels that cast
        against the layer's.
        """
        copies_by_path = dict(nnx.to_flat_state(copies))

        def select_weight(path: PathParts, weight: nnx.Variable) -> nnx.Variable:
            copy = copies_by_path.get(path, weight)
            return jax.tree.map(lambda x: x.astype(weight.dtype), copy) if path in self.tables else copy

        return nnx.map_state(select_weight, params)


class StepFunction:
    """A jitted step that takes copies last and returns new ones last, as a function of its other arguments.

    The first argument and the first result are the trainable weights. If those have been replaced since the last
    call, the copies are made again.
    """

    def __init__(self, jitted: jax.stages.Wrapped, plan: CopyPlan, shardings: nnx.State) -> None:
        self._jitted = jitted
        self._plan = plan
        self._shardings = shardings
        self._copies: nnx.State = nnx.State({})
        self._sources: list[weakref.ref[jax.Array]] = []  # the arrays of which `_copies` are copies

    def __call__(self, params: nnx.State, *arguments: object) -> tuple[Any, ...]:
        if not self._shardings:
            return self._jitted(params, *arguments, self._copies)[:-1]
        if [id(source()) for source in self._sources] != list(map(id, jax.tree.leaves(params))):
            self._copies = nnx.State({})  # frees the old ones first
            self._copies = jax.jit(self._plan.make_copies, out_shardings=self._shardings)(params)
        self._sources = []  # the call donates the copies, and may raise
        *results, self._copies = self._jitted(params, *arguments, self._copies)
        self._sources = list(map(weakref.ref, jax.tree.leaves(results[0])))
        return tuple(results)

    def trace(self, params: nnx.State, *arguments: object) -> jax.stages.Traced:
        shapes = jax.tree.map(abstract_array, jax.eval_shape(self._plan.make_copies, params), self._shardings)
        return self._jitted.trace(params, *arguments, shapes)

    def lower(self, params: nnx.State, *arguments: object) -> jax.stages.Lowered:
        return self.trace(params, *arguments).lower()
