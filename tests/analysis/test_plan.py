import json
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError
from jaxmp.analysis.collectives import collectives_of
from jaxmp.analysis.counting import CountedWorkload
from jaxmp.analysis.links import Communication, Route
from jaxmp.analysis.options import Options
from jaxmp.analysis.search import candidates
from jaxmp.analysis.target import has_gpu_compiler
from jaxmp.cli.main import main
from jaxmp.decoding import decoder
from jaxmp.gpus import GIB, Hardware, read_gpus
from jaxmp.models import LlamaConfig
from jaxmp.nn.setup import placement_of
from jaxmp.training.runner import bytes_of
from tests.helpers import TEXTS, checkpoint, logged, mesh, random_ids, run, tiny, write_lines

CONFIG = LlamaConfig(vocab_size=1024, hidden_size=256, num_layers=3, num_heads=8, mlp_size=512)
WEIGHTS = 4 * (2 * 1024 * 256 + 3 * (4 * 256 * 256 + 3 * 256 * 512 + 2 * 256) + 256)
needs_the_compiler = pytest.mark.skipif(not has_gpu_compiler(), reason="no GPU compiler")
COMPILERS = ["cpu", pytest.param("gpu", marks=[needs_the_compiler, pytest.mark.slow])]
JOB = {"batch_size": 8, "seq_length": 64}


def linear(rngs):
    return nnx.Linear(64, 64, rngs=rngs)


def squares(model, batch):
    return jnp.square(model(batch)).sum(), len(batch)


LINEAR_JOB = {"loss_fn": squares, "batch": np.ones((8, 64)), "compiler": "cpu"}


def held(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


def test_a_job_fits_exactly_up_to_the_usable_memory():
    def plan_for(memory):
        return jaxmp.plan(linear, gpus=f"1x{memory / GIB:.12f}GB", mesh={}, **LINEAR_JOB)

    needed = plan_for(GIB).bytes_per_device
    assert plan_for(1.01 * needed / 0.92).fits
    tight = plan_for(0.99 * needed / 0.92)
    assert not tight.fits and "DOES NOT FIT" in str(tight) and "Leave out the mesh" in str(tight)


@pytest.mark.slow
def test_the_plan_is_the_program_that_train_step_runs():
    found = jaxmp.plan(CONFIG, gpus="8xA30", mesh=mesh("2x4"), shard_optimizer=True, compiler="cpu", **JOB)
    model, ids = jaxmp.init(CONFIG.build, mesh=mesh("2x4")), random_ids((8, 64))
    step = jaxmp.train_step(model, jaxmp.AdamW().build(1), shard_optimizer=True)
    memory = step.lower({"input_ids": ids, "labels": ids}).compile().memory_analysis()
    assert found.bytes_per_device == pytest.approx(memory.argument_size_in_bytes + memory.temp_size_in_bytes, rel=1e-3)
    gradients = held(optax.tree.get(step.optimizer_state, "mu"))  # they are sharded like Adam's moments
    assert found.memory == {
        "weights": held(nnx.state(model)),
        "optimizer": held(step.optimizer_state),
        "gradients": gradients,
        "activations": pytest.approx(memory.temp_size_in_bytes - gradients, abs=1e-3 * found.bytes_per_device),
    }
    assert found.fits and found.flags == "--mesh data=2,model=4 --shard-optimizer"
    for shown in (str(found), re.sub(r"<.*?>", "", found._repr_html_())):
        for words in ("FITS", "an estimate", "for CPU devices", "Attention is the portable one"):
            assert words in " ".join(shown.split())


@pytest.mark.parametrize("compiler", COMPILERS)
def test_collectives_are_counted_by_layer_and_microbatch_with_their_axis(compiler):
    found = jaxmp.plan(
        CONFIG, gpus="8xH100", mesh={"data": 2, "model": -1}, microbatches=2, offload=True, compiler=compiler, **JOB
    )
    (blocks,) = (
        each
        for each in found.collectives
        if (each.kind, each.axis, each.shape) == ("all-reduce", "model", (2, 64, 256))
    )
    # Two each way in each of three layers, and one for the embedding, in each microbatch.
    assert (blocks.count, blocks.bytes, found.compiler) == (2 * 13, 26 * 2 * 64 * 256 * 4 * 2 * 3 // 4, compiler)
    assert sum(each.bytes for each in found.collectives if each.axis == "data") == pytest.approx(
        2 * WEIGHTS / 4, rel=0.15
    )
    assert found.memory["optimizer"] == 0 and found.host_bytes_per_device == pytest.approx(WEIGHTS / 2, rel=0.01)


@pytest.mark.parametrize(
    ("groups", "axis", "devices"),
    [
        ("{{0,4},{1,5},{2,6},{3,7}}", "data", 2),
        ("[2,4]<=[8]", "model", 4),
        ("[4,2]<=[2,4]T(1,0)", "data", 2),
        ("mesh['axis_0'=2,'axis_1'=4] {'axis_1'}", "model", 4),
        ("mesh['axis_0'=4,'axis_1'=2], device_ids=([2,4]T(1,0)) {'axis_1'}", "data", 2),
        ("{}", "data,model", 8),
    ],
)
def test_each_way_of_writing_groups(groups, axis, devices):
    text = (
        f"ENTRY %main (p: f32[4]) -> f32[4] {{\n  %a = bf16[8,2]{{1,0}} all-gather(%p), replica_groups={groups}, x\n}}"
    )
    (found,) = collectives_of(types.SimpleNamespace(as_text=lambda: text), mesh("2x4"))
    assert (found.axis, found.devices, found.bytes) == (axis, devices, 32 * (devices - 1) // devices)


def test_collectives_name_the_axes_of_any_mesh():
    three_axes = jax.sharding.AbstractMesh((2, 2, 2), ("data", "expert", "model"))
    text = """ENTRY %main (p: f32[4]) -> f32[8] {
  %start = (f32[2]{0}, f32[8]{0}) all-gather-start(%p), replica_groups={{0,2,4,6},{1,3,5,7}}
  ROOT %done = f32[8]{0} all-gather-done(%start)
}"""
    (found,) = collectives_of(types.SimpleNamespace(as_text=lambda: text), three_axes)
    assert (found.axis, found.shape, found.bytes) == ("data,expert", (8,), 24)
    assert found.crosses("expert") and not found.crosses("model")


@pytest.mark.slow
def test_a_search_finds_what_fits_or_says_what_would():
    def search(megabytes):
        return jaxmp.plan(CONFIG, gpus=f"4x{megabytes / 1024}GB", dtype="float32", compiler="cpu", **JOB)

    tight = search(22)
    assert tight.fits and all(each.bytes_per_device <= tight.usable_bytes for each in tight.choices)
    assert len(tight.choices) > 1 and tight.flags == tight.choices[0].flags and "only by its memory" in tight.notes[0]
    assert not jaxmp.plan(CONFIG, gpus=f"4x{22 / 1024}GB", mesh={"data": 4}, compiler="cpu", **JOB).fits

    hopeless = search(9)
    assert not hopeless.fits and hopeless.bytes_per_device > WEIGHTS and "NOTHING FITS" in str(hopeless)
    remedies = {each.change: each for each in hopeless.remedies}
    assert remedies["LoRA"].compiled and "--lora-rank 8" in remedies["LoRA"].flags
    assert [each.compiled for name, each in remedies.items() if name.endswith("GPUs")] == [False]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_generation_reports_its_cache(compiler):
    found = jaxmp.plan(
        CONFIG,
        gpus="2xA6000",
        batch_size=2,
        seq_length=64,
        max_new_tokens=32,
        num_beams=3,
        mesh={"model": 2},
        compiler=compiler,
    )
    assert found.memory["cache"] == 3 * 2 * 2 * (64 + 3 * 32) * 256 * 4 // 2 and "gradients" not in found.memory
    assert found.memory["weights"] == pytest.approx(WEIGHTS / 2, rel=0.01)
    assert sum(each.count for each in found.collectives if sorted(each.shape) == [2, 3, 256]) == 32 * 7


@pytest.mark.slow
def test_the_planned_memory_of_generation_is_that_of_the_programs_that_generate_runs(monkeypatch):
    model = tiny(CONFIG, "1x2")
    programs = decoder.programs_for(placement_of(model))
    peaks = []

    def decode(*arguments):
        peaks.append(bytes_of(programs.decode.lower(*arguments).compile()))
        return programs.decode(*arguments)

    def prefill(*arguments):
        unused = held(nnx.state(model.head))  # which is no argument of this program
        peaks.append(bytes_of(programs.prefill.lower(*arguments).compile()) + unused)
        return programs.prefill(*arguments)

    prefill.trace = programs.prefill.trace
    monkeypatch.setattr(decoder, "programs_for", lambda *_: programs._replace(decode=decode, prefill=prefill))
    jaxmp.generate(model, random_ids((2, 8)), max_new_tokens=2)
    job = {"batch_size": 2, "seq_length": 8, "max_new_tokens": 2}
    found = jaxmp.plan(CONFIG, gpus="2xA30", mesh={"model": 2}, compiler="cpu", **job)
    assert found.bytes_per_device == pytest.approx(max(peaks), rel=0.02)


def test_any_nnx_model():
    found = jaxmp.plan(linear, gpus="2xV100", **LINEAR_JOB)
    assert found.fits and found.options["dtype"] == "float16" and found.options["data"] == 2
    assert found.memory["weights"] in (65 * 64 * 4, 65 * 32 * 4)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("8xA100-80GB", ("A100-80GB", 80, 8)),
        ("4 x a100 40gb", ("A100-40GB", 40, 4)),
        ("A30", ("A30", 24, 1)),
        ("2xRTX A6000", ("A6000", 48, 2)),
        ("8xV100-16GB", ("V100-16GB", 16, 8)),
        ("64xH100-80GB", ("H100", 79, 64)),
        ("8xH200", ("H200", 140, 8)),
        ("2xRTX-4090", ("RTX4090", 24, 2)),
        ("4x48GB", ("48GB", 48, 4)),
        ("4xL40S-48GB", ("L40S-48GB", 48, 4)),
        ("4xL40S", ("L40S", 45, 4)),
        ("L4", ("L4", 22, 1)),
        ("8xB200", ("B200", 179, 8)),
        ("2xRTX 5090", ("RTX5090", 32, 2)),
    ],
)
def test_the_names_of_gpus(text, wanted):
    gpu, count = read_gpus(text)
    assert (gpu.name, gpu.memory // GIB, count) == wanted


def test_a_search_ranks_by_time_and_each_option_saves_what_it_should():
    """By arithmetic alone, so nothing is compiled."""
    work = CountedWorkload.language_modelling(CONFIG.build, 8, 64)
    ranked = candidates(work, read_gpus("A100")[0], 4, {"microbatches": 1})
    assert [each.seconds for each in ranked] == sorted(each.seconds for each in ranked)
    by_options = {each.options: each for each in ranked}
    plain = by_options[Options(2, 2)]
    for change in [{"remat": True}, {"sequence_parallel": True}, {"shard_optimizer": True}, {"fsdp": True}]:
        assert by_options[Options(2, 2, **change)].bytes < plain.bytes, change
    assert by_options[Options(2, 2, remat=True)].seconds > plain.seconds
    assert not any(each.fsdp and each.shard_optimizer for each in by_options)


def test_bytes_are_divided_between_the_kinds_of_link():
    sent = Communication({Route("model"): 1000, Route("stage"): 100, Route("data", all_to_all=True): 30}, 3)
    sizes = {"stage": 2, "data": 4, "model": 2}
    h100 = read_gpus("H100")[0]
    assert sent.between_nodes(h100, sizes) == 100
    small_nodes = Hardware(gpus_per_node=4, network_gbps=32).applied_to(h100)  # 1 GB/s a GPU
    assert sent.between_nodes(small_nodes, sizes) == 100 + 30 * 2 / 3
    assert sent.seconds(small_nodes, sizes) == pytest.approx(1000 / 450e9 + 120 / 1e9)
    with pytest.raises(JaxmpError, match="network_gbps must be above 0"):
        jaxmp.plan(CONFIG, gpus="8xH100", network_gbps=0)


@pytest.mark.slow
def test_the_search_follows_the_links_the_length_and_the_count():
    def best(name, gpus, rows, length, **hardware):
        gpu, count = read_gpus(gpus)
        work = CountedWorkload.language_modelling(jaxmp.models.preset(name).build, rows, length)
        ranked = candidates(work, Hardware(**hardware).applied_to(gpu), count, {"dtype": "bfloat16"})
        assert max(each.options.model for each in ranked) <= 8
        return [each.options for each in ranked if each.bytes < 0.9 * gpu.memory]

    assert best("llama-3.3-70b", "32xH100", 64, 4096, network_gbps=100)[0].stage >= 4
    assert best("llama-3.3-70b", "32xH100", 64, 4096, network_gbps=3200)[0].stage == 1
    assert best("llama-3.1-8b", "64xH100", 1, 131072)[0].context >= 8
    assert {each.devices for each in best("llama-3.1-8b", "6xA6000", 8, 2048)} == {4, 6}


def test_the_command_plans_from_a_config_file_without_weights(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 512, **sizes}))
    arguments = ["plan", "--model", tmp_path / "config.json", "--seq-length", 16, "--compiler", "cpu", "--json"]
    found = json.loads(
        run(main, *arguments, "--gpus", "32xH100", "--mesh", "data=8,model=4", "--fsdp", "--trainable", "mlp").stdout
    )
    # Matrices are sharded over all 32 devices, and norms over `data` only. Only the MLPs are trained.
    mlps = 4 * 2 * 3 * 64 * 128 // 32
    others = 4 * (2 * 512 * 64 + 2 * 4 * 64 * 64) // 32 + 4 * 5 * 64 // 8
    assert found["memory"]["weights"] == pytest.approx(mlps + others, abs=64)  # and the random streams
    assert found["memory"]["optimizer"] == pytest.approx(2 * mlps, abs=16)  # and the counters
    assert found["memory"]["gradients"] == mlps and found["memory"]["activations"] > 0
    assert found["fits"] is True and found["bytes_per_device"] == sum(found["memory"].values())
    assert found["usable_bytes"] == pytest.approx(0.92 * 79.1 * GIB, rel=1e-3)
    assert found["flags"] == "--mesh data=8,model=4 --dtype bfloat16 --fsdp --trainable mlp"
    assert found["command"].endswith(f"config.json --data DATA --out OUT --batch-size 8 {found['flags']}")
    assert found["bubble"] == 0 and found["bytes_between_nodes"] > 0 and found["bytes_within_nodes"] > 0
    for more, message in [
        (["--gpus", "8xB9000"], "Give any other by its memory"),
        (["--gpus", "4xA30", "--mesh", "model=8"], "needs 8 devices"),
        (["--gpus", "A30", "--model", "glm-11b"], "Did you mean 'glm-10b'"),
        (["--gpus", "A30", "--model", "gpt2", "--seq-length", 2000], "1024 positions"),
        (["--gpus", "A30", "--max-new-tokens", 4, "--offload"], "not of generation"),
    ]:
        assert message in run(main, *arguments, *more, code=1).output


@pytest.mark.slow
def test_training_can_ask_for_its_mesh_and_points_to_the_plan_when_memory_runs_out(tmp_path, monkeypatch):
    data = write_lines(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    job = [
        *("train", "--task", "lm", "--model", checkpoint("llama2-meta-mp2"), "--data", data, "--seq-length", 16),
        *("--steps", 1),
    ]
    result = run(main, *job, "--out", tmp_path / "run", "--mesh", "auto", "--remat")
    flags = result.stderr.partition("Chose ")[2].splitlines()[0]
    assert "--remat true" in flags and f'mesh = "{flags.split()[1]}"' in (tmp_path / "run" / "options.toml").read_text()
    assert len(logged(tmp_path / "run")) == 1

    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    monkeypatch.setattr("jaxmp.training.step.TrainStep._take", exhausted)
    assert "`jaxmp plan`" in run(main, *job, "--out", tmp_path / "other", "--mesh", "model=1", code=1).output
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"jaxmp\.plan"):
        jaxmp.train_step(jaxmp.load(checkpoint("llama2-meta-mp2")), jaxmp.AdamW().build(1))(
            {"input_ids": [[1]], "labels": [[1]]}
        )
    with pytest.raises(JaxmpError, match="Unknown option of plan 'fdsp'"):
        jaxmp.plan(CONFIG, fdsp=True)
    if jax.default_backend() == "cpu":
        with pytest.raises(JaxmpError, match="no GPU to compile for"):
            jaxmp.plan(CONFIG, compiler="gpu")
