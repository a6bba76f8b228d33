"""The Triton attention kernels in the interpreter, against attention written out in full."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest

from jaxmp.kernels.attention import triton
from jaxmp.kernels.attention.call import AttentionCall
from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.attention.mask_and_bias import MaskAndBias, RelativeBias
from jaxmp.kernels.attention.stripes import Stripes
from jaxmp.kernels.attention.validation import ATTENTION
from jaxmp.kernels.attention.window import Reach
from jaxmp.kernels.dropout import DropoutMask
from tests.attention_cases import assert_matches_the_oracle, case_name
from tests.kernels.interpreter import interpret_triton, pytestmark  # noqa: F401

KERNELS = {"forward_kernel", "query_gradient_kernel", "key_gradient_kernel"}


def make_call(length=150, slots=None, *, head_dim=24, dtype="float32", rate=0.3, bias=False, mask=None, **terms):
    """Two sequences, and two query heads on one key/value head."""
    rng = np.random.default_rng(0)
    slots = (slots or length) + terms.setdefault("adapter_slots", 0)
    queries, keys, values = (
        rng.normal(size=(2, count, heads, head_dim)).astype(dtype)
        for count, heads in ((length, 2), (slots, 1), (slots, 1))
    )
    relative_bias = RelativeBias(rng.normal(size=(2, 15)).astype(dtype)) if bias else None
    return AttentionCall(
        queries=queries,
        keys=keys,
        values=values,
        terms=MaskAndBias(mask=mask or Mask(causal=True), bias=relative_bias, slots=slots, **terms),
        dropout=DropoutMask(*rng.integers(2**32, size=(2, 2), dtype=np.uint32), rate) if rate else None,
        head_indices=np.arange(2) if rate else None,
        scale=head_dim**-0.5,
        training=True,
    )


INDICES = np.arange(150)
CALLS = {
    "prefix": make_call(mask=Mask(causal=True, prefix_length=np.array([0, 131]))),
    "unordered documents with holes": make_call(
        mask=Mask(causal=True, segments=(INDICES // np.array([[40], [70]])) % 3 - 1, keys=(INDICES % 7 > 0)[None])
    ),
    "relative bias, with tiles far from the diagonal": make_call(200, mask=Mask(), bias=True, head_dim=8),
    "relative bias and an adapter": make_call(70, bias=True, adapter_slots=5),
    "an empty sequence": make_call(key_lengths=np.array([0, 67]), query_lengths=np.array([0, 67])),
    "cross-attention": make_call(65, 131, mask=Mask(), key_lengths=np.array([131, 1])),
    "window": make_call(reach=Reach(20)),
    "chunks, without dropout": make_call(reach=Reach(50, chunked=True), rate=0),
    "stripes": make_call(80, 150, stripes=Stripes(numbers=np.array([1]), count=2, rows=40, length=150)),
    "wide heads": make_call(70, head_dim=136, bias=True),
    "float16": make_call(70, dtype="float16", bias=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_kernels_match_the_reference_on_unaligned_shapes(name):
    call = CALLS[name]
    if call.terms.stripes is not None:  # the queries that only pad a stripe have no defined result
        call = call.replace_terms(query_lengths=np.array([150, 150]))
    with interpret_triton() as launches:
        actual = jax.jit(partial(ATTENTION.compute_results, partial(triton.attend, 90)))(call)
    expected = jax.jit(partial(ATTENTION.compute_results, ATTENTION.run_reference))(call)
    assert {kernel for kernel, _ in launches} == KERNELS
    tolerance = 1e-5 if call.queries.dtype == np.float32 else 3e-3
    for x, y in zip(jax.tree.map(np.float32, actual), jax.tree.map(np.float32, expected), strict=True):
        assert np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y)


def test_tiles_that_the_mask_hides_are_not_visited():
    def count_visited_tiles(call):
        visited = triton._find_visited_tiles(triton._compute_intervals(call), triton.Tiles(64, 64), 1024, 0)
        first, end = np.moveaxis(triton._get_loop_bounds(visited)[0], 1, 0)
        return np.maximum(end - first, 0).sum()

    causal = make_call(1024)
    documents = dataclasses.replace(causal.terms.mask, segments=np.arange(1024)[None] // 128)
    assert count_visited_tiles(causal) == 16 * 17 // 2
    assert count_visited_tiles(causal.replace_terms(reach=Reach(65))) == 2 * 16 - 1
    assert count_visited_tiles(causal.replace_terms(mask=documents)) == 8 * 3
    assert count_visited_tiles(causal.replace_terms(query_lengths=np.array([128, 128]))) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [{"mask": "prefix padding"}, {"mask": "padding", "bias": "relative", "prefix": True}], ids=case_name
)
def test_a_layer_on_an_uneven_mesh_has_the_dropout_of_one_device(case):
    with interpret_triton() as launches:
        assert_matches_the_oracle("2x4", 64, dropout=0.2, **case)
    assert {shapes["query_ptr"] for _, shapes in launches} == {(3, 64, 2, 8)}  # of 5 sequences and 6 heads
