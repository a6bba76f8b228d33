"""What the host has found out about a batch, which a compiled program cannot learn from its shapes.

It travels as one more entry of the batch, and changes how the model runs but not what it computes.
"""

import dataclasses
import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxmp.kernels.attention.mask import Mask
from jaxmp.nn.inputs import Inputs
from jaxmp.nn.packing import Packing

ARRANGEMENT = "arrangement"  # its key in a batch


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """Without `lengths`, the batch is not packed.

    right_padded: in every attention mask, padding only follows the real tokens.
    most_segments: each of `segment_ids` is one unbroken run, and no row has more runs than this.
    examples: [batch], each row's place in the global batch.
    lengths: for the model's own rows and then for an encoder's, the tokens before the padding. They are [batch], or
        [batch, n] if an example has n rows.
    sizes: the tokens of a packed row, for each of `lengths`.
    rows: the packed rows that the model is called with.
    examples_in_a_call: the microbatch for which `sizes` were chosen, if the batch may be cut otherwise.
    """

    right_padded: bool = field(default=False, metadata={"static": True})
    most_segments: int | None = field(default=None, metadata={"static": True})
    examples: jax.typing.ArrayLike | None = None
    lengths: tuple[jax.typing.ArrayLike, ...] = ()
    sizes: tuple[int, ...] = field(default=(), metadata={"static": True})
    rows: int = field(default=1, metadata={"static": True})
    examples_in_a_call: int | None = field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ArrangedMask(Mask):
    """A mask of the padded rows, with what the host knows of it, and the packing of its keys."""

    right_padded: bool = field(default=False, metadata={"static": True})
    most_segments: int | None = field(default=None, metadata={"static": True})
    packing: Packing | None = None


def packing_of(mask: Mask | None) -> Packing | None:
    return mask.packing if isinstance(mask, ArrangedMask) else None


def arranged(inputs: Inputs, arrangement: Arrangement | None, stack: int = 0) -> Inputs:
    """`inputs` with an `ArrangedMask`, and packed if `arrangement` says so. `stack` is 1 for an encoder's inputs.

    Run the model on them inside `packed_as(packing_of(inputs.mask))`.
    """
    if arrangement is None:
        return inputs
    packing = _packing(arrangement, stack, inputs.shape[1]) if arrangement.lengths else None
    mask = ArrangedMask(
        **vars(inputs.mask),
        right_padded=arrangement.right_padded,
        most_segments=arrangement.most_segments,
        packing=packing,
    )
    if mask.segments is not None:  # the host has checked that such rows have no prefix
        mask = dataclasses.replace(mask, prefix_length=None)
    source = None if inputs.source is None else arranged(inputs.source, arrangement, stack + 1)
    inputs = dataclasses.replace(inputs, mask=mask, source=source)
    if packing is None:
        return inputs

    def pack(x: jax.Array) -> jax.Array:
        # GLM's positions are [batch, 2, seq], so the sequence is the last axis.
        return jnp.moveaxis(packing.pack(jnp.moveaxis(jnp.asarray(x), -1, 1)), 1, -1)

    ids, positions, token_types = jax.tree.map(pack, (inputs.ids, inputs.positions, inputs.token_types))
    return dataclasses.replace(inputs, ids=ids, positions=positions, token_types=token_types)


def _packing(arrangement: Arrangement, stack: int, width: int) -> Packing:
    assert arrangement.examples is not None
    examples = jnp.asarray(arrangement.examples)
    lengths = jnp.asarray(arrangement.lengths[stack])
    rows_per_example = lengths.size // examples.size
    per_row = math.ceil(examples.size / arrangement.rows) * rows_per_example
    is_as_planned = arrangement.examples_in_a_call in (None, examples.size)
    return Packing.of(
        (examples[:, None] * rows_per_example + jnp.arange(rows_per_example)).ravel(),
        lengths.ravel(),
        width=width,
        rows=arrangement.rows,
        per_row=per_row,
        size=arrangement.sizes[stack] if is_as_planned else per_row * width,  # which holds any tokens
    )
