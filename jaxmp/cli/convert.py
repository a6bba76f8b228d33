"""`convert_torch_ckpt`."""

import math
import textwrap
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from jaxmp.cli.common import GENERAL, Command, json_option
from jaxmp.cli.flags import flags
from jaxmp.cli.model import DTYPES, POSITIVE, ReadOptions
from jaxmp.cli.opening import resolve
from jaxmp.cli.output import print_json
from jaxmp.errors import JaxmpError
from jaxmp.stores.mirror import is_mirror, place

if TYPE_CHECKING:
    from jaxmp.converters.checkpoint import Checkpoint
    from jaxmp.converters.convert import Conversion

_LABEL_WIDTH = 11


@dataclass(frozen=True, kw_only=True)
class ConvertJob:
    to: Literal["hf", "glm", "sat", "meta", "peft"] | None = GENERAL.flag(None, "Write this PyTorch layout.")
    mp: int | None = GENERAL.flag(
        None, "With --to glm, sat or meta: the number of shards.", kind=POSITIVE, shown_default="1"
    )
    dtype: str | None = GENERAL.flag(
        None, "Store the weights in this type.", shown_default="as they are", choices=DTYPES
    )
    dry_run: bool = GENERAL.flag(False, "Read only the headers, say what was found, and write nothing.")
    overwrite: bool = GENERAL.flag(False, "Replace the checkpoint in DST.")

    @property
    def shards(self) -> int:
        return self.mp or 1


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What was found and written. The fields are the keys of --json."""

    source: str
    layout: str
    tag: str | None
    split: int
    architecture: str
    config: dict[str, object]
    parameters: int
    dtypes: list[str]
    tokenizer: str | None
    destination: str | None
    target: str
    target_split: int
    bytes: int
    notices: list[str]
    dry_run: bool
    seconds: float = 0.0


@click.command("convert_torch_ckpt", cls=Command)
@click.argument("src")
@click.argument("dst", type=click.Path(), required=False)
@flags("job", ConvertJob)
@flags("reading", ReadOptions)
@json_option
def main(src: str, dst: str | None, job: ConvertJob, reading: ReadOptions, as_json: bool) -> None:
    """Convert the checkpoint SRC into the new folder DST: a jaxmp checkpoint, or with --to a PyTorch one.

    SRC is a Hub name, or a folder or file from Hugging Face, Meta, THUDM/GLM, SwissArmyTransformer, DeepSpeed
    or jaxmp, at any split. Its layout is detected, and it is never changed.
    """
    if dst is None and not job.dry_run:
        raise click.UsageError("Missing argument 'DST'.")
    if job.mp is not None and job.to is None:
        raise JaxmpError("--mp needs --to glm, sat or meta. A jaxmp checkpoint has no split: it loads on any mesh.")
    started = time.perf_counter()

    import jax

    # Converting needs no accelerator, and should not take the memory of one that is in use.
    jax.config.update("jax_platforms", "cpu")
    destination = None if dst is None else place(dst)
    summary = _convert(src, destination, job, reading)
    summary = replace(summary, seconds=round(time.perf_counter() - started, 2))
    if as_json:
        print_json(asdict(summary))
    else:
        _print_summary(summary)


def _convert(source: str, destination: Path | None, job: ConvertJob, reading: ReadOptions) -> Summary:
    from tqdm import tqdm

    from jaxmp.checkpoint.inputs import check_apart_from_model
    from jaxmp.converters.convert import plan_export, plan_import
    from jaxmp.converters.source import open_resolved
    from jaxmp.dtypes import float_dtype

    if destination is not None and not job.dry_run:  # before the source is downloaded or read
        check_apart_from_model(destination, [place(source)])
        _check_destination(destination, job)
    checkpoint = open_resolved(resolve(source, reading), headers_only=job.dry_run)
    if job.dtype is not None:
        checkpoint = checkpoint.astype(float_dtype(job.dtype))
    conversion = plan_import(checkpoint) if job.to is None else plan_export(checkpoint, job.to, job.shards)
    summary = _summarise(checkpoint, conversion, destination, job)
    if destination is None:
        return summary

    check_apart_from_model(destination, checkpoint.sources.paths)
    if job.dry_run:
        try:
            _check_destination(destination, job)
        except (JaxmpError, OSError) as problem:
            summary.notices.append(str(problem))
    else:
        with tqdm(total=conversion.size, desc="Converting", unit="B", unit_scale=True, mininterval=0.5) as bar:
            conversion.write(destination, job.overwrite, bar.update)
    return summary


def _check_destination(destination: Path, job: ConvertJob) -> None:
    from jaxmp.checkpoint.folder import check_destination
    from jaxmp.checkpoint.remote import check_export_destination

    if is_mirror(destination) and job.to is not None:
        check_export_destination(destination)
    check_destination(destination, job.overwrite)


def _summarise(
    checkpoint: "Checkpoint", conversion: "Conversion", destination: Path | None, job: ConvertJob
) -> Summary:
    tokenizer = checkpoint.tokenizer
    weights = checkpoint.params.values()
    return Summary(
        source=f"{checkpoint.folder}",
        layout=checkpoint.layout,
        tag=checkpoint.tag,
        split=checkpoint.split,
        architecture=checkpoint.config.architecture,
        config=asdict(checkpoint.config),
        parameters=sum(math.prod(weight.shape) for weight in weights),
        dtypes=sorted({weight.dtype.name for weight in weights}),
        tokenizer=None if tokenizer is None else f"{tokenizer.settings.family}, {len(tokenizer):,} ids",
        destination=None if destination is None else f"{destination}",
        target=conversion.title,
        target_split=job.shards,
        bytes=conversion.size,
        notices=[*checkpoint.notices, *conversion.notices],
        dry_run=job.dry_run,
    )


def _print_summary(summary: Summary) -> None:
    source = summary.source
    if summary.tag:
        source += f" (tag {summary.tag})"
    config = ", ".join(f"{name}={value}" for name, value in summary.config.items() if value not in (None, ()))
    target = summary.target
    if summary.target_split > 1:
        target += f", {_shards(summary.target_split)}"
    target += f", {summary.bytes / 1e6:,.1f} MB"

    _print_row("Source", source)
    _print_row("Layout", summary.layout)
    _print_row("Split", _shards(summary.split))
    _print_row("Config", *textwrap.wrap(f"{summary.architecture}: {config}", 100))
    _print_row("Size", f"{summary.parameters:,} parameters in {' and '.join(summary.dtypes)}")
    _print_row("Tokenizer", summary.tokenizer or "none")
    if summary.dry_run:
        _print_row("Dry run", f"the headers fit together; nothing was written (target: {target})")
    else:
        _print_row("Wrote", f"{summary.destination} ({target}) in {summary.seconds:.1f} s")
    for notice in summary.notices:
        _print_row("Notice", notice)


def _print_row(label: str, first_line: str, *other_lines: str) -> None:
    click.echo(f"{label}:".ljust(_LABEL_WIDTH) + first_line)
    for line in other_lines:
        click.echo(" " * _LABEL_WIDTH + line)


def _shards(count: int) -> str:
    return "1 shard" if count == 1 else f"{count} shards"
