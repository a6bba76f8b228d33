"""Cross-entropy over a sharded vocabulary: the reference on whole logits, and a chunked form that never holds them."""

import math
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxmp.kernels.array_ops import make_one_hot, pad_to, round_up, take_rows
from jaxmp.kernels.matmul.api import matmul_precision, sum_over_tokens
from jaxmp.kernels.reductions import reduce_along
from jaxmp.sharding.axes import Axes
from jaxmp.sharding.mesh import CONTEXT
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.resharding import reshard
from jaxmp.sharding.tracing import staging
from jaxmp.types import Array

# The most tokens per device whose logits exist at once. Fewer would spend the time on adding up the
# output matrix's gradient, and more on the tokens without a label that fill the last chunk.
CPU_CHUNK = 256
GPU_CHUNK = 2048
OUTPUT_LAYER = "output_layer"  # the scope of the products that run only where there is a label
# The probabilities of a large vocabulary lie below float16's normal range, unless they are scaled by this much.
_FLOAT16_SCALE = 2.0**14
_TABLE_AXES = ("vocab", "embed")
_BIAS_AXES = ("vocab",)
_HIDDEN_AXES = ("batch", "seq", "embed")


def compute_token_losses(
    placement: Placement, logits: jax.Array, labels: Array, smoothing: float
) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and its gradient with respect to the logits."""
    vocab = logits.shape[-1]
    over_vocab = partial(reduce_along, placement, dim=-1)
    # A comparison rather than a gather: each device looks at its own shard.
    one_hot = make_one_hot(labels, vocab)
    if placement.device is not None and not placement.is_on_cpu and placement.ways("vocab") == 1:
        maximum, total = _reduce_online(logits)
        shifted = logits - maximum[..., None]
        exponentials = jnp.exp(shifted)
    else:
        shifted = logits - jax.lax.stop_gradient(over_vocab(jnp.max, logits))[..., None]
        exponentials = jnp.exp(shifted)
        total = over_vocab(jnp.sum, exponentials)
    loss = jnp.log(total) - (1 - smoothing) * over_vocab(jnp.sum, jnp.where(one_hot, shifted, 0))
    if smoothing:
        loss -= smoothing * shifted.mean(-1)
    # 0 for an ignored label, and NaN for one past the vocabulary, which cannot raise inside jit.
    weight = jnp.where(labels < vocab, (labels >= 0).astype(jnp.float32), jnp.nan)
    gradient = (exponentials / total[..., None] - (1 - smoothing) * one_hot - smoothing / vocab) * weight[..., None]
    return loss * weight, gradient


def _reduce_online(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's maximum and its sum of exp(logit - maximum), from one read of the logits. It has no gradient."""

    def combine(first: tuple[jax.Array, jax.Array], second: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        maximum = jnp.maximum(first[0], second[0])
        return maximum, first[1] * jnp.exp(first[0] - maximum) + second[1] * jnp.exp(second[0] - maximum)

    lowest = jnp.finfo(logits.dtype).min  # -inf would give NaN where two are combined
    initial = lowest, logits.dtype.type(0)
    return jax.lax.reduce((jnp.maximum(logits, lowest), jnp.ones_like(logits)), initial, combine, (logits.ndim - 1,))


class WeightReader(Protocol):
    """Takes a weight from its storage to its compute dtype and sharding. It must be hashable."""

    @property
    def placement(self) -> Placement: ...

    def use(self, weight: jax.Array, axes: Axes, dtype: DTypeLike | None = None) -> jax.Array: ...


class LogitInputs(NamedTuple):
    """The inputs of the output layer, or their gradients."""

    x: jax.Array
    table: jax.Array
    bias: jax.Array | None


class _Sums(NamedTuple):
    """Each has a first axis for the data shards, which add up their own and are summed once at the end."""

    loss: jax.Array
    d_table: jax.Array | None = None
    d_bias: jax.Array | None = None


class _Chunks:
    """Each shard's tokens, those with a label first, cut into `count` chunks of `width` tokens.

    A shard is one of the batch, or under `context` a part of its sequence. In `placement`, "batch" names both.
    """

    def __init__(self, placement: Placement, labels: jax.Array) -> None:
        self.batch_shards = placement.ways("batch")
        self.sequence_shards = placement.sequence_shards
        self.shards = placement.replicas
        if placement.stages > 1:  # a pass has many microbatches, so only one chunk of it is whole on a device
            placement = placement.with_rules({"embed": "model"})
        self.by_row = placement.with_rules({"seq": CONTEXT})
        if self.sequence_shards > 1:
            placement = placement.with_rules({"batch": (*placement.rules["batch"], CONTEXT)})
        self.placement = placement
        self.batch, self.length = labels.shape
        self.rows = math.ceil(self.batch / self.batch_shards)
        tokens = self.rows * math.ceil(self.length / self.sequence_shards)
        most = CPU_CHUNK if placement.platform == "cpu" else GPU_CHUNK
        self.count = max(math.ceil(tokens / most), min(tokens, 2))
        self.width = math.ceil(tokens / self.count)

        def inverse_permutation(places: jax.Array) -> jax.Array:
            return jnp.zeros_like(places).at[places].set(jnp.arange(tokens))

        labelled = self._by_shard(labels, -1) >= 0
        labelled_so_far = jnp.cumsum(labelled, 1)
        place_if_labelled = labelled_so_far - 1
        place_otherwise = labelled_so_far[:, -1:] + jnp.cumsum(~labelled, 1) - 1
        self.places = jnp.where(labelled, place_if_labelled, place_otherwise)  # where each token goes
        self.order = jax.vmap(inverse_permutation)(self.places)  # which token each place holds

    def cut(self, x: jax.Array, fill: int) -> jax.Array:
        """[batch, seq, ...] as [chunks, shards, width, ...]."""
        x = take_rows(self._by_shard(x, fill), self.order)
        x = pad_to(x, 1, self.count * self.width, fill=fill)
        x = jnp.swapaxes(x.reshape(self.shards, self.count, self.width, *x.shape[2:]), 0, 1)
        return self.placement.constrain(x, (None, "batch", None, "embed")[: x.ndim])

    def join(self, x: jax.Array) -> jax.Array:
        """The opposite of `cut`."""
        x = jnp.swapaxes(x, 0, 1).reshape(self.shards, -1, *x.shape[3:])
        x = take_rows(x, self.places)
        features = x.shape[2:]
        x = jnp.swapaxes(x.reshape(self.batch_shards, self.sequence_shards, self.rows, -1, *features), 1, 2)
        return self._by_row(x.reshape(self.batch_shards * self.rows, -1, *features))[: self.batch, : self.length]

    def _by_row(self, x: jax.Array) -> jax.Array:
        """Keeps XLA from taking the split of the sequence for one of the batch."""
        return x if self.sequence_shards == 1 else self.by_row.constrain(x, ("batch", "seq", "embed")[: x.ndim])

    def _by_shard(self, x: jax.Array, fill: int) -> jax.Array:
        """[batch, seq, ...] as [shards, tokens, ...]."""
        features = x.shape[2:]
        x = pad_to(x, 0, self.batch_shards * self.rows, fill=fill)
        x = pad_to(x, 1, round_up(self.length, self.sequence_shards), fill=fill)
        x = self._by_row(x).reshape(self.batch_shards, self.rows, self.sequence_shards, -1, *features)
        x = jnp.swapaxes(x, 1, 2).reshape(self.shards, -1, *features)
        return self.placement.constrain(x, ("batch", None, "embed")[: x.ndim])


@partial(jax.jit, static_argnums=(0, 1), static_argnames=("with_gradients", "by_token", "is_outermost"))
def _sweep(
    reader: WeightReader,
    smoothing: float,
    inputs: LogitInputs,
    labels: jax.Array,
    weights: jax.Array | None = None,
    *,
    with_gradients: bool = False,
    by_token: bool = False,
    is_outermost: bool = False,
) -> tuple[jax.Array, LogitInputs | None]:
    """The summed loss and, if asked, its gradients. Taking them here saves computing the logits twice.

    With `weights`, the gradients are those of the sum that weighs each token's loss by them. With `by_token`, the
    losses are not summed, and there are no gradients.
    """
    chunks = _Chunks(reader.placement, labels)
    placement = chunks.placement.with_rules({"embed": reader.placement.rules["embed"]})
    table = reader.use(inputs.table, _TABLE_AXES)
    bias = 0 if inputs.bias is None else reader.use(inputs.bias, _BIAS_AXES, jnp.float32)
    dot = partial(jnp.einsum, precision=matmul_precision(table.dtype), preferred_element_type=jnp.float32)
    scale = _FLOAT16_SCALE if table.dtype == jnp.float16 else 1

    x = _reshard_hidden(inputs.x.astype(table.dtype), reader.placement, chunks.by_row)
    hidden_chunks = chunks.cut(x, fill=0)
    targets = chunks.cut(labels, fill=-1)
    weight_chunks = None if weights is None else chunks.cut(weights, fill=0)

    @jax.named_scope(OUTPUT_LAYER)
    def run_chunk(index: jax.Array | int) -> tuple[_Sums, jax.Array | None]:
        """What a chunk adds to the sums; and for each token, its loss or the gradient of its hidden state."""
        hidden = placement.constrain(hidden_chunks[index], ("batch", None, "embed"))
        logits = placement.constrain(dot("ste,ve->stv", hidden, table) + bias, ("batch", None, "vocab"))
        losses, d_logits = compute_token_losses(placement, logits, targets[index], smoothing)
        if not with_gradients:
            return _Sums(losses.sum(1)), losses if by_token else None
        if weight_chunks is not None:
            d_logits *= weight_chunks[index][..., None]
        scaled_d_logits = (d_logits * scale).astype(table.dtype)
        d_table = placement.constrain(sum_over_tokens(scaled_d_logits, hidden), ("batch", *_TABLE_AXES))
        d_bias = None if inputs.bias is None else d_logits.sum(1)
        d_hidden = chunks.placement.constrain(dot("stv,ve->ste", scaled_d_logits, table), ("batch", None, "embed"))
        return _Sums(losses.sum(1), d_table, d_bias), d_hidden

    def add_chunk(index: jax.Array, carry: tuple[_Sums, jax.Array | None]) -> tuple[_Sums, jax.Array | None]:
        sums, of_tokens = carry
        more, of_chunk = run_chunk(index)
        sums = jax.tree.map(jnp.add, sums, more)
        if of_tokens is not None:
            of_tokens = of_tokens.at[index].set(of_chunk)
        return sums, of_tokens

    # The first chunk starts the sums, which saves filling a table with zeros.
    sums, of_first = run_chunk(0)
    of_tokens = None if of_first is None else pad_to(of_first[None], 0, chunks.count)
    # Only the chunks with a label run. But a trace without devices counts the arithmetic, so it needs a known length.
    stop = chunks.count if placement.device is None else (targets >= 0).any((1, 2)).sum()
    sums, of_tokens = jax.lax.fori_loop(1, stop, add_chunk, (sums, of_tokens))
    if of_tokens is None:
        return sums.loss.sum(), None
    if sums.d_table is None:
        return reader.placement.settle(chunks.join(of_tokens), ("batch", None)), None

    d_x = _reshard_hidden(chunks.join(of_tokens), chunks.by_row, reader.placement)
    placement = reader.placement
    settle = placement.settle if is_outermost else placement.settle_weight  # what leaves a program must be even
    to_optimiser = partial(settle, over_data=placement.shards_gradients)
    d_table = placement.constrain(sums.d_table.sum(0) / scale, _TABLE_AXES)
    d_table = to_optimiser(placement.gathered(d_table, _TABLE_AXES), _TABLE_AXES)
    d_bias = None if sums.d_bias is None else to_optimiser(sums.d_bias.sum(0), _BIAS_AXES)
    loss = sums.loss.sum()
    d_x = (placement.settle if is_outermost else placement.constrain)(d_x / scale, _HIDDEN_AXES)
    return loss, LogitInputs(d_x, d_table, d_bias)


def _reshard_hidden(x: jax.Array, source: Placement, target: Placement) -> jax.Array:
    """With stages and sequence parallelism, `model` moves between the sequence and the width."""
    if source.stages == 1 or source.mesh_axes("seq") == target.mesh_axes("seq"):
        return x
    return reshard(x, source.compute(x.shape, _HIDDEN_AXES), target.compute(x.shape, _HIDDEN_AXES))


class _Residuals(NamedTuple):
    gradients: LogitInputs  # in float32, so that the backward pass can scale them before it casts
    dtypes: LogitInputs  # empty arrays in the inputs' dtypes, since a residual must be an array


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def chunked_loss_sum(reader: WeightReader, smoothing: float, inputs: LogitInputs, labels: jax.Array) -> jax.Array:
    loss, _ = _sweep(reader, smoothing, inputs, labels)
    return loss


def _fused_forward(
    reader: WeightReader, smoothing: float, inputs: LogitInputs, labels: jax.Array
) -> tuple[jax.Array, _Residuals]:
    loss, gradients = _sweep(reader, smoothing, inputs, labels, with_gradients=True, is_outermost=not staging())
    return loss, _Residuals(gradients, jax.tree.map(lambda x: jnp.zeros(0, x.dtype), inputs))


def _fused_backward(
    reader: WeightReader, smoothing: float, residuals: _Residuals, d_loss: jax.Array
) -> tuple[LogitInputs, None]:
    def scaled(gradient: jax.Array, like: jax.Array) -> jax.Array:
        return (gradient * d_loss).astype(like.dtype)

    return jax.tree.map(scaled, residuals.gradients, residuals.dtypes), None


chunked_loss_sum.defvjp(_fused_forward, _fused_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def chunked_token_losses(reader: WeightReader, inputs: LogitInputs, labels: jax.Array) -> jax.Array:
    """Each token's loss. Its weight in the gradient is known only later, so the logits are made twice."""
    losses, _ = _sweep(reader, 0.0, inputs, labels, by_token=True)
    return losses


def _by_token_forward(
    reader: WeightReader, inputs: LogitInputs, labels: jax.Array
) -> tuple[jax.Array, tuple[LogitInputs, jax.Array]]:
    return chunked_token_losses(reader, inputs, labels), (inputs, labels)


def _by_token_backward(
    reader: WeightReader, residuals: tuple[LogitInputs, jax.Array], d_losses: jax.Array
) -> tuple[LogitInputs, None]:
    inputs, labels = residuals
    d_losses = jnp.where(labels >= 0, d_losses, 0)
    # Weights of at most 1 keep the gradient of the logits within float16's range.
    largest = jnp.maximum(jnp.abs(d_losses).max(), jnp.finfo(jnp.float32).tiny)
    _, gradients = _sweep(
        reader, 0.0, inputs, labels, d_losses / largest, with_gradients=True, is_outermost=not staging()
    )
    return jax.tree.map(lambda gradient, like: (gradient * largest).astype(like.dtype), gradients, inputs), None


chunked_token_losses.defvjp(_by_token_forward, _by_token_backward)
