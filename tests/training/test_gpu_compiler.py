"""What XLA's GPU compiler makes of the step for 8 H100s. It needs no GPU: `pip install ".[plan]"`."""

import functools
import math
import re

import jax
import numpy as np
import optax
import pytest

import jaxmp
from jaxmp.analysis import workload
from jaxmp.analysis.collectives import collectives_of
from jaxmp.analysis.compiling import compile_step
from jaxmp.analysis.options import Options
from jaxmp.analysis.target import has_gpu_compiler, read_target
from jaxmp.nn.building import blueprint
from jaxmp.sharding.compiler import compiler_options
from tests import cudnn
from tests.attention_cases import job

pytestmark = pytest.mark.skipif(not has_gpu_compiler(), reason="the GPU compiler is not installed")
CONFIG = jaxmp.models.preset("llama-7b")
BATCH = 8
LENGTH = 1024
SHARD = 6.738e9 * 4 / 4  # the bytes of a device's float32 weights at model=4
TOKENS = BATCH * LENGTH // 2 * CONFIG.num_layers * 2  # a device's, in all layers, times the bytes of a value


def full_size_step(config, **options):
    work = workload.Workload.language_modelling(config.build, BATCH, LENGTH)
    return compile_step(work, read_target("8xH100", "gpu"), Options(dtype="bfloat16", **options))


@functools.cache
def memory(config=CONFIG, **options):
    return full_size_step(config, data=2, model=4, **options).memory_analysis()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "state", "scratch"),
    [
        ({"shard_optimizer": True}, SHARD, SHARD / 2),  # half of the two moments, and of the gradients
        ({"offload": True}, 2 * SHARD, -SHARD / 5),  # which visit the device in parts
        ({"sequence_parallel": True}, 0, TOKENS * CONFIG.hidden_size * 3 / 4),  # of each block's input
        ({"lora_rank": 8}, 2.5 * SHARD, SHARD),
    ],
    ids=str,
)
def test_an_option_saves_what_it_claims(options, state, scratch):
    before, after = memory(remat=True), memory(remat=True, **options)
    assert before.argument_size_in_bytes - after.argument_size_in_bytes == pytest.approx(state, rel=0.02)
    assert before.temp_size_in_bytes - after.temp_size_in_bytes > scratch - 0.1 * abs(scratch)


@pytest.mark.slow
def test_offloaded_state_is_in_the_hosts_memory():
    assert memory(remat=True, offload=True).host_argument_size_in_bytes == pytest.approx(2 * SHARD, rel=0.01)


@pytest.mark.slow
def test_remat_keeps_what_it_names():
    """Beyond the block's input: the attention's result; then its queries, keys, values and output.

    Ten times the depth, so that what the layers keep outweighs the scratch of the one at work.
    """
    deep = CONFIG.replace(num_layers=10 * CONFIG.num_layers)
    whole, projections, mlp = (
        memory(deep, remat=value).temp_size_in_bytes / 10 for value in (True, "projections", "mlp")
    )
    assert projections - whole == pytest.approx(TOKENS * CONFIG.hidden_size / 4, rel=0.05)
    assert mlp - projections == pytest.approx(TOKENS * CONFIG.hidden_size * 7 / 4, rel=0.05)


def described(data, model, gpus="8xH100"):
    return jaxmp.make_mesh(data, model, devices=read_target(gpus, "gpu").devices())


def lowered(config, batch, data=1, model=1, generation=None, **options):
    """With SGD, since AdamW's kernels only take time to compile."""
    work = workload.Workload(config.build, batch, optimizer=optax.sgd(1), generation=generation)
    return work.lower(Options(data, model, **{"dtype": "bfloat16", **options}), described(data, model))


def compiled(*arguments, **options):
    return lowered(*arguments, **options).compile(read_target("8xH100", "gpu").compiler_options)


def cudnn_calls(*arguments, **options):
    """The queries' shapes in the program's calls of cuDNN: forward, and backward."""
    with cudnn.without_the_library() as patch:
        patch.setattr(workload, "stand_in", None)
        patch.setattr(cudnn.cudnn, "check_compute_capability", lambda _: True)  # JAX asks the GPUs that are there
        text = lowered(*arguments, **options).as_text()
    calls = re.findall(r"custom_call @__cudnn\$fmha(\w+)\(.*\} : \(tensor<([\dx]+)xb?f16>", text)
    return [[shape for name, shape in calls if name.endswith("Backward") == back] for back in (False, True)]


@pytest.mark.parametrize(("name", "calls"), [("causal", 1), ("padding", 1), ("documents", 1), ("prefix", 2), ("t5", 1)])
def test_the_step_calls_cudnn_on_each_devices_rows_and_heads(name, calls):
    config, batch = job(name, 128)
    assert cudnn_calls(config, batch, 2, 4, fsdp=True) == [["1x128x3x16"] * calls] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "model", "shape"), [(1, 1, "2x128x12x16"), (1, 8, "2x128x2x16"), (8, 1, "1x128x12x16")]
)
def test_cudnn_runs_on_meshes_that_do_not_divide(data, model, shape):
    config, batch = job("causal", 128)
    assert cudnn_calls(config, batch, data, model, dtype="float16") == [[shape]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "documents"])
@pytest.mark.parametrize(("remat", "forward"), [("mlp", 1), ("projections", 1), (True, 2)])
def test_remat_keeps_cudnns_result(name, remat, forward):
    config, batch = job(name, 128)
    assert [len(calls) for calls in cudnn_calls(config, batch, 2, 4, remat=remat)] == [forward, 1]


def test_attention_dropout_keeps_cudnn_out_unless_the_user_gives_it_up():
    config, batch = job("causal", 128)
    config = config.replace(attention_dropout=0.1)
    assert cudnn_calls(config, batch) == [[], []]
    assert cudnn_calls(config, batch, attention="fused") == [["2x128x12x16"]] * 2
    assert cudnn_calls(config, {"input_ids": batch["input_ids"]}, generation={"max_new_tokens": 4}) == [
        ["2x128x12x16"],
        [],
    ]


@pytest.mark.parametrize(
    ("gpus", "changes", "options", "words"),
    [
        ("8xH100", {}, {}, "Attention is cuDNN's fused kernel"),
        ("8xH100", {"head_dim": 256}, {}, "Attention is cuDNN's fused kernel"),
        ("8xA100", {"head_dim": 256}, {}, "portable one, because the fused kernels need heads .* up to 128, not 256"),
        ("8xV100", {}, {}, "portable one, because the fused kernels need an Ampere GPU"),
        ("8xH100", {}, {"dtype": "float32"}, 'portable one, because the fused kernels need dtype="bfloat16"'),
        ("8xH100", {}, {"attention": "portable"}, 'portable one, because of attention="portable"'),
        ("8xH100", {"attention_dropout": 0.1}, {}, "in training is a Triton kernel with dropout"),
        ("8xH100", {"attention_dropout": 0.1}, {"attention": "fused"}, "fused kernel.* Dropout on its weights is left"),
    ],
)
def test_explain_says_which_attention_runs_and_why(gpus, changes, options, words):
    setup = Options(**{"dtype": "bfloat16", **options}).setup(described(2, 4, gpus))
    assert re.search(words, jaxmp.explain(blueprint(CONFIG.replace(**changes).build, setup)).attention)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "attention"), [("documents", "auto"), ("t5", "auto"), ("t5", "portable")])
def test_attention_memory_grows_no_faster_than_the_length(name, attention):
    def scratch(length):
        config, batch = job(name, length)
        return compiled(config, batch, attention=attention).memory_analysis().temp_size_in_bytes

    assert scratch(30_000) < 10 * scratch(3000)


@pytest.mark.slow
@pytest.mark.parametrize(("data", "model"), [(1, 8), (8, 1), (2, 4)], ids=["tensor", "fsdp", "both"])
@pytest.mark.parametrize(("name", "weights"), [("llama-7b", 6.738e9), ("glm-10b", 9.88e9)])
def test_collectives_move_little_more_than_they_must(name, weights, data, model, capfd):
    """Tensor parallelism all-reduces the activations twice a layer in each pass. FSDP gathers the weights in each
    pass, and reduce-scatters their gradients. A ring sends (n - 1) / n of an array, and twice that to all-reduce it.
    """
    config = jaxmp.models.preset(name)
    activations = BATCH // data * LENGTH * config.hidden_size * 2
    least = {
        "model": 4 * config.num_layers * activations * 2 * (model - 1) / model,
        "data": 3 * weights * 2 / model * (data - 1) / data,
    }
    step = full_size_step(config, data=data, model=model, fsdp=data > 1)
    found = collectives_of(step, described(data, model))
    assert sum(each.bytes for each in found) <= 1.1 * sum(least.values())
    for axis, size in least.items():
        assert sum(each.bytes for each in found if each.axis == axis) == pytest.approx(size, rel=0.1)
    assert "nvoluntary full remat" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_vocabulary_that_does_not_divide_is_not_gathered_whole_under_fsdp(capfd):
    config, batch = job("causal", 64)
    compiled(config.replace(num_kv_heads=4), batch, 2, 4, fsdp=True)
    assert config.vocab_size % 4 and "nvoluntary full remat" not in capfd.readouterr().err


@pytest.mark.slow
def test_the_real_assembler_takes_the_steps_kernels_and_changes_no_figure():
    step = lowered(*job("causal", 64), 2, 4, fsdp=True)
    real = step.compile({"xla_gpu_autotune_level": 0})
    quick = step.compile(read_target("8xH100", "gpu").compiler_options)
    assert real.as_text() == quick.as_text()
    assert real.memory_analysis().temp_size_in_bytes == quick.memory_analysis().temp_size_in_bytes > 0


def test_an_involuntary_rematerialisation_would_be_heard(capfd):
    mesh = described(2, 4)
    before, after = (jax.NamedSharding(mesh, spec) for spec in (jax.P("data", None, None), jax.P(None, None, "model")))
    move = jax.jit(lambda x: jax.lax.with_sharding_constraint(jax.lax.with_sharding_constraint(x + 1, before), after))
    move.lower(jax.ShapeDtypeStruct((8, 64, 64), np.float32, sharding=before)).compile()
    assert "nvoluntary full remat" in capfd.readouterr().err


def test_each_kind_of_compiler_option_is_accepted_under_some_name(monkeypatch):
    def names(**options):
        return " ".join(compiler_options(Options().setup(described(2, 4)).placement, **options))

    assert "latency_hiding" in names(training=False) and "pipelin" not in names(training=False)
    for collective in ("all_gather", "all_reduce", "reduce_scatter"):
        assert f"{collective}_combine_threshold" in names(training=True)
        assert len(re.findall(f"pipelined?_{collective}", names(training=True))) == 1
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_latency_hiding_scheduler=false")
    assert "latency_hiding" not in names(training=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 5, "no_repeat_ngram_size": 3}, {"do_sample": True, "top_p": 0.9}], ids=str
)
def test_decoding_sends_no_row_of_logits_and_stays_on_the_devices(options):
    config, prompts = CONFIG.replace(num_layers=1, hidden_size=1024), {"input_ids": np.ones((4, 100), np.int32)}
    program = compiled(config, prompts, 1, 8, generation={"max_new_tokens": 16, **options}, param_dtype="bfloat16")
    first, more = (collectives_of(program, described(1, 8), trips) for trips in (0, 1))
    in_loop = [each for each in more if each not in first]
    # A hidden state for each lane, with which XLA may combine one number for each.
    assert in_loop and max(math.prod(each.shape) for each in in_loop) <= 4 * options.get("num_beams", 1) * (1024 + 1)
    assert not re.search(r"callback|outfeed|infeed|is_host_transfer=true", program.as_text())
