"""One way to run a job: a mesh and the memory options."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxmp.nn.setup import Setup, make_setup
from jaxmp.sharding.mesh import KNOWN_AXES, mesh_shape
from jaxmp.sharding.rules import DEFAULT_RULES, RuleChanges


@dataclass(frozen=True)
class Options:
    """The size of each mesh axis, then the options of `load` and `train_step`, and LoRA's rank."""

    data: int = 1
    model: int = 1
    expert: int = field(default=1, kw_only=True)
    stage: int = field(default=1, kw_only=True)
    context: int = field(default=1, kw_only=True)
    dtype: str = "float32"
    param_dtype: str | None = None
    fsdp: bool = False
    shard_optimizer: bool = False
    offload: bool = False
    sequence_parallel: bool = False
    remat: bool | str = False
    attention: str = "auto"
    microbatches: int = 1
    lora_rank: int | None = None
    runner: str = "auto"  # `Workload.lower` takes "auto" as scanned, and `compile_job` chooses
    quantize: str | None = None

    @property
    def mesh_sizes(self) -> dict[str, int]:
        return mesh_shape({axis: getattr(self, axis) for axis in KNOWN_AXES})

    @property
    def devices(self) -> int:
        return math.prod(self.mesh_sizes.values())

    @property
    def batch_shards(self) -> int:
        return math.prod(getattr(self, axis) for axis in DEFAULT_RULES["batch"])

    @property
    def mesh_flag(self) -> str:
        """The value of `--mesh`."""
        return ",".join(f"{axis}={size}" for axis, size in self.mesh_sizes.items())

    def changed(self, changes: Mapping[str, Any]) -> "Options":
        return dataclasses.replace(self, **changes)

    def setup(self, mesh: Mesh | None = None, rules: RuleChanges = None) -> Setup:
        """Without `mesh`, on an abstract mesh, which is enough to count shards."""
        if mesh is None:
            sizes = self.mesh_sizes
            mesh = cast(Mesh, AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes)))
        setup = make_setup(
            None,
            dtype=self.dtype,
            fsdp=self.fsdp,
            remat=self.remat,
            sequence_parallel=self.sequence_parallel,
            attention=self.attention,
            rules=rules,
        )
        return setup.on_mesh(mesh)

    def flags(self) -> str:
        """As `jaxmp train` takes them. Defaults are left out, except `dtype`, whose default there is "auto"."""
        words = ["--mesh", self.mesh_flag]
        for option in dataclasses.fields(self):
            value = getattr(self, option.name)
            if option.name in KNOWN_AXES or (value == option.default and option.name != "dtype"):
                continue
            words.append("--" + option.name.replace("_", "-"))
            if value is not True or option.name == "remat":  # a bare --remat would swallow a file's name
                words.append(str(value).lower())
        return " ".join(words)
