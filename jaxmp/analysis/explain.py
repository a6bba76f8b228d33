"""`explain`: how each parameter is sharded, and what a device holds."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding
from rich.console import RenderableType

from jaxmp.analysis.attention import describe_attention
from jaxmp.analysis.render import Report, Table, paragraph, size
from jaxmp.analysis.sparsity import count_active_parameters, idle_expert_axis
from jaxmp.errors import JaxmpError
from jaxmp.nn.attention.layer import key_value_groups
from jaxmp.nn.params import is_frozen
from jaxmp.nn.setup import setup_of
from jaxmp.nn.stack import Stack
from jaxmp.sharding.axes import LAYERS, Axes, axes_of, is_stacked
from jaxmp.sharding.mesh import as_mesh
from jaxmp.sharding.padded import Padded, weights_in
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.storage import as_stored, storage_of

_COLUMN_AXIS = "model"  # in the picture of a mesh. There is a row for each place along the other axes.

_Spec = tuple[tuple[str, ...], ...]  # for each dimension, the mesh axes that shard it


@dataclass(frozen=True)
class Placed:
    """A parameter, or `count` alike in repeated layers. `placement` has each dimension's mesh axes."""

    path: str  # with * for repeated layers, or the layers' numbers, as in {0,2-5}, for a group of a mixed `Stack`
    count: int
    shape: tuple[int, ...]
    dtype: str
    axes: Axes
    placement: _Spec
    frozen: bool
    bytes: int
    bytes_per_device: int
    note: str  # of an uneven split, and what it costs
    stages: int = 1  # that share its layers

    def is_split_over(self, axis: str) -> bool:
        return any(axis in names for names in self.placement)


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    """`devices` has a column for each place along the `model` axis."""

    mesh: dict[str, int]
    devices: list[list[str]]
    compute_dtype: str
    bytes: int
    bytes_per_device: int
    attention: str
    parameters: list[Placed]
    active_parameters: int | None = field(default=None, kw_only=True)  # that one token uses
    warnings: list[str] = field(default_factory=list, kw_only=True)

    def blocks(self) -> list[RenderableType]:
        notes = list(dict.fromkeys(each.note for each in self.parameters if each.note))
        blocks = [paragraph(self._summary())]
        if self.attention:
            blocks.append(paragraph(self.attention))
        blocks += [self._mesh_table(), self._parameter_table(notes)]
        blocks += [paragraph(f"({number}) {note}") for number, note in enumerate(notes, 1)]
        blocks += [paragraph(f"Warning: {warning}", "warn") for warning in self.warnings]
        return blocks

    def _summary(self) -> str:
        count = sum(each.count * math.prod(each.shape) for each in self.parameters)
        stored = " and ".join(sorted({each.dtype for each in self.parameters}))
        share = self.bytes_per_device / max(self.bytes, 1)
        summary = (
            f"{count:,} parameters in {stored}, computed in {self.compute_dtype}: {size(self.bytes)} in all, and "
            f"{size(self.bytes_per_device)} ({share:.1%}) on each device."
        )
        if self.active_parameters is not None and self.active_parameters < count:
            summary += f" A token uses {self.active_parameters:,} of them."
        return summary

    def _mesh_table(self) -> Table:
        labels = {axis: [f"{axis} {index}" for index in range(length)] for axis, length in self.mesh.items()}
        table = Table("Mesh", *labels.pop(_COLUMN_AXIS))
        for place, names in zip(itertools.product(*labels.values()), self.devices, strict=True):
            table.add_row(", ".join(place), *names)
        return table

    def _parameter_table(self, notes: list[str]) -> Table:
        table = Table("Parameter", "Axes", "Stored", "A device", "Note", numeric=["A device"])
        for each in self.parameters:
            table.add_row(
                _title(each),
                _dimensions(each),
                _splits(each),
                size(each.bytes_per_device),
                f"({notes.index(each.note) + 1})" if each.note else "",
                tone="warn" if each.note else None,
            )
        return table


def explain(model: nnx.Module) -> Explanation:
    """Each parameter's logical axes, placement and bytes on a device, and which attention runs. Print or display it."""
    if not isinstance(model, nnx.Module):
        raise JaxmpError(f"explain takes an nnx.Module, such as one from jaxmp.load, not {type(model).__name__}.")
    setup = setup_of(model)
    mesh = as_mesh(None) if setup.placement.mesh is None else setup.placement.mesh
    setup = setup.on_mesh(mesh)
    parameters = _fold_repeats(_parameters(model, setup.placement))
    return Explanation(
        mesh=dict(mesh.shape),
        devices=_device_names(mesh),
        compute_dtype=setup.execution.dtype.name,
        bytes=sum(each.bytes for each in parameters),
        bytes_per_device=sum(each.bytes_per_device for each in parameters),
        attention=describe_attention(model, setup),
        parameters=parameters,
        active_parameters=count_active_parameters(model),
        warnings=idle_expert_axis(model),
    )


def _parameters(model: nnx.Module, placement: Placement) -> Iterator[Placed]:
    nodes = dict(nnx.iter_graph(model))
    for path, node in nodes.items():
        if not isinstance(node, nnx.Param):
            continue
        name = ".".join(_path_part(key, nodes.get(path[:depth])) for depth, key in enumerate(path))
        query_heads = getattr(nodes.get(path[:-2]), "num_heads", None)  # as in attention.key.weight
        for value in weights_in(node if _is_real(node) else as_stored(node, placement)):
            yield _placed(name, node, value, placement, query_heads)


def _is_real(weight: nnx.Param) -> bool:
    return all(isinstance(array, jax.Array) for array in jax.tree.leaves(weight))


def _path_part(key: object, parent: object) -> str:
    """How a path shows the child `key` of `parent`."""
    if not isinstance(parent, Stack):
        return "*" if str(key).isdigit() else str(key)
    for block, layers in parent.groups():
        if block is getattr(parent, str(key)) and len(layers) < len(parent):
            return _layer_numbers(layers)
    return "*"


def _layer_numbers(layers: Sequence[int]) -> str:
    """[3] is "3", and [0, 2, 3, 4] is "{0,2-4}"."""
    if len(layers) == 1:
        return str(layers[0])
    firsts = [layer for layer in layers if layer - 1 not in layers]
    lasts = [layer for layer in layers if layer + 1 not in layers]
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    return "{" + ",".join(spans) + "}"


def _fold_repeats(parameters: Iterator[Placed]) -> list[Placed]:
    """One row for the parameters that are alike in each layer of a list."""
    rows: dict[object, Placed] = {}
    for row in parameters:
        key = row.path, row.shape, row.dtype, row.placement, row.frozen
        if key in rows:
            row = replace(
                row,
                count=row.count + rows[key].count,
                bytes=row.bytes + rows[key].bytes,
                bytes_per_device=row.bytes_per_device + rows[key].bytes_per_device,
            )
        rows[key] = row
    return list(rows.values())


def _placed(
    path: str,
    variable: nnx.Param,
    value: jax.Array | jax.ShapeDtypeStruct | Padded,
    placement: Placement,
    query_heads: int | None,
) -> Placed:
    axes = axes_of(variable, value.ndim)
    [stored] = jax.tree.leaves(value)
    if isinstance(stored, jax.Array):
        sharding = stored.sharding  # where it really is, which a user's own jit may have changed
    else:
        [sharding] = jax.tree.leaves(storage_of(variable.replace(value), placement))
    spec = _spec_of(sharding, value.ndim)
    of_a_layer = slice(1 if is_stacked(axes) else 0, None)
    return Placed(
        path=path,
        count=value.shape[0] if is_stacked(axes) else 1,
        shape=value.shape[of_a_layer],
        dtype=value.dtype.name,
        axes=axes[of_a_layer],
        placement=spec[of_a_layer],
        frozen=is_frozen(variable),
        bytes=value.size * value.dtype.itemsize,
        bytes_per_device=math.prod(sharding.shard_shape(stored.shape)) * value.dtype.itemsize,
        note=_uneven_note(value.shape, stored.shape, axes, spec, placement, query_heads),
        stages=placement.stages if is_stacked(axes) and spec[0] else 1,
    )


def _spec_of(sharding: Sharding, ndim: int) -> _Spec:
    """Mesh axes of size 1 are left out."""
    spec: list[tuple[str, ...]] = [()] * ndim
    if isinstance(sharding, NamedSharding):
        for dim, names in enumerate(sharding.spec):
            spec[dim] = tuple(name for name in jax.tree.leaves(names) if sharding.mesh.shape[name] > 1)
    return tuple(spec)


def _uneven_note(
    shape: Sequence[int],
    stored_shape: Sequence[int],
    axes: Axes,
    spec: _Spec,
    placement: Placement,
    query_heads: int | None,
) -> str:
    """What the first dimension that does not divide by its mesh axes costs, if there is one."""
    for name, length, stored_length in zip(axes, shape, stored_shape, strict=True):
        ways = placement.ways(name)
        if length % ways == 0:
            continue
        if name == LAYERS and placement.stages > 1:
            return f"{length} layers do not divide by stage={ways}, so the stages store and run {stored_length}."
        if name == "kv_heads":
            groups = key_value_groups(query_heads or length, length, ways)
            cost = math.ceil(groups / ways) * ways / length
            work = f"they are repeated to {groups}, {cost:.3g}x the work of an even split"
            stored = "stored along another dimension, and gathered for each use"
        else:
            largest = math.ceil(length / ways)
            busy = math.ceil(length / largest)
            cost = largest * ways / length
            work = f"{busy} devices compute up to {largest:,} each, {cost:.2f}x the time of an even split"
            stored = "stored along another dimension, and moved by an all-to-all each way"
        mesh_axes = placement.mesh_axes(name)
        if set(mesh_axes).isdisjoint(itertools.chain(*spec)):
            stored = "stored whole, since no dimension divides"
        elif stored_length > length:
            stored = f"stored with padding, as {stored_length:,}"
        return f"{name}={length:,} does not divide by {' x '.join(mesh_axes)}={ways}: {work}. It is {stored}."
    return ""


def _device_names(mesh: Mesh | AbstractMesh) -> list[list[str]]:
    if isinstance(mesh, Mesh):
        names = [f"{device.platform.upper()} {device.id}" for device in mesh.devices.flat]
        hosts = [device.process_index for device in mesh.devices.flat]
        if len(set(hosts)) > 1:
            names = [f"host {host} {name}" for host, name in zip(hosts, names, strict=True)]
    else:
        names = [str(number) for number in range(mesh.size)]
    grid = np.moveaxis(np.reshape(names, mesh.axis_sizes), mesh.axis_names.index(_COLUMN_AXIS), -1)
    return grid.reshape(-1, mesh.shape[_COLUMN_AXIS]).tolist()


def _title(parameter: Placed) -> str:
    title = parameter.path
    if parameter.count > 1:
        title += f" (x{parameter.count})"
    if parameter.frozen:
        title += " (frozen)"
    return title


def _dimensions(parameter: Placed) -> str:
    pairs = zip(parameter.axes, parameter.shape, strict=True)
    return ", ".join(f"{name}={length}" if name else str(length) for name, length in pairs)


def _splits(parameter: Placed) -> str:
    splits = ["layers over stage"] if parameter.stages > 1 else []
    for dim, mesh_axes in enumerate(parameter.placement):
        if mesh_axes:
            name = parameter.axes[dim] or f"dim {dim}"
            splits.append(f"{name} over {'+'.join(mesh_axes)}")
    return ", ".join(splits) or "whole"
