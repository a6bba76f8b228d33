"""What `jaxmp generate` and `jaxmp chat` share: opening the model, the format of its prompts, and the options."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jaxmp.cli.devices import open_mesh
from jaxmp.cli.hosts import HostOptions, join_hosts
from jaxmp.cli.model import AUTO_DTYPE_HELP, COMPUTE_DTYPES, MESH_METAVAR, QuantizeOptions
from jaxmp.cli.opening import ModelSource, Pretrained
from jaxmp.cli.output import status, tell
from jaxmp.cli.tasks import make_task
from jaxmp.errors import JaxmpError
from jaxmp.options.decoding import DECODING, DecodingOptions
from jaxmp.options.flag import JOB

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jaxmp.converters.checkpoint import Checkpoint
    from jaxmp.tasks import Seq2Seq
    from jaxmp.tasks.asking import Asker

_IMPLY_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}


@dataclass(frozen=True, kw_only=True)
class PromptingOptions(QuantizeOptions):
    system: str | None = JOB.flag(None, "A system message for the chat.")
    template: str | None = JOB.flag(
        None,
        'What a prompt is put into, such as "summarize: {source}".',
        metavar="TEMPLATE",
        shown_default="what a run was trained with",
        free_text=True,
    )
    mesh: str | None = JOB.flag(None, "The devices to use.", metavar=MESH_METAVAR, shown_default="one")
    dtype: str = JOB.flag("auto", f"The type to store and compute in. {AUTO_DTYPE_HELP}", choices=COMPUTE_DTYPES)
    stop_strings: tuple[str, ...] = DECODING.flag(
        (),
        "End an answer before this text, in which \\n is a newline. May be repeated.",
        name="--stop",
        aliases=["--stop-strings"],
        metavar="TEXT",
        free_text=True,
    )

    def open_mesh(self, hosts: HostOptions) -> "Mesh":
        processes = join_hosts(hosts)
        default = "model=-1" if processes > 1 else None
        return open_mesh(self.mesh or default, processes)


@dataclass(frozen=True)
class Prompting:
    source: ModelSource
    options: PromptingOptions

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        checkpoint = self.source.open()
        if checkpoint.tokenizer is None:
            name = self.source.options.model
            raise JaxmpError(f"{name} has no tokenizer, so it cannot read text. Give one with --tokenizer PATH.")
        return checkpoint

    def decoding(
        self, flags: Mapping[str, object], defaults: Mapping[str, object], *, follows: bool
    ) -> DecodingOptions:
        """The `flags` that were given, over generation_config.json if it `follows` that, over the `defaults`."""
        from jaxmp.converters.layouts.generation import followed_options, unapplied_notice, unsupported_notice

        given: dict[str, Any] = dict(flags)
        if _IMPLY_SAMPLING & given.keys():
            given["do_sample"] = True
        if self.options.stop_strings:
            given["stop_strings"] = self.options.stop_strings
        generation = self.checkpoint.generation
        if notice := unsupported_notice(generation) if follows else unapplied_notice(generation, given):
            tell(notice)
        followed = followed_options(generation, given) if follows else {}
        return DecodingOptions(**{**defaults, **followed, **given})

    def load(self, mesh: "Mesh", chat: bool | None) -> "Asker":
        """With `chat=None`, it chats as the run was trained, or else if it is a chat model."""
        from jaxmp.nn.setup import make_setup
        from jaxmp.tasks.asking import Asker

        options = self.options
        chats = (options.system is not None or self._chats_by_default()) if chat is None else chat
        task = self._task(chats, refuses_chat=chat is False)
        status(f"Loading {self.source.options.model}")
        setup = make_setup(mesh, dtype=options.dtype)
        model = Pretrained(self.checkpoint).build(setup, setup.execution.dtype, options.quantize)
        return Asker(model, task, chats, options.system)

    def _chats_by_default(self) -> bool:
        prompt_format = self.source.stored_prompt_format()
        if prompt_format is not None:
            return prompt_format == "chat"
        tokenizer = self.checkpoint.tokenizer
        assert tokenizer is not None
        return bool(self.source.stored_options().get("chat", tokenizer.specials.chats_by_default))

    def _task(self, chats: bool, *, refuses_chat: bool) -> "Seq2Seq | None":
        """The task whose prompt the texts are put into: the one that trained the model, with any --template."""
        from jaxmp.data.template import Template
        from jaxmp.tasks import Seq2Seq

        template = self.options.template
        stored = self.source.stored_options()
        prompt_format = self.source.stored_prompt_format()
        was_seq2seq = stored.get("task") == "seq2seq"
        if template is None and (not was_seq2seq or prompt_format == "verbatim"):
            return None
        if template is None and refuses_chat and prompt_format == "chat":
            return None
        task = make_task("seq2seq", {"prompt": template, "chat": chats}, stored if was_seq2seq else None)
        assert isinstance(task, Seq2Seq)
        if len(set(Template.of(task.prompt or "{source}").fields)) > 1:
            if template is not None:
                raise JaxmpError("--template has several fields, but a prompt is one text. Use only {source}.")
            tell(f"The run's prompt, {task.prompt!r}, has several fields, so each text is taken as it is. Fill it in.")
            return None
        if template is None and task.prompt:
            tell(f"Using the run's prompt, {task.prompt!r}. For the text alone, give --template '{{source}}'.")
        return task
