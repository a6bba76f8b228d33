"""`plan` against the truth: its memory and step time beside measurements, and the time that full-size plans take."""

import argparse
import ctypes
import gc
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness import describe_machine, peak_memory, print_table, run_worker
from benchmarks.jobs import Job


@dataclass(frozen=True)
class SmallJob:
    """A preset, cut down by `sizes` so that its step can run here."""

    preset: str
    sizes: dict[str, int]
    data: int = 1
    model: int = 1
    model_options: dict[str, bool] = field(default_factory=dict)  # of `init`
    step_options: dict[str, bool | int] = field(default_factory=dict)  # of `train_step`


@dataclass(frozen=True)
class MeasuredStep:
    """A training step that took `seconds` on one H100, in bfloat16."""

    title: str
    job: Job
    seconds: float
    attention: str = "auto"


_SMALL_VOCAB: dict[str, Any] = {"vocab_size": 32000, "bos_token_id": 1, "eos_token_id": 2}
_GLM_JOB = Job("glm-10b", {"num_layers": 4}, batch=8, length=640, prefix_length=512)
MEASURED_STEPS = {
    "1b": MeasuredStep("Llama-3.2-1B", Job("llama-3.2-1b", batch=4, length=1024), 0.072),
    "lora": MeasuredStep(
        "Llama-3.1-8B, LoRA 16 on all linear layers, bfloat16 weights",
        Job("llama-3.1-8b", param_dtype="bfloat16", lora_rank=16, batch=2, length=2048),
        0.267,
    ),
    "8b": MeasuredStep(
        "Llama-3.1-8B, 6 layers, 32,000 ids",
        Job("llama-3.1-8b", _SMALL_VOCAB | {"num_layers": 6}, batch=2, length=4096),
        0.142,
    ),
    "moe": MeasuredStep(
        "Qwen3-30B-A3B, 2 layers, 32,000 ids",
        Job("qwen3-30b-a3b", _SMALL_VOCAB | {"num_layers": 2}, batch=4, length=2048),
        0.048,
    ),
    # GLM's steps were recorded in tokens a second.
    "glm-portable": MeasuredStep("GLM-10B, 4 layers", _GLM_JOB, _GLM_JOB.tokens / 56_900, "portable"),
    "glm-fused": MeasuredStep("GLM-10B, 4 layers", _GLM_JOB, _GLM_JOB.tokens / 70_400, "fused"),
    "t5": MeasuredStep("Flan-T5-base", Job("flan-t5-base", batch=32, length=512, target_length=128), 0.078, "portable"),
}
_LLAMA = {"num_layers": 4, "hidden_size": 512, "num_heads": 8, "num_kv_heads": 8, "mlp_size": 1376}
_GLM = {"num_layers": 4, "hidden_size": 512, "num_heads": 8, "vocab_size": 8192}
_T5 = {"num_layers": 2, "vocab_size": 8192}
SMALL = [
    SmallJob("llama-7b", _LLAMA),
    SmallJob("llama-7b", _LLAMA, data=2, model=2, model_options={"fsdp": True, "remat": True}),
    SmallJob("glm-large", _GLM, model=4, step_options={"microbatches": 2}),
    SmallJob("t5-small", _T5, data=2, step_options={"shard_optimizer": True}),
]
FULL_SIZE = [
    "--model glm-10b-chinese --gpus 8xA100-80GB --batch-size 8 --seq-length 640",
    "--model glm-10b-chinese --gpus 4xA30 --batch-size 8 --seq-length 640",
    "--model llama-7b --gpus 2xA6000 --batch-size 8 --seq-length 1024",
    "--model llama-3.1-8b --gpus 6xA6000 --batch-size 8 --seq-length 2048",
    "--model llama-3.3-70b --gpus 32xH100 --batch-size 64 --seq-length 4096",
]
_70B = "--model llama-3.3-70b --gpus 32xH100 --batch-size 64 --seq-length 4096"
_405B = "--model llama-3.1-405b --gpus 512xH100 --batch-size 256 --seq-length 4096"
LARGE = [
    "--model llama-3.1-8b --gpus 8xH100 --batch-size 1 --seq-length 131072 --mesh context=8 --fsdp --remat true",
    f"{_70B} --mesh stage=4,model=8 --sequence-parallel --microbatches 32",
    f"{_70B} --mesh data=32 --fsdp --remat true",
    f"{_70B} --mesh data=4,model=8 --fsdp --sequence-parallel --remat true",
    f"{_405B} --mesh stage=16,data=4,model=8 --fsdp --sequence-parallel --microbatches 64",
    f"{_405B} --mesh data=64,model=8 --fsdp --sequence-parallel --remat true",
]
_SPARSE_JOB = "--seq-length 4096 --dtype bfloat16 --fsdp --runner scanned"
SPARSE = [
    f"--model mixtral-8x7b --gpus 16xH100 --batch-size 16 --mesh data=2,expert=8 {_SPARSE_JOB}",
    f"--model glm-4.5-air --gpus 64xH100 --batch-size 64 --mesh data=8,expert=8 {_SPARSE_JOB}",
]
BATCH = 4
LENGTH = 128


def planned_and_held(job: SmallJob) -> dict[str, str | int]:
    """Over all devices. Held is the peak of resident memory in a step, less what stays once every array is gone."""
    import jax
    import numpy as np

    import jaxmp
    from jaxmp.cli.devices import offer_cpu_devices

    offer_cpu_devices(job.data * job.model)
    config = jaxmp.models.preset(job.preset, **job.sizes)
    mesh = jaxmp.make_mesh(job.data, job.model)
    options = job.model_options | job.step_options
    found = jaxmp.plan(config, mesh=mesh, batch_size=BATCH, seq_length=LENGTH, target_length=LENGTH, **options)
    model = jaxmp.init(config.build, mesh=mesh, **job.model_options)
    step = jaxmp.train_step(model, jaxmp.AdamW().build(1), **job.step_options)
    ids = np.ones((BATCH, LENGTH), np.int32)

    def peak_of(work: Callable[[], None]) -> int:
        gc.collect()
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        work()
        return peak_memory()

    def take_step() -> None:
        step({"input_ids": ids, "labels": ids})
        jax.block_until_ready(step.optimizer_state)

    take_step()
    time.sleep(1)  # the last step's scratch is freed by another thread
    peak = peak_of(take_step)
    for array in jax.live_arrays():
        array.delete()
    time.sleep(1)
    without_arrays = peak_of(lambda: None)
    return {"flags": found.flags, "planned": found.bytes_per_device * mesh.size, "held": peak - without_arrays}


def memory_row(number: int) -> list[str]:
    """Each job runs in a process of its own, so that no other's memory counts."""
    result = run_worker("benchmarks.plan", number)
    planned, held = result["planned"], result["held"]
    megabytes = [f"{size / 1e6:,.0f}" for size in (planned, held)]
    return [SMALL[number].preset, f"`{result['flags']}`", *megabytes, f"{planned / held - 1:+.1%}"]


def estimate_step_seconds(step: MeasuredStep) -> float:
    """The estimate by which the search ranks the step on one H100. Nothing is compiled."""
    import jaxmp
    from jaxmp.analysis.counting import CountedWorkload
    from jaxmp.analysis.estimate import estimate_seconds
    from jaxmp.analysis.flow import Flow
    from jaxmp.analysis.options import Options
    from jaxmp.analysis.sending import estimate_communication
    from jaxmp.gpus import read_gpus

    job = step.job
    config = jaxmp.models.preset(job.model, **job.changes)
    work = CountedWorkload(config.build, job.training_batch, lora={"targets": "all"})
    options = Options(
        dtype="bfloat16", param_dtype=job.param_dtype, lora_rank=job.lora_rank or None, attention=step.attention
    )
    flow, state = Flow(work, options), work.state_bytes(options)
    return estimate_seconds(flow, read_gpus("H100")[0], state, estimate_communication(flow, state))


def format_step_row(step: MeasuredStep) -> list[str]:
    job, estimate = step.job, estimate_step_seconds(step)
    length = f"({job.length:,} + {job.target_length:,})" if job.target_length else f"{job.length:,}"
    times = [f"{1000 * seconds:.0f}" for seconds in (estimate, step.seconds)]
    return [step.title, f"{job.batch} x {length}", step.attention, *times, f"{estimate / step.seconds - 1:+.0%}"]


def run_plan(flags: str) -> dict:
    command = [sys.executable, "-m", "jaxmp", "plan", *flags.split(), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def sparse_row(flags: str) -> list[str]:
    found = run_plan(flags)
    costs = found["sparse"]

    def beside_least(compiled: int, least: int, unit: float) -> str:
        return f"{compiled / unit:,.1f} / {least / unit:,.1f} = {compiled / least:.2f}"

    return [
        f"`{flags}`",
        f"{costs['active_parameters'] / 1e9:.1f} / {costs['parameters'] / 1e9:.1f}",
        "fits" if found["fits"] else "does not fit",
        f"{found['bytes_per_device'] / 1e9:.1f}",
        beside_least(costs["flops"], costs["active_flops"], 1e12),
        beside_least(costs["bytes_sent"], costs["least_bytes_sent"], 1e9),
        f"{found['estimated_seconds']:.2g} s",
    ]


def large_row(flags: str) -> list[str]:
    found = run_plan(f"{flags} --dtype bfloat16 --runner scanned")
    gigabytes = [found[name] / 1e9 for name in ("bytes_per_device", "bytes_within_nodes", "bytes_between_nodes")]
    return [
        f"`{flags}`",
        "fits" if found["fits"] else "does not fit",
        *(f"{count:,.1f}" for count in gigabytes),
        f"{found['bubble']:.0%}" if found["bubble"] else "",
        f"{found['estimated_seconds']:.3g} s",
    ]


def time_plan(flags: str) -> list[list[str]]:
    """A row for the plan, and one for each remedy."""
    started = time.perf_counter()
    found = run_plan(flags)
    seconds = time.perf_counter() - started
    rows = [
        [
            f"`{flags}`",
            "fits" if found["fits"] else "does not fit",
            f"`{found['flags']}`",
            f"{found['bytes_per_device'] / 1e9:.1f}",
            f"{found['estimated_seconds']:.2g} s",
            f"{seconds:.0f} s",
        ]
    ]
    for remedy in found["remedies"]:
        gigabytes = f"{remedy['bytes_per_device'] / 1e9:.1f}"
        if not remedy["compiled"]:
            gigabytes += " (estimate)"
        rows.append(["", f"fits with {remedy['change']}", f"`{remedy['flags']}`", gigabytes, "", ""])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "steps", "time", "large", "sparse"])
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker is not None:
        print(json.dumps(planned_and_held(SMALL[options.worker])))
        return
    os.environ["JAX_PLATFORMS"] = "cpu"
    print(describe_machine("jax"))
    if options.only in (None, "memory"):
        rows = [memory_row(number) for number in range(len(SMALL))]
        print_table(["Cut-down model", "Options", "Planned MB", "Held MB", "Error"], rows)
    if options.only in (None, "steps"):
        rows = [format_step_row(step) for step in MEASURED_STEPS.values()]
        print_table(["Job", "Tokens", "`--attention`", "Estimated ms", "Measured ms", "Error"], rows)
    if options.only in (None, "time"):
        rows = [row for flags in FULL_SIZE for row in time_plan(flags)]
        print_table(["`jaxmp plan`", "Verdict", "Flags", "GB a device", "Step (estimate)", "Took"], rows)
    if options.only in (None, "large"):
        sent = ["GB sent within its node", "GB sent to other nodes"]
        columns = ["`jaxmp plan`", "Verdict", "GB a device", *sent, "Bubble", "Step (estimate)"]
        print_table(columns, [large_row(flags) for flags in LARGE])
    if options.only in (None, "sparse"):
        costs = ["TFLOP: compiled / active", "GB sent: compiled / least"]
        columns = ["`jaxmp plan`", "Billions: active / all", "Verdict", "GB a device", *costs, "Step (estimate)"]
        print_table(columns, [sparse_row(flags) for flags in SPARSE])


if __name__ == "__main__":
    main()
