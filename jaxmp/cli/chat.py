"""`jaxmp chat`."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import click

from jaxmp.cli.common import Command
from jaxmp.cli.flags import as_keywords, flags, given_flags
from jaxmp.cli.hosts import HostOptions
from jaxmp.cli.model import SourceOptions
from jaxmp.cli.opening import ModelSource, Pretrained
from jaxmp.cli.output import is_first_process, status, tell
from jaxmp.cli.prompting import Prompting, PromptingOptions
from jaxmp.errors import JaxmpError
from jaxmp.options.decoding import DECODING, DecodingOptions

if TYPE_CHECKING:
    from jaxmp.tasks.chatting import Chatter

_MOST_NEW_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    max_new_tokens: int | None = DECODING.flag(None, "Of one answer.", shown_default=str(_MOST_NEW_TOKENS))


@click.command(cls=Command)
@flags("job", ChatOptions)
@flags("options", PromptingOptions)
@flags("source", SourceOptions)
@given_flags("decoding", DecodingOptions)
@flags("hosts", HostOptions)
def chat(
    job: ChatOptions, options: PromptingOptions, source: SourceOptions, decoding: dict[str, object], hosts: HostOptions
) -> None:
    """Talk to a chat model, a line at a time. /reset starts anew, and /exit or Ctrl-D ends it.

    Decoding follows the model's generation_config.json, except where a flag is given.
    """
    if decoding.get("num_beams", 1) != 1:
        raise JaxmpError("chat shows each token as it comes, so it takes no --num-beams. Use `jaxmp generate`.")
    mesh = options.open_mesh(hosts)

    from jaxmp.sharding.hosts import Hosts
    from jaxmp.tasks.chatting import Chatter

    prompting = Prompting(ModelSource(source), options)
    tokenizer = prompting.checkpoint.tokenizer
    assert tokenizer is not None
    tokenizer.chat_format()  # raises if there is none, before the weights are read
    positions = Pretrained(prompting.checkpoint).without_weights().position_limit or 2 * _MOST_NEW_TOKENS
    defaults = {"max_new_tokens": min(_MOST_NEW_TOKENS, positions // 2)}
    chosen = prompting.decoding(decoding | as_keywords(job), defaults, follows=True)
    if chosen.num_beams > 1:
        tell("The model's generation_config.json asks for beams, which chat does not use.")
    chatter = Chatter(prompting.load(mesh, chat=True), replace(chosen, num_beams=1))

    status("Type a message, /reset or /exit. Ctrl-C stops an answer. The first answers compile, and so take longer.")
    channel = Hosts(mesh)
    while (line := channel.on_first(_read_line)) not in (None, "/exit", "/quit"):
        if line == "/reset":
            chatter.reset()
        elif line:
            _answer(chatter, line, interactive=sys.stdin.isatty() and len(channel) == 1)


def _read_line() -> str | None:
    """None at the end of the input."""
    from jaxmp.data.files import decode_text
    from jaxmp.data.records import LONGEST_LINE

    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # importing it gives `input` editing and a history
        try:
            return input("> ").strip()
        except EOFError:
            click.echo()
            return None
    line = sys.stdin.buffer.readline(LONGEST_LINE + 1)
    if len(line) > LONGEST_LINE:
        raise JaxmpError(f"A message is longer than the limit, {LONGEST_LINE:,} bytes. Cut it.")
    return decode_text(line, "Standard input").strip() if line else None


def _answer(chatter: "Chatter", message: str, *, interactive: bool) -> None:
    """Someone at a terminal can stop an answer, or send a message that is refused, and carry on."""
    try:
        for piece in chatter.answer(message):
            if is_first_process():
                click.echo(piece, nl=False)
    except (KeyboardInterrupt, JaxmpError) as error:
        if not interactive:
            raise
        if isinstance(error, JaxmpError):
            tell(f"Error: {error} /reset starts a new conversation.")
    if is_first_process():
        click.echo()
