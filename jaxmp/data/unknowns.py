"""Noticing text that a tokenizer cannot spell, such as braces or Chinese for T5."""

from collections import Counter
from collections.abc import Iterable, Sequence

from jaxmp.data.tokenising import encode_texts
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.errors import some, warn


class Unknowns:
    """Counts the unknown token, and the characters that it may stand for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.count = 0
        self._tokenizer = tokenizer
        self._ids = {index for token in ("<unk>", "[UNK]") if (index := tokenizer.token_to_id(token)) is not None}
        self._characters: Counter[str] = Counter()

    def add(self, ids: Sequence[int], texts: Iterable[str]) -> None:
        """`texts` are those that `ids` were made from."""
        if found := sum(map(ids.count, self._ids)):
            self.count += found
            for text in texts:
                self._characters.update(text)

    def characters(self) -> list[str]:
        """Those that the tokenizer lacks, the commonest first."""
        seen = [character for character, _ in self._characters.most_common()]
        rows = encode_texts(self._tokenizer, seen)
        return [character for character, ids in zip(seen, rows, strict=True) if self._ids & set(ids)]

    def report(self, what: str) -> None:
        """Warn, unless the text only spells the unknown token itself, as WikiText does."""
        if lacking := self.characters():
            warn(
                f"{self.count:,} tokens of {what} are unknown to the tokenizer, which lacks "
                f"{some([repr(character) for character in lacking], 8)}. The model can neither read nor write those. "
                "Choose another model, or add them with the tokenizer's with_tokens and jaxmp.resize_embeddings."
            )
