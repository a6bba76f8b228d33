"""Dropout whose masks depend on the example, not on the device or microbatch that holds it.

An entry is kept or dropped by a hash of the stream's key, the number of the call, the example's place in the global
batch, and the entry's flat index within the example.
"""

import math
import zlib
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmp.errors import JaxmpError
from jaxmp.kernels.dropout import DropoutMask, hash_words
from jaxmp.nn.microbatch import current_microbatch
from jaxmp.nn.packing import current_packing
from jaxmp.types import Array

# The low bits of a stream's count number its calls. The bits above say which microbatch is running.
_CALL_BITS = 16


@dataclass(frozen=True)
class Microbatches:
    count: int = 1
    examples: int = 0  # in each, if that is known


_WHOLE_BATCH = Microbatches()


class Dropout(nnx.Module):
    """Zeroes entries of `x` [batch, ...] with probability `rate`. `model.eval()` turns it off."""

    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        if not 0 <= rate < 1:
            raise JaxmpError(f"A dropout rate must be at least 0 and below 1, not {rate!r}.")
        self.rate = rate
        self.deterministic = False
        self.microbatches = _WHOLE_BATCH
        # Drawn at any rate, so that turning dropout on or off leaves the initial weights alone.
        key = rngs.dropout()
        if rate:
            self.rngs = nnx.RngStream(key, tag="dropout")

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.deterministic or not self.rate:
            return x
        packing = current_packing()
        if packing is None or x.ndim < 3:
            mask = self.draw(len(x) if x.ndim else 1)
            assert mask is not None
            return mask(x, *index_terms(x.shape[1:]))
        # A packed token gets the part of the mask that it has in its example's own row.
        examples, token_indices = packing.origins()
        token_starts = token_indices.astype(jnp.uint32) * np.uint32(math.prod(x.shape[2:]))
        mask = _mask_for_examples(examples, self.rate, self.rngs)
        return mask(x, jnp.expand_dims(token_starts, range(2, x.ndim)), *index_terms(x.shape[2:]))

    def draw(self, rows: int) -> DropoutMask | None:
        """The next mask for a batch of `rows`, or None if dropout is off."""
        if self.deterministic or not self.rate:
            return None
        packing = current_packing()
        if packing is not None:
            return _mask_for_examples(packing.examples, self.rate, self.rngs)
        return _mask_for_rows(rows, self.rate, self.rngs, self.microbatches)


class _StockDropout(nnx.Dropout):
    """What an `nnx.Dropout` becomes inside a training step, so that its masks follow the examples too."""

    microbatches = _WHOLE_BATCH

    def __call__(
        self,
        inputs: jax.Array,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> jax.Array:
        stream = self.rngs if rngs is None else rngs
        if isinstance(stream, nnx.Rngs):
            stream = stream[self.rng_collection]
        off = self.deterministic if deterministic is None else deterministic
        if off or not 0 < self.rate < 1 or not isinstance(stream, nnx.RngStream) or not inputs.ndim:
            return super().__call__(inputs, deterministic=deterministic, rngs=rngs)
        broadcast_dims = {dim % inputs.ndim for dim in self.broadcast_dims}
        shape = tuple(1 if dim in broadcast_dims else size for dim, size in enumerate(inputs.shape))
        mask = _mask_for_rows(shape[0], self.rate, stream, self.microbatches, per_row=0 not in broadcast_dims)
        return mask(inputs, *index_terms(shape[1:]))


def reseed(
    model: nnx.Module,
    seed: Array,
    step: jax.Array,
    first: jax.Array | int = 0,
    microbatches: int = 1,
    examples: int = 0,
) -> None:
    """Derive every random stream of `model` from the two words of `seed`, the step and its place in the model.

    The batch about to run has `examples` examples: first, first + microbatches, ... of the global batch.
    """
    for path, node in nnx.iter_graph(model):
        if type(node) is nnx.Dropout:
            object.__setattr__(node, "__class__", _StockDropout)
        if isinstance(node, Dropout | _StockDropout):
            node.microbatches = Microbatches(microbatches, examples)
        elif isinstance(node, nnx.RngStream):
            old_key = node.key.get_value()
            place = np.uint32(zlib.crc32(".".join(map(str, path)).encode()))
            # In a `Stack` the key has a row for each layer, and every word of it must differ.
            word_indices = sum(index_terms(jax.random.key_data(old_key).shape))
            words = hash_words(jnp.asarray(word_indices), place, seed[0], seed[1], step)
            node.key.set_value(jax.random.wrap_key_data(words, impl=jax.random.key_impl(old_key)))
            node.count.set_value(jnp.full(node.count.shape, first << _CALL_BITS, jnp.uint32))


def counters_of_dropout(module: nnx.Module) -> set[int]:
    """Among the leaves of the module's state, the indices of the counters whose masks follow the examples."""
    streams = [
        vars(node).get("rngs") for _, node in nnx.iter_modules(module) if isinstance(node, Dropout | _StockDropout)
    ]
    counters = {id(stream.count) for stream in streams if isinstance(stream, nnx.RngStream)}
    paths = {path for path, node in nnx.iter_graph(module) if id(node) in counters}
    flags = nnx.map_state(lambda path, node: jax.tree.map(lambda _: path in paths, node), nnx.state(module))
    return {index for index, is_counter in enumerate(jax.tree.leaves(flags)) if is_counter}


def index_terms(shape: tuple[int, ...]) -> list[jax.Array]:
    """For each dimension, what it adds to an entry's flat index. Kept apart, they shard without communication."""
    terms = []
    for dim, size in enumerate(shape):
        later = shape[dim + 1 :]
        index = jax.lax.broadcasted_iota(jnp.uint32, (size,) + (1,) * len(later), 0)
        terms.append(index * np.uint32(math.prod(later) % 2**32))
    return terms


def _mask_for_rows(
    size: int, rate: float, stream: nnx.RngStream, microbatches: Microbatches, per_row: bool = True
) -> DropoutMask:
    """For the `size` rows of the running microbatch. Without `per_row`, all microbatches get the same mask."""
    rows = jnp.arange(size, dtype=jnp.uint32)
    part = current_microbatch()
    if part is not None and per_row and size % len(part.rows) == 0:  # a pipeline has cut the running one again
        per_example = size // len(part.rows)
        rows = jnp.repeat(part.rows.astype(jnp.uint32), per_example) * per_example + rows % per_example
        size = part.batch_size * per_example
    if microbatches.count == 1:
        return _next_mask(rows, rate, stream, stream.count.get_value())
    # A model may have flattened [examples, n] into its rows, as for the choices of a question.
    rows_per_example = 1
    if microbatches.examples and size % microbatches.examples == 0:
        rows_per_example = max(size // microbatches.examples, 1)
    first_example = (stream.count.get_value() >> _CALL_BITS) * per_row
    examples = rows // rows_per_example * microbatches.count + first_example
    return _mask_for_examples(examples * rows_per_example + rows % rows_per_example, rate, stream)


def _mask_for_examples(examples: jax.Array, rate: float, stream: nnx.RngStream) -> DropoutMask:
    """For these places in the global batch, whichever microbatch is running."""
    return _next_mask(examples.astype(jnp.uint32), rate, stream, call=stream.count.get_value() % 2**_CALL_BITS)


def _next_mask(rows: jax.Array, rate: float, stream: nnx.RngStream, call: jax.Array) -> DropoutMask:
    key = jax.random.key_data(stream.key.get_value())
    stream.count.set_value(stream.count.get_value() + 1)
    return DropoutMask(hash_words(key[0], call, rows), hash_words(key[1], rows, call), rate)
