"""The arithmetic that a training step needs, counted from its matrix products."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax
from flax import nnx
from jax.typing import ArrayLike

from jaxmp.internals import matrix_products
from jaxmp.kernels.attention.reference import RECOMPUTED
from jaxmp.kernels.cross_entropy import OUTPUT_LAYER
from jaxmp.nn.arrangement import ARRANGEMENT
from jaxmp.nn.attention.variants import share_of_layers
from jaxmp.nn.experts.layer import only_count_experts
from jaxmp.nn.setup import Setup, change_setup
from jaxmp.sharding.tracing import abstract_array
from jaxmp.training.frozen import Frozen, Modules
from jaxmp.training.result import LossFn
from jaxmp.training.trainable import split_model
from jaxmp.types import PyTree

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr


@dataclass(frozen=True)
class StepFlops:
    """A step's FLOPs if each of its `positions` had a label."""

    total: int
    output_layer: int  # its part of the total
    positions: int

    def with_labels(self, labels: int | None) -> int:
        """The output layer runs only where there is a label."""
        if labels is None or not self.output_layer:
            return self.total
        labelled = min(labels, self.positions)
        return self.total - self.output_layer + self.output_layer * labelled // self.positions


def count_step(
    model: nnx.Module, loss_fn: LossFn, trainable: nnx.filterlib.Filter, batch: PyTree, others: Modules | None = None
) -> StepFlops:
    """Forward and backward, as on one device: what attention, `remat` or a mesh repeats is not counted."""
    graphdef, *state = split_model(model, trainable)

    def loss(params: nnx.State, frozen: nnx.State, rest: nnx.State, batch: PyTree, others: Frozen) -> ArrayLike:
        plain = nnx.merge(graphdef, params, frozen, rest, copy=True)
        modules = others.modules()
        for module in (plain, *modules.values()):
            change_setup(module, _without_mesh_or_remat)
            only_count_experts(module)
        return loss_fn(plain, batch, **modules)[0]

    shapes = jax.tree.map(abstract_array, (*state, batch, Frozen.of(others or {})))
    jaxpr = jax.make_jaxpr(jax.grad(loss))(*shapes).jaxpr
    return StepFlops(count_products(jaxpr), count_products(jaxpr, OUTPUT_LAYER), _positions(batch))


def rescale_flops(flops: StepFlops, counted_batch: PyTree, batch: PyTree) -> StepFlops:
    """The `flops` of `counted_batch`, for a `batch` of other lengths. Attention is taken to be linear in the tokens."""
    output_layer = flops.output_layer * _positions(batch) // flops.positions
    layers = (flops.total - flops.output_layer) * _count_tokens(batch) // _count_tokens(counted_batch)
    return StepFlops(layers + output_layer, output_layer, _positions(batch))


def _count_tokens(batch: PyTree) -> int:
    """The tokens that the layers run on, in all stacks. It is 1 for a batch without the usual keys."""
    if not isinstance(batch, Mapping):
        return 1
    arrangement = batch.get(ARRANGEMENT)
    if arrangement is not None and arrangement.sizes:
        return arrangement.rows * sum(arrangement.sizes)
    return sum(batch[name].size for name in ("input_ids", "decoder_input_ids") if name in batch) or 1


def count_products(jaxpr: "Jaxpr", scope: str = "") -> int:
    """The FLOPs of its matrix products, or of those inside the named `scope`. Recomputed ones are left out."""
    products = matrix_products(jaxpr)
    counted = [product for product in products if scope in product.scopes and RECOMPUTED not in product.scopes]
    # Where layers differ in their reach, each has the attention of all kinds in its program, and runs one.
    return round(sum(product.flops * share_of_layers(product.scopes) for product in counted))


def _positions(batch: PyTree) -> int:
    """How many positions reach the loss."""
    if not isinstance(batch, Mapping) or "labels" not in batch:
        return 1
    arrangement = batch.get(ARRANGEMENT)
    if arrangement is not None and arrangement.sizes:
        return arrangement.rows * arrangement.sizes[0]
    return batch["labels"].size


def _without_mesh_or_remat(setup: Setup) -> Setup:
    return Setup(replace(setup.placement, mesh=None), replace(setup.execution, remat=False))
