"""From the compiled programs: `stage` and `context` really divide the weights, the activations and the arithmetic."""

import functools
import math

import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp.analysis import hlo
from jaxmp.analysis.collectives import collectives_of
from jaxmp.analysis.target import has_gpu_compiler
from jaxmp.models import LlamaConfig
from tests.helpers import mesh
from tests.meshes import adam, held, on

pytestmark = pytest.mark.slow
needs_the_compiler = pytest.mark.skipif(not has_gpu_compiler(), reason="no GPU compiler")
CONFIG = LlamaConfig(vocab_size=250, hidden_size=64, num_layers=15, num_heads=4, num_kv_heads=1, mlp_size=96)


@functools.cache
def compiled(sizes, rows, length, fsdp=False, **options):
    ids = np.ones((rows, length), np.int32)
    step = adam(on(sizes, CONFIG, fsdp=fsdp), **options)
    return step, step.lower({"input_ids": ids, "labels": ids}).compile()


def flops(program):
    executed = hlo.executed(hlo.parse(program.as_text()), 1)
    return sum(hlo.product_flops(instruction, within) * times for instruction, within, times in executed)


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes


def state(step):
    return held((nnx.state(step.model, nnx.Param), step.optimizer_state))


def test_stages_divide_the_state_and_the_work_and_exchange_only_activations():
    (one_step, one), (two_step, two), (four_step, four) = (
        compiled(sizes, 16, 24) for sizes in ("1x1", "stage=2", "stage=4")
    )
    assert state(two_step) < 0.55 * state(one_step) and state(four_step) < 0.28 * state(one_step)
    assert held(four_step.model.embedding.weight) == math.ceil(250 / 4) * 64 * 4
    assert flops(four) < 0.6 * flops(two) < 0.6 * 0.85 * flops(one)  # a pipeline recomputes its forward pass
    # Both keep four rounds' inputs. Copies of a chunk's weights or gradients would take two stages to 0.17.
    assert scratch(two) < 0.15 * scratch(one) and scratch(four) < 0.1 * scratch(one)
    assert scratch(four) < 0.7 * scratch(two)

    sent = [each for each in collectives_of(four, mesh("stage=4")) if math.prod(each.shape) > 1000]
    assert {each.kind for each in sent} == {"collective-permute", "all-reduce"}
    # Only activations grow with the tokens.
    longer = collectives_of(compiled("stage=4", 16, 12)[1], mesh("stage=4"))
    halved = [each for each in longer if math.prod(each.shape) > 500]
    assert sum(each.bytes for each in sent) == pytest.approx(2 * sum(each.bytes for each in halved), rel=0.01)


def test_stages_compute_no_gradients_for_frozen_weights():
    ids = np.ones((16, 24), np.int32)
    step = adam(jaxmp.add_lora(on("stage=2", CONFIG), rank=1))
    adapted = step.lower({"input_ids": ids, "labels": ids}).compile()
    _, whole = compiled("stage=2", 16, 24)
    assert flops(adapted) < 0.85 * flops(whole)  # three products a weight in place of four
    assert scratch(adapted) < scratch(whole) - held(nnx.state(step.model.layers)) / 2


def test_a_stage_keeps_only_its_inputs_for_each_microbatch():
    few, many = (scratch(compiled("stage=2", count, 96, microbatches=count)[1]) for count in (4, 16))
    one_input = 96 * 64 * 4
    assert (many - few) / 12 < 16 * one_input  # keeping the activations of its 8 layers would take over 100


@pytest.mark.parametrize("ways", [4, 8], ids=["by heads", "in stripes"])
def test_context_divides_the_work_and_no_device_has_the_whole_sequences_activations(ways):
    length = 4096
    (one_step, one), (step, split) = compiled("1x1", 1, length), compiled(f"context={ways}", 1, length, fsdp=True)
    assert state(step) < 1.05 * state(one_step) / ways
    # Every device runs the same program, so all have the same share of the causal half of the scores.
    assert flops(split) < 1.25 * flops(one) / ways
    assert scratch(split) < 1.5 * scratch(one) / ways

    whole = length * CONFIG.hidden_size
    for instruction, _, _ in hlo.executed(hlo.parse(split.as_text()), 1):
        for result in instruction.results:
            is_of_all_layers = result.shape[:1] == (CONFIG.num_layers,)
            assert is_of_all_layers or math.prod(result.shape) < whole, instruction


@needs_the_compiler
def test_131072_tokens_of_llama_8b_fit_eight_h100s():
    job = {"batch_size": 1, "seq_length": 131072, "dtype": "bfloat16", "fsdp": True, "remat": True, "runner": "scanned"}
    found = jaxmp.plan("llama-3.1-8b", gpus="8xH100", mesh={"context": 8}, compiler="gpu", **job)
    assert found.fits and "cuDNN" in found.attention and not found.bytes_between_nodes


@needs_the_compiler
def test_llama_405b_trains_on_512_h100s_and_its_stages_send_no_weights():
    job = {"batch_size": 256, "seq_length": 4096, "dtype": "bfloat16", "fsdp": True, "sequence_parallel": True}
    sizes = {"stage": 16, "data": 4, "model": 8}
    found = jaxmp.plan("llama-3.1-405b", gpus="512xH100", mesh=sizes, microbatches=64, compiler="gpu", **job)
    assert found.fits and 0.05 < found.bubble < 0.1
    # Under FSDP with model=8, a device's eighth of the weights would cross the network three times, in 16 bits.
    assert found.bytes_between_nodes < 0.2 * 3 * 2 * 405e9 / 8
    over_data = [each for each in found.collectives if each.axis == "data" and each.bytes > 1e8]
    assert over_data and all(each.count <= 2 for each in over_data)  # once a step, not once a tick
    assert found.command.startswith("jaxmp train --task lm --seq-length 4096 --model llama-3.1-405b")
