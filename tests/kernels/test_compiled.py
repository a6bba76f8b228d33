"""The Triton kernels, compiled and assembled for described GPUs; and what the tuned steps leave in their programs."""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmp
from jaxmp.analysis.compiling import compile_step
from jaxmp.analysis.options import Options
from jaxmp.analysis.target import has_gpu_compiler, read_target
from jaxmp.analysis.workload import Workload
from jaxmp.internals import import_jax_triton
from jaxmp.kernels import disk_cache, triton_launch
from jaxmp.kernels.attention.api import try_fused_attention
from jaxmp.kernels.attention.call import AttentionCall
from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.attention.mask_and_bias import MaskAndBias, RelativeBias
from jaxmp.kernels.dropout import DropoutMask
from jaxmp.kernels.grouped_matmul.api import decoding_matmul, grouped_matmul
from jaxmp.kernels.grouped_matmul.groups import Groups, InStack
from jaxmp.kernels.norm.api import try_fused_norm
from jaxmp.sharding.placement import Placement

pytestmark = [
    pytest.mark.skipif(not has_gpu_compiler() or not triton_launch.get_triton_versions(), reason='needs ".[plan]"'),
    pytest.mark.filterwarnings("error::jaxmp.JaxmpWarning"),
    pytest.mark.slow,
]
SHARED_MEMORY_KIB = {"A100": 163, "H100": 227, "B200": 227, "RTX4090": 99}  # of a block


def run_every_kernel(placement, x, weight):
    """A scalar that depends on each kernel's result."""
    x, normalized = try_fused_norm(placement, x, weight[0, 0].astype(jnp.float32), jnp.zeros(512), 1e-5)
    heads = normalized.reshape(2, -1, 4, 128)
    mask = Mask(causal=True, segments=(x[..., 0] > 0).astype(jnp.int32))
    call = AttentionCall(
        queries=heads,
        keys=heads[:, :, :2],
        values=heads[:, :, 2:],
        terms=MaskAndBias(mask=mask, bias=RelativeBias(weight[0, :4, :257]), slots=x.shape[1], adapter_slots=0),
        dropout=DropoutMask(*jnp.ones((2, 2), jnp.uint32), 0.1),
        head_indices=jnp.arange(4),
        scale=0.1,
        training=True,
    )
    attended = try_fused_attention(placement, call, rounds_bias=False)

    def run_experts(rows, weight):
        groups = Groups(jnp.array([100, 33]), 64.0, placement)
        y = grouped_matmul(rows, weight, groups)
        rows, weight = jax.lax.stop_gradient((rows, weight[None]))
        for codes, scale_count in ((weight.astype(jnp.int8), 1), (weight[..., :256].astype(jnp.uint8), 8)):
            scales = weight[..., :scale_count].astype(jnp.float32)
            y += decoding_matmul(rows, InStack(codes, 0), InStack(scales, 0), groups)
        return y

    rows = (x + attended.reshape(x.shape)).reshape(-1, 512)
    return placement.shard_map(run_experts, (jax.P("data"), jax.P()), jax.P("data"))(rows, weight).sum(dtype="float32")


@pytest.mark.parametrize("gpu", SHARED_MEMORY_KIB)
def test_every_kernel_compiles_under_a_mesh_and_fits_in_shared_memory(gpu, monkeypatch):
    library = import_jax_triton().triton_lib
    compile_kernel = library.compile_ttir_inplace
    kernels = []
    monkeypatch.setattr(library, "compile_ttir_inplace", lambda *a: kernels.append(compile_kernel(*a)) or kernels[-1])
    monkeypatch.setattr(disk_cache, "get_cache_directory", lambda: None)
    placement = Placement(jaxmp.make_mesh(2, 2, devices=read_target(f"4x{gpu}", "gpu").devices()))
    abstract = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16, sharding=placement.storage((), ()))
    program = jax.jit(jax.value_and_grad(functools.partial(run_every_kernel, placement), (0, 1)))
    # Without `Target.compiler_options`, so that the real assembler runs.
    text = (
        program.lower(abstract((2, 150, 512)), abstract((2, 512, 512))).compile({"xla_gpu_autotune_level": 0}).as_text()
    )
    assert text.count('custom_call_target="triton_kernel_call') == len(kernels) == 10
    assert "bf16[1,150,2,128]" in text  # a device's sequence and heads
    assert max(kernel.shared_mem_bytes for kernel in kernels) <= SHARED_MEMORY_KIB[gpu] * 1024


def test_a_warm_cache_compiles_no_kernel(tmp_path, monkeypatch):
    def lower_norm():
        triton_launch._export_kernel.cache_clear()
        placement = Placement(jaxmp.make_mesh(devices=read_target("1xH100", "gpu").devices()))
        x = jax.ShapeDtypeStruct((1, 5, 24), jnp.bfloat16, sharding=placement.storage((), ()))
        return jax.jit(lambda x: try_fused_norm(placement, x, jnp.ones(24), None, 1e-5)).lower(x).as_text()

    monkeypatch.setattr(disk_cache, "get_cache_directory", lambda: tmp_path)
    expected = lower_norm()
    monkeypatch.delattr(import_jax_triton(), "triton_call")
    assert "triton_kernel_call" in expected and lower_norm() == expected


def compile_unrolled(preset, batch, lora_rank=None, **changes):
    """The text of a step on one H100."""
    config = jaxmp.models.preset(preset, num_layers=2, **changes)
    work = Workload(config.build, batch, optimizer=optax.adamw(1e-5), lora={"targets": "all"} if lora_rank else {})
    options = Options(dtype="bfloat16", runner="unrolled", lora_rank=lora_rank)
    return compile_step(work, read_target("1xH100", "gpu"), options).as_text()


def make_batch(*shape):
    return dict.fromkeys(("input_ids", "labels"), np.ones(shape, np.int32))


def list_entry_operations(text):
    """(name, result shapes, operation, the rest of the line) for each instruction that is launched."""
    entry = re.sub(r"/\*.*?\*/", "", text[text.index("\nENTRY") :])
    found = re.findall(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)", entry, re.M)
    return [each for each in found if each[2] not in ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")]


def count_elements(shapes):
    return [math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", shapes)]


def test_a_mixture_of_experts_has_no_loop_and_few_launches():
    text = compile_unrolled("qwen3-30b-a3b", make_batch(4, 2048), vocab_size=32000, eos_token_id=(2,))
    operations = list_entry_operations(text)
    assert [rest for _, _, kind, rest in operations if kind == "while" and "_sweep" not in rest] == []  # the loss's
    assert len(operations) < 600
    # Besides the grouped matmuls, only the update writes an array as large as a layer's experts.
    writers = collections.Counter(
        shapes.count("f32[")
        for _, shapes, kind, _ in operations
        if kind != "custom-call" and max(count_elements(shapes), default=0) >= 128 * 768 * 2048
    )
    assert writers == {3: 3}


def test_lora_neither_copies_nor_casts_a_frozen_weight():
    text = compile_unrolled("llama-3.1-8b", make_batch(1, 72), lora_rank=16)
    smallest_weight = 1024 * 4096
    large_results = [
        shapes
        for _, shapes, kind, _ in list_entry_operations(text)
        if kind != "while"
        and any(size % smallest_weight == 0 for size in count_elements(re.sub(r"s8\[\d+\]", "", shapes)))
    ]
    assert large_results == []


@pytest.mark.parametrize(
    ("preset", "batch"),
    [
        ("glm-large", make_batch(2, 328) | {"prefix_length": np.array([200, 300])}),
        ("flan-t5-base", make_batch(2, 328) | {"labels": np.ones((2, 136), np.int32)}),
    ],
    ids=["glm", "t5"],
)
def test_attention_with_dropout_has_no_array_of_scores(preset, batch):
    config = jaxmp.models.preset(preset, num_layers=1)
    target = read_target("1xH100", "gpu")

    def find_scores(attention):
        options = Options(dtype="bfloat16", attention=attention)
        text = Workload(config.build, batch, optimizer=optax.sgd(1)).lower(options, target.mesh(options)).as_text()
        return re.findall(r"(?:328x328|136x328|136x136)x\w+>", text)

    assert find_scores("portable") and not find_scores("auto")
