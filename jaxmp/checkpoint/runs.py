"""A training run's folder, as a source of checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxmp.checkpoint.format import is_whole
from jaxmp.checkpoint.manifest import is_checkpoint, read_manifest
from jaxmp.errors import DamagedCheckpoint, JaxmpError, unknown
from jaxmp.stores import objects
from jaxmp.stores.mirror import is_mirror

RECORD = "run.json"
CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
OPTIONS = "options.toml"


def is_run(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def run_of(checkpoint: Path) -> Path | None:
    """The run that `checkpoint` belongs to, if any."""
    run = checkpoint.parent.parent
    return run if checkpoint.parent.name == CHECKPOINTS and checkpoint.name.isdecimal() and is_run(run) else None


def saved_steps(run: Path) -> dict[int, Path]:
    """The run's complete checkpoints, the oldest first."""
    found = [path for path in (run / CHECKPOINTS).glob("[0-9]*") if path.name.isdecimal() and is_checkpoint(path)]
    return dict(sorted((int(path.name), path) for path in found))


def pin(checkpoint: Path) -> None:
    """If it is one of a run's, keep that run from removing it."""
    if run_of(checkpoint) and not is_pinned(checkpoint):
        checkpoint.with_suffix(".keep").write_text(
            "An adapter was trained on this checkpoint. While this file is here, it stays.\n"
        )
        if is_mirror(checkpoint):
            objects.upload(checkpoint.with_suffix(".keep"))


def is_pinned(checkpoint: Path) -> bool:
    note = checkpoint.with_suffix(".keep")
    return objects.exists(note) if is_mirror(checkpoint) else note.exists()


def pick_checkpoint(folder: Path, tag: str | int | None = None) -> Path:
    """`folder`, or if it is a run, its checkpoint `tag`: a step, "latest" or "best". The default is the best."""
    if not is_run(folder):
        return folder
    steps = saved_steps(folder)
    if not steps:
        raise JaxmpError(f"The run in {folder} has saved no checkpoint yet. Let it train until its first save.")
    tags = {str(step): path for step, path in steps.items()}
    tags["latest"] = steps[max(steps)]
    if str(tag) in tags:  # before any manifest is read: the latest may be damaged
        return tags[str(tag)]
    best = read_manifest(tags["latest"]).get("run", {}).get("best_step")
    if best in steps:
        tags["best"] = steps[best]
    if tag is not None and tag not in tags:
        raise unknown(f"checkpoint of {folder}:", tag, tags)
    return tags.get("best", tags["latest"])


@contextmanager
def naming_a_whole_checkpoint() -> Iterator[None]:
    """Apply `name_a_whole_checkpoint` to an error that passes through."""
    try:
        yield
    except DamagedCheckpoint as error:
        name_a_whole_checkpoint(error)
        raise


def name_a_whole_checkpoint(error: DamagedCheckpoint) -> None:
    """If the damaged checkpoint is one of a run's, have the error say which other one is whole."""
    run = run_of(error.folder)
    if error.remedy is None and run is not None:
        error.remedy = _recovery_advice(run, error.folder)


def _recovery_advice(run: Path, damaged: Path) -> str:
    steps = saved_steps(run)
    others = [step for step in reversed(steps) if steps[step] != damaged]
    whole = next((step for step in others if is_whole(steps[step])), None)
    if whole is None:
        return "The run has no other whole checkpoint. Copy it again, or start afresh in another output folder."
    remedy = f'The checkpoint of step {whole} is whole: --tag {whole} (in Python, tag="{whole}") opens it.'
    later = [str(step) for step in steps if step > whole]
    if later:
        remedy += f" To resume from it, move {' and '.join(later)} out of {run / CHECKPOINTS}."
    return remedy
