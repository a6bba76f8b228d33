"""The one table that maps logical axis names to mesh axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxmp.errors import JaxmpError, unknown
from jaxmp.sharding.axes import EXPERTS, LAYERS, ROUTER_LOGITS
from jaxmp.sharding.mesh import AXES, CONTEXT, KNOWN_AXES, STAGE

# What a user may map a name to: one mesh axis, several, or None to keep the dimension whole.
Target = str | Sequence[str] | None
RuleChanges = Mapping[str, Target] | None

DEFAULT_RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "expert"),
    EXPERTS: ("expert",),
    "vocab": (STAGE, "model"),
    "heads": ("model",),
    "kv_heads": ("model",),
    "mlp": ("model",),
    "seq": (CONTEXT,),
    "embed": (),
    "head_dim": (),
    "positions": (),
    "classes": (),
    "rank": (),
    ROUTER_LOGITS: (),
    LAYERS: (STAGE,),
}


@dataclass(frozen=True)
class Rules:
    """A hashable table from each logical axis to the mesh axes that shard it, the outermost first."""

    table: tuple[tuple[str, tuple[str, ...]], ...] = tuple(DEFAULT_RULES.items())

    def updated(self, changes: RuleChanges, axis_names: Sequence[str] = AXES) -> "Rules":
        """A copy with these rules added or replaced. They may name the mesh's `axis_names`, and any of `make_mesh`."""
        axis_names = list(dict.fromkeys((*axis_names, *KNOWN_AXES)))
        checked = {name: _mesh_axes(name, target, axis_names) for name, target in (changes or {}).items()}
        return Rules(tuple((dict(self.table) | checked).items()))

    def __getitem__(self, name: str | None) -> tuple[str, ...]:
        if name is None:
            return ()
        table = dict(self.table)
        if name not in table:
            remedy = f'To add it, pass rules={{"{name}": "model"}} (or None, to keep it whole).'
            raise unknown("logical axis", name, table, remedy)
        return table[name]


def _mesh_axes(name: str, target: Target, axis_names: Sequence[str]) -> tuple[str, ...]:
    if target is None:
        return ()
    mesh_axes = tuple(target) if isinstance(target, list | tuple) else (target,)
    for axis in mesh_axes:
        if axis not in axis_names:
            remedy = f"Map {name!r} to one of them, to a tuple of them, or to None."
            raise unknown("mesh axis", axis, axis_names, remedy)
    if len(set(mesh_axes)) < len(mesh_axes):
        raise JaxmpError(f"The rule for {name!r}, {target}, names a mesh axis twice. Name each once.")
    return mesh_axes
