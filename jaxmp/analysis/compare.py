"""Comparing what was observed on two meshes, stage by stage."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxmp.analysis.observe import Observed, Snapshots
from jaxmp.analysis.snapshot import Snapshot, snapshot

# A value at a ReLU's kink may round to either side, which moves gradients far more than outputs.
_GRADIENT_SLACK = 10
_STATE_FLOOR = 1e-3  # added to the norm of other state, which may be all zeros
_TINY = 1e-30  # keeps 0 / 0 out


@dataclass(frozen=True)
class Stage:
    """`error` is the largest norm of a difference, over the reference's norm, and `where` is where it is.

    If the stage fails, they are those of its first failure.
    """

    name: str
    compared: int
    error: float
    tolerance: float
    where: str
    module: str
    ok: bool


class _Difference(NamedTuple):
    error: float
    where: str  # in words that follow "The first difference is in"
    module: str = ""


def stages_of(reference: Observed, found: Observed, tolerance: float) -> list[Stage]:
    """The stages in the order in which a fault would spread, so that the first to fail is nearest to the cause."""
    return [
        _stage("initial weights", _weights(reference, found), 0),
        _stage("module outputs", _activations(reference, found), tolerance),
        _stage("loss", _losses(reference, found), tolerance),
        _stage("gradients", _gradients(reference, found), _GRADIENT_SLACK * tolerance),
        _stage("optimiser steps", _steps(reference, found), _GRADIENT_SLACK * tolerance),
    ]


def _stage(name: str, compared: Iterable[_Difference], tolerance: float) -> Stage:
    differences = list(compared)
    failures = [each for each in differences if each.error > tolerance]
    shown = failures[0] if failures else max(differences, default=_Difference(0.0, ""))
    return Stage(name, len(differences), shown.error, tolerance, shown.where, shown.module, ok=not failures)


def _weights(reference: Observed, found: Observed) -> Iterator[_Difference]:
    paths = reference.weights | found.weights
    return _by_path(reference.weights, found.weights, paths, "the initial value of")


def _activations(reference: Observed, found: Observed) -> Iterator[_Difference]:
    """A model may take other paths on a mesh, as attention does when it fuses, so only calls on both sides count."""
    reference_calls, found_calls = _calls(reference), _calls(found)
    seen: dict[tuple[str, str | None], int] = defaultdict(int)
    for wanted in reference.activations:
        site = wanted.module, wanted.callee
        number = seen[site]
        seen[site] += 1
        if len(found_calls[site]) != len(reference_calls[site]):
            continue
        arrays = found_calls[site][number]
        if len(arrays) != len(wanted.arrays):
            continue

        module = wanted.module or "the model"
        if wanted.callee is None:
            where = f"the output of {module}"
        else:
            where = f"the code of {module}, before it calls {wanted.callee or 'the model'}"
        yield _Difference(max(map(_error, wanted.arrays, arrays)), where, wanted.module)


def _calls(observed: Observed) -> dict[tuple[str, str | None], list[list[Snapshot]]]:
    """The arrays of each call, by module and callee."""
    calls = defaultdict(list)
    for each in observed.activations:
        calls[each.module, each.callee].append(each.arrays)
    return calls


def _losses(reference: Observed, found: Observed) -> Iterator[_Difference]:
    first = _scalar_error(reference.losses[0], found.losses[0])
    yield _Difference(first, "the loss, as loss_fn computes it from the model's outputs", "loss_fn")
    yield _Difference(_scalar_error(reference.eval_loss, found.eval_loss), "the loss in eval mode, without dropout")


def _gradients(reference: Observed, found: Observed) -> Iterator[_Difference]:
    if found.skipped:
        yield _Difference(math.inf, "gradients that are not finite")
    # A wrong gradient spoils those of every module that ran before it, so the one to blame is the last that ran.
    paths = _last_used_first(reference)
    yield from _by_path(reference.gradients, found.gradients, paths, "the gradient of", _gradient_floor(reference))


def _steps(reference: Observed, found: Observed) -> Iterator[_Difference]:
    for index in range(1, len(reference.losses)):
        error = _scalar_error(reference.losses[index], found.losses[index])
        yield _Difference(error, f"the loss of step {index + 1}")

    # Adam blows up a gradient that is only rounding error, so the weights that have one are left out.
    floor = _gradient_floor(reference)
    moved = [path for path, gradient in reference.gradients.items() if gradient.norm >= floor and path in found.changes]
    distance = math.hypot(*(found.changes[path].distance(reference.changes[path]) for path in moved))
    norm = math.hypot(*(reference.changes[path].norm for path in moved))
    yield _Difference(distance / (norm + _TINY), "the weights after the steps")

    yield from _by_path(reference.state, found.state, reference.state, "the state", _STATE_FLOOR)


def _gradient_floor(reference: Observed) -> float:
    """Some gradients are zero but for rounding. Their errors are measured against this share of a typical norm."""
    norms = [gradient.norm for gradient in reference.gradients.values()]
    return 1e-3 * math.hypot(*norms) / math.sqrt(len(norms))


def _last_used_first(observed: Observed) -> list[str]:
    """The paths of the gradients, in the order of the backward pass."""
    returned_at: dict[str, int] = {}
    for number, each in enumerate(observed.activations):
        if each.callee is None:
            returned_at.setdefault(each.module, number)

    def used_at(path: str) -> int:
        """When the innermost recorded module around the weight first returned."""
        while path:
            if path in returned_at:
                return returned_at[path]
            path = _parent(path)
        return -1

    return sorted(observed.gradients, key=used_at, reverse=True)


def _by_path(
    reference: Snapshots, found: Snapshots, paths: Iterable[str], what: str, floor: float = 0
) -> Iterator[_Difference]:
    for path in paths:
        error = _error(reference[path], found[path], floor) if path in reference and path in found else math.inf
        yield _Difference(error, f"{what} {path}", _parent(path))


def _error(reference: Snapshot, found: Snapshot, floor: float = 0) -> float:
    return found.distance(reference) / (reference.norm + floor + _TINY)


def _scalar_error(reference: float, found: float) -> float:
    return _error(snapshot(reference), snapshot(found))


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
