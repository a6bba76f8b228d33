"""Training on one GPU, beside PyTorch and against the targets for an H100: `python -m benchmarks.gpu`.

Weights are random and compute is bfloat16. Jobs that fit the GPU's memory together compile concurrently, from empty
caches, so a first step's time includes their contention. Steps are then timed one job at a time, and the whole
fine-tune runs alone. The exit status is 1 if a job failed or timed out, and 0 if it only missed its target.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import whole_run
from benchmarks.contestants import Result
from benchmarks.finetuning import training_file
from benchmarks.harness import Clock, describe_machine, print_table, query_gpus
from benchmarks.jobs import FineTuning, Job
from benchmarks.waves import Task, group_into_waves, run_waves
from benchmarks.worker import encode_call
from jaxmp.gpus import USABLE


@dataclass(frozen=True)
class Baseline:
    title: str
    memory_gb: float  # its approximate peak
    compiled: bool = False
    param_dtype: str | None = None  # if it differs from the job's


@dataclass(frozen=True)
class StepBenchmark:
    title: str
    job: Job
    memory_gb: float  # its approximate peak
    target_rate: float  # in tokens a second
    baseline: Baseline | None = None
    target_first_seconds: float | None = None


def _create_job(preset: str, batch: int, length: int, **fields: object) -> Job:
    return Job(preset, dtype="bfloat16", batch=batch, length=length, on_gpu=True, **fields)


_SMALL_MOE = {"num_layers": 2, "vocab_size": 32000, "bos_token_id": 1, "eos_token_id": 2}
STEP_BENCHMARKS = {
    "lora": StepBenchmark(
        "Llama-3.1-8B, LoRA 16",
        _create_job("llama-3.1-8b", 2, 2048, param_dtype="bfloat16", lora_rank=16),
        memory_gb=50,
        target_rate=17_000,
        baseline=Baseline("PEFT, compiled", memory_gb=48, compiled=True),
        target_first_seconds=20,
    ),
    "1b": StepBenchmark(
        "Llama-3.2-1B",
        _create_job("llama-3.2-1b", 4, 1024),
        memory_gb=32,
        target_rate=64_000,
        baseline=Baseline("compiled", memory_gb=32, compiled=True),
    ),
    "moe": StepBenchmark(
        "Qwen3-30B-A3B, 2 layers",
        _create_job("qwen3-30b-a3b", 4, 2048, changes=_SMALL_MOE),
        memory_gb=32,
        target_rate=200_000,
        baseline=Baseline("eager, bfloat16 weights", memory_gb=24, param_dtype="bfloat16"),
    ),
    "glm": StepBenchmark(
        "GLM-10B, 4 layers, dropout",
        _create_job("glm-10b", 8, 640, changes={"num_layers": 4}, prefix_length=512),
        memory_gb=25,
        target_rate=68_000,
    ),
    "t5": StepBenchmark(
        "Flan-T5-base",
        _create_job("flan-t5-base", 32, 512, target_length=128),
        memory_gb=24,
        target_rate=280_000,
        baseline=Baseline("eager", memory_gb=44),
    ),
}
_FINETUNE, _FINETUNE_MODEL, _FINETUNE_BASELINE = "finetune", "finetune model", "finetune baseline"
_FINETUNE_TARGET_SECONDS = {"finetune, empty cache": 40, "finetune, warm cache": 27}
_JOB_NAMES = [*STEP_BENCHMARKS, _FINETUNE]
_HEADER = ["Job", "jaxmp", "First step", "Peak memory", "Baseline", "Ratio", "Target"]
_NOT_RUN: Result = {"skipped": "none"}


def shrink_job(job: Job) -> Job:
    """The same architecture and options, in a size that a CPU runs in seconds."""
    sizes = {"num_layers": 2, "hidden_size": 32, "num_heads": 4, "mlp_size": 32}
    if job.model.startswith(("llama", "qwen")):
        sizes |= {"num_kv_heads": 2, "head_dim": 8}
    if job.model.startswith("qwen"):
        sizes |= {"num_experts": 4, "experts_per_token": 2, "expert_size": 16}
    lengths = {name: min(getattr(job, name), 8) for name in ("target_length", "prefix_length")}
    return replace(job, changes=job.changes | sizes, batch=2, length=16, on_gpu=False, **lengths)


def create_tasks(benchmarks: dict[str, StepBenchmark], memory_limit: int) -> list[Task]:
    """In descending order of compile time, so that the slow compilations share waves."""
    ours, compiled, eager = [], [], []
    for name, benchmark in benchmarks.items():
        job, baseline = benchmark.job, benchmark.baseline
        ours.append(Task(name, [*encode_call("ours:train_preset", job), memory_limit], benchmark.memory_gb * 1e9))
        if baseline:
            function = "pytorch:train_preset_compiled" if baseline.compiled else "pytorch:train_preset"
            arguments = encode_call(function, replace(job, param_dtype=baseline.param_dtype or job.param_dtype))
            (compiled if baseline.compiled else eager).append(
                Task(f"{name} baseline", arguments, baseline.memory_gb * 1e9)
            )
    return [*ours, *compiled, *eager]


def select_benchmarks(options: argparse.Namespace) -> dict[str, StepBenchmark]:
    return {
        name: replace(
            benchmark,
            job=shrink_job(benchmark.job) if options.tiny else benchmark.job,
            baseline=benchmark.baseline if options.baselines else None,
        )
        for name, benchmark in STEP_BENCHMARKS.items()
        if name in options.jobs
    }


def run_jobs(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Result]]:
    clock = Clock(options.timeout, options.total_timeout)
    tasks = create_tasks(select_benchmarks(options), options.memory_limit)
    model_directory = scratch / "model"
    model_result = _check_packages("grain", "tensorboardX", "tomli_w")
    if options.data is None:
        model_result = {"skipped": "no --data (DATA= for make)"}
    if _FINETUNE in options.jobs and not model_result:
        model = STEP_BENCHMARKS["1b"].job
        call = encode_call("ours:write_preset_with_tokenizer", shrink_job(model) if options.tiny else model)
        tasks.append(Task(_FINETUNE_MODEL, [*call, model_directory, options.data], 16e9))

    for task, result in run_waves(group_into_waves(tasks, options.memory_budget), clock, scratch):
        if task.name == _FINETUNE_MODEL:
            model_result = result
        else:
            yield task.name, result
    if _FINETUNE not in options.jobs:
        return

    size = {"steps": 2, "batch": 2} if options.tiny else {"steps": 120, "batch": 16}
    job = FineTuning(str(options.data), str(model_directory), on_gpu=not options.tiny, **size)
    for name in _FINETUNE_TARGET_SECONDS:
        yield name, model_result or whole_run.time_jaxmp(job, clock, scratch)
    if options.baselines and not model_result:
        yield _FINETUNE_BASELINE, _check_packages("trl", "datasets") or whole_run.time_trl(job, clock, scratch)


def _check_packages(*packages: str) -> Result:
    """A skipped result if any of `packages` is missing, and otherwise an empty one."""
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    return {"skipped": f"not installed: {', '.join(missing)}"} if missing else {}


def format_step_row(benchmark: StepBenchmark, ours: Result, theirs: Result) -> list[str]:
    job = benchmark.job

    def format_rate(result: Result) -> str:
        return result.get("skipped") or f"{job.tokens / result['seconds']:,.0f} tokens/s"

    baseline = format_rate(theirs)
    if benchmark.baseline and "seconds" in theirs:
        baseline += f" ({benchmark.baseline.title}; first step {theirs['first']:.1f} s; {_format_memory(theirs)})"
    targets = [f"{benchmark.target_rate:,}: {_get_verdict(ours, 'seconds', job.tokens / benchmark.target_rate)}"]
    if seconds := benchmark.target_first_seconds:
        targets.append(f"first step {seconds} s: {_get_verdict(ours, 'first', seconds)}")
    length = f"({job.length} + {job.target_length})" if job.target_length else f"{job.length:,}"
    return [
        f"{benchmark.title}, {job.batch} x {length}",
        format_rate(ours),
        f"{ours['first']:.1f} s" if "first" in ours else "",
        _format_memory(ours),
        baseline,
        _format_ratio(ours, theirs),
        "; ".join(targets),
    ]


def format_finetune_row(name: str, ours: Result, theirs: Result) -> list[str]:
    target = _FINETUNE_TARGET_SECONDS[name]
    return [
        name.replace(_FINETUNE, "The whole fine-tune"),
        ours.get("skipped") or f"{ours['seconds']:.1f} s; step compilations: {ours['step_compilations']}",
        "",
        _format_memory(ours),
        theirs.get("skipped") or f"{theirs['seconds']:.1f} s (TRL; {_format_memory(theirs)})",
        _format_ratio(ours, theirs),
        f"{target} s: {_get_verdict(ours, 'seconds', target)}",
    ]


def _format_memory(result: Result) -> str:
    return f"{result['memory'] / 1e9:.1f} GB" if "memory" in result else ""


def _format_ratio(ours: Result, theirs: Result) -> str:
    return "" if "skipped" in ours | theirs else f"{theirs['seconds'] / ours['seconds']:.2f}x"


def _get_verdict(result: Result, key: str, max_seconds: float) -> str:
    if key not in result:
        return "not measured"
    return "met" if result[key] <= max_seconds else "MISSED"


def _format_result(result: Result) -> str:
    def format_value(value: object) -> str:
        if isinstance(value, list):
            return " to ".join(map(format_value, value))
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    shown = result | ({"memory": _format_memory(result)} if "memory" in result else {})
    return ", ".join(f"{key}={format_value(value)}" for key, value in shown.items())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=_JOB_NAMES, help="default: all")
    parser.add_argument("--data", type=Path, help="for finetune: a directory with SciTLDR's train.source and .target")
    parser.add_argument("--no-baselines", dest="baselines", action="store_false", help="run only jaxmp")
    parser.add_argument("--tiny", action="store_true", help="check the benchmark itself, with tiny models on the CPU")
    parser.add_argument(
        "--memory-gb", type=float, help="the budget of concurrent jobs; with 0, each runs alone. Default: the GPU's"
    )
    parser.add_argument("--timeout", type=float, default=200, help="seconds for a job's stage. Default: %(default)s")
    parser.add_argument("--total-timeout", type=float, default=570, help="seconds for all. Default: %(default)s")
    options = parser.parse_args()

    options.jobs = options.jobs or _JOB_NAMES
    memory_sizes = query_gpus("memory.total")  # in MiB
    if not memory_sizes and not options.tiny:
        parser.error("nvidia-smi finds no GPU. To check the benchmark on the CPU, add --tiny.")
    options.memory_limit = int(USABLE * (80e9 if options.tiny else min(map(int, memory_sizes)) * 2**20))
    options.memory_budget = options.memory_limit if options.memory_gb is None else options.memory_gb * 1e9
    try:
        options.data = options.data and training_file(options.data)
    except FileNotFoundError as error:
        parser.error(str(error))
    return options


def main() -> None:
    options = parse_options()
    print(describe_machine("jax", "torch", "transformers", "peft", "trl"), flush=True)
    start = time.monotonic()
    results: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, result in run_jobs(options, Path(scratch)):
            results[name] = result
            print(f"[{time.monotonic() - start:3.0f} s] {name}: {_format_result(result)}", flush=True)

    rows = [
        format_finetune_row(name, results[name], results.get(_FINETUNE_BASELINE, _NOT_RUN))
        for name in _FINETUNE_TARGET_SECONDS
        if name in results
    ]
    for name, benchmark in select_benchmarks(options).items():
        rows.append(format_step_row(benchmark, results[name], results.get(f"{name} baseline", _NOT_RUN)))
    print()
    print_table(_HEADER, rows)
    has_failed = any(result.get("failed") for result in results.values())
    sys.exit(1 if has_failed or any("skipped" in results.get(name, {}) for name in STEP_BENCHMARKS) else 0)


if __name__ == "__main__":
    main()
