"""A module's `Setup`: its placement and its execution. Each module holds one as a static attribute.

An ambient mesh would not do, because one process may hold models on different meshes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxmp.dtypes import resolve_dtype
from jaxmp.errors import switch, unknown
from jaxmp.nn.execution import ATTENTION_SETTINGS, Execution
from jaxmp.nn.remat import check_remat
from jaxmp.sharding.axes import Axes
from jaxmp.sharding.mesh import CONTEXT, as_mesh
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.rules import RuleChanges

_ATTRIBUTE = "_jaxmp_setup"


@dataclass(frozen=True)
class Setup:
    """The default is float32, with no constraints. The methods take a weight from its storage to a computation."""

    placement: Placement = field(default_factory=Placement)
    execution: Execution = field(default_factory=Execution)

    def stored(self, weight: jax.Array, axes: Axes) -> jax.Array:
        return self.placement.stored(weight, axes)

    def gathered(self, weight: jax.Array, axes: Axes) -> jax.Array:
        return self.placement.gathered(weight, axes)

    def cast(self, weight: jax.Array, axes: Axes, dtype: DTypeLike | None = None) -> jax.Array:
        """A weight in the compute dtype (or `dtype`), still in its storage sharding."""
        weight = self.stored(weight, axes)
        dtype = np.dtype(dtype or self.execution.dtype)
        if weight.dtype == dtype:
            return weight
        # Without the second pin, XLA all-gathers the float32 weight and casts afterwards.
        return self.stored(weight.astype(dtype), axes)

    def use(self, weight: jax.Array, axes: Axes, dtype: DTypeLike | None = None) -> jax.Array:
        """A weight as a computation needs it. The cast comes first, so that the collectives move fewer bytes."""
        weight = self.gathered(self.cast(weight, axes, dtype), axes)
        return self.placement.constrain(weight, axes)

    def on_mesh(self, mesh: Mesh | None) -> "Setup":
        return replace(self, placement=replace(self.placement, mesh=mesh, manual=()))


def make_setup(
    mesh: Mesh | None,
    *,
    dtype: DTypeLike = "float32",
    fsdp: bool = False,
    remat: bool | str = False,
    sequence_parallel: bool = False,
    attention: str = "auto",
    rules: RuleChanges = None,
) -> Setup:
    """Check the options of `init`, `load` and `restore`."""
    if attention not in ATTENTION_SETTINGS:
        raise unknown("attention setting", attention, ATTENTION_SETTINGS)
    mesh = as_mesh(mesh)
    placement = Placement(mesh, fsdp=switch("fsdp", fsdp))
    if switch("sequence_parallel", sequence_parallel):
        placement = placement.with_rules({"seq": (CONTEXT, "model")})
    execution = Execution(resolve_dtype(dtype, mesh.devices.flat), check_remat(remat), attention)
    return Setup(placement.with_rules(rules), execution)


def setup_of(module: object) -> Setup:
    """A module's setup, or that of the first placed module inside it, or else the default."""
    if has_setup(module):
        return vars(module)[_ATTRIBUTE]
    for child in setup_holders(module):
        if has_setup(child):
            return vars(child)[_ATTRIBUTE]
    return Setup()


def placement_of(module: object) -> Placement:
    return setup_of(module).placement


def execution_of(module: object) -> Execution:
    return setup_of(module).execution


def has_setup(module: object) -> bool:
    return _ATTRIBUTE in vars(module)


def set_setup(model: object, setup: Setup) -> None:
    """Give `setup` to each of the model's modules."""
    for module in setup_holders(model):
        setattr(module, _ATTRIBUTE, setup)


def change_setup(model: object, change: Callable[[Setup], Setup], default: Setup | None = None) -> None:
    """Apply `change` to each module's own setup, since two wrapped models may differ in dtype.

    A module without a setup starts from `default`, which is otherwise the model's.
    """
    default = default or setup_of(model)
    for module in setup_holders(model):
        setattr(module, _ATTRIBUTE, change(vars(module).get(_ATTRIBUTE, default)))


def setup_holders(model: object) -> list[nnx.Module]:
    """The model's modules, except lists and dicts, where the attribute would count as an item."""
    nodes = (node for _, node in nnx.iter_graph(model))
    return [node for node in nodes if isinstance(node, nnx.Module) and not isinstance(node, nnx.List | nnx.Dict)]
