"""Continuing a run from its checkpoint, if it is still the same run."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from flax import nnx

from jaxmp.checkpoint.manifest import read_manifest
from jaxmp.checkpoint.reader import read_tensors
from jaxmp.checkpoint.signature import first_difference, signature_of
from jaxmp.checkpoint.weights import tensors_of
from jaxmp.errors import DamagedCheckpoint, JaxmpError, warn
from jaxmp.nn.provenance import provenance_of
from jaxmp.stores.mirror import identity_of_place
from jaxmp.training.frozen import Modules
from jaxmp.training.job import Job
from jaxmp.training.optimizer import AdamW
from jaxmp.training.run_state import RunState
from jaxmp.training.step import TrainStep

_DIFFERENT = {"model": "a different model", "data": "different data"}
_HASHES = ("fingerprint", "trained_tokens")


class Start(NamedTuple):
    """Where a call of `fit` begins."""

    state: RunState
    optimizer_has_changed: bool = False
    log_checksum: str | None = None  # of metrics.jsonl, when the checkpoint was saved


def resume(step: TrainStep, job: Job, fresh: RunState, run: Path, checkpoint: Path) -> Start:
    """Restore `step` from the run's `checkpoint`. `fresh` is the state with which a new run would start."""
    manifest = read_manifest(checkpoint)
    if "run" not in manifest:
        raise JaxmpError(f"{checkpoint} was not written by a Trainer. Move it out of {run}.")
    state = RunState(**manifest["run"])
    if job.data.corrected:
        _take_corrected_examples(state, fresh, run)
    difference = (
        _identity_difference(state, fresh)
        or _weights_difference(state, step.model, run, checkpoint)
        or _frozen_difference(state, step.others.modules)
    )
    if difference:
        raise JaxmpError(
            f"{run} holds a run with {difference}. To resume, give what the run was started with. "
            f"{how_to_start_afresh(run)}"
        )
    try:
        step.restore(checkpoint)
    except DamagedCheckpoint:
        raise
    except JaxmpError as error:
        raise JaxmpError(f"Cannot resume {run}. {error} {how_to_start_afresh(run)}") from error

    if state.judged_by != fresh.judged_by:
        if state.best_step is not None:
            warn(f"The evaluation has changed, so step {state.best_step} no longer counts as the best.")
        state.forget_best()
        state.judged_by = fresh.judged_by

    changes = _optimizer_changes(manifest.get("options", {}), job.record)
    if changes:
        if job.has_steps_left(step.count, state):
            effect = f"That applies from step {step.count + 1}."
        else:
            effect = "That has no effect, because the run has finished: the result is the earlier one."
        warn(f"The optimiser has changed since {run} was saved: {changes}. {effect} {how_to_start_afresh(run)}")
    return Start(state, bool(changes), manifest.get("log_checksum"))


def how_to_start_afresh(run: Path) -> str:
    return f"To start afresh, choose another output folder (--out; in Python, out=). It can take {run} as its model."


def _take_corrected_examples(stored: RunState, fresh: RunState, run: Path) -> None:
    """Let a run of release 0.1.0, which has fewer facts of its data, go on although its files are now read whole."""
    old, new = stored.identity["data"], fresh.identity["data"]
    if old.keys() == new.keys():
        return
    warn(
        f"{run} was started by jaxmp 0.1.0, which may have read these examples wrongly: it ignored system prompts, "
        "tools, weights and some settings of tokenizers. The run goes on with the corrected examples. "
        "They cannot be compared with the earlier ones, so check that the data and the task's options are the same."
    )
    stored.identity["data"] = new | {name: old[name] for name in ("batch_size", "seed")}


def _identity_difference(stored: RunState, fresh: RunState) -> str | None:
    for kind, facts in stored.identity.items():
        for name, old in facts.items():
            new = fresh.identity[kind].get(name)
            if new != old:
                detail = "the examples differ" if name in _HASHES else f"{name} was {old!r:.200}, not {new!r:.200}"
                return f"{_DIFFERENT[kind]}: {detail}"
    return None


def _weights_difference(stored: RunState, model: nnx.Module, run: Path, checkpoint: Path) -> str | None:
    """The model may have the run's first weights, those of its checkpoint, or any that it got in this very run."""
    if identity_of_place(run) in provenance_of(model).runs:
        return None
    tensors = tensors_of(model)
    path = first_difference(stored.first_weights, tensors)
    if path and first_difference(signature_of(read_tensors(checkpoint)), tensors):
        return f"{_DIFFERENT['model']}: {path} started from other values"
    return None


def _frozen_difference(stored: RunState, modules: Modules) -> str | None:
    """Checkpoints do not hold the frozen modules, so they must be given again."""
    if stored.frozen_weights.keys() != modules.keys():
        return f"the frozen modules {sorted(stored.frozen_weights)}, and not {sorted(modules)}"
    for name, signature in stored.frozen_weights.items():
        if path := first_difference(signature, tensors_of(modules[name])):
            return (
                f"a different frozen model {name!r}, such as the model before it was trained: {path} had other values"
            )
    return None


def _optimizer_changes(old: Mapping[str, object], new: Mapping[str, object]) -> str:
    """The settings of AdamW that differ between two records of options, in words."""
    names = [field.name for field in fields(AdamW) if field.name in old and field.name in new]
    return "; ".join(f"{name} was {old[name]}, and is now {new[name]}" for name in names if old[name] != new[name])
