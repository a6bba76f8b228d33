"""The work is really split: what the compiled programs hold, compute and send."""

import functools
import math
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp.analysis.compiling import compile_step
from jaxmp.analysis.options import Options
from jaxmp.analysis.target import read_target
from jaxmp.analysis.workload import Workload
from jaxmp.decoding import decoder
from jaxmp.models import GLMConfig, LlamaConfig
from jaxmp.nn.setup import placement_of
from tests.helpers import random_ids, tiny
from tests.marks import first_is_quick

BATCH, LENGTH = 4, 40
_SIZES = {"num_layers": 3, "hidden_size": 192}
CONFIGS = {
    "glm": GLMConfig(**_SIZES, num_heads=8, vocab_size=1000, max_positions=LENGTH + 1),
    "llama": LlamaConfig(**_SIZES, num_heads=8, num_kv_heads=2, mlp_size=512, vocab_size=1000),
    "uneven": LlamaConfig(**_SIZES, num_heads=12, num_kv_heads=3, mlp_size=530, vocab_size=1001),
}
COLLECTIVE = re.compile(r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(")


def shapes_in(text):
    return [tuple(map(int, dims.split(","))) for dims in re.findall(r"\w\[([\d,]+)\]", text)]


def collectives(compiled):
    """(kind, shape, source) for each array that a collective gives."""
    found = [(match, line) for line in compiled.as_text().splitlines() if (match := COLLECTIVE.search(line))]
    return [(match[2], shape, line) for match, line in found for shape in shapes_in(match[1])]


@functools.cache
def step_program(name, shape, **options):
    ids = random_ids((BATCH, LENGTH))
    model = tiny(CONFIGS[name], shape, fsdp=options.pop("fsdp", False))
    step = jaxmp.train_step(model, optax.adamw(1e-3), **options)
    return step.lower({"input_ids": ids, "labels": ids}).compile()


def held(program):
    return program.memory_analysis().argument_size_in_bytes


def flops(program):
    return program.cost_analysis()["flops"]


@pytest.mark.parametrize(
    ("name", "shape", "most_bytes", "most_flops"),
    first_is_quick(
        ("uneven", "1x8", 0.13, 0.2),
        ("glm", "1x4", 0.27, 0.28),
        ("llama", "1x4", 0.26, 0.29),
        ("llama", "2x4", 0.26, 0.16),
    ),
)
def test_weights_and_work_per_device_fall_with_the_mesh(name, shape, most_bytes, most_flops):
    single, split = step_program(name, "1x1"), step_program(name, shape)
    assert held(split) / held(single) < most_bytes
    assert flops(split) / flops(single) < most_flops


def test_uneven_heads_are_split_in_attention_itself():
    shapes = shapes_in(step_program("uneven", "1x8").as_text())
    scores = {shape[-3] for shape in shapes if len(shape) >= 4 and shape[-2:] == (LENGTH, LENGTH)}
    assert max(scores) == 2


@pytest.mark.parametrize("name", ["glm", "llama"])
def test_a_layer_costs_two_all_reduces_each_way(name):
    """The layers' loop appears once in the program. Key/value heads fewer than the devices add no activation."""
    in_layers = [(kind, shape, line) for kind, shape, line in collectives(step_program(name, "1x4")) if LENGTH in shape]
    in_layers = [
        (kind, shape, line) for kind, shape, line in in_layers if "while/body" in line and "_sweep" not in line
    ]
    assert {(kind, shape) for kind, shape, _ in in_layers} == {("all-reduce", (BATCH, LENGTH, 192))}
    assert sorted("transpose(" in line for _, _, line in in_layers) == [False, False, True, True]


@pytest.mark.parametrize(
    ("name", "shape", "columns"), [("llama", "1x1", 1000), ("llama", "2x4", 250), ("uneven", "1x8", 126)]
)
def test_no_device_holds_all_the_logits(name, shape, columns):
    vocab, tokens = CONFIGS[name].vocab_size, BATCH * LENGTH // int(shape[0])
    shapes = {s for s in shapes_in(step_program(name, shape).as_text()) if {vocab, columns} & set(s)}
    logits = [s for s in shapes if {tokens, tokens // 2, LENGTH} & set(s)]
    assert max(map(math.prod, logits)) == tokens // 2 * columns


@pytest.mark.parametrize(
    ("options", "fraction"), [({}, 1), ({"shard_optimizer": True}, 2 / 3), ({"fsdp": True}, 1 / 2)]
)
def test_state_is_donated_and_split_over_data_on_request(options, fraction):
    program = step_program("llama", "2x4", **options)
    assert held(program) / held(step_program("llama", "2x4")) == pytest.approx(fraction, abs=0.01)
    assert program.memory_analysis().alias_size_in_bytes > 0.99 * held(program)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shape"), [("llama-7b", (8, 1)), ("glm-10b", (8, 1)), ("glm-10b", (2, 4))])
def test_with_fsdp_a_device_holds_an_eighth_of_a_full_size_model_and_its_optimiser(name, shape):
    config = jaxmp.models.preset(name)
    weights = sum(
        x.size for x in jax.tree.leaves(nnx.state(nnx.eval_shape(lambda: config.build(nnx.Rngs(0))), nnx.Param))
    )
    assert weights == pytest.approx({"llama-7b": 6.738e9, "glm-10b": 9.88e9}[name], rel=1e-3)
    work = Workload.language_modelling(config.build, 8, 1024)
    program = compile_step(work, read_target("8xH100", "cpu"), Options(*shape, "bfloat16", fsdp=True, remat=True))
    assert held(program) == pytest.approx(3 * 4 * weights / 8, rel=0.02)


def test_the_layers_are_scanned():
    def size(layers):
        model = nnx.eval_shape(lambda: CONFIGS["llama"].replace(num_layers=layers).build(nnx.Rngs(0)))
        graphdef, state = nnx.split(model)
        forward = jax.jit(lambda state, ids: nnx.merge(graphdef, state)(ids).logits)
        return len(forward.lower(state, np.ones((1, 4), np.int32)).as_text().splitlines())

    assert size(2) == size(40)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "do_sample": True},
        {"do_sample": True, "top_k": 0, "top_p": 0.9, "num_return_sequences": 3},
    ],
    ids=["beams", "nucleus"],
)
@pytest.mark.parametrize(("name", "heads"), [("llama", 1), ("uneven", 3)])
def test_decoding_keeps_the_cache_and_the_vocabulary_split(name, heads, options, monkeypatch):
    programs, model = [], tiny(CONFIGS[name], "2x4")
    jitted = decoder.programs_for(placement_of(model))

    def decode(graphdef, static, size, *arguments):
        if not programs:
            programs.append(jitted.decode.lower(graphdef, static, size, *arguments).compile())
        return programs[0](*arguments)

    monkeypatch.setattr(decoder, "programs_for", lambda *_: jitted._replace(decode=decode))
    jaxmp.generate(model, random_ids((2, 5)), max_new_tokens=3, **options)
    text, slots, head_dim = programs[0].as_text(), 32 + 3 * 32, CONFIGS[name].head_size
    caches = {shape for shape in shapes_in(text) if shape[-2:] == (slots, head_dim)}
    assert max(caches, key=math.prod) == (3, 1, heads, slots, head_dim)
    assert "callback" not in text and "outfeed" not in text
    in_loop = [shape for _, shape, line in collectives(programs[0]) if "next_token" in line]
    # Nothing larger than the lanes' hidden states, or the candidates of each shard: no weight, cache or logit row.
    # An MLP whose width does not divide is stored by its other dimension, so its hidden state is added up too.
    width = 532 if name == "uneven" else 192
    assert in_loop and max(map(math.prod, in_loop)) <= 3 * max(width, 4 * 50)
    # Nor does the cache move when the loop pauses, even if its heads do not divide.
    assert not [line for _, shape, line in collectives(programs[0]) if len(shape) >= 4 and slots in shape]
