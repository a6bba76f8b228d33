"""The compiled training step, as a pure function. It can also be traced with shapes in place of arrays."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding

from jaxmp.kernels.global_norm import global_norm
from jaxmp.nn.execution import Runner
from jaxmp.nn.experts import usage
from jaxmp.nn.setup import Setup
from jaxmp.sharding.axes import Axes, is_stacked, layer_axes, map_arrays
from jaxmp.sharding.compiler import compiler_options
from jaxmp.sharding.padded import trimmed, true_shapes
from jaxmp.sharding.schedule import count_passes
from jaxmp.sharding.storage import as_stored, in_layer_order, pinned, storage_of
from jaxmp.sharding.tracing import abstract_array
from jaxmp.training.batch import batch_placements
from jaxmp.training.frozen import Frozen, Modules
from jaxmp.training.gradients import loss_and_gradients
from jaxmp.training.offload import HOST_MEMORY, offloaded_update
from jaxmp.training.result import LossFn
from jaxmp.training.scaling import LossScale, with_loss_scale
from jaxmp.training.updating import OptimizerView
from jaxmp.training.weight_copies import CopyPlan, StepFunction
from jaxmp.types import PyTree

Metrics = dict[str, jax.Array]


class Arguments(NamedTuple):
    """Those of the jitted step, in order. The first two are donated."""

    params: nnx.State  # the trainable weights
    optimizer_state: optax.OptState
    frozen: nnx.State  # the other weights
    rest: nnx.State  # all other state, such as batch statistics
    scale: LossScale
    batch: PyTree
    seed: np.ndarray
    step: np.uint32
    others: Frozen  # further modules that the loss function takes


@dataclass(frozen=True)
class Program:
    """A step for the model that `graphdef` makes of the `params`, `frozen` and `rest` of its `Arguments`."""

    graphdef: nnx.GraphDef[nnx.Module]
    setup: Setup
    optimizer: optax.GradientTransformation
    loss_fn: LossFn
    microbatches: int = 1
    shard_optimizer: bool = False
    offload: bool = False
    unrolled: bool = False
    stages: int = 1  # of the model's pipelines
    copy_plan: CopyPlan | None = None

    def optimizer_storage(self, state: optax.OptState) -> PyTree:
        """The shardings of the optimiser state between steps. Offloading leaves its scalars on the devices."""

        def offloaded(array: jax.Array, sharding: NamedSharding) -> NamedSharding:
            return sharding.with_memory_kind(HOST_MEMORY) if array.ndim else sharding

        shardings = self._optimizer_shardings(state)
        return jax.tree.map(offloaded, state, shardings) if self.offload else shardings

    def state_shapes(self, params: nnx.State) -> optax.OptState:
        """Those of the optimiser's state, as it is stored."""
        return self.stored_like_optimizer(jax.eval_shape(self.optimizer.init, true_shapes(params)))

    def stored_like_optimizer(self, tree: PyTree) -> PyTree:
        return as_stored(tree, self.setup.placement, over_data=self.shard_optimizer)

    def first_state(self, params: nnx.State) -> optax.OptState:
        shardings = self.optimizer_storage(self.state_shapes(params))
        if not self.offload:
            return jax.jit(self._init, out_shardings=shardings)(params)

        def init_leaf(index: int, params: nnx.State) -> jax.Array:
            return jax.tree.leaves(self._init(params))[index]

        # One array at a time, since the devices may have no room for them all.
        arrays = []
        for index, sharding in enumerate(jax.tree.leaves(shardings)):
            init = jax.jit(partial(init_leaf, index), out_shardings=sharding.with_memory_kind("device"))
            arrays.append(jax.device_put(init(params), sharding).block_until_ready())
        return jax.tree.unflatten(jax.tree.structure(shardings), arrays)

    def jit(self, params: nnx.State, optimizer_state: optax.OptState, rest: nnx.State) -> StepFunction:
        """A function of `*Arguments`. It returns the new params, optimiser state, rest and scale, and the metrics."""
        placement = self.setup.placement
        replicated = placement.storage((), ())
        of_params = storage_of(params, placement)
        of_optimizer = self.optimizer_storage(optimizer_state)
        of_rest = storage_of(rest, placement)
        of_copies = storage_of(jax.eval_shape(self._active_copy_plan.make_copies, params), placement)
        of_arguments = of_params, of_optimizer, None, of_rest, replicated, None, replicated, replicated, None
        jitted = jax.jit(
            self._step,
            donate_argnames=("params", "state", "copies"),
            in_shardings=(*of_arguments, of_copies),
            out_shardings=(of_params, of_optimizer, of_rest, replicated, replicated, of_copies),
            compiler_options=compiler_options(placement, training=True, unrolled=self.unrolled),
        )
        return StepFunction(jitted, self._active_copy_plan, of_copies)

    def trace(
        self, params: nnx.State, frozen: nnx.State, rest: nnx.State, batch: PyTree, others: Modules
    ) -> jax.stages.Traced:
        """The traced step, for arguments of which only the shapes and dtypes matter."""
        placement = self.setup.placement

        def abstract(tree: PyTree, shardings: PyTree = None) -> PyTree:
            if shardings is None:
                shardings = storage_of(tree, placement)
            return jax.tree.map(abstract_array, tree, shardings)

        params, frozen, rest = as_stored((params, frozen, rest), placement)
        params = abstract(params)
        optimizer_state = self.state_shapes(params)
        arguments = Arguments(
            params=params,
            optimizer_state=abstract(optimizer_state, self.optimizer_storage(optimizer_state)),
            frozen=abstract(frozen),
            rest=abstract(rest),
            scale=abstract(LossScale()),
            batch=abstract(batch, batch_placements(batch, placement)),
            seed=abstract(np.zeros(2, np.uint32)),
            step=abstract(np.uint32(0)),
            others=Frozen.abstract(others),
        )
        return self.jit(arguments.params, arguments.optimizer_state, arguments.rest).trace(*arguments)

    def _init(self, params: nnx.State) -> optax.OptState:
        return self.stored_like_optimizer(self.optimizer.init(in_layer_order(params, self.setup.placement)))

    def _step(
        self,
        params: nnx.State,
        state: optax.OptState,
        frozen: nnx.State,
        rest: nnx.State,
        scale: LossScale,
        batch: PyTree,
        seed: jax.Array,
        count: jax.Array,
        others: Frozen,
        copies: nnx.State,
    ) -> tuple[nnx.State, optax.OptState, nnx.State, LossScale, Metrics, nnx.State]:
        placement = self.setup.placement
        view = OptimizerView.of(self.optimizer, params, state, placement, self.shard_optimizer)
        copy_plan = self._active_copy_plan
        params, frozen, compute_params = trimmed((params, frozen, copy_plan.substitute(params, copies)))
        differentiate = partial(
            loss_and_gradients,
            self.loss_fn,
            self.graphdef,
            self._shard_as_stored(compute_params),
            self._shard_as_stored(frozen),
            rest,
            batch,
            others=others,
            seed=seed,
            step=count,
            microbatches=self.passes,
            setup=self._setup_in_step(),
            shard_gradients=self._shard_like_optimizer,
        )
        metrics = {}
        if self.setup.execution.dtype == jnp.float16:
            result, scale = with_loss_scale(differentiate, scale, placement)
            metrics["loss_scale"] = jnp.asarray(scale.value)
        else:
            result = differentiate()
        gradients = result.gradients.mean(params)
        norm = global_norm(gradients, placement)
        finite = jnp.isfinite(result.loss) & jnp.isfinite(norm)

        def unless_skipped(new: PyTree, old: PyTree) -> PyTree:
            return jax.tree.map(lambda new, old: jnp.where(finite, new, old).astype(old.dtype), new, old)

        def update(state: optax.OptState) -> tuple[nnx.State, optax.OptState]:
            old = params, trimmed(state)
            shown_gradients, (shown_params, shown_state) = view.show((gradients, old))
            updates, new_state = self.optimizer.update(shown_gradients, shown_state, shown_params)
            new = unless_skipped((optax.apply_updates(shown_params, updates), new_state), (shown_params, shown_state))
            new_params, new_state = self._shard_like_optimizer(view.take_back(new, like=old))
            return new_params, self.stored_like_optimizer(new_state)

        if self.offload:
            new_params, state = offloaded_update(update, params, state, after=norm)
        else:
            new_params, state = update(state)
        if self._shards_only_optimizer and placement.stages == 1:
            new_params = self._all_gather_in_place(new_params, params)
        metrics |= {"loss": result.loss, "weight": result.weight, "grad_norm": norm, "skipped": ~finite}
        metrics |= {name: mean.value for name, mean in result.metrics.items()}
        if result.usages:
            metrics["expert_load"] = usage.expert_load(result.usages)
        if usage.has_balance_loss(result.usages):
            metrics["balance_loss"] = usage.balance_loss(result.usages)
        new_params = as_stored(new_params, placement)
        return new_params, state, unless_skipped(result.rest, rest), scale, metrics, copy_plan.make_copies(new_params)

    def _all_gather_in_place(self, new: nnx.State, old: nnx.State) -> nnx.State:
        """All-gather the `new` weights into the buffers of the `old` ones, a layer at a time.

        Left to itself, XLA would first gather all of them into copies.
        """
        placement = self.setup.placement
        new_arrays = iter(jax.tree.leaves(new))
        gathered: list[jax.Array] = []

        def gather(buffer: jax.Array, axes: Axes) -> jax.Array:
            sharded = next(new_arrays)
            if not is_stacked(axes):
                return sharded
            # One weight after another, or the shards of them all would wait in memory.
            sharded, _ = jax.lax.optimization_barrier((sharded, gathered[-1:]))

            def write_layer(index: jax.Array, whole: jax.Array) -> jax.Array:
                layer = placement.settle_weight(sharded[index], layer_axes(axes), over_data=True)
                layer = placement.settle_weight(layer, layer_axes(axes))  # the all-gather
                return placement.settle_weight(whole.at[index].set(layer), axes)

            gathered.append(jax.lax.fori_loop(0, len(buffer), write_layer, buffer))
            return gathered[-1]

        return map_arrays(gather, old)

    def _setup_in_step(self) -> Setup:
        runner: Runner = "unrolled" if self.unrolled else "scanned"
        in_a_pass = self.microbatches // self.passes if self.microbatches > 1 else None
        return Setup(
            replace(self.setup.placement, scatters_gradients=self._shards_only_optimizer),
            replace(self.setup.execution, runner=runner, sums_gradients=self.passes > 1, microbatches=in_a_pass),
        )

    @property
    def passes(self) -> int:
        """How often a step runs the loss function. A pipeline takes several microbatches in each pass."""
        return count_passes(self.microbatches, self.stages)

    @property
    def _active_copy_plan(self) -> CopyPlan:
        """The other kinds of step are chosen to save memory, or need float32 weights to accumulate gradients in."""
        if self.copy_plan is None or not self.unrolled or self.offload or self.passes > 1:
            return CopyPlan(self.setup.execution.dtype)
        return self.copy_plan

    @property
    def _shards_only_optimizer(self) -> bool:
        """Whether the gradients and the optimiser state are sharded over `data` but the weights are not (ZeRO-2)."""
        placement = self.setup.placement
        return self.shard_optimizer and not placement.fsdp and placement.replicas > 1

    def _optimizer_shardings(self, tree: PyTree) -> PyTree:
        return storage_of(tree, self.setup.placement, over_data=self.shard_optimizer)

    def _shard_like_optimizer(self, tree: PyTree) -> PyTree:
        return pinned(tree, self.setup.placement, over_data=self.shard_optimizer)

    def _shard_as_stored(self, tree: PyTree) -> PyTree:
        return pinned(tree, self.setup.placement)
