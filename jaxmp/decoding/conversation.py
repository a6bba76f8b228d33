"""A text that grows turn by turn, and keeps its KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxmp.decoding.decoder import Decoder, Rows
from jaxmp.decoding.prompt import Prompt
from jaxmp.decoding.slots import CacheSize
from jaxmp.errors import JaxmpError
from jaxmp.options.decoding import DecodingOptions
from jaxmp.sharding.seeds import seed_key

_SMALLEST_CACHE = 512  # tokens of the text. It doubles as needed, and each size has its own programs.


@dataclass(frozen=True)
class _Kept:
    rows: Rows
    ids: list[int]  # the tokens in the cache
    most: int  # how many it has ever held


class Conversation:
    """Each turn gives the whole text so far. Only what follows its common start with the last turn is read.

    A chat template may write earlier turns anew, and a tokenizer may cut an answer otherwise than the model did.
    """

    def __init__(self, model: object, options: DecodingOptions) -> None:
        self.decoder = Decoder(model, options)
        if self.decoder.static.lanes > 1:
            raise JaxmpError("A conversation takes no beams, since the best is known only at the end. Use one.")
        self.reused = 0  # how many tokens the last turn did not have to read
        self._turns = 0
        self._kept: _Kept | None = None

    def reply(self, ids: Sequence[int]) -> Iterator[int]:
        """The tokens that follow `ids`, without the end token. Turn n, counted from 0, samples with `seed` + n."""
        decoder = self.decoder
        prompt = decoder.read({"input_ids": [list(ids)]})
        decoder.traced = decoder.traced._replace(seed=seed_key(decoder.options.seed + self._turns))
        self._turns += 1

        # The programs use the cache up, so a turn that is interrupted leaves none.
        kept, self._kept = self._kept, None
        self.reused = 0 if kept is None else self._reusable(kept, prompt, ids)
        rows = self._prefill(prompt, kept if self.reused else None)
        most = kept.most if kept and self.reused else 0
        del kept

        live = rows.progress.search.live
        while decoder.running(rows).any():
            given = live.lengths[0, 0]
            decoder.advance(rows, one_token=True)
            live = rows.progress.search.live
            yield from live.tokens[0, 0, given : live.lengths[0, 0]].tolist()
        text = [*ids, *(token for token in live.tokens[0, 0].tolist() if token >= 0)]
        self._kept = _Kept(rows, text, max(most, len(ids) + int(rows.progress.made[0])))

    def _reusable(self, kept: _Kept, prompt: Prompt, ids: Sequence[int]) -> int:
        """How many of the cache's tokens stay. The last of `ids` is always read, for its logits."""
        if not prompt.can_be_cut:
            return 0
        count = min(len(kept.ids), len(ids) - 1)
        differing = np.flatnonzero(np.not_equal(kept.ids[:count], ids[:count]))
        common = int(differing[0]) if len(differing) else count
        size = kept.rows.size
        has_ring = any(entries["self"][0].shape[3] < size.slots for entries in kept.rows.past.layers)
        # Going back further, a layer with a window would need tokens that it has overwritten.
        return 0 if has_ring and kept.most - common > size.part else common

    def _prefill(self, prompt: Prompt, kept: _Kept | None) -> Rows:
        decoder = self.decoder
        length = max(1 << (prompt.length - 1).bit_length(), _SMALLEST_CACHE)
        size = CacheSize(length, 1, decoder.static.capacity, decoder.part)
        if kept is None:
            return decoder.prefill(prompt, size)
        past = kept.rows.past
        if length > kept.rows.size.prompt:
            past = decoder.enlarged(past, prompt, size)
        size = replace(size, prompt=max(length, kept.rows.size.prompt))
        return decoder.prefill_from(self.reused, past, prompt, size)
