"""Multi-head attention, sharded by heads for any head count."""

import dataclasses
from typing import Literal, Protocol, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxmp.errors import JaxmpError, unknown, warn
from jaxmp.kernels.attention.api import MIN_QUERIES, try_fused_attention, why_not_fused
from jaxmp.kernels.attention.call import AttentionCall
from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.attention.mask_and_bias import Bias, MaskAndBias, RelativeBias
from jaxmp.kernels.attention.reference import reference_attention
from jaxmp.kernels.attention.window import Reach
from jaxmp.kernels.devices import is_present
from jaxmp.kernels.triton_launch import MISSING_TRITON, has_triton
from jaxmp.nn.arrangement import ArrangedMask, packing_of
from jaxmp.nn.attention.context import HEADS, Layouts
from jaxmp.nn.attention.variants import Variant, Variants
from jaxmp.nn.cache import CACHE_AXES, KeysValues, LayerCache
from jaxmp.nn.dropout import Dropout
from jaxmp.nn.linear import DEFAULT_INIT, Joining, Linear, apply_each, apply_jointly, is_worth_joining
from jaxmp.nn.norm import HeadNorm, weightless_norm
from jaxmp.nn.packing import current_packing, packed_as
from jaxmp.nn.params import Initializer, constrain
from jaxmp.nn.remat import ATTENTION_ENDS
from jaxmp.nn.rotary import Rotation
from jaxmp.nn.setup import setup_of
from jaxmp.sharding.tracing import staging
from jaxmp.types import Device

QKNorm = Literal["rms", "l2"]


class KeyValuePrefix(Protocol):
    """An adapter that puts keys and values in front of the tokens' own, each [batch, heads, slots, head_dim]."""

    def __call__(self, keys: jax.Array, values: jax.Array, /) -> KeysValues: ...


class Attention(nnx.Module):
    """Self- or cross-attention over `x` [batch, seq, size], with grouped queries if `num_kv_heads` is given.

    `dropout` applies to the attention weights and `output_dropout` to the result. `scale` defaults to
    head_dim^-0.5, `output_bias` to `bias`, and the other initialisers to `init`.

    With a causal mask, a query sees only the last `window` tokens, its own included, or only those in its `chunk`.
    `qk_norm` normalises each head's queries and keys: "rms" with a learned weight before the rotation, as in Qwen3,
    and "l2" without one after it, as in Llama 4.
    """

    def __init__(
        self,
        size: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = True,
        output_bias: bool | None = None,
        scale: float | None = None,
        window: int | None = None,
        chunk: int | None = None,
        qk_norm: QKNorm | None = None,
        qk_norm_eps: float = 1e-6,
        dropout: float = 0.0,
        output_dropout: float = 0.0,
        init: Initializer = DEFAULT_INIT,
        query_init: Initializer | None = None,
        output_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        head_dim = head_size(size, num_heads, self.num_kv_heads, head_dim)
        self.scale = head_dim**-0.5 if scale is None else scale
        embed = {"embed": size}
        heads = {"heads": num_heads, "head_dim": head_dim}
        kv_heads = heads if self.num_kv_heads == num_heads else {"kv_heads": self.num_kv_heads, "head_dim": head_dim}
        self.query = Linear(embed, heads, bias=bias, init=query_init or init, rngs=rngs)
        self.key = Linear(embed, kv_heads, bias=bias, init=init, rngs=rngs)
        self.value = Linear(embed, kv_heads, bias=bias, init=init, rngs=rngs)
        output_bias = bias if output_bias is None else output_bias
        self.output = Linear(heads, embed, bias=output_bias, init=output_init or init, rngs=rngs)
        self.dropout = Dropout(dropout, rngs=rngs)
        self.output_dropout = Dropout(output_dropout, rngs=rngs)
        self.prefix: KeyValuePrefix | None = nnx.data(None)

        if qk_norm is not None and qk_norm not in get_args(QKNorm):
            raise unknown("qk_norm", qk_norm, get_args(QKNorm))
        self.query_norm = HeadNorm(head_dim, eps=qk_norm_eps, rngs=rngs) if qk_norm == "rms" else None
        self.key_norm = HeadNorm(head_dim, eps=qk_norm_eps, rngs=rngs) if qk_norm == "rms" else None
        self.l2_norm_eps = qk_norm_eps if qk_norm == "l2" else None
        # A `VariedStack` replaces these two, if the layers that this module stands for differ.
        self.variants: tuple[Variant, ...] = (Variant(Reach.of(window, chunk)),)
        self.row: nnx.Variable | None = nnx.data(None)

    def __call__(
        self,
        x: jax.Array,
        *,
        mask: Mask | None = None,
        rotation: Rotation | None = None,
        bias: RelativeBias | jax.Array | None = None,
        memory: jax.Array | None = None,
        cache: LayerCache | None = None,
    ) -> jax.Array:
        """Attend over `x` itself, or over `memory`. A query that may see no key attends to zeros.

        `bias` is added to the scores. As an array, [batch or 1, heads, q, k], it takes quadratic memory.
        """
        if memory is not None:
            queries = self._l2_normalised(_normalised(self.query_norm, self.query(x)))
            with packed_as(packing_of(mask)):  # the memory is packed as the mask of its keys says
                keys, values = self._project_memory(memory, cache)
        else:
            queries, keys, values = self._project(x, self.query, self.key, self.value)
            queries = _normalised(self.query_norm, queries)
            keys = _normalised(self.key_norm, keys)
            queries, keys = self._with_positions(queries, keys, rotation)
            keys, values = _heads_first(keys, values)
            if cache is not None:
                (keys, values), mask = cache.extend((keys, values), mask, self._variants.shortest_reach)
        queries, keys, values = (checkpoint_name(part, ATTENTION_ENDS) for part in (queries, keys, values))
        attended = self._attend(queries, keys, values, mask, bias)
        return self.output_dropout(checkpoint_name(self.output(attended), ATTENTION_ENDS))

    def why_portable(self, device: Device | None, training: bool) -> str | None:
        """Why no fused kernel is used, in words that follow "because"; or None if it is."""
        execution = setup_of(self).execution
        if execution.attention == "portable":
            return 'of attention="portable"'
        head_dim = self.query.weight.shape[-2]
        reason = why_not_fused(device, execution.dtype, head_dim)
        if reason is None and training and self.drops_weights and not has_triton(device):
            return f"dropout on the attention weights needs the Triton kernel, and {MISSING_TRITON}"
        return reason

    @property
    def drops_weights(self) -> bool:
        """Whether training applies dropout to the weights. "fused" omits it on every device, so that all agree."""
        return bool(self.dropout.rate) and setup_of(self).execution.attention != "fused"

    @property
    def _variants(self) -> Variants:
        return Variants(self.variants, self.row)

    def _with_positions(
        self, queries: jax.Array, keys: jax.Array, rotation: Rotation | None
    ) -> tuple[jax.Array, jax.Array]:
        """Rotated; or, in a layer of a `VariedStack` that has no rotary positions, with the queries tempered."""
        if rotation is None:
            return self._l2_normalised(queries), self._l2_normalised(keys)
        queries = self._variants.select(self._l2_normalised(rotation(queries)), rotation.tempered(queries))
        keys = self._variants.select(self._l2_normalised(rotation(keys)), keys)
        return queries, keys

    def _l2_normalised(self, x: jax.Array) -> jax.Array:
        return x if self.l2_norm_eps is None else weightless_norm(x, self.l2_norm_eps)

    def _project_memory(self, memory: jax.Array, cache: LayerCache | None) -> KeysValues:
        """The keys and values of `memory`. With a cache, they are computed only in the first pass."""

        def project() -> KeysValues:
            keys, values = self._project(memory, self.key, self.value)
            return _heads_first(self._l2_normalised(_normalised(self.key_norm, keys)), values)

        return project() if cache is None else cache.memory(project, self._groups)

    @property
    def _groups(self) -> int:
        return key_value_groups(self.num_heads, self.num_kv_heads, setup_of(self).placement.ways("heads"))

    def _project(self, x: jax.Array, *linears: Linear) -> list[jax.Array]:
        """Each of `linears` applied to `x`: [batch, seq, heads, head_dim].

        Key/value heads are repeated as often as it takes to give each device those that its query heads need.
        """
        setup = setup_of(self)
        groups = self._groups

        def repeat_heads(array: jax.Array, axis: int = 2) -> jax.Array:
            heads = array.shape[axis]
            return jnp.repeat(array, groups // heads, axis) if heads < groups else array

        # Repeating a weight's heads, rather than its output's, lets each device compute only its own.
        repeats_weights = groups != self.num_kv_heads and not setup.execution.decoding
        if not repeats_weights and not is_worth_joining(self, "heads", linears):
            return [constrain(self, repeat_heads(y), HEADS) for y in apply_each(self, x, linears)]

        def join(parts: list[jax.Array]) -> jax.Array:
            """[groups, each group's query heads and then its key and its value, head_dim, ...]."""
            grouped = [repeat_heads(part, 0).reshape(groups, -1, *part.shape[1:]) for part in parts]
            joined = jnp.concatenate(grouped, axis=1)
            return constrain(self, joined, ("heads", None, "head_dim", "embed")[: joined.ndim])

        def split(y: jax.Array) -> list[jax.Array]:
            batch, length, _, heads_in_group, head_dim = y.shape
            # All parts but the first have one head in each group.
            heads_of_first = heads_in_group - (len(linears) - 1)
            parts = jnp.split(y, list(range(heads_of_first, heads_in_group)), axis=3)
            return [constrain(self, part.reshape(batch, length, -1, head_dim), HEADS) for part in parts]

        return apply_jointly(self, x, linears, Joining(join, ("heads", None, "head_dim"), split, repeat_heads))

    def _attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, mask: Mask | None, bias: Bias | None
    ) -> jax.Array:
        """Packed tokens go back to their padded rows to attend, and their outputs are packed again."""
        layouts = Layouts.of(setup_of(self), self.num_heads)
        groups = key_value_groups(self.num_heads, keys.shape[1], layouts.head_ways)
        query_packing = current_packing()
        key_packing = packing_of(mask)
        is_packed = query_packing is not None and key_packing is not None

        def in_rows(x: jax.Array) -> jax.Array:
            """Keys or values, with a head beside each device's queries."""
            x = x.swapaxes(1, 2)
            x = jnp.repeat(x, groups // x.shape[2], 2) if groups > x.shape[2] else x
            if layouts.stripe_count == 1:  # with stripes, each device gets all of them
                x = layouts.enter(x)
            return (key_packing.unpack(x) if key_packing and is_packed else x).swapaxes(1, 2)

        if is_packed or layouts.whole_rows is not layouts.outside:
            keys, values = in_rows(keys), in_rows(values)
        queries = layouts.enter(queries)
        if query_packing is None or not is_packed:
            return layouts.leave(self._attend_in_rows(layouts, queries, keys, values, mask, bias, query_lengths=None))
        queries = layouts.whole_rows.constrain(query_packing.unpack(queries), HEADS)
        output = self._attend_in_rows(layouts, queries, keys, values, mask, bias, query_packing.lengths)
        return layouts.leave(query_packing.pack(layouts.whole_rows.constrain(output, HEADS)))

    def _attend_in_rows(
        self,
        layouts: Layouts,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        mask: Mask | None,
        bias: Bias | None,
        query_lengths: jax.Array | None,
    ) -> jax.Array:
        """`queries` [batch, seq, heads, head_dim] over `keys` and `values` [batch, heads, slots, head_dim]."""
        setup = layouts.attending
        token_slots = keys.shape[2]
        if self.prefix is not None:
            keys, values = self.prefix(keys, values)
        keys = setup.placement.constrain(keys, CACHE_AXES)
        values = setup.placement.constrain(values, CACHE_AXES)
        slots = keys.shape[2]

        if bias is not None and not isinstance(bias, RelativeBias):
            bias = jnp.broadcast_to(bias, jnp.broadcast_shapes(jnp.shape(bias), (1, 1, queries.shape[1], token_slots)))
        stripes = layouts.stripes(queries.shape[1])
        terms = _make_mask_and_bias(mask or Mask(), bias, slots=slots, adapter_slots=slots - token_slots)
        terms = dataclasses.replace(terms, query_lengths=query_lengths, stripes=stripes)

        execution = setup.execution
        dropout = self.dropout.draw(len(queries)) if self.drops_weights else None
        may_fuse = self._may_fuse(queries)
        if stripes is not None:
            queries = layouts.deal(queries, stripes)

        def attend_fused(terms: MaskAndBias) -> jax.Array | None:
            call = AttentionCall(
                queries=queries,
                keys=keys.swapaxes(1, 2),
                values=values.swapaxes(1, 2),
                terms=terms,
                dropout=dropout,
                head_indices=None if dropout is None else jnp.arange(self.num_heads),
                scale=float(self.scale),
                training=not self.dropout.deterministic,
            )
            rounds_bias = execution.attention == "fused"
            return try_fused_attention(
                setup.placement, call, rounds_bias=rounds_bias, cudnn_kernel=execution.attention_kernel
            )

        def attend(reach: Reach | None) -> jax.Array:
            layer_terms = terms.within(reach)
            output = attend_fused(layer_terms) if may_fuse else None
            if output is None:
                output = reference_attention(
                    setup.placement,
                    queries * self.scale,
                    keys,
                    values,
                    layer_terms,
                    dropout,
                    decoding=execution.decoding,
                    unrolled=execution.unrolled,
                )
            return setup.placement.constrain(output, HEADS)

        output = self._variants.switch(attend)
        return output if stripes is None else layouts.collect(output, stripes)

    def _may_fuse(self, queries: jax.Array) -> bool:
        setup = setup_of(self)
        execution = setup.execution
        reason = self.why_portable(setup.placement.device, training=not self.dropout.deterministic)
        if reason is not None:
            if execution.attention == "fused" and setup.placement.device is not None:
                warn(f'attention="fused" runs the portable attention, still without dropout, because {reason}.')
            elif MISSING_TRITON in reason and is_present(setup.placement.device):
                warn(f"Attention runs the slower portable implementation, because {reason}.")
            return False
        if execution.decoding:
            return False  # a decoding step reads the KV cache in the layout in which it is stored
        return queries.shape[1] >= MIN_QUERIES and staging()


class CrossAttention(Attention):
    """An `Attention` that is always called with `memory`. The type tells `add_prefix` to leave it out."""


def _make_mask_and_bias(mask: Mask, bias: Bias | None, *, slots: int, adapter_slots: int) -> MaskAndBias:
    """Padding that is known to be on the right becomes lengths, by which every implementation skips it."""
    mask = jax.tree.map(jnp.asarray, mask)
    if not isinstance(mask, ArrangedMask):
        return MaskAndBias(mask=mask, bias=bias, slots=slots, adapter_slots=adapter_slots)
    keys = mask.keys
    key_lengths = None
    if keys is not None and mask.right_padded:
        key_lengths = jnp.sum(keys, 1, dtype=jnp.int32)
        keys = None
    elif keys is None and mask.packing is not None:
        key_lengths = mask.packing.lengths
    plain = Mask(
        causal=mask.causal, prefix_length=mask.prefix_length, keys=keys, segments=mask.segments, dense=mask.dense
    )
    return MaskAndBias(
        mask=plain,
        bias=bias,
        slots=slots,
        adapter_slots=adapter_slots,
        key_lengths=key_lengths,
        most_segments=mask.most_segments,
    )


def _normalised(norm: HeadNorm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)


def _heads_first(keys: jax.Array, values: jax.Array) -> KeysValues:
    """From [batch, seq, heads, head_dim] to the KV cache's layout."""
    return jnp.swapaxes(keys, 1, 2), jnp.swapaxes(values, 1, 2)


def key_value_groups(num_heads: int, num_kv_heads: int, ways: int) -> int:
    """How many key/value heads to compute on `ways` devices: the fewest repeats that put each beside its queries."""
    for groups in range(num_kv_heads, num_heads, num_kv_heads):
        if groups % ways == 0 and num_heads % groups == 0:
            return groups
    return num_heads


def head_size(size: int, num_heads: int, num_kv_heads: int | None = None, head_dim: int | None = None) -> int:
    """The width of a head, once the head counts are known to make sense."""
    if num_heads % (num_kv_heads or num_heads):
        raise JaxmpError(f"num_heads ({num_heads}) must be a multiple of num_kv_heads ({num_kv_heads}).")
    if head_dim is None and size % num_heads:
        raise JaxmpError(f"A width of {size} cannot be cut into {num_heads} heads. Check num_heads.")
    return head_dim or size // num_heads
