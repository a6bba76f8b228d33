"""`jaxmp plan`."""

import sys
from dataclasses import dataclass
from typing import Literal

import click

from jaxmp.cli.common import Command, json_option
from jaxmp.cli.devices import read_mesh
from jaxmp.cli.flags import as_keywords, flags
from jaxmp.cli.model import (
    AUTO_DTYPE_HELP,
    COMPUTE_DTYPES,
    DEVICES,
    DTYPES,
    MEMORY,
    MESH_METAVAR,
    AttentionOptions,
    MemoryOptions,
    QuantizeOptions,
    ShapeOptions,
    ShardingOptions,
)
from jaxmp.cli.output import show
from jaxmp.cli.startup import start_with_gpu_compiler
from jaxmp.options.flag import JOB


@dataclass(frozen=True, kw_only=True)
class PlanJob:
    """Each field is the keyword of `jaxmp.plan` with the same name."""

    gpus: str | None = JOB.flag(
        None, "Such as 8xA100-80GB, or for any other card 8x48GB.", metavar="NxNAME", shown_default="this machine's"
    )
    gpus_per_node: int | None = JOB.flag(None, shown_default="8")
    network_gbps: float | None = JOB.flag(None, "A node's gigabits a second to others.", shown_default="200 a GPU")
    gpu_tflops: float | None = JOB.flag(None, "For another card: its dense 16-bit TFLOP/s.")
    gpu_bandwidth: float | None = JOB.flag(None, "For another card: its memory's GB/s.")
    gpu_link: float | None = JOB.flag(None, "Its GB/s to another GPU of its node, one way.")
    batch_size: int = JOB.flag(8)
    seq_length: int = JOB.flag(512, "For generation, the prompt's.")
    target_length: int = JOB.flag(128, "For T5, the decoder's.")
    max_new_tokens: int | None = JOB.flag(None, "Plan generation in place of training.")
    num_beams: int = JOB.flag(1)
    mesh: str | None = JOB.flag(
        None, "Judge exactly this and the options given.", metavar=MESH_METAVAR, shown_default="search"
    )
    compiler: Literal["gpu", "cpu"] | None = JOB.flag(None, shown_default="gpu, if it is installed")
    dtype: str = DEVICES.flag("auto", AUTO_DTYPE_HELP, choices=COMPUTE_DTYPES)
    param_dtype: str | None = DEVICES.flag(None, choices=DTYPES)
    lora_rank: int | None = MEMORY.flag(None)
    lora_targets: str | None = MEMORY.flag(None, metavar="A,B", shown_default="query,value")
    trainable: tuple[str, ...] = MEMORY.flag((), metavar="NAME")


@click.command(cls=Command, short_help="Say whether a job fits, and on which mesh.")
@flags("memory", MemoryOptions)
@flags("job", PlanJob)
@flags("shape", ShapeOptions)
@flags("sharding", ShardingOptions)
@flags("kernel", AttentionOptions)
@flags("storage", QuantizeOptions)
@json_option
def plan(
    memory: MemoryOptions,
    job: PlanJob,
    shape: ShapeOptions,
    sharding: ShardingOptions,
    kernel: AttentionOptions,
    storage: QuantizeOptions,
    as_json: bool,
) -> None:
    """Say whether a job fits, and on which mesh, from its compiled program. It needs no weights and no GPU."""
    keywords = as_keywords(job, sharding, kernel, storage) | memory.keywords()
    if job.mesh:
        keywords["mesh"] = read_mesh(job.mesh)._asdict()
    if job.lora_targets:
        keywords["lora_targets"] = [name.strip() for name in job.lora_targets.split(",")]
    start_with_gpu_compiler(keep_devices=job.gpus is None)

    from jaxmp.planning import plan

    show(plan(shape.model, config=shape.config_fields(), progress=sys.stderr.isatty(), **keywords), as_json)
