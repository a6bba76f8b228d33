"""The default step for full-size models wastes no memory traffic, in the program that XLA compiles for H100s."""

import zlib

import pytest

import jaxmp
from jaxmp.analysis import hlo
from jaxmp.analysis.attention import describe_compiled_attention
from jaxmp.analysis.options import Options
from jaxmp.analysis.target import has_gpu_compiler, read_target
from jaxmp.analysis.traffic import measure_traffic, moved_bytes
from jaxmp.analysis.workload import Workload

needs_the_compiler = pytest.mark.skipif(not has_gpu_compiler(), reason="the GPU compiler is not installed")


def measure(preset, rows, length, **options):
    chosen = Options(dtype="bfloat16", **options)
    work = Workload.language_modelling(jaxmp.models.preset(preset).build, rows, length)
    return measure_traffic(work, read_target(f"{chosen.data * chosen.model}xH100", "gpu"), chosen)


@pytest.mark.slow
@needs_the_compiler
@pytest.mark.parametrize(
    ("preset", "rows", "length", "options", "most"),
    [
        ("llama-3.2-1b", 4, 1024, {}, 60e9),
        ("llama-2-7b", 16, 4096, {"data": 8, "fsdp": True}, 145e9),
        ("glm-10b-chinese", 8, 640, {"model": 8}, 110e9),
    ],
    ids=["1b", "7b", "glm"],
)
def test_the_step_fits_and_moves_few_bytes_outside_its_products(preset, rows, length, options, most):
    found = measure(preset, rows, length, **options)
    assert found.runner == "unrolled" and found.fits
    # AdamW alone reads and writes the weights and both moments, which is twice the 12 bytes a weight that are held.
    assert found.held / 2 < found.moved <= most


@pytest.mark.slow
@needs_the_compiler
def test_remat_under_fsdp_gathers_weights_in_16_bits():
    twice_gathered_once_scattered = 3 * 6.5e9 * 2 * 7 / 8
    found = measure("llama-2-7b", 16, 4096, data=8, fsdp=True, remat=True)
    assert twice_gathered_once_scattered < found.sent <= 39e9


PROGRAM = """
%update (a: f32[8,100], b: f32[1,100], i: s32[]) -> f32[8,100] {
  %a = f32[8,100]{1,0} parameter(0)
  %b = f32[1,100]{1,0} parameter(1)
  %i = s32[] parameter(2)
  ROOT %put = f32[8,100]{1,0} dynamic-update-slice(%a, %b, %i, %i)
}

%body (state: (f32[8,100], s32[])) -> (f32[8,100], s32[]) {
  %state = (f32[8,100]{1,0}, s32[]) parameter(0)
  %stack = f32[8,100]{1,0} get-tuple-element(%state), index=0
  %index = s32[] get-tuple-element(%state), index=1
  %row = f32[1,100]{1,0} dynamic-slice(%stack, %index, %index), dynamic_slice_sizes={1,100}
  %new = f32[8,100]{1,0} fusion(%stack, %row, %index), kind=kLoop, calls=%update
  ROOT %next = (f32[8,100]{1,0}, s32[]) tuple(%new, %index)
}

ENTRY %main (start: (f32[8,100], s32[]), x: bf16[10,10]) -> f32[10,10] {
  %start = (f32[8,100]{1,0}, s32[]) parameter(0)
  %x = bf16[10,10]{1,0} parameter(1)
  %known = (f32[8,100]{1,0}, s32[]) while(%start), body=%body, backend_config={"known_trip_count":{"n":"8"}}
  %unknown = (f32[8,100]{1,0}, s32[]) while(%known), body=%body
  %product = bf16[10,10]{1,0} custom-call(%x, %x), custom_call_target="__cublas$gemm"
  %sum = bf16[10,10]{1,0} all-reduce(%product), to_apply=%add
  ROOT %wide = f32[10,10]{1,0} convert(%sum)
}
"""


def test_the_counter_on_a_program_small_enough_to_add_up():
    a_trip = 2 * (400 + 4 + 400)  # the slice and the update each read a row and an index, and write a row
    assert moved_bytes(PROGRAM, unknown_trips=3) == (8 + 3) * a_trip + 200 + 400


def test_an_asynchronous_fusion_counts_as_the_synchronous_one():
    text = PROGRAM.replace(
        "%new = f32[8,100]{1,0} fusion(%stack, %row, %index), kind=kLoop, calls=%update",
        "%begun = ((f32[8,100], f32[1,100], s32[]), f32[8,100]) fusion-start(%stack, %row, %index), calls=%update\n"
        "  %new = f32[8,100]{1,0} fusion-done(%begun)",
    )
    assert text != PROGRAM and moved_bytes(text, unknown_trips=3) == moved_bytes(PROGRAM, unknown_trips=3)


def make_sliced_program(call):
    """A program with one `dynamic_slice_fusion`, whose `call` reads one of 8 stacked matrices."""
    return f"""
%sliced (stack: bf16[8,10,10], x: bf16[10,10]) -> bf16[10,10] {{
  %stack = bf16[8,10,10]{{2,1,0}} parameter(0)
  %x = bf16[10,10]{{1,0}} parameter(1)
  %slice = bf16[1,10,10]{{2,1,0}} slice(%stack), slice={{[0:1], [0:10], [0:10]}}
  %weight = bf16[10,10]{{1,0}} bitcast(%slice)
  ROOT %call = bf16[10,10]{{1,0}} custom-call(%x, %weight), {call}
}}

ENTRY %main (stack: bf16[8,10,10], x: bf16[10,10]) -> bf16[10,10] {{
  %stack = bf16[8,10,10]{{2,1,0}} parameter(0)
  %x = bf16[10,10]{{1,0}} parameter(1)
  ROOT %fusion = bf16[10,10]{{1,0}} fusion(%stack, %x), kind=kCustom, calls=%sliced
}}
"""


def make_triton_attributes(name, config=""):
    serialized = zlib.compress(b"PTX\x22" + bytes([len(name)]) + name.encode())
    opaque = "".join(f"\\{byte:02X}" for byte in serialized)
    return f'custom_call_target="triton_kernel_call_ffi", backend_config={{{config}opaque = "{opaque}"}}'


@pytest.mark.parametrize(
    ("call", "expected_bytes", "expected_flops"),
    [
        ('custom_call_target="__cublas$lt$matmul", backend_config={"lhs_contracting_dimensions":["1"]}', 0, 2000),
        (make_triton_attributes("grouped_matmul_kernel", r'cost_estimate_json = "{\22flops\22: 1500}", '), 0, 1500),
        (make_triton_attributes("attention_forward_kernel"), 0, 0),
        (make_triton_attributes("norm_forward_kernel"), 3 * 200, 0),
    ],
    ids=["cublas", "grouped_matmul", "attention", "norm"],
)
def test_a_custom_call_inside_a_fusion_counts_by_its_kind(call, expected_bytes, expected_flops):
    text = make_sliced_program(call)
    executed = hlo.executed(hlo.parse(text), unknown_trips=1)
    assert moved_bytes(text, unknown_trips=1) == expected_bytes
    assert sum(hlo.product_flops(each, computation) for each, computation, _ in executed) == expected_flops


def test_the_cudnn_stand_in_is_not_traffic_and_is_reported():
    text = PROGRAM.replace("convert(%sum)", 'convert(%sum), metadata={op_name="jit(step)/cudnn_stand_in/convert"}')
    assert moved_bytes(PROGRAM, unknown_trips=1) - moved_bytes(text, unknown_trips=1) == 200 + 400
    assert "stand in" in describe_compiled_attention(text) and not describe_compiled_attention(PROGRAM)


def test_triton_attention_is_reported_without_a_stand_in():
    note = describe_compiled_attention(make_sliced_program(make_triton_attributes("attention_forward_kernel")))
    assert "Triton" in note and "stand in" not in note
