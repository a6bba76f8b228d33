"""The files that a model is read from, which no output may replace."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxmp.checkpoint.contents import checkpoint_files
from jaxmp.checkpoint.runs import METRICS, OPTIONS, RECORD, is_run, run_of, saved_steps
from jaxmp.data.tokenizers import reading
from jaxmp.errors import JaxmpError
from jaxmp.paths import check_apart
from jaxmp.stores.mirror import identity_of_place, is_mirror


def check_apart_from_model(output: Path, sources: Iterable[Path], what: str = "the source") -> None:
    """Raise if writing `output` would replace a file of the `sources`.

    They are checkpoints, runs, tokenizers or files of them. Other files in their folders may be written.
    """
    if is_mirror(output):
        for source in filter(is_mirror, sources):
            if identity_of_place(source).is_relative_to(identity_of_place(output)):
                raise JaxmpError(f"Writing {output} would replace {what}, {source}. Choose another place for it.")
    elif output.exists():
        check_apart(output, (file for source in sources for file in _files_of(source)), what)


def _files_of(source: Path) -> Iterator[Path]:
    yield source
    folder = source if source.is_dir() else source.parent
    yield from sorted(checkpoint_files(folder))
    yield from (folder / name for name in (*reading.FILES, reading.SAVED_SETTINGS))
    yield from folder.glob("*/mp_rank_*_model_states.pt")  # a Megatron run's other tags
    run = folder if is_run(folder) else run_of(folder)
    if run is not None:
        yield from (run / name for name in (RECORD, METRICS, OPTIONS))
        for checkpoint in saved_steps(run).values():
            yield from checkpoint_files(checkpoint)
