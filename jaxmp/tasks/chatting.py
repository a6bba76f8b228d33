"""A conversation in text, whose answers come a piece at a time."""

from collections.abc import Iterator, Sequence

from jaxmp.data.tokenizers.messages import Message
from jaxmp.decoding.conversation import Conversation
from jaxmp.decoding.stops import UNFINISHED, as_strings, before_stop
from jaxmp.options.decoding import DecodingOptions
from jaxmp.tasks.asking import Asker


class Chatter:
    def __init__(self, asker: Asker, options: DecodingOptions) -> None:
        self.messages: list[Message] = []
        self.conversation = Conversation(asker.model, options)
        self._asker = asker
        self._stops = as_strings(options.stop_strings)

    def reset(self) -> None:
        self.messages = []

    def answer(self, text: str) -> Iterator[str]:
        """The pieces of the answer. What has been given stays in the conversation, even if the rest is not taken."""
        tokenizer = self._asker.model.tokenizer
        asked = [*self.messages, self._asker.turn(text)]
        ids: list[int] = []
        whole = given = ""
        for token in self.conversation.reply(tokenizer.encode_chat(self._asker.opened(asked))):
            ids.append(token)
            whole = before_stop(tokenizer.decode(ids, skip_special_tokens=True), self._stops)
            settled = _settled(whole, self._stops)
            if len(settled) > len(given):
                self.messages = [*asked, {"role": "assistant", "content": settled}]
                yield settled[len(given) :]
                given = settled
        self.messages = [*asked, {"role": "assistant", "content": whole}]
        yield whole[len(given) :]


def _settled(text: str, stops: Sequence[str]) -> str:
    """`text` without an end that later tokens may change: part of a character, or the start of a stop string."""
    text = text.rstrip(UNFINISHED)
    begun = [size for stop in stops for size in range(len(stop)) if text.endswith(stop[:size])]
    return text[: len(text) - max(begun, default=0)]
