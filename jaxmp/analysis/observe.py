"""Running a model on one mesh, and keeping on the host what `check` compares."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxmp.analysis.collectives import Collective, collectives_of
from jaxmp.analysis.explain import Explanation, explain
from jaxmp.analysis.snapshot import Snapshot, snapshot
from jaxmp.analysis.sparsity import idle_expert_axis
from jaxmp.checkpoint.weights import tensors_of
from jaxmp.nn.dropout import reseed
from jaxmp.nn.experts.layer import sparse_layers
from jaxmp.nn.paths import places
from jaxmp.nn.setup import placement_of
from jaxmp.nn.taps import Event, Repeated, recording, tap
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.seeds import seed_key
from jaxmp.training.batch import check_batch, place_batch
from jaxmp.training.frozen import Frozen
from jaxmp.training.result import LossFn, checked_result
from jaxmp.training.step import train_step
from jaxmp.types import PyTree

# A check keeps six copies of the weights on the host. Above this many bytes of weights it keeps sketches instead.
_MOST_BYTES_KEPT_WHOLE = 2**28
# A large epsilon keeps Adam from blowing up gradients that are only rounding errors, such as a key bias's.
_OPTIMIZER = optax.adam(1e-4, eps=1e-6)

Snapshots = dict[str, Snapshot]  # by their paths in a checkpoint, without the group


@dataclass(frozen=True)
class Activations:
    """The arrays that `module` returned; or with `callee`, those that its own code passed to that module."""

    module: str
    callee: str | None
    arrays: list[Snapshot]


@dataclass(frozen=True, kw_only=True)
class Observed:
    """One side of a check."""

    weights: Snapshots  # before the first step
    activations: list[Activations]  # of the first step's forward pass, in order
    gradients: Snapshots  # of the first step
    losses: list[float]  # of each step
    eval_loss: float  # before the first step, without dropout
    changes: Snapshots  # of the trainable weights, over all steps
    state: Snapshots  # other than the weights, such as running statistics, after the last step
    skipped: int  # steps whose loss or gradients were not finite
    untouched: list[str]  # trainable weights that had no gradient in any step
    placement: Placement
    explanation: Explanation
    collectives: list[Collective]
    is_sparse: bool
    mesh_warnings: list[str]


def observe(
    model: nnx.Module, loss_fn: LossFn, batch: PyTree, steps: int, seed: int, step_options: Mapping[str, Any]
) -> Observed:
    """Train `model` in place for `steps` steps on `batch`. `step_options` go to `train_step`."""
    check_batch(model, loss_fn, batch)
    step = train_step(model, _OPTIMIZER, loss_fn, seed=seed, **step_options)
    placement = placement_of(model)
    explanation = explain(model)
    keep = partial(snapshot, whole=explanation.bytes <= _MOST_BYTES_KEPT_WHOLE)

    def snapshots(tree: PyTree) -> Iterator[tuple[str, Snapshot]]:
        for path, tensor in tensors_of(tree).items():
            yield path.partition(".")[2], keep(tensor.read())

    weights = dict(snapshots(nnx.state(model, nnx.Param)))
    events, eval_loss = _forward(model, loss_fn, batch, seed, step.others.argument)
    activations = list(_layer_by_layer(events, keep))

    losses = [float(step(batch)["loss"])]
    # After one step, Adam's first moment is a tenth of the gradient.
    gradients = dict(snapshots(step.optimizer_state[0].mu))
    losses += [float(step(batch)["loss"]) for _ in range(steps - 1)]

    changes = {
        path: trained.minus(weights[path])
        for path, trained in snapshots(nnx.state(model, nnx.Param))
        if path in gradients
    }
    # LoRA's A has no gradient in the first step, so this looks at the moment after all of them.
    untouched = [path for path, moment in snapshots(step.optimizer_state[0].mu) if moment.norm == 0]
    state = dict(snapshots(nnx.state(model, nnx.Not((nnx.Param, nnx.RngState)))))

    collectives = []
    if placement.mesh is not None and not placement.single_device:
        collectives = collectives_of(step.lower(batch).compile(), placement.mesh)
    return Observed(
        weights=weights,
        activations=activations,
        gradients=gradients,
        losses=losses,
        eval_loss=float(eval_loss),
        changes=changes,
        state=state,
        skipped=step.skipped,
        untouched=untouched,
        placement=placement,
        explanation=explanation,
        collectives=collectives,
        is_sparse=bool(sparse_layers(model)),
        mesh_warnings=idle_expert_axis(model),
    )


def _forward(
    model: nnx.Module, loss_fn: LossFn, batch: PyTree, seed: int, others: Frozen
) -> tuple[list[Event | Repeated], np.ndarray]:
    """The events of the first training step's forward pass, dropout included, and the summed loss in eval mode."""
    graphdef, state = nnx.split(model)
    placement = placement_of(model)

    def forward(
        state: nnx.State, batch: PyTree, key: jax.Array, others: Frozen
    ) -> tuple[list[Event | Repeated], jax.Array]:
        training = nnx.merge(graphdef, state, copy=True)
        training.train()
        reseed(training, key, jnp.uint32(0))
        # One by one, since the groups of a mixed `Stack` share their paths.
        for path, module in list(places(training)):
            tap({path: module})
        with recording() as events:
            checked_result(loss_fn(training, batch, **others.modules()))

        evaluating = nnx.merge(graphdef, state, copy=True)
        evaluating.eval()
        return events, loss_fn(evaluating, batch, **others.modules())[0]

    program = jax.jit(forward, out_shardings=placement.storage((), ()))  # replicated, so that every host can read it
    return jax.device_get(program(state, place_batch(batch, placement), seed_key(seed), others))


def _layer_by_layer(
    events: list[Event | Repeated],
    keep: Callable[[np.ndarray], Snapshot],
    rows: tuple[int, ...] = (),
    layers: tuple[int, ...] = (),
) -> Iterator[Activations]:
    """The events, with those of a `Stack` repeated for each of its layers.

    `rows` index the events' stacked arrays, and `layers` are the numbers of the same layers in their stacks.
    """

    def numbered(path: str) -> str:
        for layer in layers:
            path = path.replace("*", str(layer), 1)
        return path

    for event in events:
        if isinstance(event, Repeated):
            for row in range(event.count):
                yield from _layer_by_layer(event.events, keep, (*rows, row), (*layers, event.first + row))
        else:
            callee = None if event.callee is None else numbered(event.callee)
            yield Activations(numbered(event.module), callee, [keep(np.asarray(x)[rows]) for x in event.arrays])
