"""Sliding windows and chunks: both kinds of attention against the formula, and the work and memory that they save."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp import nn
from jaxmp.analysis.counting import CountedWorkload
from jaxmp.analysis.options import Options
from jaxmp.kernels.attention import cudnn_bias
from jaxmp.kernels.attention.window import Reach
from jaxmp.models import MistralConfig, SmolLM3Config
from jaxmp.nn.arrangement import ArrangedMask
from jaxmp.nn.attention.variants import Variant
from jaxmp.training.flops import count_products
from jaxmp.training.step import TrainStep
from tests import cudnn
from tests.attention_cases import BATCH, SIZE, make_layer, masks, result_and_gradients, written_out
from tests.helpers import assert_close, random_ids, with_random_adapters, write_lines
from tests.marks import first_is_quick
from tests.training.test_packing import RECORDS, TASKS, assert_same_step, one_step, with_llamas_tokenizer

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="cuDNN is imitated only on CPU devices")
SIZES = {"vocab_size": 251, "hidden_size": 32, "num_layers": 4, "num_heads": 4, "num_kv_heads": 2, "mlp_size": 40}
WINDOW = Reach(20)
CHUNK = Reach(20, chunked=True)
CAUSAL = nn.Mask(causal=True)


def layer_with(reach, shape="1x1", **options):
    layer = make_layer(shape, **options)
    layer.variants = (Variant(reach),)
    return layer


def within(reach, mask, length):
    """`mask`, with the reach written out, token by token."""
    dense = np.zeros((BATCH, length, length), bool)
    for row in range(BATCH):
        start = 0 if mask.keys is None else mask.keys[row].argmax()
        for query in range(start, length):
            if mask.segments is not None and query and mask.segments[row, query] != mask.segments[row, query - 1]:
                start = query
            before = (query - start) % reach.size if reach.chunked else reach.size - 1
            dense[row, query, max(query - before, 0) : query + 1] = True
    return dataclasses.replace(mask, dense=dense)


def assert_is_the_formula(reach, mask, length, known=None, shape="1x1", **options):
    given = mask if known is None else ArrangedMask(**vars(mask), **known)
    ours = result_and_gradients(nn.Attention.__call__, layer_with(reach, shape, **options), length, given)
    theirs = result_and_gradients(written_out, make_layer("1x1", **options), length, within(reach, mask, length))
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b, 1e-4 + 1e-5 * np.abs(b).max())


@pytest.mark.parametrize(
    ("reach", "name", "prefix"),
    first_is_quick((WINDOW, "causal", True), (CHUNK, "documents", False)),
    ids=["window", "chunk"],
)
def test_portable_attention_is_the_formula(reach, name, prefix):
    assert_is_the_formula(reach, masks(267)[name], 267, prefix=prefix)


RIGHT_PADDED = nn.Mask(causal=True, keys=np.arange(75) < np.array([[75], [74], [40], [1], [0]]))
DOCUMENTS = nn.Mask(causal=True, segments=np.arange(75) // np.array([[75], [74], [40], [10], [25]]))


@on_cpu
@pytest.mark.parametrize(
    ("reach", "mask", "known"),
    first_is_quick(
        (WINDOW, RIGHT_PADDED, {"right_padded": True}),
        (WINDOW, DOCUMENTS, {"most_segments": 8}),
        (CHUNK, RIGHT_PADDED, {"right_padded": True}),
        (CHUNK, DOCUMENTS, {"most_segments": 8}),
    ),
    ids=["window by lengths", "window by offsets", "chunks as rows", "chunks by offsets"],
)
def test_cudnn_skips_by_itself(reach, mask, known):
    with cudnn.imitated(hopper=True) as calls:
        assert_is_the_formula(reach, mask, 75, known)
    assert calls and all(len(bias) < 4 for _, bias in calls)


@on_cpu
@pytest.mark.slow
def test_with_a_bias_cudnn_gets_only_the_keys_in_reach(monkeypatch):
    monkeypatch.setattr(cudnn_bias, "_MOST_BIAS", 267 * 384 // 3)
    with cudnn.imitated() as calls:
        assert_is_the_formula(WINDOW, masks(267)["documents"], 267)
    assert {bias[2:] for _, bias in calls} == {(96, 128)}  # of 384 keys


@pytest.mark.parametrize("option", ["window", "chunk"])
def test_the_work_grows_with_the_length_and_not_with_its_square(option):
    def flops(length, **reach):
        layer = nnx.eval_shape(lambda: nn.Attention(SIZE, 2, rngs=nnx.Rngs(0), **reach))
        x = np.zeros((1, length, SIZE), "f")
        return count_products(jax.make_jaxpr(lambda layer: layer(x, mask=CAUSAL))(layer).jaxpr)

    limited = flops(2**14, **{option: 512})
    assert limited < 0.15 * flops(2**14)
    assert flops(2**15, **{option: 512}) < 2.05 * limited


def test_a_plan_counts_each_layers_own_work():
    def flops(**fields):
        work = CountedWorkload.language_modelling(MistralConfig(**SIZES, **fields).build, 1, 8192)
        return work.passes(Options()).flops

    full, sliding = flops(), flops(sliding_window=256)
    assert sliding < 0.25 * full
    assert flops(sliding_window=256, sliding_layers=(True, True, False, True)) == (3 * sliding + full) / 4


@pytest.mark.parametrize(("beams", "whole_slots"), [(1, 512 + 256), (3, 512 + 3 * 256)])
def test_the_cache_of_a_sliding_layer_holds_one_window_for_each_beam(beams, whole_slots):
    config = MistralConfig(**SIZES, sliding_window=50, sliding_layers=(True, True, False, True))
    generation = {"max_new_tokens": 256, "num_beams": beams}
    work = CountedWorkload(config.build, {"input_ids": random_ids((1, 512))}, generation=generation)
    slot_bytes = 2 * 2 * 8 * 4  # keys and values, of two heads of eight channels
    assert work.state_bytes(Options(dtype="float32")).cache == (3 * 50 * beams + whole_slots) * slot_bytes


def test_an_interleaved_pattern_is_traced_once_whatever_the_depth():
    def operations(layers):
        config = SmolLM3Config(**SIZES | {"num_layers": layers}, sliding_window=4, sliding_layers=(True, False))
        model = nnx.eval_shape(lambda: config.build(nnx.Rngs(0)))
        return str(jax.make_jaxpr(lambda model: model(random_ids((1, 9))).logits)(model)).count(" = ")

    assert operations(36) == operations(4)


@pytest.mark.slow
def test_packing_and_unrolling_change_no_step_of_a_varied_model_with_adapters(tmp_path, monkeypatch):
    patterns = {"sliding_window": 4, "sliding_layers": (True, False), "rotary_layers": (True, False)}
    dynamic = nn.RopeScaling(kind="dynamic", factor=3, original_max_positions=8)
    config = SmolLM3Config(**SIZES | {"num_layers": 2}, **patterns, rope_scaling=dynamic, init_std=0.2)
    data = write_lines(tmp_path / "train.jsonl", RECORDS)
    batches, take = [], TrainStep._take
    monkeypatch.setattr(
        TrainStep, "_take", lambda step, batch, *rest: batches.append(batch) or take(step, batch, *rest)
    )

    def step(**options):
        model = with_random_adapters(jaxmp.add_lora(with_llamas_tokenizer(config, "1x1"), 2))
        return one_step(TASKS["seq2seq"], model, data, **options)

    assert_same_step(step(runner="unrolled"), step(pack=False))
    assert ["arrangement" in batch for batch in batches] == [True, False]


def test_bad_reaches_are_refused():
    with pytest.raises(jaxmp.JaxmpError, match="both window=4 and chunk=8"):
        nn.Attention(SIZE, 2, window=4, chunk=8, rngs=nnx.Rngs(0))
    with pytest.raises(jaxmp.JaxmpError, match="The attention window"):
        nn.Attention(SIZE, 2, window=0, rngs=nnx.Rngs(0))
    with pytest.raises(jaxmp.JaxmpError, match=r"must be causal.*nn\.Mask\(causal=True\)"):
        jax.eval_shape(layer_with(WINDOW), np.zeros((1, 4, SIZE), "f"))
    with pytest.raises(jaxmp.JaxmpError, match="sliding_layers is empty"):
        MistralConfig(**SIZES, sliding_layers=())
