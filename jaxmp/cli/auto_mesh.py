"""`jaxmp train --mesh auto`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from jaxmp.cli.devices import MeshSizes
from jaxmp.cli.flags import as_keywords
from jaxmp.cli.model import AdapterOptions, LayoutOptions, MemoryOptions
from jaxmp.cli.output import tell
from jaxmp.errors import JaxmpError

if TYPE_CHECKING:
    from jaxmp.models.config import Config
    from jaxmp.tasks.base import Task
    from jaxmp.types import Batch

_SEARCHED = (*MeshSizes._fields, "fsdp", "shard_optimizer", "sequence_parallel", "remat", "microbatches")


def choose_options(
    config: "Config",
    task: "Task",
    batch_size: int,
    layout: LayoutOptions,
    memory: MemoryOptions,
    adapters: AdapterOptions,
    *,
    frozen: bool,
) -> tuple[LayoutOptions, MemoryOptions]:
    """Fill in the mesh, and the memory options that were not given, with what `plan` finds best on these devices.

    `frozen` says that only weights which are added to the model are trained.
    """
    from jaxmp.analysis.options import Options
    from jaxmp.planning import plan_for_training

    fixed = as_keywords(replace(layout, mesh=None)) | memory.keywords()
    if layout.quantize == "none":
        del fixed["quantize"]
    if frozen:
        # A prefix or a forecaster trains about as few weights as the smallest LoRA.
        fixed["lora_rank"] = adapters.lora_rank or 1

    def workload(batch: "Batch") -> dict[str, object]:
        trained = {"trainable": adapters.trainable or None, "lora": adapters.lora_keywords()}
        return trained | task.planned(config, batch, has_adapters=frozen)

    plan = plan_for_training(config, batch_size, task.longest_example(config), workload, fixed, tell)
    if not plan.fits:
        raise JaxmpError(f"--mesh auto found nothing that fits.\n\n{plan}")

    best = Options(dtype=layout.dtype, **{name: plan.options[name] for name in _SEARCHED})
    tell(f"Chose {best.flags()}")
    layout = replace(layout, mesh=best.mesh_flag, fsdp=best.fsdp, sequence_parallel=best.sequence_parallel)
    memory = replace(
        memory, remat=str(best.remat).lower(), microbatches=best.microbatches, shard_optimizer=best.shard_optimizer
    )
    return layout, memory
