"""What can be counted of a job without compiling it: the bytes of its state, and its FLOPs."""

import functools
import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.analysis.options import Options
from jaxmp.analysis.sparsity import SparseShape, sparse_shapes
from jaxmp.analysis.workload import Workload
from jaxmp.decoding.whole import shapes_of_cache
from jaxmp.dtypes import FLOATS
from jaxmp.internals import matrix_products
from jaxmp.kernels.attention.reference import RECOMPUTED
from jaxmp.nn.attention.variants import share_of_layers
from jaxmp.nn.experts.layer import only_count_experts
from jaxmp.nn.setup import change_setup, placement_of
from jaxmp.nn.stack import Stack
from jaxmp.sharding.axes import EXPERTS, Axes, axes_of, layer_axes, map_arrays
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.storage import as_stored, storage_of
from jaxmp.training.flops import count_products
from jaxmp.training.frozen import Frozen
from jaxmp.types import PyTree


@dataclass(frozen=True)
class StateBytes:
    """What one device holds besides activations. The counts are exact."""

    weights: int
    gradients: int = 0
    optimizer: int = 0
    cache: int = 0  # the KV cache
    host: int = 0  # optimiser state that is offloaded, and so is not on the device
    # The experts' parts of `weights` and `gradients`.
    expert_weights: int = 0
    expert_gradients: int = 0

    @property
    def on_device(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.cache


@dataclass(frozen=True)
class Passes:
    """The forward and backward pass of a whole batch: their FLOPs, and the bytes of the activations that are saved."""

    flops: int
    between_blocks: int  # which only sequence parallelism shards over `model`
    inside_blocks: int
    inside_experts: int = 0  # the part of `inside_blocks` that is recomputed where tokens travel
    score_flops: int = 0  # of computing the attention scores once, without the tiles that a causal mask hides


class CountedWorkload(Workload):
    """A workload with the counts that the estimates need. Each is made once."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._passes = functools.cache(self._count_passes)
        self._training_state = functools.cache(self._make_training_state)

    def state_bytes(self, options: Options) -> StateBytes:
        placement = options.setup(rules=self.rules).placement
        if self.generation is not None:
            model = self.model(options)
            change_setup(model, lambda setup: replace(setup, placement=setup.placement.without_stages()))
            return StateBytes(
                weights=_shard_bytes(nnx.state(model), placement),
                cache=self._cache_bytes(model),
                expert_weights=_shard_bytes(nnx.state(model, _is_of_experts), placement),
            )

        params, frozen, rest, optimizer_state = self._training_state(
            options.dtype, options.param_dtype, options.lora_rank, options.quantize
        )
        experts = nnx.filter_state(params, _is_of_experts)
        optimizer = _shard_bytes(optimizer_state, placement, over_data=options.shard_optimizer)
        return StateBytes(
            weights=_shard_bytes((params, frozen, rest, Frozen.of(self.others(options)).states), placement),
            gradients=_shard_bytes(params, placement, over_data=options.shard_optimizer),
            optimizer=0 if options.offload else optimizer,
            host=optimizer if options.offload else 0,
            expert_weights=_shard_bytes((experts, nnx.filter_state(frozen, _is_of_experts)), placement),
            expert_gradients=_shard_bytes(experts, placement, over_data=options.shard_optimizer),
        )

    def _make_training_state(
        self, dtype: str, param_dtype: str | None, lora_rank: int | None, quantize: str | None
    ) -> tuple[PyTree, ...]:
        """The shapes of the trainable weights, the frozen ones, the model's other state and the optimiser's."""
        options = Options(dtype=dtype, param_dtype=param_dtype, lora_rank=lora_rank, quantize=quantize)
        _, (params, frozen, rest) = self._training_program(options, self.model(options))
        return params, frozen, rest, jax.eval_shape(self.optimizer.init, params)

    def passes(self, options: Options) -> Passes:
        return self._passes(options.dtype, options.remat, options.lora_rank)

    @functools.cached_property
    def axis_lengths(self) -> dict[str | None, int]:
        """The largest length of each logical axis that a parameter has."""
        lengths: dict[str | None, int] = {}
        for shape, axes in _parameters(nnx.state(self.model(Options()), nnx.Param)):
            for name, length in zip(axes, shape, strict=True):
                lengths[name] = max(lengths.get(name, 0), length)
        return lengths

    @functools.cached_property
    def sparse(self) -> list[SparseShape]:
        return sparse_shapes(self.model(Options()))

    def active_flops(self, options: Options) -> int:
        """The FLOPs of a training step's products with the weights that each token uses. Nothing is recomputed."""
        model = self.model(replace(options, quantize=None))
        _, (params, _, _) = self._training_program(options, model)
        # Two FLOPs a weight for the result, two for the input's gradient, and two for its own if it is trained.
        used = self._multiplied_weights(nnx.state(model, nnx.Param))
        return round(self.tokens * (4 * used + 2 * self._multiplied_weights(params)))

    @property
    def chosen_share(self) -> float:
        """The share of the experts' weights that one token uses."""
        chosen = sum(each.parameters * each.per_token / each.experts for each in self.sparse)
        return chosen / max(sum(each.parameters for each in self.sparse), 1)

    @property
    def hidden_size(self) -> int:
        return self.axis_lengths.get("embed", 0)

    @functools.cached_property
    def stacks(self) -> list[tuple[int, ...]]:
        """For each `Stack`, the group of each of its layers."""
        modules = nnx.iter_modules(self.model(Options()))
        return [module.group_of_layer for _, module in modules if isinstance(module, Stack)]

    @functools.cached_property
    def blocks(self) -> int:
        """The layers of all stacks. A model without a `Stack` counts as one block."""
        return sum(map(len, self.stacks)) or 1

    @functools.cached_property
    def split_share(self) -> float:
        """The share of the matrices' weights that the `model` axis shards."""
        model = self.model(Options())
        rules = placement_of(model).rules
        split = total = 0
        for shape, axes in _parameters(nnx.state(model, nnx.Param)):
            if "positions" in axes or len(layer_axes(axes)) < 2:  # position tables and vectors cost no FLOPs
                continue
            total += math.prod(shape)
            if any("model" in rules[name] for name in axes):
                split += math.prod(shape)
        return split / max(total, 1)

    def _multiplied_weights(self, weights: nnx.State) -> float:
        """How many of these weights multiply each token. Of two tables of tokens, one is only looked up."""
        count = 0.0
        largest_table = 0
        for shape, axes in _parameters(weights):
            if "vocab" in axes:
                largest_table = max(largest_table, math.prod(shape))
            elif "positions" not in axes:
                count += math.prod(shape) * (self.chosen_share if EXPERTS in axes else 1)
        return count + largest_table

    def _count_passes(self, dtype: str, remat: bool | str, lora_rank: int | None) -> Passes:
        options = Options(dtype=dtype, remat=remat, lora_rank=lora_rank)
        model = self.model(options)
        others = self.others(options)
        for module in (model, *others.values()):
            change_setup(module, lambda setup: setup.on_mesh(None))
            only_count_experts(module)
        program, state = self._training_program(options, model)
        weight_shapes = {x.shape for x in jax.tree.leaves(state)}
        saved: list[jax.Array] = []

        def both_passes(params: nnx.State, frozen: nnx.State, rest: nnx.State, batch: PyTree, others: Frozen) -> PyTree:
            def loss(params: nnx.State) -> jax.Array:
                copy = nnx.merge(program.graphdef, params, frozen, rest, copy=True)
                copy.train()
                return jnp.asarray(self.loss_fn(copy, batch, **others.modules())[0])

            total, backward = jax.vjp(loss, params)
            # The leaves of `backward` are what the forward pass saved for it.
            saved.extend(x for x in jax.tree.leaves(backward) if x.shape not in weight_shapes)
            return backward(jnp.ones_like(total))

        jaxpr = jax.make_jaxpr(both_passes)(*state, self.batch, Frozen.of(others)).jaxpr
        # Attention's backward pass computes each score once more, in a scope of its own.
        scores = (product for product in matrix_products(jaxpr) if RECOMPUTED in product.scopes)
        score_flops = round(sum(product.flops * share_of_layers(product.scopes) for product in scores))
        # The residual stream is saved as [layers, batch, seq, embed].
        between = sum(_bytes(x) for x in saved if x.ndim > 3 and x.shape[-1] == self.hidden_size)
        inside = sum(map(_bytes, saved)) - between
        # Without remat, the results of each chosen expert's first two products are saved.
        widths = 0 if remat else sum(2 * each.layers * each.per_token * each.width for each in self.sparse)
        inside_experts = min(self.tokens * widths * FLOATS[dtype].itemsize, inside)
        return Passes(count_products(jaxpr), between, inside, inside_experts, score_flops)

    def _cache_bytes(self, model: nnx.Module) -> int:
        decoder = self.decoder(model)
        shards = decoder.placement.ways("batch") * decoder.placement.ways("heads")
        return sum(x.size * x.dtype.itemsize for x in shapes_of_cache(decoder, decoder.read(self.batch))) // shards


def _is_of_experts(_: nnx.filterlib.PathParts, variable: object) -> bool:
    return any(EXPERTS in axes_of(variable, x.ndim) for x in jax.tree.leaves(variable))


def _parameters(weights: nnx.State) -> list[tuple[tuple[int, ...], Axes]]:
    """The shape and the logical axes of each parameter."""
    found: list[tuple[tuple[int, ...], Axes]] = []
    map_arrays(lambda x, axes: found.append((x.shape, axes)), weights)
    return found


def _shard_bytes(tree: PyTree, placement: Placement, *, over_data: bool = False) -> int:
    """The bytes of `tree` that one device stores."""
    tree = as_stored(tree, placement, over_data=over_data)
    shardings = storage_of(tree, placement, over_data=over_data)
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(shardings), strict=True)
    return sum(math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize for x, sharding in pairs)


def _bytes(x: jax.Array) -> int:
    return x.size * x.dtype.itemsize
