"""Both kinds of attention against the formula, and their memory against the length."""

import dataclasses
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp import nn
from jaxmp.analysis.options import Options
from jaxmp.analysis.workload import Workload
from jaxmp.errors import JaxmpWarning
from jaxmp.kernels.attention import cudnn_bias
from jaxmp.kernels.attention.api import why_not_fused
from jaxmp.kernels.attention.cudnn import takes_offsets
from jaxmp.training.flops import count_products
from tests import cudnn
from tests.attention_cases import (
    BATCH,
    CASES,
    SIZE,
    assert_matches_the_oracle,
    case_name,
    job,
    make_layer,
    masks,
    result_and_gradients,
    written_out,
)
from tests.helpers import TINY_LLAMA, assert_close, mean_loss, mesh
from tests.marks import first_is_quick, slow

LENGTH = 267  # three tiles, the last one short
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="cuDNN is imitated only on CPU devices")
QUICK_CASES = [{"mask": "prefix padding"}, {"mask": "padding", "bias": "relative", "prefix": True}]
MARKED_CASES = [case if case in QUICK_CASES else slow(case) for case in CASES]


@pytest.mark.parametrize("case", MARKED_CASES, ids=case_name)
def test_portable_attention_with_dropout_is_the_formula(case):
    assert_matches_the_oracle("1x1", LENGTH, dropout=0.2, **case)


@pytest.mark.parametrize("shape", first_is_quick("2x2", "2x4"))
def test_portable_attention_is_the_same_on_a_mesh(shape):
    assert_matches_the_oracle(shape, LENGTH, "documents", bias="relative", prefix=True, dropout=0.2)


CONTEXT_CASES = first_is_quick(
    ("context=2", {"mask": "documents", "bias": "relative", "prefix": True}),  # three heads each
    ("context=2,model=2", {"mask": "documents", "bias": "relative", "prefix": True}),  # stripes of two blocks
    ("context=2,model=2", {"mask": "causal"}),
    ("context=2,model=2", {"mask": "prefix padding"}),
    ("context=5", {"mask": "dense", "bias": "dense"}),
    ("context=4", {"mask": "padding", "source_length": 333}),
)


@pytest.mark.parametrize(("shape", "case"), CONTEXT_CASES)
def test_portable_attention_over_a_split_sequence(shape, case):
    assert_matches_the_oracle(shape, LENGTH, dropout=0.2, **case)


@on_cpu
@pytest.mark.filterwarnings("error::jaxmp.errors.JaxmpWarning")
@pytest.mark.parametrize(("shape", "case"), CONTEXT_CASES)
def test_fused_attention_over_a_split_sequence(shape, case):
    with cudnn.imitated(first_use_checks=shape != "context=2") as calls:
        assert_matches_the_oracle(shape, LENGTH, **case)
    (_, rows, heads, _), _ = calls[-1]
    assert rows * heads < 0.55 * 384 * 6  # the kernel takes multiples of 128


@on_cpu
@pytest.mark.parametrize("case", MARKED_CASES, ids=case_name)
def test_fused_attention_is_the_formula_on_each_devices_rows_and_heads(case):
    with cudnn.imitated() as calls:
        assert_matches_the_oracle("2x4", 75, **case)
    assert {(queries[0], queries[2]) for queries, _ in calls} == {(3, 2)}  # of 5 rows and 6 heads
    needs_bias = case["mask"] in ("documents", "dense") or bool({"bias", "prefix"} & set(case))
    assert {len(bias) == 4 for _, bias in calls} == {needs_bias}


@on_cpu
@pytest.mark.parametrize(
    ("shape", "case", "parts"),
    first_is_quick(
        ("1x1", {"mask": "documents"}, {(1, 96, 128), (1, 96, 256), (1, 96, 384)}),
        ("1x1", {"mask": "dense"}, {(1, 96, 384)}),
        ("1x2", {"mask": "documents", "bias": "relative", "prefix": True}, {(3, 32, 128), (3, 32, 256), (3, 32, 384)}),
    ),
)
def test_a_long_bias_is_made_in_parts_that_leave_out_later_keys(shape, case, parts, monkeypatch):
    monkeypatch.setattr(cudnn_bias, "_MOST_BIAS", LENGTH * 384 // 3)
    with cudnn.imitated() as calls:
        assert_matches_the_oracle(shape, LENGTH, **case)
    assert {bias[1:] for _, bias in calls} == parts


@on_cpu
def test_fused_attention_where_the_heads_rule_also_names_the_batchs_mesh_axis():
    with cudnn.imitated() as calls:
        assert_matches_the_oracle("2x2", 75, "causal", bias="relative", rules={"heads": ("data", "model")})
    assert {(queries[0], queries[2]) for queries, _ in calls} == {(3, 3)}


@on_cpu
def test_a_bias_is_not_rounded_for_cudnn_unless_the_user_asks():
    def calls_of(dtype, **options):
        layer, bias = make_layer("1x1", dtype="bfloat16", **options), np.zeros((1, 1, 1, 64), dtype)
        with cudnn.imitated() as calls:
            nnx.jit(lambda layer: layer(np.zeros((1, 64, SIZE), "f"), bias=bias)).lower(layer)
        return len(calls)

    assert (calls_of("float32"), calls_of("bfloat16"), calls_of("float32", attention="fused")) == (0, 1, 1)


@on_cpu
def test_masks_of_ones_and_zeros_work_as_booleans_do():
    mask = masks(75)["documents"]
    numbers = dataclasses.replace(mask, keys=mask.keys.astype(int))
    with cudnn.imitated():
        ours = result_and_gradients(nn.Attention.__call__, make_layer("1x1"), 75, numbers)
    assert_close(ours[-1], result_and_gradients(written_out, make_layer("1x1"), 75, mask)[-1], 1e-5)


def test_attention_runs_inside_a_users_shard_map():
    layer = nn.Attention(SIZE, 2, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(2, LENGTH, SIZE)).astype("f")

    def attend(x):
        return layer(x, mask=nn.Mask(causal=True))

    def gradient(function):
        return jax.jit(jax.grad(lambda x: (function(x) ** 2).sum()))(x)

    split = jax.shard_map(attend, mesh=mesh("2x1"), in_specs=jax.P("data"), out_specs=jax.P("data"))
    assert_close(gradient(split), gradient(attend), 1e-6)


@on_cpu
def test_under_a_causal_mask_fused_attention_skips_holes():
    """Only the hidden tokens' own results, which mean nothing, may differ."""
    real, x = masks(75)["padding"].keys, np.random.default_rng(0).normal(size=(BATCH, 75, SIZE)).astype("f")

    def run():
        return nnx.jit(lambda layer: layer(x, mask=nn.Mask(causal=True, keys=real)))(make_layer("1x1"))

    portable = run()
    with cudnn.imitated() as calls:
        assert_close(run()[real], portable[real], 1e-5)
    assert calls


@on_cpu
@pytest.mark.slow
def test_without_triton_dropout_keeps_the_portable_attention_unless_the_user_gives_it_up():
    with cudnn.imitated() as calls:
        assert_matches_the_oracle("1x1", 75, "causal", dropout=0.2)
        assert_matches_the_oracle("1x1", 75, "causal", attention="portable")
        assert not calls
        given_up = result_and_gradients(nn.Attention.__call__, make_layer("1x1", dropout=0.2, attention="fused"), 75)
        assert calls
        said = jaxmp.explain(make_layer("1x1", dropout=0.2)).attention
    assert (
        "portable one, because dropout on the attention weights needs the Triton" in said
        and "Otherwise it is cuDNN's" in said
    )
    with pytest.warns(JaxmpWarning, match="not on NVIDIA GPUs"):
        elsewhere = result_and_gradients(nn.Attention.__call__, make_layer("1x1", dropout=0.2, attention="fused"), 75)
    without = result_and_gradients(nn.Attention.__call__, make_layer("1x1"), 75)
    assert_close(given_up[-1], without[-1], 1e-5)
    assert_close(elsewhere[-1], without[-1], 1e-5)


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim", "reason", "offsets"),
    [
        ("", "float16", 64, "not on NVIDIA GPUs", False),
        ("7.5", "float16", 64, "Ampere", False),
        ("8.0", "float32", 64, "bfloat16", False),
        ("8.0", "float16", 128, None, False),
        ("8.9", "float16", 136, "up to 128", False),
        ("9.0", "float16", 256, None, True),
        ("9.0", "float16", 60, "multiple of 8", True),
        ("10.0", "float16", 256, "up to 128", True),
    ],
)
def test_what_cudnn_needs_of_a_gpu_and_a_layer(capability, dtype, head_dim, reason, offsets):
    device = SimpleNamespace(compute_capability=capability, device_kind="a GPU")
    said = why_not_fused(device, np.dtype(dtype), head_dim)
    assert said is None if reason is None else reason in said
    assert takes_offsets(device) == offsets


def test_an_unknown_setting_is_refused():
    with pytest.raises(jaxmp.JaxmpError, match=r"Unknown attention setting 'flash'.*auto, fused, portable"):
        jaxmp.init(TINY_LLAMA.build, attention="flash")


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["padding", "documents", "prefix", "t5"])
def test_a_whole_model_learns_the_same_with_fused_attention(name):
    config, batch = job(name, 70)
    batch["labels"] = np.where(batch.get("attention_mask", 1), batch["labels"], -100)
    model = jaxmp.init(config.build, mesh=mesh("1x1"))

    def run():
        return jax.tree.leaves(nnx.jit(nnx.value_and_grad(lambda model: mean_loss(model, batch)))(model))

    portable = run()
    with cudnn.imitated() as calls:
        for ours, theirs in zip(run(), portable, strict=True):
            assert_close(ours, theirs, 1e-5 + 1e-4 * np.abs(theirs).max())
    assert calls


@pytest.mark.parametrize("name", first_is_quick("documents", "causal", "padding", "prefix", "t5"))
def test_memory_grows_no_faster_than_the_length(name):
    def scratch(length):
        config, batch = job(name, length)
        step = Workload(config.build, batch).lower(Options(), mesh("1x1")).compile()
        return step.memory_analysis().temp_size_in_bytes

    assert scratch(16000) < 10 * scratch(1600)


def test_what_a_causal_mask_hides_is_not_computed():
    layer, x = make_layer("1x1"), np.zeros((1, 8192, SIZE), "f")
    causal, full = (count_products(jax.make_jaxpr(layer)(x, mask=nn.Mask(causal=c)).jaxpr) for c in (True, False))
    assert causal / full < 0.55
