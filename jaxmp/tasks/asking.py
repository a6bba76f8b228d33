"""How the commands put a user's text to a model: as it is, as a turn of a chat, or in the prompt of a run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxmp.data.tokenizers.messages import Chat, Message
from jaxmp.decoding.decoder import Decoder
from jaxmp.decoding.queue import continue_each
from jaxmp.decoding.stops import as_strings
from jaxmp.models.base import Model
from jaxmp.models.text_format import has_mask
from jaxmp.options.decoding import DecodingOptions
from jaxmp.tasks.blanks import first_blank
from jaxmp.tasks.complete import Question, complete, question_of
from jaxmp.tasks.prompts_file import Entry
from jaxmp.tasks.seq2seq.answering import answer, filled, task_question
from jaxmp.tasks.seq2seq.layouts import naming
from jaxmp.tasks.seq2seq.task import Seq2Seq


@dataclass(frozen=True)
class Asker:
    """`task` has the prompt that texts are put into. If it `chats`, they are a user's turn."""

    model: Model
    task: Seq2Seq | None
    chats: bool
    system: str | None

    def answers(self, prompts: Sequence[str], options: DecodingOptions) -> list[str]:
        """As one batch."""
        if self.chats:
            return complete(self.model, [self.opened([self.turn(prompt)]) for prompt in prompts], **vars(options))
        if self.task is not None and not any(map(has_mask, prompts)):
            return answer(self.task, self.model, prompts, **vars(options))
        return complete(self.model, prompts, **vars(options))

    def answer_each(
        self, entries: Sequence[Entry], options: DecodingOptions, batch_size: int
    ) -> Iterator[Mapping[int, str]]:
        """Yields the answers as they end, by their entries' indices. Every entry is checked before any is answered."""
        decoder = Decoder(self.model, options, rows_alone=True)
        stops = as_strings(options.stop_strings)
        questions: dict[int, Question] = {}
        prompts = []
        with_blanks: dict[int, str] = {}
        for index, entry in enumerate(entries):
            with naming(entry.where):
                if isinstance(entry.prompt, str) and self._has_blanks(entry.prompt):
                    decoder.read(first_blank(self.model, self.model.tokenizer, entry.prompt))
                    with_blanks[index] = entry.prompt
                else:
                    questions[index] = self._question(entry.prompt, stops)
                    prompts.append(decoder.read(questions[index].inputs))

        indices = list(questions)
        for ended in continue_each(decoder, prompts, batch_size):
            new_ids = {indices[number]: out.ids[0, : out.lengths[0]].tolist() for number, out in ended.items()}
            yield {index: questions[index].text_of(ids) for index, ids in new_ids.items()}
        for index, text in with_blanks.items():  # each blank needs the answers to the earlier ones
            yield {index: self.answers([text], options)[0]}

    def turn(self, text: str) -> Message:
        return {"role": "user", "content": text if self.task is None else filled(self.task, text)}

    def opened(self, messages: Sequence[Message]) -> list[Message]:
        """`messages` after the system message, unless they have their own."""
        if self.system is None or messages[0]["role"] == "system":
            return list(messages)
        return [{"role": "system", "content": self.system}, *messages]

    def _has_blanks(self, text: str) -> bool:
        as_it_is = not self.chats and (self.task is None or has_mask(text))
        return as_it_is and self.model.text_format.fills_blanks(self.model.tokenizer)

    def _question(self, prompt: str | Chat, stops: Sequence[str]) -> Question:
        if isinstance(prompt, Chat):
            return question_of(self.model, prompt.with_messages(self.opened(prompt.messages)), stops)
        if self.chats:
            return question_of(self.model, Chat(self.opened([self.turn(prompt)])), stops)
        if self.task is not None and not has_mask(prompt):
            return task_question(self.task, self.model, prompt, stops)
        return question_of(self.model, prompt, stops)
