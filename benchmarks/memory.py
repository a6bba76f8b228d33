"""What each memory option saves, read from the step that XLA's GPU compiler makes for full-size models."""

import argparse
import sys
from dataclasses import replace

import jax

import jaxmp
from benchmarks.harness import describe_machine, print_table
from jaxmp.analysis.compiling import compile_step
from jaxmp.analysis.options import Options
from jaxmp.analysis.target import read_target
from jaxmp.analysis.workload import Workload

BATCH = 8
LENGTH = 1024
_SPLIT = Options(data=2, model=4, dtype="bfloat16")
_FSDP = Options(data=8, dtype="bfloat16", fsdp=True, remat=True)
ROWS = {
    "`data=2,model=4`": _SPLIT,
    "+ float32 compute": replace(_SPLIT, dtype="float32"),
    "+ float16 compute": replace(_SPLIT, dtype="float16"),
    "+ `shard_optimizer`": replace(_SPLIT, shard_optimizer=True),
    "+ `fsdp`": replace(_SPLIT, fsdp=True),
    "+ `offload`": replace(_SPLIT, offload=True),
    "+ `microbatches=4`": replace(_SPLIT, microbatches=4),
    "+ `sequence_parallel`": replace(_SPLIT, sequence_parallel=True),
    "+ `remat='mlp'`": replace(_SPLIT, remat="mlp"),
    "+ `remat='projections'`": replace(_SPLIT, remat="projections"),
    "+ `remat=True`": replace(_SPLIT, remat=True),
    "+ LoRA of rank 8, bfloat16 weights": replace(_SPLIT, lora_rank=8),
    "`data=8`, `fsdp`, `remat=True`": _FSDP,
    "and `offload`": replace(_FSDP, offload=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=["llama-7b", "glm-10b"])
    names = parser.parse_args().presets
    jax.config.update("jax_platforms", "cpu")
    target = read_target("8xH100", "gpu")
    jobs = [Workload.language_modelling(jaxmp.models.preset(name).build, BATCH, LENGTH) for name in names]
    rows = []
    for title, options in ROWS.items():
        row = [title]
        for job in jobs:
            memory = compile_step(job, target, options).memory_analysis()
            assert memory is not None
            row += [f"{size / 1e9:.2f}" for size in (memory.argument_size_in_bytes, memory.temp_size_in_bytes)]
        print(*row, file=sys.stderr)
        rows.append(row)
    columns = [f"{name} {part}" for name in names for part in ("state", "scratch")]
    print(describe_machine("jax"))
    print_table(["GB on each of 8 H100s", *columns], rows)


if __name__ == "__main__":
    main()
