"""Unrolled layers train as scanned ones do, and are chosen only where they fit."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest

import jaxmp
from jaxmp import JaxmpError
from jaxmp.analysis.collectives import collectives_of
from jaxmp.analysis.compiling import compile_job
from jaxmp.analysis.options import Options
from jaxmp.analysis.target import has_gpu_compiler, read_target
from jaxmp.analysis.workload import Workload
from jaxmp.training import runner
from tests.helpers import (
    TINY_GLM,
    TINY_LLAMA,
    TINY_T5,
    arrays,
    assert_close,
    compilations,
    mesh,
    random_ids,
    tiny,
    with_random_adapters,
)
from tests.marks import slow

needs_the_compiler = pytest.mark.skipif(not has_gpu_compiler(), reason="the GPU compiler is not installed")
IDS = random_ids((4, 12))
BATCH = {"input_ids": IDS, "labels": IDS}


def trained(config, shape, *, lora=False, layout=None, **options):
    model = jaxmp.init(config.build, mesh=mesh(shape), **layout) if layout else tiny(config, shape)
    if lora:
        with_random_adapters(jaxmp.add_lora(model, 2, dropout=0.1))
    step = jaxmp.train_step(model, optax.sgd(0.1), **options)
    return step, [float(step(BATCH)["loss"]) for _ in range(2)]


@pytest.mark.parametrize(
    ("config", "shape", "options"),
    [
        (TINY_GLM, "1x8", {}),
        slow(TINY_T5, "2x2", {"layout": {"fsdp": True, "remat": True}}),
        slow(TINY_GLM, "2x1", {"microbatches": 2, "shard_optimizer": True, "layout": {"remat": "mlp"}}),
        slow(TINY_LLAMA, "1x2", {"lora": True, "layout": {"sequence_parallel": True}}),
    ],
    ids=["glm", "t5 fsdp remat", "glm microbatches", "llama lora"],
)
def test_unrolled_on_a_mesh_is_scanned_on_one_device(config, shape, options):
    scanned, wanted = trained(config, "1x1", lora="lora" in options, runner="scanned")
    unrolled, losses = trained(config, shape, runner="unrolled", **options)
    assert_close(losses, wanted, 1e-5)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), arrays(unrolled.model), arrays(scanned.model))


@pytest.mark.parametrize("targets", ["all", slow(["query", "value", "up"])], ids=str)
def test_unrolled_adapters_on_one_input_share_a_matmul_and_train_as_scanned_ones_do(targets):
    def train(runner):
        model = with_random_adapters(jaxmp.add_lora(tiny(TINY_LLAMA, "1x1"), 7, targets=targets))
        step = jaxmp.train_step(model, optax.sgd(0.1), runner=runner)
        step(BATCH)
        return arrays(model), re.findall(r"dot_general.*-> tensor<48x(14|21)xf32>", step.lower(BATCH).as_text())

    (actual, joined_ranks), (expected, _) = train("unrolled"), train("scanned")
    assert set(joined_ranks) == ({"14", "21"} if targets == "all" else {"14"})
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), actual, expected)


def loops_over_layers(step):
    return len(re.findall(r"stablehlo\.constant dense<7> : tensor<i32>\n.*compare\s+LT", step.lower(BATCH).as_text()))


@pytest.mark.slow
def test_only_the_scanned_step_loops_over_the_layers_and_a_cpu_takes_it():
    model = tiny(TINY_LLAMA.replace(num_layers=7))
    found = {name: loops_over_layers(jaxmp.train_step(model, optax.sgd(1), runner=name)) for name in runner.RUNNERS}
    assert found == {"scanned": 2, "unrolled": 0, "auto": 2 if jax.default_backend() == "cpu" else 0}


@pytest.mark.parametrize(("room", "loops", "programs"), [(10**9, 0, 1), (10**5, 2, 1)], ids=["roomy", "tight"])
def test_a_step_chooses_by_the_free_memory_and_compiles_no_program_twice(room, loops, programs, monkeypatch):
    monkeypatch.setattr(runner, "may_unroll", lambda _: True)
    monkeypatch.setattr(runner, "room_for", lambda *_: room)
    step = jaxmp.train_step(tiny(TINY_LLAMA.replace(num_layers=7)), optax.sgd(1))
    with compilations() as compiled:
        for _ in range(3):
            step(BATCH)
    assert (len(compiled), loops_over_layers(step)) == (programs, loops)


@pytest.mark.slow
def test_a_step_whose_estimate_was_too_low_falls_back_to_scanned(monkeypatch):
    monkeypatch.setattr(runner, "may_unroll", lambda _: True)
    monkeypatch.setattr(runner, "room_for", lambda *_: 10**5)
    monkeypatch.setattr(runner, "estimate_unrolled_bytes", lambda *_: 0)
    step = jaxmp.train_step(tiny(TINY_LLAMA.replace(num_layers=7)), optax.sgd(1))
    with compilations() as compiled:
        step(BATCH)
    assert (len(compiled), loops_over_layers(step)) == (2, 2)


def test_an_unknown_runner_is_refused():
    with pytest.raises(JaxmpError, match=r"Unknown runner 'unroled'.*unrolled"):
        jaxmp.train_step(tiny(TINY_LLAMA), optax.sgd(1), runner="unroled")


SMALL = jaxmp.models.LlamaConfig(num_layers=4, hidden_size=1024, num_heads=8, mlp_size=4096, vocab_size=512)


def for_h100s(options, config=SMALL, rows=8, memory=None):
    ids = np.zeros((rows, 128), np.int32)
    target = read_target(f"{options.data * options.model}xH100", "gpu")
    if memory is not None:
        target = dataclasses.replace(target, gpu=dataclasses.replace(target.gpu, memory=memory))
    work = Workload(config.build, {"input_ids": ids, "labels": ids})
    return compile_job(work, target, dataclasses.replace(options, dtype="bfloat16"))


@needs_the_compiler
@pytest.mark.slow
def test_a_job_that_only_just_fits_or_is_very_deep_stays_scanned():
    _, scanned = for_h100s(Options(runner="scanned"))
    assert for_h100s(Options())[0] == "unrolled"
    assert for_h100s(Options(), memory=int(1.1 * runner.bytes_of(scanned)))[0] == "scanned"
    assert for_h100s(Options(), SMALL.replace(num_layers=80))[0] == "scanned"


@needs_the_compiler
@pytest.mark.slow
def test_plan_says_which_runner_it_planned():
    job = {"gpus": "1xH100", "mesh": {"data": 1}, "dtype": "bfloat16", "batch_size": 1, "seq_length": 64}
    config = SMALL.replace(num_layers=2)
    auto, scanned = jaxmp.plan(config, **job), jaxmp.plan(config, runner="scanned", **job)
    assert (auto.runner, scanned.runner) == ("unrolled", "scanned")
    assert "--runner" not in auto.flags and scanned.flags.endswith("--runner scanned")


@needs_the_compiler
@pytest.mark.parametrize("name", ["scanned", "unrolled"])
@pytest.mark.slow
def test_microbatches_hold_no_second_copy_of_the_gradients(name):
    config = SMALL.replace(num_layers=12)
    gradients = 4 * config.num_layers * (4 * 1024 * 1024 + 3 * 1024 * 4096)
    _, step = for_h100s(Options(microbatches=2, runner=name), config, rows=2)
    # Unrolled, the 16-bit weights are kept beside them.
    assert gradients < step.memory_analysis().temp_size_in_bytes < (1.7 if name == "unrolled" else 1.25) * gradients


@needs_the_compiler
@pytest.mark.parametrize("name", ["scanned", "unrolled"])
@pytest.mark.slow
def test_shard_optimizer_reduce_scatters_the_gradients(name):
    _, step = for_h100s(Options(data=8, shard_optimizer=True, runner=name))
    found = collectives_of(step, jaxmp.make_mesh(8, devices=read_target("8xH100", "gpu").devices()))
    sent = {kind: sum(each.bytes for each in found if each.kind == kind) for kind in ("all-reduce", "reduce-scatter")}
    weights = SMALL.num_layers * (4 * 1024 * 1024 + 3 * 1024 * 4096)
    assert sent["reduce-scatter"] == pytest.approx(weights * 2 * 7 / 8, rel=0.1)
    assert sent["all-reduce"] < 0.05 * sent["reduce-scatter"]
