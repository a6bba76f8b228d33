"""`check`: whether a model does on a mesh what it does on one device."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from rich.console import RenderableType

from jaxmp.analysis.advice import warnings_of
from jaxmp.analysis.compare import Stage, stages_of
from jaxmp.analysis.observe import Observed, observe
from jaxmp.analysis.render import Report, Table, paragraph
from jaxmp.dtypes import is_float
from jaxmp.errors import JaxmpError, JaxmpWarning, real_number, unknown, whole_number
from jaxmp.nn.building import create, shard
from jaxmp.nn.experts.layer import route_by_position
from jaxmp.nn.setup import Setup, make_setup, set_setup, setup_holders, setup_of
from jaxmp.sharding.rules import DEFAULT_RULES
from jaxmp.training.batch import to_arrays
from jaxmp.training.frozen import checked_frozen
from jaxmp.training.loss import lm_loss
from jaxmp.training.result import LossFn
from jaxmp.types import PyTree

_MODEL_OPTIONS = ("fsdp", "remat", "sequence_parallel", "rules")
_STEP_OPTIONS = ("microbatches", "shard_optimizer", "offload", "trainable", "runner", "frozen")
_NEAR_TIE = (
    "With the routers' own choices the runs differed, as they do when rounding decides a near-tie between two experts. "
    "These figures are from a second comparison, in which each token's position chose its experts."
)


@dataclass(frozen=True, repr=False)
class Checked(Report):
    """`module` is the path of the first module that differs: "" for the model itself, or "loss_fn"."""

    ok: bool
    module: str | None
    message: str
    mesh: dict[str, int]
    reference_mesh: dict[str, int]
    stages: list[Stage]
    warnings: list[str]

    def __bool__(self) -> bool:
        return self.ok

    def blocks(self) -> list[RenderableType]:
        numbers = "Count", "Difference", "Limit"
        table = Table("Compared", *numbers, "Result", "At", numeric=numbers)
        for stage in self.stages:
            table.add_row(
                stage.name,
                f"{stage.compared:,}",
                f"{stage.error:.1e}",
                f"{stage.tolerance:.0e}",
                "ok" if stage.ok else "DIFFERS",
                stage.where if stage.error else "",
                tone=None if stage.ok else "bad",
            )
        return [
            paragraph(self.message, "good" if self.ok else "bad"),
            table,
            *(paragraph(f"Warning: {warning}", "warn") for warning in self.warnings),
        ]


def check(
    build: Callable[[nnx.Rngs], nnx.Module] | nnx.Module,
    loss_fn: LossFn | None,
    batch: PyTree,
    *,
    mesh: Mesh,
    reference_mesh: Mesh | None = None,
    steps: int = 3,
    seed: int = 0,
    tolerance: float = 1e-3,
    **options: object,
) -> Checked:
    """Compare the model on `mesh` with the same model on one device, or on `reference_mesh`.

    Both run in float32 with dropout on, one after the other. It compares the initial weights, what passes in and
    out of each module, the loss, the gradients and `steps` Adam steps. `build` may also be a model, which is
    copied with its options. A `loss_fn` of None is `lm_loss`. `options` are the memory options of `init` and
    `train_step`, for the mesh's side. The modules of `frozen` are copied to each side.
    """
    make: Callable[[Setup], nnx.Module]
    if isinstance(build, nnx.Module):
        make = partial(_float32_copy, build)
        options = _options_of(build) | options
    else:
        make = partial(create, build, param_dtype="float32", seed=seed)
    return compare_meshes(make, loss_fn, batch, mesh, reference_mesh, steps, seed, tolerance, options)


def compare_meshes(
    make: Callable[[Setup], nnx.Module],
    loss_fn: LossFn | None,
    batch: PyTree,
    mesh: Mesh,
    reference_mesh: Mesh | None,
    steps: int,
    seed: int,
    tolerance: float,
    options: Mapping[str, object],
) -> Checked:
    """`check`, for a model that `make` builds or loads afresh for each side."""
    for name in options:
        if name not in _MODEL_OPTIONS + _STEP_OPTIONS:
            raise unknown("option of check", name, _MODEL_OPTIONS + _STEP_OPTIONS, "It always runs in float32.")
    frozen = checked_frozen(options.get("frozen"), loss_fn)
    whole_number("steps", steps)
    real_number("tolerance", tolerance)
    setup = make_setup(mesh, **_only(options, _MODEL_OPTIONS))
    # A model that needs a reference mesh may need all of that mesh's memory.
    reference_setup = make_setup(reference_mesh, fsdp=reference_mesh is not None)
    # The rules are checked against `mesh`, whose axes the reference may lack.
    rules = make_setup(mesh, **_only(options, ["rules"])).placement.rules
    reference_setup = replace(reference_setup, placement=replace(reference_setup.placement, rules=rules))
    if setup.placement.mesh == reference_setup.placement.mesh:
        raise JaxmpError("The mesh is the same as the reference, so there is nothing to compare. Give a larger mesh.")

    def run(setup: Setup, step_options: Iterable[str], by_position: bool) -> Observed:
        model = make(setup)
        others = {name: _float32_copy(module, setup) for name, module in frozen.items()}
        if by_position:
            for module in (model, *others.values()):
                route_by_position(module)
        keywords = _only(options, step_options) | {"frozen": others}
        with jax.default_matmul_precision("highest"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Step .* was skipped", JaxmpWarning)  # the report says so
            return observe(model, loss_fn or lm_loss, to_arrays(batch), steps, seed, keywords)

    def compare(*, by_position: bool) -> tuple[Checked, bool]:
        """The report, and whether a near-tie could explain a mismatch in it."""
        reference = run(reference_setup, ["trainable"], by_position)
        if reference.skipped:
            raise JaxmpError(
                "The loss or a gradient is not finite on the reference too. Check the batch and the model."
            )
        found = run(setup, _STEP_OPTIONS, by_position)
        return _report(reference, found, tolerance), found.is_sparse and not found.skipped

    report, may_be_a_tie = compare(by_position=False)
    if report.ok or not may_be_a_tie:
        return report
    # No tolerance would do: a token that changes its expert changes everything after it. A real fault stays.
    report, _ = compare(by_position=True)
    return replace(report, warnings=[_NEAR_TIE, *report.warnings]) if report.ok else report


def _report(reference: Observed, found: Observed, tolerance: float) -> Checked:
    stages = stages_of(reference, found, tolerance)
    failure = next((stage for stage in stages if not stage.ok), None)
    name, reference_name = _mesh_name(found.explanation.mesh), _mesh_name(reference.explanation.mesh)
    if failure is None:
        message = f"OK: on {name} the model does what it does on {reference_name}."
    else:
        message = f"MISMATCH between {name} and {reference_name}. The first difference is in {failure.where}."
    return Checked(
        ok=failure is None,
        module=None if failure is None else failure.module,
        message=message,
        mesh=found.explanation.mesh,
        reference_mesh=reference.explanation.mesh,
        stages=stages,
        warnings=warnings_of(found),
    )


def _options_of(model: nnx.Module) -> dict[str, object]:
    """The options with which `model` runs now. Sequence parallelism is among its rules."""
    setup = setup_of(model)
    rules = {name: axes for name, axes in setup.placement.rules.table if DEFAULT_RULES.get(name) != axes}
    # As an option it applies to the mesh's side only, and the caller can turn it off.
    sequence_parallel = rules.get("seq") == ("model",)
    if sequence_parallel:
        del rules["seq"]
    return {
        "fsdp": setup.placement.fsdp,
        "remat": setup.execution.remat,
        "sequence_parallel": sequence_parallel,
        "rules": rules,
    }


def _float32_copy(model: nnx.Module, setup: Setup) -> nnx.Module:
    def widened(x: jax.Array) -> jax.Array:
        return x.astype(np.float32) if is_float(x.dtype) and x.dtype != np.float32 else x.copy()

    graphdef, state = nnx.split(model)
    copy = nnx.merge(graphdef, jax.tree.map(widened, state))
    set_setup(copy, setup)
    for module in setup_holders(copy):
        if hasattr(module, "param_dtype") and hasattr(module, "dtype"):  # a stock NNX layer has its own setting
            module.dtype = np.float32
    return shard(copy, setup.placement.mesh)


def _only(options: Mapping[str, object], names: Iterable[str]) -> dict[str, Any]:
    """The options among `names`, as keywords for a function that checks their values."""
    return {name: options[name] for name in names if name in options}


def _mesh_name(sizes: Mapping[str, int]) -> str:
    if math.prod(sizes.values()) == 1:
        return "one device"
    return ",".join(f"{axis}={size}" for axis, size in sizes.items())
