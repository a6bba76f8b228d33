"""`jaxmp generate`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from jaxmp.cli.common import Command, json_option
from jaxmp.cli.flags import flags, given_flags
from jaxmp.cli.hosts import HostOptions
from jaxmp.cli.model import POSITIVE, SourceOptions
from jaxmp.cli.opening import ModelSource
from jaxmp.cli.output import is_first_process, print_json, report, status, tell
from jaxmp.cli.prompting import Prompting, PromptingOptions
from jaxmp.errors import JaxmpError
from jaxmp.options.decoding import DECODING, DecodingOptions
from jaxmp.options.flag import JOB

if TYPE_CHECKING:
    from jax.sharding import Mesh

_BATCH_SIZE = 32
_SECONDS_BETWEEN_LOG_LINES = 30


@dataclass(frozen=True, kw_only=True)
class GenerateJob:
    prompts: tuple[str, ...] = JOB.flag(
        (), "A prompt. May be repeated.", name="--prompt", shown_default="standard input"
    )
    input: str | None = JOB.flag(None, "JSON Lines, each with a prompt or messages.", metavar="FILE")
    output: str | None = JOB.flag(None, "For those lines, each with its text. It is resumed.", metavar="FILE")
    batch_size: int | None = JOB.flag(
        None, "How many of those lines are answered at once.", kind=POSITIVE, shown_default=str(_BATCH_SIZE)
    )
    chat: bool | None = JOB.flag(None, "Use the chat format.", negatable=True, shown_default="for chat models")
    max_new_tokens: int = DECODING.flag(64)

    def __post_init__(self) -> None:
        if (self.input is None) != (self.output is None):
            raise JaxmpError("--input and --output go together: one has the prompts, and the other gets the answers.")
        if self.input is None and self.batch_size is not None:
            raise JaxmpError("--batch-size needs --input. The prompts of a command line are one batch.")


@click.command(cls=Command)
@click.argument("texts", nargs=-1, metavar="[PROMPT]...")
@flags("job", GenerateJob)
@flags("options", PromptingOptions)
@flags("source", SourceOptions)
@given_flags("decoding", DecodingOptions)
@flags("hosts", HostOptions)
@json_option
def generate(
    texts: tuple[str, ...],
    job: GenerateJob,
    options: PromptingOptions,
    source: SourceOptions,
    decoding: dict[str, object],
    hosts: HostOptions,
    as_json: bool,
) -> None:
    """Continue or answer each PROMPT, or each line of --input. A GLM fills the [MASK], [sMASK] and [gMASK] blanks.

    With --input, decoding follows the model's generation_config.json, except where a flag is given.
    """
    if job.chat is False and options.system is not None:
        raise JaxmpError("--system is part of a chat, so it cannot go with --no-chat.")
    if job.input is not None and (texts or job.prompts):
        raise JaxmpError("Give the prompts either in --input or on the command line.")
    prompts = _read_prompts([*job.prompts, *texts]) if job.input is None else []
    mesh = options.open_mesh(hosts)

    from jaxmp.decoding.limits import check_new_tokens

    check_new_tokens(job.max_new_tokens)  # before the model is loaded
    if click.get_current_context().get_parameter_source("max_new_tokens") is not ParameterSource.DEFAULT:
        decoding["max_new_tokens"] = job.max_new_tokens
    prompting = Prompting(ModelSource(source), options)
    if job.input is not None:
        report(_answer_file(job, prompting, decoding, mesh), as_json)
        return

    chosen = prompting.decoding(decoding, {"max_new_tokens": job.max_new_tokens}, follows=False)
    asker = prompting.load(mesh, job.chat)
    status("Generating; the first time, this compiles")
    answers = asker.answers(prompts, chosen)
    if is_first_process():
        _print_answers(prompts, answers, as_json)


def _answer_file(
    job: GenerateJob, prompting: Prompting, decoding: dict[str, object], mesh: "Mesh"
) -> dict[str, object]:
    from tqdm import tqdm

    from jaxmp.checkpoint.signature import signature_of
    from jaxmp.data.examples import digest
    from jaxmp.paths import check_apart, local_path
    from jaxmp.sharding.hosts import Hosts
    from jaxmp.tasks.base import check_output_file
    from jaxmp.tasks.prompts_file import Answers, read_entries

    assert job.input is not None and job.output is not None
    source, output = local_path(job.input), local_path(job.output)
    entries = read_entries(source)
    check_apart(output, [source], "the prompts")
    chosen = prompting.decoding(decoding, {"max_new_tokens": job.max_new_tokens}, follows=True)
    settings = asdict(prompting.source.options) | asdict(prompting.options) | asdict(chosen) | {"chat": job.chat}
    del settings["mesh"]  # it changes no answer
    settings["weights"] = digest(signature_of(prompting.checkpoint.tensors))  # a run may have saved again
    answers = Answers(output, entries, settings)
    hosts = Hosts(mesh)
    done = hosts.on_first(answers.resume)
    result = {"output": str(output), "prompts": len(entries), "answered_before": done}
    if done == len(entries):
        tell(f"{output} has all {done:,} answers already. To generate them again, delete it.")
        return result
    if done:
        tell(f"Resuming: {output} has {done:,} of {len(entries):,} answers.")

    asker = prompting.load(mesh, job.chat)
    check_output_file(output, asker.model, [source])
    interval = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
    with tqdm(total=len(entries), initial=done, unit="prompt", mininterval=interval, disable=not hosts.first) as bar:
        for texts in asker.answer_each(entries[done:], chosen, job.batch_size or _BATCH_SIZE):
            if texts:
                hosts.on_first(partial(answers.add, {done + index: text for index, text in texts.items()}))
                bar.update(len(texts))
    return result


def _read_prompts(arguments: Sequence[str]) -> list[str]:
    """The prompts on the command line, or else the one on standard input."""
    from jaxmp.data.files import decode_text
    from jaxmp.data.records import LONGEST_LINE

    # In an ASCII locale, as in many containers, Python leaves a UTF-8 argument undecoded.
    prompts = [decode_text(text.encode(errors="surrogateescape"), "A prompt") for text in arguments]
    if not prompts and not sys.stdin.isatty():
        piped = sys.stdin.buffer.read(LONGEST_LINE + 1)
        if len(piped) > LONGEST_LINE:
            raise JaxmpError(f"Standard input is longer than the limit for a prompt, {LONGEST_LINE:,} bytes. Cut it.")
        prompts = [decode_text(piped, "Standard input").removesuffix("\n")]
    if not any(prompts):
        raise JaxmpError('There is no prompt. Give one with --prompt "...", or on standard input.')
    return prompts


def _print_answers(prompts: Sequence[str], answers: Sequence[str], as_json: bool) -> None:
    if as_json:
        results = [{"prompt": prompt, "text": answer} for prompt, answer in zip(prompts, answers, strict=True)]
        print_json({"results": results})
    else:
        click.echo("\n".join(answers))
