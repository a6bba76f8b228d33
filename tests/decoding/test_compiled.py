"""What generation holds, reads and sends, in the programs that XLA compiles."""

import math

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp.analysis import hlo
from jaxmp.analysis.collectives import collectives_of
from jaxmp.analysis.compiling import compile_step
from jaxmp.analysis.options import Options
from jaxmp.analysis.target import has_gpu_compiler, read_target
from jaxmp.analysis.workload import Workload
from jaxmp.decoding.decoder import Decoder
from jaxmp.decoding.loop import Pause
from jaxmp.options.decoding import DecodingOptions
from tests.decoding.models import WINDOWED
from tests.helpers import TINY_LLAMA, compilations, random_ids, tiny

STEPS = 64
needs_the_compiler = pytest.mark.skipif(not has_gpu_compiler(), reason="the GPU compiler is not installed")


def for_h100s(config, rows, beams=1, **sizes):
    options = Options(dtype="bfloat16", **sizes)
    generation = {"max_new_tokens": STEPS, "num_beams": beams}
    work = Workload(config.build, {"input_ids": np.zeros((rows, 32), np.int32)}, generation=generation)
    target = read_target(f"{options.devices}xH100", "gpu")
    return compile_step(work, target, options), target.mesh(options)


def largest_written_in_a_step(compiled):
    """The entries of the largest array that a kernel in the loop makes. A scatter updates the KV cache in place."""
    program = hlo.parse(compiled.as_text())
    sizes = [
        math.prod(result.shape)
        for instruction, _, times in hlo.executed(program, unknown_trips=10**6)
        if times >= 10**6 and instruction.opcode in ("fusion", "copy") and "scatter" not in instruction.name
        # A cuBLAS call that reads a slice in place is a custom fusion, whose last result is its workspace.
        for result in instruction.results
        if not ("kind=kCustom" in instruction.attributes and result.dtype == "s8")
    ]
    return max(sizes)


@pytest.mark.slow
@needs_the_compiler
@pytest.mark.parametrize(
    ("rows", "beams", "sizes"),
    [
        (1, 1, {"model": 4}),
        (2, 1, {"model": 4}),
        (1, 4, {"model": 3}),
        (1, 1, {"model": 5}),
        (3, 2, {"model": 4}),
        (1, 1, {"data": 2, "model": 2}),
        (2, 1, {"data": 2, "model": 2, "fsdp": True}),
        (1, 1, {"stage": 2, "model": 2}),
    ],
    ids=str,
)
def test_a_gpus_step_sends_only_activations_and_copies_no_weight(rows, beams, sizes):
    config = jaxmp.models.preset("llama-3.2-1b", num_layers=2)
    compiled, mesh = for_h100s(config, rows, beams, **sizes)
    collectives = collectives_of(compiled, mesh, STEPS)
    tokens = max(2 ** math.ceil(math.log2(rows)), mesh.shape["data"]) * beams
    # Under FSDP, the devices add up their parts of the logits. Gathering the table would send a thousand times more.
    widest = config.vocab_size / mesh.size if sizes.get("fsdp") else config.mlp_size
    in_steps = [math.prod(each.shape) for each in collectives if each.count >= STEPS]
    assert in_steps and max(in_steps) <= tokens * widest
    assert largest_written_in_a_step(compiled) < config.hidden_size**2 / mesh.size
    # Under FSDP, reading the prompt gathers weights as training does. A vocabulary that does not divide moves once.
    if not sizes.get("fsdp") and config.vocab_size % mesh.size == 0:
        assert (
            max(math.prod(each.shape) for each in collectives) < config.vocab_size * config.hidden_size / mesh.size / 2
        )


@pytest.mark.slow
@needs_the_compiler
def test_a_gpus_step_copies_no_expert():
    config = jaxmp.models.preset("mixtral-8x7b", num_layers=2)
    compiled, _ = for_h100s(config, 1, model=2)
    assert largest_written_in_a_step(compiled) < config.hidden_size**2 / 2


@pytest.mark.slow
@needs_the_compiler
@pytest.mark.parametrize(
    ("preset", "gpus", "job", "most"),
    [
        ("llama-3-8b", 1, {"batch_size": 1, "seq_length": 128, "max_new_tokens": 128}, 16.6e9),
        ("llama-3.3-70b", 4, {"batch_size": 1, "seq_length": 32768, "max_new_tokens": 256}, 42e9),
    ],
)
def test_generation_holds_one_copy_of_the_weights(preset, gpus, job, most):
    found = jaxmp.plan(preset, gpus=f"{gpus}xA6000", mesh={"model": gpus}, dtype="bfloat16", compiler="gpu", **job)
    assert found.fits and found.bytes_per_device < most


def lowered_loop(model, ids):
    decoder = Decoder(model, DecodingOptions())
    rows = decoder.prefill(decoder.read({"input_ids": ids}), decoder.size_for(32))
    fixed = decoder.graphdef, decoder.static, rows.size, decoder.weights, decoder.traced
    return decoder.programs.decode.lower(*fixed, rows.origin, rows.past, rows.progress, Pause(1, False))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cpus_step_copies_no_weight_and_no_whole_cache(dtype):
    config = TINY_LLAMA.replace(hidden_size=384, mlp_size=1024, num_layers=8, num_kv_heads=12)
    model = jaxmp.init(config.build, dtype=dtype, param_dtype=dtype)
    memory = lowered_loop(model, [[5, 6]]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 384 * 384 * 4


@pytest.mark.parametrize(
    ("rows", "param_dtype", "is_product"), [(4, "float32", False), (8, "float32", True), (8, "bfloat16", False)]
)
def test_a_cpus_logits_are_a_matrix_product_for_many_rows_unless_it_would_copy_the_table(rows, param_dtype, is_product):
    config = TINY_LLAMA.replace(vocab_size=2**15, num_layers=1)
    lowered = lowered_loop(jaxmp.init(config.build, param_dtype=param_dtype), [[5, 6]] * rows)
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert any(f"<{config.vocab_size}x" in line for line in products) == is_product


@pytest.mark.slow
def test_the_loop_is_as_long_at_any_depth():
    shallow, deep = (lowered_loop(jaxmp.init(WINDOWED.replace(num_layers=n).build), [[5]]) for n in (4, 40))
    assert shallow.as_text().count("\n") == deep.as_text().count("\n")


@pytest.mark.slow
def test_generation_reads_the_models_own_arrays():
    model = tiny(TINY_LLAMA.replace(vocab_size=250), "1x5")
    decoder = Decoder(model, DecodingOptions())
    decoder.prefill(decoder.read({"input_ids": [[5]]}), decoder.size_for(32))
    pairs = zip(jax.tree.leaves(decoder.weights), jax.tree.leaves(nnx.state(model)), strict=True)
    assert all(ours is theirs for ours, theirs in pairs)


def test_a_cpu_pads_a_batch_of_over_8_rows_by_at_most_a_quarter():
    decoder = Decoder(tiny(TINY_LLAMA), DecodingOptions())
    assert [decoder.rows_for(count) for count in (3, 5, 9, 10, 13, 17)] == [4, 8, 10, 10, 14, 20]


def test_batch_sizes_share_programs():
    model = tiny(TINY_LLAMA)
    ids = random_ids((8, 5))
    whole = jaxmp.generate(model, ids).ids
    with compilations() as compiled:
        for rows in (5, 6, 7):
            assert jaxmp.generate(model, ids[:rows]).ids.tolist() == whole[:rows].tolist()
    assert not compiled
