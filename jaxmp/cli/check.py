"""`jaxmp check`."""

import sys
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import click

from jaxmp.cli.common import Command, json_option
from jaxmp.cli.devices import offer_cpu_devices, open_mesh, read_mesh
from jaxmp.cli.flags import as_keywords, flags
from jaxmp.cli.model import MESH_METAVAR, POSITIVE, MemoryOptions, ShardingOptions, SourceOptions
from jaxmp.cli.opening import ModelSource, Pretrained, Untrained
from jaxmp.cli.output import show
from jaxmp.options.flag import JOB, REQUIRED

if TYPE_CHECKING:
    import jax

    from jaxmp.models.base import Model
    from jaxmp.types import Batch


@dataclass(frozen=True, kw_only=True)
class CheckJob:
    mesh: str = JOB.flag(REQUIRED, metavar=MESH_METAVAR)
    reference_mesh: str | None = JOB.flag(None, "For a model too large for one device.", metavar=MESH_METAVAR)
    batch_size: int | None = JOB.flag(
        None, "Rows of random ids.", kind=POSITIVE, shown_default="2, or one for each shard of the batch"
    )
    seq_length: int = JOB.flag(16, kind=click.IntRange(2))
    steps: int = JOB.flag(3)
    seed: int = JOB.flag(0)
    tolerance: float = JOB.flag(1e-3, "For the norm of a difference, over the reference's.")


@click.command(cls=Command)
@flags("job", CheckJob)
@flags("source", SourceOptions)
@flags("sharding", ShardingOptions)
@flags("memory", MemoryOptions)
@json_option
def check(
    job: CheckJob, source: SourceOptions, sharding: ShardingOptions, memory: MemoryOptions, as_json: bool
) -> None:
    """Compare a model on a mesh with itself on one device. The exit status is 1 on a mismatch."""
    offer_cpu_devices(max(read_mesh(job.mesh).least_devices, read_mesh(job.reference_mesh).least_devices))

    import numpy as np

    from jaxmp.analysis.check import compare_meshes
    from jaxmp.sharding.placement import Placement

    mesh = open_mesh(job.mesh, offer=False)
    reference_mesh = open_mesh(job.reference_mesh, offer=False) if job.reference_mesh else None
    unbuilt = _open_model(source, job.seed)
    rows = job.batch_size or max(2, Placement(mesh).ways("batch")) * (memory.microbatches or 1)
    ids = np.random.default_rng(0).integers(0, unbuilt.config.vocab_size, (rows, job.seq_length))
    report = compare_meshes(
        partial(unbuilt.build, param_dtype="float32"),
        _loss,
        {"input_ids": ids, "labels": ids},
        mesh,
        reference_mesh,
        job.steps,
        job.seed,
        job.tolerance,
        as_keywords(sharding) | memory.keywords(),
    )
    show(report, as_json)
    sys.exit(0 if report.ok else 1)


def _open_model(options: SourceOptions, seed: int) -> Pretrained | Untrained:
    """A preset or a config file is checked with random weights."""
    from jaxmp.converters.fresh import open_config

    source = ModelSource(options)
    if source.is_only_a_shape:
        config, _ = open_config(options.model, options.config_fields())
        return Untrained(config, seed)
    return Pretrained(source.open())


def _loss(model: "Model", batch: "Batch") -> tuple["jax.Array", "jax.Array | int"]:
    """`lm_loss`, or for a BERT without its head, which has no logits, a squared error on the last hidden state."""
    from jaxmp.training.loss import lm_loss

    if getattr(model.config, "lm_head", True):
        return lm_loss(model, batch)
    first_feature = model(batch["input_ids"]).last_hidden_state[..., 0]
    return ((first_feature - 1) ** 2).sum(), first_feature.size
